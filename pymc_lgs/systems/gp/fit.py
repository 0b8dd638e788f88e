"""Condition on noisy values of a function in covariance form, which never inverts the kernel."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.factors.dense import pivoted_root
from pymc_lgs.factors.kernel import KernelFactor
from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems.sensor import LOG_ROOT_2PI

# A variance that is a smaller part than this of the one that it was subtracted from has fewer
# than five digits, because the kernel's entries are rounded.
_LEAST_REMAINDER = 1e5 * np.finfo(float).eps
_TOO_LITTLE_NOISE = (
    "float64 cannot resolve 'f': `noise_sd` is too small beside `cov_func` for inputs this close "
    "together, or `cov_func` is not positive semidefinite."
)


class ResolvedKernel(KernelFactor):
    """A factor that raises `UnidentifiedError` where the kernel's rounding swamps the noise."""

    def __init__(self, kernel: Array, noise: Array) -> None:
        try:
            super().__init__(kernel, noise)
        except BreakdownError:
            raise UnidentifiedError(_TOO_LITTLE_NOISE) from None
        totals = self.prior_variances + noise
        # The noise bounds the inverse, so the inverse is needed only when the noise is tiny.
        doubtful = (noise < _LEAST_REMAINDER * totals).any()
        if doubtful and (totals * self.precisions).max() > 1 / _LEAST_REMAINDER:
            raise UnidentifiedError(_TOO_LITTLE_NOISE)

    def log_density(self, residuals: Array) -> float:
        """Return the log density of observations less their prior mean."""
        squares = (self.whiten(residuals) ** 2).sum()
        return float(-(squares + self.log_determinant) / 2 - len(residuals) * LOG_ROOT_2PI)

    def remaining_variances(self, prior: Array, cross: Array) -> Array:
        """Return posterior variances, given a row of covariances with the data for each."""
        whitened = self.whiten(cross.T)
        variances = prior - np.einsum("ij,ij->j", whitened, whitened)
        if (variances < _LEAST_REMAINDER * prior).any():
            raise UnidentifiedError(_TOO_LITTLE_NOISE)
        return variances


class FunctionValues(Gaussian):
    """The posterior of a function at some inputs.

    Parameters
    ----------
    mean, layout
        As for any Gaussian.
    factor : ResolvedKernel
        Of the observed inputs.
    prior_variances : ndarray
        At these inputs.
    prior_cov, cross_cov : callable
        Return the prior covariance of these inputs with themselves, and with the observed ones.
    observed : ndarray of int, optional
        Where the observed inputs stand among these, if they do.
    """

    def __init__(
        self,
        mean: Array,
        layout: Layout,
        factor: ResolvedKernel,
        prior_variances: Array,
        prior_cov: Callable[[], Array],
        cross_cov: Callable[[], Array],
        observed: Array | None = None,
    ) -> None:
        super().__init__(mean, layout)
        self._factor, self._prior_variances = factor, prior_variances
        self._prior_cov, self._cross_cov, self._observed = prior_cov, cross_cov, observed

    def _variances(self) -> Array:
        return self._diagonal

    @cached_property
    def _diagonal(self) -> Array:
        variances, pending = np.empty(self._mean.size), np.ones(self._mean.size, bool)
        if self._observed is not None:
            # This costs a third as much, and is exact where the noise is small. Where the noise
            # dwarfs the posterior it cancels, and the general form does not.
            noise = self._factor.noise
            variances[self._observed] = noise * (1 - noise * self._factor.precisions)
            pending[self._observed] = variances[self._observed] < 1e-5 * noise
        if pending.any():
            rows = slice(None) if pending.all() else pending
            cross = self._cross_cov()[rows]
            variances[rows] = self._factor.remaining_variances(self._prior_variances[rows], cross)
        return variances

    def _covariance(self) -> Array:
        self._require_matrices(3, "covariance")
        whitened = self._factor.whiten(self._cross_cov().T)
        cov = self._prior_cov() - _product(whitened.T, whitened)
        if self._observed is not None:
            # Where the noise is small the difference above cancels, and this product does not.
            noise, seen = self._factor.noise, self._observed
            sharp = np.flatnonzero(noise < self._factor.prior_variances)
            scaled = np.zeros((len(seen), len(sharp)))
            scaled[sharp, np.arange(len(sharp))] = noise[sharp]
            rows = self._factor.whiten(scaled)
            cov[seen[sharp]] = _product(rows.T, whitened)
            cov[:, seen[sharp]] = cov[seen[sharp]].T
            cov[np.ix_(seen[sharp], seen[sharp])] = np.diag(noise[sharp]) - _product(rows.T, rows)
        np.fill_diagonal(cov, self._diagonal)
        return cov

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        random = self._diagonal > 0
        cancelled = (self._prior_variances[random] / self._diagonal[random]).max(initial=1.0)
        root = pivoted_root(self.cov, min(cancelled * np.finfo(float).eps, 1e-5))
        return _product(rng.standard_normal((count, root.shape[1])), root.T)


def _product(left: Array, right: Array) -> Array:
    with blas.threads_for(len(left) * right.size):
        return left @ right
