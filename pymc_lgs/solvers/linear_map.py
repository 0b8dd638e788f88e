"""A matrix kept as a sum of products, so that a user's dense data is never copied."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array


class Part(NamedTuple):
    """The product ``values @ mixing``.

    `values` is a dense array, held by reference in any memory order, or a CSR array. `mixing` is a
    CSR array that sends its columns to the latents; None stands for the identity.
    """

    values: Any
    mixing: sparse.csr_array | None = None


@dataclass(frozen=True)
class LinearMap:
    """The matrix ``sum(part.values @ part.mixing for part in parts)``."""

    shape: tuple[int, int]
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """Wrap one dense or sparse matrix."""
        values = sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix
        return cls(matrix.shape, (Part(values),))

    @classmethod
    def identity(cls, size: int) -> Self:
        """Return the map that leaves a vector as it is."""
        return cls.of(sparse.eye_array(size, format="csr"))

    def __matmul__(self, columns: Array) -> Array:
        """Multiply a vector or the columns of a matrix."""
        products = (
            values @ (columns if mixing is None else mixing @ columns)
            for values, mixing in self.parts
        )
        return _total(products, (self.shape[0], *columns.shape[1:]))

    def transposed_times(self, columns: Array) -> Array:
        """Multiply a vector or the columns of a matrix by the transpose."""
        products = (
            values.T @ columns if mixing is None else mixing.T @ (values.T @ columns)
            for values, mixing in self.parts
        )
        return _total(products, (self.shape[1], *columns.shape[1:]))

    def rows(self, which: slice | Array) -> "LinearMap":
        """Return some of the rows. A slice of dense values is a view."""
        count = len(range(self.shape[0])[which]) if isinstance(which, slice) else len(which)
        parts = tuple(Part(values[which], mixing) for values, mixing in self.parts)
        return LinearMap((count, self.shape[1]), parts)

    def toarray(self) -> Array:
        """Return the matrix as a new dense array."""
        total = np.zeros(self.shape)
        for values, mixing in self.parts:
            product = values if mixing is None else values @ mixing
            total += product.toarray() if sparse.issparse(product) else product
        return total

    def tocsr(self) -> sparse.csr_array:
        """Return the matrix as a sparse array."""
        total = sparse.csr_array(self.shape)
        for values, mixing in self.parts:
            product = sparse.csr_array(values)
            total = total + (product if mixing is None else product @ mixing)
        return total


def _total(products: Any, shape: tuple[int, ...]) -> Array:
    total = next(products, None)
    if total is None:
        return np.zeros(shape)
    for product in products:
        total += product
    return total
