"""Turn coefficients into the numbers of a matrix, and derivatives back into coefficients."""

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.accuracy import EPSILON
from pymc_lgs.solvers.parametric import monomials
from pymc_lgs.solvers.parametric.reduction import Terms


class Assembly:
    """The constant linear map from products of coefficients to the slots of a matrix ``M``.

    Coefficients run along the first axis of every argument, and the batch along the second.

    Parameters
    ----------
    terms : Terms
        The matrix.
    slots : ndarray
        The slot of each term. The diagonal comes first, in order.
    slot_count, nodes : int
        How many slots there are, and how many of them are on the diagonal.
    """

    def __init__(self, terms: Terms, slots: Array, slot_count: int, nodes: int) -> None:
        self._table, self._nodes = terms.table, nodes
        self._terms = (slots, terms.monomial, np.where(slots < nodes, -0.5, -1.0) * terms.value)
        width = terms.table.shape[1]
        self._values = _matrix(terms.value, slots, terms.monomial, (slot_count, width))
        diagonal = slots < nodes
        self._magnitudes = _matrix(
            terms.magnitude[diagonal], slots[diagonal], terms.monomial[diagonal], (nodes, width)
        )
        self.floats = max(slot_count, width)
        self.cost = 1e-9 * (len(slots) + 2 * terms.table.size)

    def at(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the number in each slot, and each diagonal entry's size before cancellation."""
        products = monomials.evaluate(self._table, coefficients)
        return self._values @ products, self._magnitudes @ np.abs(products)

    def gradient(self, coefficients: Array, moments: Array) -> Array:
        """Differentiate ``-x @ M @ x / 2`` at one point, given ``outer(x, x)`` at each slot."""
        slots, monomial, weights = self._terms
        adjoint = np.bincount(monomial, weights * moments[slots], self._table.shape[1])
        return monomials.pull_back(self._table, coefficients, adjoint)


def rounding_error(magnitudes: Array, squares: Array) -> Array:
    """Estimate the error in a log normaliser from the second moments of ``x``.

    Rounding changes ``M[i, j]`` by about ``eps * sqrt(magnitudes[i] * magnitudes[j])``, and the
    normaliser by that times the expectation of ``x[i] * x[j]``.
    """
    return EPSILON * np.einsum("i...,i...->...", magnitudes, squares)


def _matrix(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int]
) -> Array | sparse.csr_array:
    if shape[1] > 8 and shape[0] * shape[1] > 1000:
        return sparse.csr_array((values, (rows, columns)), shape)
    return np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1]).reshape(shape)
