"""The precision of a parametric problem: one pattern, and its values at any coefficients."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import Monomials
from pymc_lgs.precision.gram import Gram, Terms, terms_of
from pymc_lgs.precision.reduction import direct_cost
from pymc_lgs.precision.rows import Rows
from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.parametric import ParametricBlock, forms_of
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, distinct, repeated


class Pattern:
    """Places in the lower triangle of a matrix over ``append(z, 1)``.

    The diagonal comes first, in order, and then the distinct others among those given, by rows.
    """

    def __init__(self, size: int, places: Sequence[tuple[Array, Array]]) -> None:
        row, column = map(np.concatenate, zip(*places))
        below, every = np.flatnonzero(row != column), np.arange(size + 1)
        below = below[distinct([row[below], column[below]])[0]]
        self.size = size
        self.row, self.column = np.append(every, row[below]), np.append(every, column[below])
        self._keys = np.append(row[below] * (size + 1) + column[below], (size + 1) ** 2)

    def __len__(self) -> int:
        return len(self.row)

    def equals(self, other: "Pattern") -> bool:
        """Say whether another has the same places."""
        return np.array_equal(self._keys, other._keys)

    def find(self, row: Array, column: Array) -> Array:
        """Return the numbers of some places, of either triangle, or -1 where they are absent."""
        keys = np.maximum(row, column) * (self.size + 1) + np.minimum(row, column)
        found = np.searchsorted(self._keys, keys)
        below = np.where(self._keys[found] == keys, found + self.size + 1, -1)
        return np.where(row == column, row, below)


class Values(NamedTuple):
    """A batch of matrices on a pattern."""

    entries: Array
    """The number at each place."""
    magnitudes: Array
    """The size of the numbers whose rounding each diagonal entry carries."""
    dense: Array | None
    """Whole matrices to add, with the batch first."""
    designs: list[list[Array]]
    """The sides of the blocks that `dense` comes from."""


class Precision:
    """The matrix ``M`` in a log density ``-x @ M @ x / 2``, where ``x = append(z, 1)``.

    Coefficients run along the first axis of every argument, and the batch along the second.

    Parameters
    ----------
    size : int
        The length of ``z``.
    terms : Terms
        The blocks that were summed over their rows, once.
    weighted : sequence of ParametricBlock
        Sums of squares whose rows each have a weight of their own, and are summed each time.
    direct : sequence of ParametricBlock
        Blocks whose dense matrices vary, as a kernel's root does, and are multiplied each time.
    covering : sequence of tuple
        More rows and columns for the pattern, at which moments will be read.

    Attributes
    ----------
    floats, cost : float
        The largest array, and roughly the seconds, for each member of a batch.
    """

    def __init__(
        self,
        size: int,
        terms: Terms,
        weighted: Sequence[ParametricBlock] = (),
        direct: Sequence[ParametricBlock] = (),
        covering: Sequence[tuple[Array, Array]] = (),
    ) -> None:
        self.size, self.terms, self.direct = size, terms, direct
        rows = [Rows(block.residual, size) for block in weighted]
        # With the whole last row in it, the pattern stays the same when the origin moves.
        border = np.full(size, size), np.arange(size)
        self.pattern = Pattern(
            size, [terms[:2], border, *(each.places for each in rows), *covering]
        )
        self._summed = _Assembly(terms, self.pattern)
        self.weighted = [_Weighted(*both, self.pattern) for both in zip(weighted, rows)]
        self._designs = [[DenseMap(form, size + 1) for form in forms_of(each)] for each in direct]
        parts: list[_Assembly | Rows] = [self._summed, *rows]
        dense_rows = sum(block.residual.rows for block in direct)
        self.floats = max(len(self.pattern), (size + 1) * dense_rows, *(p.floats for p in parts))
        self.cost = sum(part.cost for part in parts) + sum(direct_cost(b, size) for b in direct)

    def values(self, coefficients: Array, row_weights: Sequence[float | Array] = ()) -> Values:
        """Return the matrices. `row_weights` multiply the rows of the weighted blocks, in turn."""
        entries, magnitudes = self._summed.at(coefficients)
        for block, weights in zip(self.weighted, row_weights or [1.0] * len(self.weighted)):
            block.add(entries, magnitudes, coefficients, weights)
        dense, designs = None, []
        for own, forms in zip(self.direct, self._designs):
            designs.append([form.at(coefficients.T) for form in forms])
            weights = own.weights * coefficients[np.atleast_1d(own.coefficient)].T
            gram, sizes = _dense_gram(designs[-1], weights)
            magnitudes += sizes.T
            dense = gram if dense is None else dense + gram
        return Values(entries, magnitudes, dense, designs)

    def gradient(self, coefficients: Array, moments: Array) -> Array:
        """Differentiate ``-x @ M @ x / 2``, less direct blocks, given ``x x'`` at each place."""
        gradient = self._summed.gradient(coefficients, moments)
        for block in self.weighted:
            block.add_gradient(gradient, coefficients, moments)
        return gradient


class _Assembly:
    """The constant linear map from monomials to the places of a pattern."""

    def __init__(self, terms: Terms, pattern: Pattern) -> None:
        self.monomials, self._nodes = Monomials(terms.table), pattern.size + 1
        places, width = pattern.find(terms.row, terms.column), terms.table.shape[1]
        self.entries = _matrix(terms.value, places, terms.monomial, (len(pattern), width))
        on = places < self._nodes
        shape = (self._nodes, width)
        self.magnitudes = _matrix(terms.magnitude[on], places[on], terms.monomial[on], shape)
        self.floats = max(len(pattern), width)
        self.cost = costs.multiplying(self.entries)
        self.cost += costs.ELEMENT * (len(pattern) + terms.table.size)

    def at(self, coefficients: Array) -> tuple[Array, Array]:
        monomials = self.monomials.at(coefficients)
        return self.entries @ monomials, self.magnitudes @ np.abs(monomials)

    def gradient(self, coefficients: Array, moments: Array) -> Array:
        return self.monomials.pull_back(coefficients, self.adjoint @ moments)

    @cached_property
    def adjoint(self) -> Array | sparse.csr_array:
        shares = np.where(np.arange(self.entries.shape[0]) < self._nodes, -0.5, -1.0)
        adjoint = self.entries.T * shares
        return adjoint if isinstance(adjoint, np.ndarray) else adjoint.tocsr()


class _Weighted:
    """A block with a term for each pair of its `Rows`, which is multiplied by that pair's sum."""

    def __init__(self, block: ParametricBlock, rows: Rows, pattern: Pattern) -> None:
        self._rows, count = rows, block.residual.rows
        self._weights = np.reshape(block.weights, (-1, 1))
        self._ids = np.broadcast_to(block.coefficient, count)
        pairs, additions = np.arange(len(rows.left)), repeated(count, len(rows.columns.column))
        unit = Gram(rows.columns, 0, rows.left, rows.right, np.ones(len(pairs)), 0, additions)
        terms = terms_of([unit], pattern.size)
        self._monomials, self._monomial = Monomials(terms.table), terms.monomial
        self._assembly = _Assembly(terms._replace(monomial=pairs, table=pairs[None]), pattern)
        self._by_monomial = sparse.csr_array((unit.value, (terms.monomial, pairs)))
        self._by_id = sparse.csr_array((np.ones(count), (self._ids, np.arange(count))))

    def add(
        self, entries: Array, magnitudes: Array, coefficients: Array, weights: float | Array
    ) -> None:
        terms = self._rows.gram(self._weights * weights * coefficients[self._ids])
        terms *= self._monomials.at(coefficients)[self._monomial]
        entries += self._assembly.entries @ terms
        magnitudes += self._assembly.magnitudes @ np.abs(terms)

    def add_gradient(self, gradient: Array, coefficients: Array, moments: Array) -> None:
        slopes = self._assembly.adjoint @ moments
        sums = self._rows.gram(self._weights * coefficients[self._ids])
        gradient += self._monomials.pull_back(coefficients, self._by_monomial @ (slopes * sums))
        slopes *= self._monomials.at(coefficients)[self._monomial]
        by_row = self._weights * self._rows.gram_transposed(slopes)
        gradient[: self._by_id.shape[0]] += self._by_id @ by_row


def _matrix(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int]
) -> Array | sparse.csr_array:
    if shape[1] > 8 and shape[0] * shape[1] > max(1000, costs.DENSE_SPEEDUP * len(values)):
        return sparse.csr_array((values, (rows, columns)), shape)
    sums = np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1])
    return sums.astype(float, copy=False).reshape(shape)


def _dense_gram(matrices: list[Array], weights: Array) -> tuple[Array, Array]:
    """Return each ``M`` of a block, and its diagonal's size before cancellation."""
    left, right = matrices[0], matrices[-1]
    if right is left and (weights >= 0).all():
        # NumPy halves the work when it sees a matrix times its own transpose.
        root = left if (weights == 1).all() else left * np.sqrt(weights)[:, :, None]
        gram = root.mT @ root
        return gram, np.einsum("bii->bi", gram)
    weighted = left * (weights[:, :, None] / 2)
    half = weighted.mT @ right
    return half + half.mT, 2 * np.abs(weighted * right).sum(axis=1)
