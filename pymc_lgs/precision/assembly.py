"""Turn coefficients into the numbers of a matrix, and derivatives back into coefficients."""

from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import Products
from pymc_lgs.precision.reduction import Terms
from pymc_lgs.runtime.arrays import EPSILON, Array

_DENSE_SPEEDUP = 6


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
        self._products, self._nodes = Products(terms.table), nodes
        width = terms.table.shape[1]
        self._values = _matrix(terms.value, slots, terms.monomial, (slot_count, width))
        diagonal = slots < nodes
        self._magnitudes = _matrix(
            terms.magnitude[diagonal], slots[diagonal], terms.monomial[diagonal], (nodes, width)
        )
        self.floats = max(slot_count, width)
        multiplications = self._values.size / (
            1 if sparse.issparse(self._values) else _DENSE_SPEEDUP
        )
        self.cost = 5e-10 * multiplications + 1e-9 * (slot_count + terms.table.size)

    def at(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the number in each slot, and each diagonal entry's size before cancellation."""
        products = self._products.at(coefficients)
        return self._values @ products, self._magnitudes @ np.abs(products)

    def gradient(self, coefficients: Array, moments: Array) -> Array:
        """Differentiate ``-x @ M @ x / 2``, given ``outer(x, x)`` at each slot."""
        return self._products.pull_back(coefficients, self._adjoint @ moments)

    @cached_property
    def _adjoint(self) -> Array | sparse.csr_array:
        shares = np.where(np.arange(self._values.shape[0]) < self._nodes, -0.5, -1.0)
        adjoint = self._values.T * shares
        return adjoint if isinstance(adjoint, np.ndarray) else adjoint.tocsr()


def rounding_error(magnitudes: Array, squares: Array) -> Array:
    """Estimate the error in a log normaliser from the second moments of ``x``.

    Rounding changes ``M[i, j]`` by about ``eps * sqrt(magnitudes[i] * magnitudes[j])``, and the
    normaliser by that times the expectation of ``x[i] * x[j]``.
    """
    return EPSILON * np.einsum("i...,i...->...", magnitudes, squares)


def _matrix(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int]
) -> Array | sparse.csr_array:
    if shape[1] > 8 and shape[0] * shape[1] > max(1000, _DENSE_SPEEDUP * len(values)):
        return sparse.csr_array((values, (rows, columns)), shape)
    return np.bincount(rows * shape[1] + columns, values, shape[0] * shape[1]).reshape(shape)
