"""Products of coefficients, held as the columns of a table of coefficient numbers.

Coefficient 0 is 1, so it pads the products that have fewer factors than the table has rows.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pymc_lgs.arrays import Array


def joined(tables: Sequence[Array]) -> Array:
    """Put tables side by side, written so that equal products have equal columns."""
    depth = max(len(table) for table in tables)
    result = np.zeros((depth, sum(table.shape[1] for table in tables)), np.intp)
    start = 0
    for table in tables:
        result[: len(table), start : start + table.shape[1]] = table
        start += table.shape[1]
    # A sorting network: np.sort is slow on many short columns.
    for end in range(depth - 1, 0, -1):
        for upper, lower in pairwise(result[: end + 1]):
            upper[:], lower[:] = np.maximum(upper, lower), np.minimum(upper, lower)
    return result[: max(result.any(axis=1).sum(), 1)]


def evaluate(table: Array, coefficients: Array) -> Array:
    """Return each product, given `coefficients` along the first axis."""
    values = coefficients.take(table[0], axis=0)
    for factor in table[1:]:
        values *= coefficients.take(factor, axis=0)
    return values


def pull_back(table: Array, coefficients: Array, adjoint: Array) -> Array:
    """Return the gradient of ``adjoint @ evaluate(table, coefficients)``."""
    factors = list(coefficients[table])
    gradient = np.zeros(len(coefficients))
    for position, ids in enumerate(table):
        others = adjoint
        for factor in factors[:position] + factors[position + 1 :]:
            others = others * factor
        gradient += np.bincount(ids, others, len(gradient))
    return gradient
