"""A multimodal model, stated once for PyMC and once for NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pymc as pm
from scipy import stats

CASES = {}

_SCIPY = {
    "Normal": stats.norm,
    "HalfNormal": lambda sd: stats.halfnorm(scale=sd),
    "Exponential": lambda rate: stats.expon(scale=1 / rate),
    "Gamma": lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    "LogNormal": lambda mu, sd: stats.lognorm(sd, scale=np.exp(mu)),
    "Uniform": lambda low, high: stats.uniform(low, high - low),
    "Cauchy": stats.cauchy,
    "Beta": stats.beta,
    "DiscreteUniform": lambda low, high: stats.randint(low, high + 1),
}


@dataclass(frozen=True)
class Case:
    """Priors of the hyperparameters, and the rest of the model in both libraries.

    `truth` gives each hyperparameter's shape, and `priors` its distribution's name and
    parameters. The functions take a namespace of the hyperparameters. `observe` adds the rest of
    the model to PyMC. `log_likelihood` has the Gaussian variables integrated out by hand, and takes
    draws along the first axis, as does `regions`, which lists tests that tell the modes apart.
    `images` are other values near which the model's author expects a mode.
    """

    priors: dict
    truth: dict
    observe: Callable
    log_likelihood: Callable
    regions: Callable = lambda v: []
    images: tuple = ()

    def model(self):
        with pm.Model() as model:
            variables = {
                name: getattr(pm, kind)(name, *parameters, shape=np.shape(self.truth[name]))
                for name, (kind, *parameters) in self.priors.items()
            }
            self.observe(SimpleNamespace(**variables))
        return model

    def distributions(self):
        return {name: _SCIPY[kind](*rest) for name, (kind, *rest) in self.priors.items()}

    def columns(self, values):
        """Return draws by name as one row each."""
        return np.hstack([values[name].reshape(len(values[name]), -1) for name in self.priors])

    def region(self, values):
        """Return the number of each draw's region."""
        tests = self.regions(SimpleNamespace(**values))
        count = len(next(iter(values.values())))
        return sum((2**k * test for k, test in enumerate(tests)), np.zeros(count, int))


def case(build):
    CASES[build.__name__] = build
    return build


def gaussian(y, cov):
    """Return the log density of `y` under each of a stack of covariances."""
    size = len(y)
    bordered = np.empty((len(cov), size + 1, size + 1))
    bordered[:, :size, :size], bordered[:, size, :size], bordered[:, size, size] = cov, y, 1e30
    root = np.linalg.cholesky(bordered)
    log_sds = np.log(np.einsum("bii->bi", root)[:, :size]).sum(axis=1)
    return -log_sds - (root[:, size, :size] ** 2).sum(axis=1) / 2 - size * np.log(2 * np.pi) / 2


def regression(y, design, prior_sd, noise):
    """Return the log density of `y`, given stacks of designs and of noise sds for each row."""
    noise = np.broadcast_to(noise.reshape(len(noise), -1), (len(noise), len(y)))
    scaled, data = design * np.reshape(prior_sd, (-1, 1, 1)) / noise[:, :, None], y / noise
    precision, shift = scaled.mT @ scaled + np.eye(design.shape[-1]), scaled.mT @ data[:, :, None]
    squares = (data**2).sum(axis=1) - (shift.mT @ np.linalg.solve(precision, shift))[:, 0, 0]
    volume = np.linalg.slogdet(precision)[1] + np.log(2 * np.pi * noise**2).sum(axis=1)
    return -(squares + volume) / 2
