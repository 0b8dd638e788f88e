"""The factor of the covariance of noisy observations."""

from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas, triangles
from pymc_lgs.solvers.factor import BreakdownError


class KernelFactor:
    """The Cholesky factor of a kernel matrix plus noise variances.

    It reads the lower triangle of the matrix, and overwrites it.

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
            if not triangles.factorise(self.lower):
                raise BreakdownError
        self.log_determinant = 2 * float(np.log(self.lower.diagonal()).sum())

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of the inverse."""
        inverse = self.inverse_root()
        return np.einsum("ij,ij->j", inverse, inverse)

    def inverse_root(self) -> Array:
        """Return the inverse of the factor, in C order."""
        inverse = triangles.lower_triangle(self.lower)
        with blas.threads_for(len(inverse) ** 3):
            triangles.invert(inverse)
        return inverse

    def whiten(self, columns: Array) -> Array:
        """Multiply by the inverse of the factor."""
        return divided(self.lower, columns)

    def solve(self, columns: Array) -> Array:
        """Multiply by the inverse of the kernel plus noise."""
        return divided(self.lower, self.whiten(columns), transpose=True)


def divided(lower: Array, columns: Array, transpose: bool = False) -> Array:
    """Return the columns times the inverse of a lower triangle, or of its transpose."""
    with blas.threads_for(len(lower) * columns.size):
        return linalg.solve_triangular(lower, columns, int(transpose), True, check_finite=False)
