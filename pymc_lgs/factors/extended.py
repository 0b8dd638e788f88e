"""Sparse Cholesky in double-double arithmetic, for problems that float64 cannot resolve."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.errors import TooLargeError
from pymc_lgs.factors.base import LONGEST_ROW, Factor
from pymc_lgs.factors.double_double import (
    Pair,
    add,
    divide,
    exact_product,
    exact_sum,
    multiply,
    subtract_product,
)
from pymc_lgs.factors.supernodal.structure import Structure, column_span, find_row, place
from pymc_lgs.precision.products import product_count
from pymc_lgs.problem.fixed import LinearMap, Problem
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import slices
from pymc_lgs.runtime.jit import Kernel, helper
from pymc_lgs.runtime.memory import require_memory

_STEPS = 20  # in one product and sum of pairs
_MOST_FLOPS = 1e11  # several minutes
_INSTEAD = "Centre the covariates, use more informative priors, or remove a redundant term."

ROUNDING = 2.0**-104
"""The relative error of one operation on pairs."""


class PositionedRows(NamedTuple):
    """A CSR matrix without repeated entries, whose columns are positions in the order."""

    starts: Array
    positions: Array
    values: Array


class ExtendedFactor(Factor):
    """``L @ diag(pivots) @ L.T``, with the precision formed and factorised in pairs of floats.

    A pivot that is not positive is replaced by one of the size of its rounding error. That gives
    a huge variance to just those latents that the problem does not identify. `magnitude` is the
    precision's diagonal as it would be if no terms cancelled.
    """

    method = "double-double Cholesky"

    def __init__(self, problem: Problem) -> None:
        self.size = problem.size
        blocks = [
            (_csr(residual.matrix), weights, None if partner is None else _csr(partner.matrix))
            for residual, weights, partner in problem.blocks
        ]
        self._structure = structure = Structure.of(self.size, *_pattern(blocks, self.size))
        _require_time(structure.flops, self.size)
        _require_memory(7 * structure.entries, self.size)
        sums, magnitude = np.zeros((structure.entries, 3)), np.zeros(self.size)
        for left, weights, right in blocks:
            other = left if right is None else right
            each = np.array(np.broadcast_to(weights, left.shape[:1]), float)
            block = self._positioned(left), each, self._positioned(other), right is None
            steps = _STEPS * product_count(left, other)
            accumulate(structure, sums, magnitude, *block, steps=steps)
        magnitude[magnitude == 0] = 1
        self.magnitude = magnitude[structure.rank]
        self._lower = factorise(structure, sums, magnitude, steps=_STEPS * structure.flops)
        pivots = structure.placed(self._lower[structure.diagonal_places(), 0])
        self.log_determinant = float(np.log(pivots).sum())

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        return self._substitute(columns, forward=False, backward=True)[self._structure.rank]

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._substitute(self._structure.placed(columns), forward=True, backward=False)

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        placed = self._structure.placed(columns)
        return self._substitute(placed, forward=True, backward=True)[self._structure.rank]

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the factor's pattern."""
        places = self._structure.places(row, column)
        return np.where(places < 0, np.nan, self._inverse[places, 0])

    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""
        return self._covariance_from_roots(rows)

    def variances(self, rows: LinearMap) -> Array:
        """Return the variance of each element of ``rows @ z``."""
        variances = np.empty(rows.shape[0])
        width = sum(values.shape[1] for values, _ in rows.split()[0])
        longest = max(LONGEST_ROW, int(self._structure.entries**0.5))
        for chunk in slices(len(variances), width + 1, fewest=256):
            matrix = _csr(rows.rows(chunk))
            arguments = self._structure, self._inverse, self._positioned(matrix), longest
            steps = _STEPS * product_count(matrix, matrix)
            variances[chunk] = quadratic_forms(*arguments, steps=steps)
        if len(unknown := np.flatnonzero(np.isnan(variances))):
            variances[unknown] = self._variances_from_roots(rows, unknown)
        return variances

    @cached_property
    def _inverse(self) -> Array:
        return invert(self._structure, self._lower, steps=_STEPS * self._structure.flops)

    def _positioned(self, matrix: sparse.csr_array) -> PositionedRows:
        starts, positions = matrix.indptr.astype(np.intp), self._structure.rank[matrix.indices]
        return PositionedRows(starts, positions, matrix.data)

    def _substitute(self, columns: Array, forward: bool, backward: bool) -> Array:
        vectors = np.array(np.atleast_2d(columns.T), float, order="C")
        steps = 2 * _STEPS * self._structure.entries * len(vectors)
        substitute(self._structure, self._lower, vectors, forward, backward, steps=steps)
        return vectors.T.reshape(columns.shape)


def _require_memory(floats: float, size: int) -> None:
    require_memory(floats, f"Extended precision for {size:,} latents", _INSTEAD)


def _require_time(flops: float, size: int) -> None:
    if flops > _MOST_FLOPS:
        raise TooLargeError(f"Extended precision for {size:,} latents takes too long. {_INSTEAD}")


def _csr(matrix: LinearMap) -> sparse.csr_array:
    dense = sum(values.size for values, _ in matrix.split()[0])
    _require_memory(6 * dense, matrix.shape[1])
    return matrix.tocsr()


def _pattern(
    blocks: list[tuple[sparse.csr_array, float | Array, sparse.csr_array | None]], size: int
) -> tuple[Array, Array]:
    """Return the rows and columns at which the precision can be nonzero."""
    pattern = sparse.csr_array((size, size), dtype=bool)
    for left, _, right in blocks:
        other = left if right is None else right
        products = product_count(left, other)
        longest = np.minimum(np.diff(left.indptr), np.diff(other.indptr)).max(initial=0)
        _require_time(float(longest) ** 3 / 3, size)
        _require_memory(4 * min(products, size**2), size)
        if size**2 <= min(products, 2**16):
            return np.tril_indices(size)
        pattern = pattern + left.astype(bool).T @ other.astype(bool)
    return pattern.nonzero()


@helper
def _get(values: Array, index: int) -> Pair:
    return values[index, 0], values[index, 1]


@helper
def _put(values: Array, index: int, pair: Pair) -> None:
    values[index, 0], values[index, 1] = pair


@Kernel
def accumulate(
    structure: Structure,
    sums: Array,
    magnitude: Array,
    left: PositionedRows,
    weights: Array,
    right: PositionedRows,
    square: bool,
) -> None:
    """Add a block to the precision, in three floats so that long sums lose nothing."""
    for row in range(len(weights)):
        for a in range(left.starts[row], left.starts[row + 1]):
            i, weighted = left.positions[a], exact_product(weights[row], left.values[a])
            for b in range(a if square else right.starts[row], right.starts[row + 1]):
                j = right.positions[b]
                share = 1.0 if square or i == j else 0.5
                high, low = multiply(weighted, (share * right.values[b], 0.0))
                index = place(structure, i, j)
                sums[index, 0], carried = exact_sum(sums[index, 0], high)
                middle, lost = exact_sum(sums[index, 1], carried)
                sums[index, 1], also_lost = exact_sum(middle, low)
                sums[index, 2] += lost + also_lost
                if i == j:
                    magnitude[i] += abs(high)


@Kernel
def factorise(structure: Structure, sums: Array, magnitude: Array) -> Array:
    """Return the unit triangle of the accumulated precision, with the pivots on its diagonal."""
    rows, lower = structure.rows, np.empty((len(sums), 2))
    for index in range(len(sums)):
        _put(lower, index, add(exact_sum(sums[index, 0], sums[index, 1]), (sums[index, 2], 0.0)))
    for j in range(len(magnitude)):
        low, high, shift = column_span(structure, j)
        pivot = _get(lower, low + shift)
        if not pivot[0] > ROUNDING * magnitude[j]:
            lower[low + shift : high + shift] = 0.0
            lower[low + shift, 0] = ROUNDING * magnitude[j]
            continue
        for a in range(low + 1, high):
            if lower[a + shift, 0] == 0:
                continue
            multiplier = divide(_get(lower, a + shift), pivot)
            index, end, there = column_span(structure, rows[a])
            for b in range(a, high):
                if rows[index] != rows[b]:
                    index = find_row(rows, index, end, rows[b])
                entry, below = _get(lower, index + there), _get(lower, b + shift)
                _put(lower, index + there, subtract_product(entry, multiplier, below))
                index += 1
            _put(lower, a + shift, multiplier)
    return lower


@Kernel
def invert(structure: Structure, lower: Array) -> Array:
    """Return the covariance on the factor's pattern (Takahashi's recurrence)."""
    rows, inverse = structure.rows, np.zeros_like(lower)
    for j in range(len(structure.rank) - 1, -1, -1):
        low, high, shift = column_span(structure, j)
        variance = divide((1.0, 0.0), _get(lower, low + shift))
        for a in range(low + 1, high):
            multiplier = _get(lower, a + shift)
            index, end, there = column_span(structure, rows[a])
            own = _get(inverse, index + there)
            total = subtract_product(_get(inverse, a + shift), multiplier, own)
            for b in range(a + 1, high):
                index += 1
                if rows[index] != rows[b]:
                    index = find_row(rows, index, end, rows[b])
                shared, entry = _get(inverse, index + there), _get(inverse, b + shift)
                total = subtract_product(total, _get(lower, b + shift), shared)
                _put(inverse, b + shift, subtract_product(entry, multiplier, shared))
            _put(inverse, a + shift, total)
            variance = subtract_product(variance, multiplier, total)
        _put(inverse, low + shift, variance)
    return inverse


@Kernel
def substitute(
    structure: Structure, lower: Array, vectors: Array, forward: bool, backward: bool
) -> None:
    """Whiten each row of `vectors` in place if `forward`, then colour it if `backward`."""
    rows, size = structure.rows, vectors.shape[1]
    work = np.empty((size, 2))
    for vector in vectors:
        for j in range(size):
            _put(work, j, (vector[j], 0.0))
        for j in range(size):
            low, high, shift = column_span(structure, j)
            solved, pivot = _get(work, j), _get(lower, low + shift)
            if forward and solved[0] != 0:
                for b in range(low + 1, high):
                    entry = _get(work, rows[b])
                    _put(work, rows[b], subtract_product(entry, _get(lower, b + shift), solved))
            _put(work, j, divide(solved, pivot if forward and backward else (pivot[0] ** 0.5, 0.0)))
        for j in range(size - 1, -1, -1):
            total = _get(work, j)
            if backward:
                low, high, shift = column_span(structure, j)
                for b in range(low + 1, high):
                    total = subtract_product(total, _get(lower, b + shift), _get(work, rows[b]))
                _put(work, j, total)
            vector[j] = total[0]


@Kernel
def quadratic_forms(
    structure: Structure, inverse: Array, matrix: PositionedRows, longest: int
) -> Array:
    """Return each row's variance, or NaN if it is too long, leaves the pattern or cancels."""
    variances = np.full(len(matrix.starts) - 1, np.nan)
    for row in range(len(variances)):
        start, end = matrix.starts[row], matrix.starts[row + 1]
        if end - start > longest:
            continue
        total, bound = (0.0, 0.0), 0.0
        for a in range(start, end):
            for b in range(a, end):
                index = place(structure, matrix.positions[a], matrix.positions[b])
                both = exact_product(matrix.values[a], (1.0 if a == b else 2.0) * matrix.values[b])
                term = multiply(both, _get(inverse, index))
                total = add(total, term)
                bound += abs(term[0]) if index >= 0 else np.inf
        if ROUNDING * bound <= 1e-8 * total[0]:
            variances[row] = total[0]
    return variances
