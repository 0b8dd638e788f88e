"""Arithmetic on unevaluated sums of two floats, which carry about 31 digits.

The scalar operations work alike on numbers, on arrays and inside kernels.
"""

from typing import Any

import numpy as np

from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import CACHED_FLOATS, row_slices
from pymc_lgs.runtime.jit import helper

type Pair = tuple[Any, Any]
"""A rounded value, and what the rounding left out."""

_TILE_FLOATS = CACHED_FLOATS // 4  # an exact product has several temporaries


@helper
def exact_sum(a: Any, b: Any) -> Pair:
    """Return the sum of two floats without error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@helper
def _halves(a: Any) -> Pair:
    scaled = 134217729.0 * a
    high = scaled - (scaled - a)
    return high, a - high


@helper
def exact_product(a: Any, b: Any) -> Pair:
    """Return the product of two floats without error (Dekker)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


@helper
def add(a: Pair, b: Pair) -> Pair:
    """Return ``a + b``."""
    total, error = exact_sum(a[0], b[0])
    return exact_sum(total, error + (a[1] + b[1]))


@helper
def multiply(a: Pair, b: Pair) -> Pair:
    """Return ``a * b``."""
    product, error = exact_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])


@helper
def subtract_product(total: Pair, a: Pair, b: Pair) -> Pair:
    """Return ``total - a * b``."""
    return add(total, multiply((-a[0], -a[1]), b))


@helper
def divide(a: Pair, b: Pair) -> Pair:
    """Return ``a / b``."""
    quotient = a[0] / b[0]
    return exact_sum(quotient, subtract_product(a, (quotient, 0.0), b)[0] / b[0])


def dot(a: Pair, b: Pair) -> Pair:
    """Return the inner product of two vectors."""
    return _sum_rows(multiply(a, b))


def times(matrix: LinearMap, vector: Pair, transpose: bool = False) -> Pair:
    """Multiply a vector by a matrix or by its transpose."""
    total = (np.zeros(matrix.shape[transpose]),) * 2
    for part in matrix.parts:
        product = vector
        for factor in part if transpose else reversed(part):
            if factor is not None:
                by_kind = _dense_times if isinstance(factor, np.ndarray) else _sparse_times
                product = by_kind(factor.T if transpose else factor, product)
        total = add(total, product)
    return total


def _leading(terms: Array, bound: Array) -> Array:
    """Round terms to a grid so coarse that any sum of them below `bound` is exact."""
    return (terms + 4 * bound) - 4 * bound


def _sum_rows(terms: Pair) -> Pair:
    high, low = terms
    leading = _leading(high, np.abs(high).sum(axis=-1, keepdims=True))
    return exact_sum(leading.sum(axis=-1), ((high - leading) + low).sum(axis=-1))


def _dense_times(matrix: Array, vector: Pair) -> Pair:
    high, low = np.zeros(len(matrix)), np.zeros(len(matrix))
    width = min(matrix.shape[1], max(256, _TILE_FLOATS // max(len(matrix), 1)))
    for columns in row_slices(matrix.shape[1], width):
        for rows in row_slices(len(matrix), _TILE_FLOATS // width):
            tile = matrix[rows, columns].astype(float, copy=False)
            product, error = exact_product(tile, vector[0][columns])
            sums = _sum_rows((product, error + tile * vector[1][columns]))
            high[rows], low[rows] = add((high[rows], low[rows]), sums)
    return high, low


def _sparse_times(matrix: Any, vector: Pair) -> Pair:
    entries, count = matrix.tocoo(), matrix.shape[0]
    row, column = entries.row.astype(np.intp), entries.col
    high, low = np.empty(len(row)), np.empty(len(row))
    for tile in row_slices(len(row), _TILE_FLOATS):
        gathered = vector[0][column[tile]], vector[1][column[tile]]
        high[tile], low[tile] = multiply((entries.data[tile].astype(float), 0.0), gathered)
    leading = _leading(high, np.bincount(row, np.abs(high), count)[row])
    rest = (high - leading) + low
    return exact_sum(np.bincount(row, leading, count), np.bincount(row, rest, count))
