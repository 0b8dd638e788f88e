"""Lower triangles in C order, which BLAS sees as upper ones.

OpenBLAS substitutes at half the speed at which it multiplies, so large triangles are halved until
nearly all the work is in products. The functions work in place, on any block of a larger array.
"""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.linear_map import row_slices

_WHOLE = 1024  # LAPACK factorises up to this order in one call
_PANEL = 256
_LEAF = 128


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
