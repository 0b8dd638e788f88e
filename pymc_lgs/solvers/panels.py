"""Passes over the dense parts of a matrix, a cache-sized run of rows at a time."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.linear_map import row_slices

CACHED_FLOATS = 2**16
"""How many numbers one step of a pass works on."""

WIDE = 512
"""From this many columns on, it pays to skip a triangle of zeros."""

_WIDE_ROWS = 256
_RETAINED_FLOATS = 4_000_000


@cache
def retain_freed_memory() -> None:
    """Free one large block, untouched, after which glibc keeps smaller ones for reuse.

    Otherwise a pass's temporaries go back to the system and are paged in again, which can
    take three times as long as the arithmetic.
    """
    np.empty(_RETAINED_FLOATS)


def row_chunks(panels: Sequence[Array], rows: int, columns: int) -> Sequence[slice | Array]:
    """Divide the rows for a pass that works on `columns` numbers in each.

    Rows of a wide panel that end near the same column are kept together, so that any selection
    of a triangular matrix's rows is as cheap as the triangle.
    """
    chunks = row_slices(rows, max(CACHED_FLOATS // max(columns, 1), _WIDE_ROWS))
    widest = max(panels, key=lambda panel: panel.shape[1], default=None)
    if widest is None or widest.shape[1] < WIDE:
        return chunks
    sampled = widest[:, :: widest.shape[1] // 32] != 0
    ends = (sampled * np.arange(sampled.shape[1], dtype=np.int8)).max(axis=1)
    if (ends[1:] >= ends[:-1]).all():
        return chunks
    order = np.argsort(ends, kind="stable")
    return [order[chunk] for chunk in chunks]


def least_chunks(columns: int) -> int:
    """Return how many of the `row_chunks` are worth a thread."""
    return 16 if columns < WIDE // 2 else 2


def used_columns(chunk: Array) -> int:
    """Return how many leading columns of a wide chunk hold all its nonzeros."""
    if chunk.shape[1] < WIDE or chunk[:, -1].any():
        return chunk.shape[1]
    return int(np.flatnonzero((chunk != 0).any(axis=0)).max(initial=0)) + 1


def gram(panels: Sequence[Array], weights: float | Array) -> Array:
    """Return the lower triangle of ``V.T @ (weights * V)``, where V is the panels side by side."""
    if isinstance(weights, np.ndarray) and weights.ndim:
        total = _scaled_gram(panels, np.sqrt(np.maximum(weights, 0)))
        if (weights < 0).any():
            total -= _scaled_gram(panels, np.sqrt(np.maximum(-weights, 0)))
        return total
    # Sums of small integers are exact until they are scaled.
    total = _scaled_gram(panels, None)
    total *= weights
    return total


def longest_sum(rows: int) -> float:
    """Return how many terms `gram` adds one after another, at most."""
    return min(rows, _WIDE_ROWS + rows / _WIDE_ROWS)


def _scaled_gram(panels: Sequence[Array], scales: Array | None) -> Array:
    columns = sum(panel.shape[1] for panel in panels)
    chunks = row_chunks(panels, len(panels[0]), columns)
    work = partial(_gram_of_chunks, panels, scales)
    total, *others = blas.in_step(work, chunks, columns, least_chunks(columns))
    for other in others:
        total += other
    return total


def _gram_of_chunks(
    panels: Sequence[Array], scales: Array | None, chunks: Sequence[slice | Array]
) -> Array:
    columns = sum(panel.shape[1] for panel in panels)
    widest = max(panels, key=lambda panel: panel.shape[1])
    by_column = widest.shape[1] < 8 or abs(widest.strides[0]) < abs(widest.strides[1])
    height = len(widest[chunks[0]])
    buffer = np.empty((height, columns), order="F" if by_column else "C")
    transpose, stride = (b"T", height) if by_column else (b"N", columns)
    total = np.zeros((columns, columns))
    for chunk in chunks:
        pieces = [panel[chunk] for panel in panels]
        rows = np.concatenate(pieces, axis=1, out=buffer[: len(pieces[0])])
        if scales is not None:
            rows *= scales[chunk, None]
        used = used_columns(rows)
        blas.call("dsyrk", b"U", transpose, used, len(rows), 1.0, rows, stride, 1.0, total, columns)
    return total
