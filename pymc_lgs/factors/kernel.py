"""Condition on noisy observations through their covariance, without inverting a prior.

This is the covariance form's algebra, for latents and for the values of a function alike. Every
answer is a prior less a correction, so each caller judges how far that may cancel.
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array


class KernelFactor:
    """The Cholesky factor of a kernel matrix plus noise variances.

    It reads the lower triangle of the matrix, and overwrites it. Methods that take `cross` want
    a column of covariances with the observations for each quantity of interest.

    Attributes
    ----------
    noise, prior_variances : ndarray
        The two parts of the diagonal.
    lower : ndarray
        The factor. What lies above its diagonal has no meaning.

    Raises
    ------
    BreakdownError
        If the sum is not positive definite.
    """

    def __init__(self, kernel: Array, noise: Array) -> None:
        self.noise = noise
        self.prior_variances = kernel.diagonal().copy()
        self.lower = np.require(kernel, float, ["C", "W"])
        np.fill_diagonal(self.lower, self.prior_variances + noise)
        with blas.threads_for(len(noise) ** 3):
            if not factorise(self.lower):
                raise BreakdownError
        self.log_determinant = 2 * float(np.log(self.lower.diagonal()).sum())

    @cached_property
    def inverse_root(self) -> Array:
        """The inverse of the factor, in C order."""
        inverse, size = np.tril(self.lower), len(self.lower)
        with blas.threads_for(size**3):
            blas.call("dtrtri", b"U", b"N", size, inverse, max(size, 1), np.zeros(1, int))
        return inverse

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of the inverse of the kernel plus noise."""
        return np.einsum("ij,ij->j", self.inverse_root, self.inverse_root)

    @property
    def inflations(self) -> Array:
        """Each observation's variance in units of what it would be if the others were known."""
        return (self.prior_variances + self.noise) * self.precisions

    def whiten(self, columns: Array) -> Array:
        """Multiply by the inverse of the factor."""
        return divided(self.lower, columns)

    def solve(self, columns: Array) -> Array:
        """Multiply by the inverse of the kernel plus noise."""
        return divided(self.lower, self.whiten(columns), transpose=True)

    def log_density(self, residuals: Array) -> float:
        """Return the log density of observations less their prior mean."""
        squares = (self.whiten(residuals) ** 2).sum()
        return float(-(squares + self.log_determinant) / 2 - len(residuals) * LOG_ROOT_2PI)

    def fitted_variances(self) -> Array:
        """Return the posterior variances of the values that were observed.

        This costs a third as much as `variances`, and is exact where the noise is small. Where the
        noise dwarfs the posterior it cancels, and `variances` does not.
        """
        return self.noise * (1 - self.noise * self.precisions)

    def variances(self, prior: Array, cross: Array) -> Array:
        """Return the posterior variances that go with some prior ones."""
        whitened = self.whiten(cross)
        return prior - np.einsum("ij,ij->j", whitened, whitened)

    def covariance(self, prior: Array, cross: Array, observed: Array | None) -> Array:
        """Return the posterior covariance of values, among which the observed may stand."""
        whitened = self.whiten(cross)
        with blas.threads_for(len(prior) * whitened.size):
            cov = prior - whitened.T @ whitened
            if observed is not None:
                # Where the noise is small that difference cancels, and this product does not.
                sharp = np.flatnonzero(self.noise < self.prior_variances)
                scaled, seen = np.zeros((len(observed), len(sharp))), observed[sharp]
                scaled[sharp, np.arange(len(sharp))] = self.noise[sharp]
                rows = self.whiten(scaled)
                cov[seen] = rows.T @ whitened
                cov[:, seen] = cov[seen].T
                cov[np.ix_(seen, seen)] = np.diag(self.noise[sharp]) - rows.T @ rows
        return cov


def divided(lower: Array, columns: Array, transpose: bool = False) -> Array:
    """Return the columns times the inverse of a lower triangle, or of its transpose."""
    with blas.threads_for(len(lower) * columns.size):
        return linalg.solve_triangular(lower, columns, int(transpose), True, check_finite=False)


def factorise(matrix: Array) -> bool:
    """Replace the lower triangle of a C-ordered matrix by its Cholesky factor, if there is one."""
    failed = np.zeros(1, int)
    blas.call("dpotrf", b"U", len(matrix), matrix, max(len(matrix), 1), failed)
    return not failed[0]
