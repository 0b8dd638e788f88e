"""Single changes that take a model out of the Gaussian family, many of them only just."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from scipy import stats

from tests.fuzz import densities
from tests.fuzz.densities import summed, total
from tests.fuzz.distributions import Distribution
from tests.fuzz.draft import Free
from tests.fuzz.parameters import exponential_map, interval_map
from tests.fuzz.potentials import add_potential
from tests.fuzz.recurrences import scanned
from tests.fuzz.shaping import as_vector, companion, with_axis
from tests.fuzz.twin import aligned, derived, fixed, with_module

_BENDS = {
    "tanh": lambda m, x: m.tanh(x),
    "faint cube": lambda m, x: x + 1e-4 * x**3,
    "square": lambda m, x: x**2,
    "times itself": lambda m, x: x * (x + 1),
    "abs": lambda m, x: abs(x),
    "far clip": lambda m, x: m.clip(x, -50, 50),
    "far hinge": lambda m, x: m.maximum(x, -40),
    "far switch": lambda m, x: m.where(x < 30, x, 0),
    "floor": lambda m, x: x + m.floor(x + 0.318),
    "sign": lambda m, x: x + m.sign(x + 0.318),
    "integer cast": lambda m, x: x + (x + 0.318).astype("int64"),
    "reciprocal": lambda m, x: x / (1 + x**2),
}


def bend(draft, x):
    return with_module(_BENDS[draft.step(list(_BENDS))], x)


def bend_one_element(draft, x):
    x = as_vector(x)
    return with_module(lambda m, a, b: m.concatenate([a, b]), x, bend(draft, x[-1:]))


def interaction(draft, x):
    return x * companion(draft, draft.part_of(x.shape))


def gate(draft, x):
    test = companion(draft, x.shape)
    return with_module(lambda m, x, test: m.where(test > 0.318, x, -x), x, test)


def along_axis(draft, x):
    (x, axis), name = with_axis(draft, x), draft.step(["max", "sort", "cumprod", "var"])
    operand = with_module(lambda m, x: m.cos(x), x) if name == "cumprod" else x
    return with_module(lambda m, x: getattr(m, name)(x, axis=axis), operand)


def latent_index(draft, x):
    x = as_vector(x)

    def numeric(x, test):
        x, test = aligned(x, test)
        return np.where(test > 0.318, x[-1], x[0])

    return derived(lambda x, t: x[-(t > 0.318).astype("int64")], numeric, x, companion(draft, ()))


def bent_scan(draft, x):
    start = fixed(np.full(1, 0.3))
    return scanned(lambda e, last: 0.6 * abs(last) + e, [as_vector(x)], start, [-1])


def latent_persistence(draft, x):
    rho = with_module(lambda m, x: m.tanh(x), companion(draft, ()))
    start = fixed(np.full(1, 0.3))
    return scanned(lambda e, last, rho: rho * last + e, [as_vector(x)], start, [-1], [rho])


def _around(centre, make, log_density):
    return Distribution(
        partial(make, mu=centre.symbolic, shape=centre.shape),
        Free(centre.shape),
        lambda x, mean: summed(log_density(x, mean)),
        [centre],
    )


def student(draft, centre):
    make = partial(pm.StudentT, nu=300.3, sigma=1.3)
    return _around(centre, make, lambda x, mean: stats.t.logpdf(x, 300.3, mean, 1.3))


def laplace(draft, centre):
    make = partial(pm.Laplace, b=1.3)
    return _around(centre, make, lambda x, mean: stats.laplace.logpdf(x, mean, 1.3))


def truncated(draft, centre):
    def log_density(x, mean):
        inside = stats.norm.logpdf(x, mean, 1.3) - stats.norm.logsf(-9.3, mean, 1.3)
        return np.where(x < -9.3, -np.inf, inside)

    make = partial(pm.TruncatedNormal, sigma=1.3, lower=-9.3, default_transform=None)
    return _around(centre, make, log_density)


def latent_scale(draft, centre):
    sd = with_module(lambda m, x: 1.3 + 0.01 * m.tanh(x), companion(draft, ()))
    return Distribution(
        partial(pm.Normal, mu=centre.symbolic, sigma=sd.symbolic, shape=centre.shape),
        Free(centre.shape),
        lambda x, mean, sd: densities.normal(x - mean, sd),
        [centre, sd],
    )


def _ordered_map(u):
    return np.cumsum(np.append(u[0], np.exp(u[1:]))), u[1:].sum()


def transformed(draft, centre):
    centre = as_vector(centre)
    transform, backward = draft.pick(
        (transforms.log, exponential_map),
        (transforms.ordered, _ordered_map),
        (transforms.Interval(-20.3, 20.3), interval_map(-20.3, 20.3)),
    )
    return Distribution(
        partial(pm.Normal, mu=centre.symbolic, sigma=1.3, shape=centre.shape, transform=transform),
        Free(centre.shape, backward=backward),
        lambda x, mean: densities.normal(x - mean, 1.3),
        [centre],
    )


def wall(draft, x):
    add_potential(
        draft,
        lambda x: pt.switch(x > -200, 0, -np.inf),
        lambda x: summed(np.where(x > -200, 0, -np.inf)),
        x,
    )


def faint_quartic(draft, x):
    add_potential(
        draft,
        lambda x: -0.5 * x**2 * (1 + 1e-6 * x**2),
        lambda x: total(densities.products(x, x), summed(-5e-7 * x**4)),
        x,
    )


def lasso(draft, x):
    add_potential(draft, lambda x: -abs(x).sum(), lambda x: summed(-abs(x)), x)


OPERATIONS = [bend] * 4 + [bend_one_element, interaction, interaction, gate, along_axis]
OPERATIONS += [latent_index, bent_scan, latent_persistence]
LIKELIHOODS = [student, laplace, truncated, latent_scale]
PRIORS = [student, laplace, truncated, transformed, transformed]
POTENTIALS = [wall, faint_quartic, lasso]
