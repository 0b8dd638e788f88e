"""The precision of a problem as a sparse matrix plus a term of low rank."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from pymc_lgs.precision.products import (
    Pairs,
    PanelProducts,
    Rounding,
    Side,
    Strip,
    panel_products,
    product_count,
    require_finite,
    symmetric,
    weigh_rows,
)
from pymc_lgs.problem.fixed import Block, LinearMap, Part, Problem, mixed, stacked_mixing
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory

# Shorter rows never fill enough of the precision to be worth keeping out of it.
_LONG_ROW = 100

# A pass for each pair of entries gains 2x on the benchmark's "nested factors, 1e6 rows". In longer
# rows a sparse product beats it.
_SHORT_ROW = 6


class SparseMatrix(NamedTuple):
    """A symmetric sparse matrix, with its well-filled columns kept apart as `strips`."""

    diagonal: Array
    pairs: Pairs
    strips: tuple[Strip, ...] = ()

    def all_pairs(self) -> Pairs:
        """Return every entry off the diagonal."""
        return Pairs.joined([self.pairs, *(strip.pairs() for strip in self.strips)])


@dataclass(frozen=True)
class LowRank:
    """The matrix ``rows.T @ inner @ rows``, for a few dense rows and a symmetric `inner`."""

    rows: Array
    inner: Array

    @classmethod
    def joined(cls, terms: list[Self]) -> Self:
        """Return the sum of several."""
        if len(terms) == 1:
            return terms[0]
        rows = np.vstack([term.rows for term in terms])
        return cls(rows, linalg.block_diag(*(term.inner for term in terms)))

    @cached_property
    def magnitude(self) -> Array:
        """The size of each entry on the diagonal."""
        return np.abs(np.einsum("ij,ij->j", self.rows, sparse.csr_array(self.inner) @ self.rows))


class SparsePrecision(NamedTuple):
    """The sum of `matrix` and `update`, with what decides the rounding error of `matrix`."""

    matrix: SparseMatrix
    update: LowRank | None
    rounding: Rounding


class SparseSum:
    """A symmetric sparse matrix under construction."""

    def __init__(self, size: int) -> None:
        self.diagonal = np.zeros(size)
        self.pieces: list[Pairs] = []
        self.strips: list[Strip] = []
        self.rounding = Rounding(np.zeros(size), np.zeros(size))

    def add_sparse_parts(self, sides: list[Side], weights: float | Array) -> PanelProducts | None:
        """Add the product of the sparse parts of a block's sides, and return its other products."""
        left, right = sides[0], sides[1] if len(sides) > 1 else None
        if left[1] is not None and sides[-1][1] is not None:
            self.add_product(left[1], weights, None if right is None else right[1])
        return panel_products(left, weights, right)

    def add_panel_products(self, products: PanelProducts) -> None:
        """Add the products that involve dense columns."""
        products.record(self.rounding)
        reached, compact = _compact(stacked_mixing(products.panels, len(self.diagonal)))
        require_memory(
            6 * len(reached) * (len(reached) + len(products.touched)),
            f"The precision of {len(reached):,} densely coupled latents",
            "Use fewer dense columns.",
        )
        self._add_dense(reached, reached, (symmetric(products.inner) @ compact).T @ compact / 2)
        self._add_dense(products.touched, reached, mixed(products.cross, compact)[1])

    def matrix(self) -> SparseMatrix:
        """Return the sum."""
        return SparseMatrix(self.diagonal, Pairs.joined(self.pieces), tuple(self.strips))

    def _add_dense(self, rows: Array, columns: Array, values: Array) -> None:
        """Add a dense submatrix and its transpose."""
        if 4 * np.count_nonzero(values) > len(self.diagonal) * len(columns):
            shared = np.isin(rows, columns)
            if 2 * shared.sum() < len(rows):
                apart = ~shared if shared.any() else slice(None)
                self.strips.append(Strip(rows[apart], columns, values[apart]))
                rows, values = rows[shared], values[shared]
        row, column, value = Strip(rows, columns, values).pairs()
        self._add_entries(row, column, 2 * value, 0.5)

    def add_product(
        self, left: sparse.csr_array, weights: float | Array, right: sparse.csr_array | None = None
    ) -> None:
        """Add the symmetric part of ``left.T @ (weights * right)``. `right` defaults to `left`."""
        counts = np.bincount(left.indices)
        self.rounding.terms[: len(counts)] += counts
        weighted, factor = weigh_rows(left, weights)
        if right is None and self._add_short_rows(left, weighted.data, factor):
            return
        other = left if right is None else right
        require_memory(
            4 * min(product_count(left, other), np.count_nonzero(counts) * other.shape[1]),
            f"The precision of {left.shape[1]:,} latents",
            "Let each observation depend on fewer of them.",
        )
        entries = (weighted.T.tocsr() @ other).tocoo()
        row, column, value = entries.row, entries.col, factor * entries.data
        if right is None:
            lower = row >= column
            self._add_entries(row[lower], column[lower], value[lower], 1.0)
        else:
            self._add_entries(row, column, value, 0.5)

    def _add_short_rows(self, matrix: sparse.csr_array, weighted: Array, factor: float) -> bool:
        """Add rows whose lengths are 0, 1 or one short length, with no product, if these are so."""
        (rows, size), lengths = matrix.shape, np.diff(matrix.indptr)
        longest, tall = int(lengths.max(initial=0)), rows > 4 * size
        if longest > (_SHORT_ROW if tall else 2):
            return False
        places: list[slice] | Array = [slice(k, None, longest) for k in range(longest)]
        if longest > 1 and longest * rows != len(matrix.indices):
            if ((lengths > 1) & (lengths < longest)).any():
                return False
            places = matrix.indptr[:-1][lengths == longest] + np.arange(longest)[:, None]
        for one, other in combinations(places, 2):
            value = weighted[one] * matrix.data[other]
            pairs = Pairs(matrix.indices[one], matrix.indices[other], value)
            # Far more rows than latents repeat their pairs.
            row, column, value = _merged(*pairs, size) if tall else pairs
            self._add_entries(row, column, 2 * factor * value, 0.5)
        self._add_diagonal(matrix.indices, weighted * matrix.data, factor)
        return True

    def _add_entries(self, row: Array, column: Array, value: Array, share: float) -> None:
        if (on := row == column).any():
            self._add_diagonal(row[on], value[on], 1.0)
            row, column, value = row[~on], column[~on], value[~on]
        self.pieces.append(Pairs(row, column, share * value))

    def _add_diagonal(self, index: Array, value: Array, factor: float) -> None:
        sums = np.bincount(index, value).astype(float, copy=False)
        sums *= factor
        self.diagonal[: len(sums)] += sums
        self.rounding.magnitude[: len(sums)] += np.abs(sums, out=sums)


def is_dense(problem: Problem) -> bool:
    """Say whether one block's dense parts fill much of the precision, at a high rank."""
    for block in problem.blocks:
        for side in filter(None, (block.residual, block.partner)):
            panels = [part for part in side.matrix.parts if isinstance(part.values, np.ndarray)]
            rank = min(side.matrix.shape[0], sum(values.shape[1] for values, _ in panels))
            if 3 * rank > problem.size:
                return True
    return False


def sparse_precision(problem: Problem) -> SparsePrecision:
    """Multiply out the blocks of a problem, keeping out the few rows that would make it dense."""
    total, updates = SparseSum(problem.size), []
    for block in problem.blocks:
        if block.residual.matrix.shape[0]:
            updates += _add_block(total, block)
    matrix, update = total.matrix(), None
    require_finite(matrix.diagonal, matrix.pairs.value, *(strip.values for strip in matrix.strips))
    if updates:
        update = LowRank.joined(updates)
        require_finite(update.rows, update.inner)
    return SparsePrecision(matrix, update, total.rounding)


def _add_block(total: SparseSum, block: Block) -> list[LowRank]:
    """Add a block's sparse share to `total`, and return the rest."""
    matrices = [side.matrix for side in (block.residual, block.partner) if side is not None]
    sides, weights = [matrix.split() for matrix in matrices], block.weights
    (count, size), updates = matrices[0].shape, []
    if (long := _long_rows(sides, count, size)) is not None:
        each = np.broadcast_to(weights, count)
        updates.append(_as_update([matrix.rows(long) for matrix in matrices], each[long]))
        if isinstance(long, slice):
            return updates
        rest = np.setdiff1d(np.arange(count), long)
        sides = [_without_blanks(matrix.rows(rest).split()) for matrix in matrices]
        weights = each[rest] if np.ndim(weights) else weights
    if (products := total.add_sparse_parts(sides, weights)) is not None:
        products, mixtures = _without_mixtures(products, size)
        total.add_panel_products(products)
        updates += mixtures
    return updates


def _filled_rows(values: Array) -> Array:
    filled = values[:, 0] != 0
    filled[~filled] = values[~filled].any(axis=1)
    return filled


def _without_blanks(side: Side) -> Side:
    return [part for part in side[0] if part.values.any()], side[1]


def _is_low_rank(rank: int, size: int, filled: float) -> bool:
    """Say whether `rank` dense rows take clearly less room than the entries that they fill."""
    return 3 * rank * size < filled


def _long_rows(sides: list[Side], count: int, size: int) -> slice | Array | None:
    """Return the rows of a block that are better kept as an update of low rank, if any."""
    panels = [values for parts, _ in sides for values, _ in parts]
    width = sum(values.shape[1] for values in panels)
    if width > _LONG_ROW and _is_low_rank(count, size, min(width, size) ** 2):
        # Small terms share a block, so a prior's row may stand among the rows of wide data.
        in_use = np.any([_filled_rows(values) for values in panels], axis=0)
        for _, matrix in sides:
            in_use |= matrix is not None and np.diff(matrix.indptr) > 1
        return slice(None) if in_use.all() or not in_use.any() else np.flatnonzero(in_use)
    scattered = [matrix for _, matrix in sides if matrix is not None]
    long = _long_sparse_rows(scattered, size) if scattered else None
    return slice(None) if long is not None and len(long) == count else long


def _long_sparse_rows(matrices: list[sparse.csr_array], size: int) -> Array | None:
    lengths = [np.diff(matrix.indptr) for matrix in matrices]
    long = np.flatnonzero((lengths[0] > _LONG_ROW) & (lengths[-1] > _LONG_ROW))
    if not len(long):
        return None
    reached = np.count_nonzero(np.bincount(matrices[0][long].indices))
    filled = min(lengths[0][long].astype(float) @ lengths[-1][long], float(reached) ** 2)
    return long if _is_low_rank(len(long), size, filled) else None


def _as_update(matrices: list[LinearMap], weights: Array) -> LowRank:
    _require_update_memory(*matrices[0].shape)
    rows = [matrix.toarray() for matrix in matrices]
    if len(rows) == 1:
        return LowRank(rows[0], np.diag(weights).astype(float))
    return LowRank(np.vstack(rows), np.kron([[0, 0.5], [0.5, 0]], np.diag(weights)))


def _require_update_memory(rank: int, size: int) -> None:
    require_memory(
        8 * rank * size,
        f"A set of {rank:,} dense rows over {size:,} latents",
        "Let fewer terms depend on many latents at once.",
    )


def _without_mixtures(products: PanelProducts, size: int) -> tuple[PanelProducts, list[LowRank]]:
    """Take out, as an update of low rank, the dense columns that mix many latents together."""
    mixing = stacked_mixing(products.panels, size)
    if (long := _long_sparse_rows([mixing], size)) is None:
        return products, []
    # With M the long rows of the mixing and C their products with all else, the term is
    # M.T @ inner @ M + M.T @ C + C.T @ M.
    _require_update_memory(2 * len(long), size)
    inner, touched, cross = symmetric(products.inner), products.touched, products.cross
    rest = np.setdiff1d(np.arange(len(inner)), long)
    opposite = inner[np.ix_(long, rest)] @ mixing[rest]
    opposite[:, touched] += cross[:, long].T
    identity = np.eye(len(long))
    coupling = np.block([[inner[np.ix_(long, long)], identity], [identity, 0 * identity]])
    update = LowRank(np.vstack([mixing[long].toarray(), opposite]), coupling)
    # Only the shape of the values matters from here on.
    panel = Part(np.broadcast_to(0.0, (len(products.panels[0].values), len(rest))), mixing[rest])
    lower = products.inner[np.ix_(rest, rest)]
    return PanelProducts([panel], lower, touched, cross[:, rest]), [update]


def _compact(mixing: sparse.csr_array) -> tuple[Array, sparse.csr_array]:
    """Return the columns in use, and the matrix without the others."""
    reached, places = np.unique(mixing.indices, return_inverse=True)
    shape = (mixing.shape[0], len(reached))
    return reached, sparse.csr_array((mixing.data, places, mixing.indptr), shape)


def _merged(first: Array, second: Array, value: Array, size: int) -> Pairs:
    """Add up repeated pairs, without sorting if the factors are nested or have few levels."""
    for fine, coarse in (first, second), (second, first):
        parent = np.zeros(size, coarse.dtype)
        parent[fine] = coarse
        if all((parent[fine[:end]] == coarse[:end]).all() for end in (1000, None)):
            sums = np.bincount(fine, value)
            row = np.flatnonzero(sums)
            return Pairs(row, parent[row], sums[row])
    top, left = int(first.min()), int(second.min())
    width = int(second.max()) + 1 - left
    if (int(first.max()) + 1 - top) * width <= 2 * len(value):
        sums = np.bincount((first - top) * np.intp(width) + (second - left), value)
        row, column = np.divmod(used := np.flatnonzero(sums), width)
        return Pairs(row + top, column + left, sums[used])
    entries = sparse.csr_array((value, (first, second)), (size, size)).tocoo()
    return Pairs(entries.row, entries.col, entries.data)
