"""Gaussians and autocorrelated chains with known answers, which cost no compilation."""

import numpy as np
import xarray as xr
from scipy import signal

from pymc_lgs.gaussian import Gaussian


def root_of(cov):
    """A root of a covariance that may be singular, and whose scales may differ widely."""
    sd = np.sqrt(np.diag(cov))
    scale = np.where(sd > 0, sd, 1)
    variances, directions = np.linalg.eigh(cov / np.outer(scale, scale))
    return sd[:, None] * directions * np.sqrt(np.where(variances > 1e-12, variances, 0))


class DenseGaussian(Gaussian):
    def __init__(self, mean, cov, layout=None):
        super().__init__(np.asarray(mean, dtype=float), layout)
        self._matrix = np.asarray(cov, dtype=float)
        self._spread = root_of(self._matrix)

    def _variances(self):
        return np.diag(self._matrix)

    def _covariance(self):
        return self._matrix

    def _deviations(self, count, rng):
        return rng.standard_normal((count, len(self._spread))) @ self._spread.T


def normal_chains(size, seed, draws=2500, chains=4, memory=0.5):
    """Stationary AR(1) chains of standard normals, of shape (chain, draw, size)."""
    noise = np.random.default_rng(seed).standard_normal((chains, draws, size))
    noise[:, 1:] *= np.sqrt(1 - memory**2)
    return signal.lfilter([1], [1, -memory], noise, axis=1)


def chains_of(gaussian, seed, **options):
    scores = normal_chains(len(gaussian.cov), seed, **options)
    draws = np.ravel(gaussian.mean) + scores @ root_of(gaussian.cov).T
    return draws.reshape(*draws.shape[:2], *gaussian.mean.shape)


def tree(**variables):
    arrays = {
        name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(draws.ndim - 2))), draws)
        for name, draws in variables.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays)})
