"""The factor of the covariance of noisy observations.

OpenBLAS substitutes at half the speed at which it multiplies, so large triangles are halved until
nearly all the work is in products. The functions work in place, on any block of a larger array.
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import row_slices

_WHOLE = 1024  # LAPACK factorises up to this order in one call
_PANEL = 256
_LEAF = 128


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
            if not factorise(self.lower):
                raise BreakdownError
        self.log_determinant = 2 * float(np.log(self.lower.diagonal()).sum())

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of the inverse."""
        inverse = self.inverse_root()
        return np.einsum("ij,ij->j", inverse, inverse)

    def inverse_root(self) -> Array:
        """Return the inverse of the factor, in C order."""
        inverse = lower_triangle(self.lower)
        with blas.threads_for(len(inverse) ** 3):
            invert(inverse)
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


def lower_triangle(matrices: Array) -> Array:
    """Return a copy of one square matrix or several, with zeros above the diagonal."""
    lower = np.zeros(matrices.shape)
    for rows in row_slices(matrices.shape[-1], _LEAF):
        lower[..., rows, : rows.start] = matrices[..., rows, : rows.start]
        corner = np.tri(rows.stop - rows.start, dtype=bool)
        np.copyto(lower[..., rows, rows], matrices[..., rows, rows], where=corner)
    return lower


def factorise(matrix: Array) -> bool:
    """Replace the lower triangle by the Cholesky factor, and say whether there is one."""
    stride, failed = _stride(matrix), np.zeros(1, int)
    for own in row_slices(len(matrix), _PANEL if len(matrix) > _WHOLE else _WHOLE):
        corner, below, rest = (
            matrix[own, own],
            matrix[own.stop :, own],
            matrix[own.stop :, own.stop :],
        )
        blas.call("dpotrf", b"U", len(corner), corner, stride, failed)
        if failed[0]:
            return False
        if below.size:
            _substitute(corner, below)
            blas.call("dsyrk", b"U", b"T", *below.shape, -1.0, below, stride, 1.0, rest, stride)
    return True


def invert(lower: Array) -> None:
    """Replace a triangle that has no zero on its diagonal by its inverse."""
    stride, half = _stride(lower), _half(lower)
    if len(lower) <= _LEAF:
        blas.call("dtrtri", b"U", b"N", len(lower), lower, stride, np.zeros(1, int))
        return
    below = lower[half:, :half]
    for side, sign, corner in (b"L", 1.0, lower[:half, :half]), (b"R", -1.0, lower[half:, half:]):
        invert(corner)
        flags = side, b"U", b"N", b"N"
        blas.call("dtrmm", *flags, half, len(below), sign, corner, stride, below, stride)


def _substitute(lower: Array, rows: Array) -> None:
    """Replace each row ``r`` of a block of the same array by ``inv(lower) @ r``."""
    (count, width), stride, half = rows.shape, _stride(lower), _half(lower)
    if width <= _LEAF // 2:
        blas.call("dtrsm", b"L", b"U", b"T", b"N", width, count, 1.0, lower, stride, rows, stride)
        return
    _substitute(lower[:half, :half], rows[:, :half])
    blas.call(
        "dgemm", b"T", b"N", width - half, count, half,
        -1.0, lower[half:], stride, rows, stride, 1.0, rows[:, half:], stride,
    )  # fmt: skip
    _substitute(lower[half:, half:], rows[:, half:])


def _stride(matrix: Array) -> int:
    return max(matrix.strides[0] // matrix.itemsize, len(matrix), 1)


def _half(matrix: Array) -> int:
    """Return about half the order, in whole vector registers."""
    return (len(matrix) + 31) // 32 * 16
