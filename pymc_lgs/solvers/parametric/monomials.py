"""Products of coefficients, held as the columns of a table of coefficient numbers.

Coefficient 0 is 1, so it pads the products that have fewer factors than the table has rows.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.labels import distinct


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


class Products:
    """A table that is prepared for long batches. Coefficients run along the first axis."""

    def __init__(self, table: Array) -> None:
        example, label = distinct([np.append(0, table)])
        self._used, self._table = np.append(0, table)[example], label[1:].reshape(table.shape)

    def at(self, coefficients: Array) -> Array:
        """Return each product."""
        return evaluate(self._table, self._gathered(coefficients))

    def pull_back(self, coefficients: Array, weights: Array) -> Array:
        """Return the gradient of the sum of ``weights * at(coefficients)``."""
        sums, product, others = self._terms
        terms = evaluate(others, self._gathered(coefficients))
        terms *= weights.take(product, axis=0)
        gradient = np.zeros_like(coefficients)
        gradient[self._used] = sums @ terms
        return gradient

    def _gathered(self, coefficients: Array) -> Array:
        # `take` would copy all of a transposed array, each time.
        return np.ascontiguousarray(coefficients[self._used])

    @cached_property
    def _terms(self) -> tuple[sparse.csr_array, Array, Array]:
        """A term for each true factor: their sums by factor, their products and other factors."""
        position, product = np.nonzero(self._table)
        others, every = self._table[:, product], np.arange(len(product))
        places = (others[position, every], every)
        others[position, every] = 0
        sums = sparse.csr_array((np.ones(len(every)), places), (len(self._used), len(every)))
        return sums, product, joined([others])
