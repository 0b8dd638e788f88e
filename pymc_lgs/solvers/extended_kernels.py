"""The loops of the double-double factor. Each value is a row of two floats."""

from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.double_double import (
    Pair,
    add,
    divide,
    exact_product,
    exact_sum,
    multiply,
    subtract_product,
)
from pymc_lgs.solvers.jit import Kernel, helper
from pymc_lgs.solvers.structure import Structure, column_span, find_row, place

ROUNDING = 2.0**-104
"""The relative error of one operation on pairs."""


class Rows(NamedTuple):
    """A CSR matrix without repeated entries, whose columns are positions in the order."""

    starts: Array
    positions: Array
    values: Array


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
    left: Rows,
    weights: Array,
    right: Rows,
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
def quadratic_forms(structure: Structure, inverse: Array, matrix: Rows, longest: int) -> Array:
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
