"""One block's share of the precision, as products of its dense and sparse parts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from pymc_lgs.problem.fixed import Part
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import slices
from pymc_lgs.runtime.memory import require_memory

type Side = tuple[list[Part], sparse.csr_array | None]
"""A matrix as `LinearMap.split` returns it."""

WIDE = 512
"""From this many columns on, it pays to skip a triangle of zeros, such as a kernel root has."""

_WIDE_ROWS = 256


class Pairs(NamedTuple):
    """Off-diagonal entries of a symmetric matrix, each given in either triangle. Repeats add."""

    row: Array
    column: Array
    value: Array

    @classmethod
    def joined(cls, pieces: list[Self]) -> Self:
        """Return the sum of several."""
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return cls(np.empty(0, int), np.empty(0, int), np.empty(0))
        return cls(*(np.concatenate(arrays) for arrays in zip(*pieces)))


class Strip(NamedTuple):
    """A dense submatrix of a symmetric matrix, whose rows and columns share no latent."""

    rows: Array
    columns: Array
    values: Array

    def pairs(self) -> Pairs:
        """Return the entries that are not zero."""
        row, column = np.nonzero(self.values)
        return Pairs(self.rows[row], self.columns[column], self.values[row, column])


class Rounding(NamedTuple):
    """What decides the rounding error in each row of a precision matrix.

    Attributes
    ----------
    magnitude : ndarray
        The diagonal as it would be if no terms cancelled.
    terms : ndarray
        How many terms were added one after another.
    """

    magnitude: Array
    terms: Array


class PanelProducts(NamedTuple):
    """The matrix ``M.T @ inner @ M + cross @ M + (cross @ M).T``.

    M is the panels' mixings, one above the other. Only the lower triangle of `inner` is filled.
    `cross` is zero outside the rows `touched`, and holds only those.
    """

    panels: list[Part]
    inner: Array
    touched: Array
    cross: Array

    @property
    def segments(self) -> list[slice]:
        """The rows of M that belong to each panel."""
        ends = np.cumsum([values.shape[1] for values, _ in self.panels]).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends)]

    def record(self, rounding: Rounding) -> None:
        """Add the size of these products to `rounding`."""
        squares = np.abs(self.inner.diagonal())
        for (values, mixing), segment in zip(self.panels, self.segments):
            where, magnitude = np.arange(values.shape[1]), squares[segment]
            if mixing is not None:
                where = mixing.indices
                magnitude = np.repeat(magnitude, np.diff(mixing.indptr)) * mixing.data**2
            np.add.at(rounding.magnitude, where, magnitude)
            rounding.terms[where] += longest_sum(len(values))


def symmetric(lower: Array) -> Array:
    """Return the full matrix whose lower triangle is given, with zeros above it."""
    full = lower + lower.T
    np.fill_diagonal(full, lower.diagonal())
    return full


def panel_products(left: Side, weights: float | Array, right: Side | None) -> PanelProducts | None:
    """Return the products that involve a dense part, if any do. Without `right`, of a square."""
    if right is None:
        # The widest goes last, where the zeros of a triangle end each row.
        groups = [(sorted(left[0], key=lambda part: part.values.shape[1]), left[1])]
    else:
        groups, weights = [(left[0], right[1]), (right[0], left[1])], weights / 2
    panels = [part for parts, _ in groups for part in parts]
    if not panels:
        return None
    width = sum(values.shape[1] for values, _ in panels)
    require_memory(2 * width**2, f"The product of {width:,} dense columns", "Use fewer columns.")
    if right is None:
        inner = gram([values for values, _ in panels], weights)
    elif left[0] and right[0]:
        inner = gram([values for values, _ in panels], weights)
        own = sum(values.shape[1] for values, _ in left[0])
        inner[:own, :own] = inner[own:, own:] = 0
    else:
        inner = np.zeros((width, width))
    opposite = [(values, other) for parts, other in groups for values, _ in parts]
    return PanelProducts(panels, inner, *_cross_products(opposite, weights))


def _cross_products(
    opposite: list[tuple[Array, sparse.csr_array | None]], weights: float | Array
) -> tuple[Array, Array]:
    """Return ``other.T @ (weights * values)`` for each pair, side by side, on the rows in use."""
    others = {id(other): other for _, other in opposite if other is not None}
    width = sum(values.shape[1] for values, _ in opposite)
    if not others:
        return np.empty(0, int), np.empty((0, width))
    used = np.zeros(max(other.shape[1] for other in others.values()), bool)
    for other in others.values():
        used[other.indices] = True
    touched = np.flatnonzero(used)
    require_memory(
        2 * len(used) * width,
        f"The product of {width:,} dense columns with {len(used):,} latents",
        "Use fewer dense columns.",
    )
    columns = [
        np.zeros((len(touched), values.shape[1]))
        if other is None
        else _transposed_product(other, weights, values)[touched]
        for values, other in opposite
    ]
    return touched, np.hstack(columns)


def _transposed_product(matrix: sparse.csr_array, weights: float | Array, values: Array) -> Array:
    weighted, factor = weigh_rows(matrix, weights)
    transposed = weighted.T
    if values.flags.c_contiguous:
        return factor * (transposed @ values)
    # SciPy would copy the whole of `values` into C order.
    return factor * np.column_stack([transposed @ column for column in values.T])


def weigh_rows(matrix: sparse.csr_array, weights: float | Array) -> tuple[sparse.csr_array, float]:
    """Return the matrix with its row weights applied, and the factor left to apply after summing.

    Adding one rounded number many times builds up error, whereas counts are exact.
    """
    if not np.ndim(weights):
        return matrix, float(weights)
    data = matrix.data * np.repeat(weights, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape), 1.0


def product_count(left: sparse.csr_array, right: sparse.csr_array) -> float:
    """Return how many products ``left.T @ right`` takes."""
    return float(np.multiply(np.diff(left.indptr), np.diff(right.indptr), dtype=float).sum())


def require_finite(*numbers: float | Array) -> None:
    """Raise `FloatingPointError` if any of the numbers is infinite or NaN."""
    if not all(np.isfinite(array).all() for array in numbers):
        raise FloatingPointError("The problem holds a number that is not finite, or overflows.")


def row_chunks(panels: Sequence[Array], rows: int, columns: int) -> Sequence[slice | Array]:
    """Divide the rows for a pass that works on `columns` numbers in each.

    Rows of a wide panel that end near the same column are kept together, so that any selection
    of a triangular matrix's rows is as cheap as the triangle.
    """
    chunks = slices(rows, max(columns, 1), _WIDE_ROWS)
    widest = max(panels, key=lambda panel: panel.shape[1], default=None)
    if widest is None or widest.shape[1] < WIDE:
        return chunks
    sampled = widest[:, :: widest.shape[1] // 32] != 0
    ends = (sampled * np.arange(sampled.shape[1], dtype=np.int8)).max(axis=1)
    if (ends[1:] >= ends[:-1]).all():
        return chunks
    order = np.argsort(ends, kind="stable")
    return [order[chunk] for chunk in chunks]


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
    total, *others = blas.in_step(work, chunks, columns, least=16 if columns < WIDE // 2 else 2)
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
