"""The triangular root of a sum of squared rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array

_SLAB_ELEMENTS = 2**15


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
