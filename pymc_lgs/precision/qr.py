"""Reduce many rows to a few with the same Gram matrix, by QR, which loses no digits to squaring."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from pymc_lgs.precision.dense import normal_equations
from pymc_lgs.problem.fixed import AffineMap, Block, LinearMap, Problem
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array
from pymc_lgs.runtime.chunks import CACHED_FLOATS, slices

_QUICK_QR_FLOPS = 1e7
# A hundredth of the error that a solution may have, as those of many updates add up.
_GRAM_TOLERANCE = 1e-10


def triangle(slabs: Iterable[Array], width: int) -> Array:
    """Return the triangular factor of a QR of stacked rows, reading one slab at a time.

    Triangles merge in the same way: the triangle of two triangles is that of all their rows.
    """
    upper = np.zeros((width, width), order="F")
    block = min(width, 8 + width // 16)
    reflectors, work, info = np.empty(block * width), np.empty(block * width), np.empty(1, int)
    with blas.threads_for(max(CACHED_FLOATS * width, width**3)):
        for slab in filter(len, slabs):
            rows, count = np.array(slab, float, order="F"), len(slab)
            arrays = upper, width, rows, count, reflectors, block, work, info
            # Unlike SciPy's wrapper this releases the GIL, so Dask's threads run side by side.
            blas.call("dtpqrt", count, width, 0, block, *arrays)
    return upper


def slabs_of(rows: int, width: int) -> list[slice]:
    """Cut rows into slabs that stay in the cache, and are tall enough for blocked reflections."""
    return slices(rows, 2 * width, fewest=256)


def weighted_slabs(blocks: Iterable[Block]) -> Iterator[Array]:
    """Yield dense rows ``[matrix, offset]`` whose plain squares add up to those of some blocks."""
    for (matrix, offset), weights, _ in blocks:
        scales = np.broadcast_to(np.sqrt(weights), offset.shape)
        for rows in slabs_of(len(offset), matrix.shape[1] + 1):
            yield np.column_stack([matrix.rows(rows).toarray(), offset[rows]]) * scales[rows, None]


def folded(blocks: Iterable[Block], size: int) -> Block:
    """Return one square block with the same log density as many squares, up to a constant."""
    upper = triangle(weighted_slabs(map(_shortened, blocks)), size + 1)[:size]
    return Block(AffineMap(LinearMap.of(upper[:, :size]), upper[:, size]))


def _shortened(block: Block) -> Block:
    """Replace a tall block by its Gram matrix's root, if that is safe.

    It makes "builders: `update`, 200,000 x 50" 2.5 times as fast as QR does.
    """
    rows, size = block.residual.matrix.shape
    if rows < 4 * size or rows * size**2 < _QUICK_QR_FLOPS:
        return block
    try:
        gram, shift, _, rounding = normal_equations(Problem(size, (block,), list))
        lower = np.linalg.cholesky(gram)
    except (FloatingPointError, np.linalg.LinAlgError):
        return block
    inverse = lapack.dtrtri(lower, lower=True)[0]
    inflation = rounding.magnitude * (inverse**2).sum(axis=0)
    if not EPSILON * inflation @ np.maximum(rounding.terms / 10, 1) < _GRAM_TOLERANCE:
        return block
    return Block(AffineMap(LinearMap.of(lower.T), -inverse @ shift))


def reduced_rows(pieces: Sequence[sparse.csr_array]) -> sparse.csr_array:
    """Return few rows with the same Gram matrix, and no link between latents that it lacks.

    Rows that touch the same latents, such as those of one group, are reduced together.
    """
    rows = sparse.vstack(pieces, format="csr")
    count, width = rows.shape
    rows.sum_duplicates()
    common = np.bincount(rows.indices, minlength=width) > count // 4
    common[-1] = True  # where the offset stands
    shared, own = rows[:, common].toarray(), rows[:, ~common]
    shared_columns, own_columns = np.flatnonzero(common), np.flatnonzero(~common)
    lengths, pieces = np.diff(own.indptr), [rows[:0]]
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        stored = own.indptr[alike, None] + np.arange(length)
        values = np.hstack([own.data[stored], shared[alike]])
        for members, upper in triangles_by_pattern(own.indices[stored], values):
            columns = np.hstack(
                [
                    own_columns[own.indices[stored[members]]],
                    np.tile(shared_columns, (len(upper), 1)),
                ]
            )
            pointers = upper.shape[1] * np.arange(len(upper) + 1)
            pieces.append(
                sparse.csr_array((upper.ravel(), columns.ravel(), pointers), (len(upper), width))
            )
    reduced = sparse.vstack(pieces, format="csr")
    reduced.eliminate_zeros()
    if reduced.nnz > width**2:  # patterns that seldom repeat take more room than one triangle
        slabs = (reduced[slab].toarray() for slab in slabs_of(reduced.shape[0], width))
        return sparse.csr_array(triangle(slabs, width))
    return reduced


def triangles_by_pattern(patterns: Array, values: Array) -> Iterator[tuple[Array, Array]]:
    """Reduce each set of rows with equal patterns to a triangle with the same Gram matrix.

    Parameters
    ----------
    patterns : ndarray
        ``(rows, any)`` integers, equal for the rows of one set.
    values : ndarray
        ``(rows, width)``. A set of at most `width` rows is left as it is.

    Yields
    ------
    members : ndarray
        For each reduced row, the position of a given row of its set.
    reduced : ndarray
        ``(len(members), width)``.
    """
    order = np.lexsort(patterns.T) if patterns.size else np.arange(len(values))
    starts = np.flatnonzero(np.append(True, np.diff(patterns[order], axis=0).any(axis=1)))
    counts, width = np.diff(starts, append=len(order)), values.shape[1]
    short = order[np.repeat(counts <= width, counts)]
    yield short, values[short]
    # Sets of similar size are padded to the same size, and factorised in one call.
    sizes = np.where(counts > width, np.ceil(np.log2(counts)), -1)
    for size in np.unique(sizes[sizes >= 0]):
        first, count = starts[sizes == size, None], counts[sizes == size, None]
        steps = np.arange(count.max())
        stack = values[order[first + np.minimum(steps, count - 1)]] * (steps < count)[..., None]
        yield order[first].repeat(width), np.linalg.qr(stack, mode="r").reshape(-1, width)
