"""Square roots of matrices: of a covariance, and of a sum of squared rows."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.linalg import lapack

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas

_SLAB_ELEMENTS = 2**15


def pivoted_root(matrix: Array, rounding: float = 0.0) -> Array:
    """Return ``root`` with ``root @ root.T == matrix`` and as many columns as the rank.

    The matrix is taken to be positive semidefinite, and nothing is added to it. `rounding`
    is the error in its correlations, where that exceeds the precision of float64.
    """
    # The rank is judged on correlations, so that it does not depend on the units.
    scale = np.sqrt(matrix.diagonal().clip(0))
    divisor = np.where(scale > 0, scale, 1.0)
    tolerance = max(4 * len(matrix) * np.finfo(float).eps, rounding)
    correlation = matrix / divisor / divisor[:, None]
    upper, pivots, rank, _ = lapack.dpstrf(correlation.T, tol=tolerance, overwrite_a=True)
    root = np.empty((len(matrix), rank))
    root[pivots - 1] = upper[:rank].T * np.tri(len(matrix), rank)
    return root * scale[:, None]


def triangle(slabs: Iterable[Array], width: int) -> Array:
    """Return the triangular factor of a QR of stacked rows, reading one slab at a time.

    Triangles merge in the same way: the triangle of two triangles is that of all their rows.
    """
    upper = np.zeros((width, width), order="F")
    block = min(width, 8 + width // 16)
    reflectors, work, info = np.empty(block * width), np.empty(block * width), np.empty(1, int)
    with blas.threads_for(2 * _SLAB_ELEMENTS * width):
        for slab in filter(len, slabs):
            rows, count = np.array(slab, float, order="F"), len(slab)
            arrays = upper, width, rows, count, reflectors, block, work, info
            # Unlike SciPy's wrapper this releases the GIL, so Dask's threads run side by side.
            blas.call("dtpqrt", count, width, 0, block, *arrays)
    return upper


def slabs_of(rows: int, width: int) -> Iterator[slice]:
    """Cut rows into slabs that stay in the processor's cache."""
    height = max(_SLAB_ELEMENTS // width, 256)
    return (slice(start, start + height) for start in range(0, rows, height))
