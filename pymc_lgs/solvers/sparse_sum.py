"""The sum of the products of sparse rows."""

from itertools import combinations

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers.products import Pairs, Rounding, Strip, product_count, weigh_rows

# A sparse product beats a pass for each pair of entries in longer rows.
_SHORT_ROW = 6


class SparseSum:
    """A symmetric sparse matrix under construction."""

    def __init__(self, size: int) -> None:
        self.diagonal = np.zeros(size)
        self.pieces: list[Pairs] = []
        self.strips: list[Strip] = []
        self.rounding = Rounding(np.zeros(size), np.zeros(size))

    def add_dense(self, rows: Array, columns: Array, values: Array) -> None:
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
