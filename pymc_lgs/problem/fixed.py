"""A log density of degree two with fixed numbers, which holds the dense data by reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import slices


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
        if isinstance(which, slice) and count == self.shape[0] and which.step is None:
            return self
        parts = tuple(Part(values[which], mixing) for values, mixing in self.parts)
        return LinearMap((count, self.shape[1]), parts)

    def columns(self, which: Array) -> "LinearMap":
        """Return some of the columns, without the parts that do not reach them."""
        parts = []
        for values, mixing in self.parts:
            if mixing is None and sparse.issparse(values):
                parts += [Part(chosen)] if (chosen := values[:, which]).nnz else []
                continue
            chosen = stacked_mixing([Part(values, mixing)], self.shape[1])[:, which]
            parts += [Part(values, chosen)] if chosen.nnz else []
        return LinearMap((self.shape[0], len(which)), tuple(parts))

    def absolute(self) -> "LinearMap":
        """Return the map that adds up the sizes of this one's terms."""
        parts = (Part(abs(values), m if m is None else abs(m)) for values, m in self.parts)
        return LinearMap(self.shape, tuple(parts))

    def toarray(self) -> Array:
        """Return the matrix as a new dense array."""
        panels, scattered = self.split()
        total = np.zeros(self.shape) if scattered is None else scattered.toarray(order="C")
        for values, mixing in panels:
            # Scaled in pieces, a large panel is not copied whole.
            for rows in slices(len(values), values.shape[1] / 4):
                columns, product = mixed(values[rows], mixing)
                total[rows, columns] += product
        return total

    def tocsr(self) -> sparse.csr_array:
        """Return the matrix as a sparse array."""
        total = sparse.csr_array(self.shape)
        for values, mixing in self.parts:
            product = sparse.csr_array(values)
            total = total + (product if mixing is None else product @ mixing)
        return total

    def split(self) -> tuple[list[Part], sparse.csr_array | None]:
        """Return the dense parts, and the sum of the sparse ones if there are any."""
        panels, scattered = [], None
        for part in self.parts:
            values, mixing = part
            if not isinstance(values, np.ndarray):
                product = values if mixing is None else values @ mixing
                product = product.tocsr().astype(float, copy=False)
                scattered = product if scattered is None else scattered + product
            elif values.shape[1]:
                panels.append(part)
        return panels, scattered


def mixed(values: Array, mixing: sparse.csr_array | None) -> tuple[slice, Array]:
    """Return a run of columns outside which ``values @ mixing`` is zero, and the product there.

    The product may be `values` itself.
    """
    if mixing is None:
        return slice(0, values.shape[1]), values
    if (run := consecutive_columns(mixing)) is None:
        return slice(0, mixing.shape[1]), values @ mixing
    return run, values if (mixing.data == 1).all() else values * mixing.data


def consecutive_columns(mixing: sparse.csr_array) -> slice | None:
    """Return the latents that a mixing reaches, if it only scales its rows and shifts them."""
    count = mixing.shape[0]
    if not count or len(mixing.indices) != count:
        return None
    start, steps = int(mixing.indices[0]), np.arange(count)
    if (mixing.indptr[:-1] != steps).any() or (mixing.indices != start + steps).any():
        return None
    return slice(start, start + count)


def stacked_mixing(panels: list[Part], size: int) -> sparse.csr_array:
    """Return the mixing of dense parts whose values stand side by side."""
    mixings = [sparse.eye_array(size, format="csr") if m is None else m for _, m in panels]
    return mixings[0] if len(mixings) == 1 else sparse.vstack(mixings, format="csr")


def _total(products: Any, shape: tuple[int, ...]) -> Array:
    total = next(products, None)
    if total is None:
        return np.zeros(shape)
    for product in products:
        total = total + product
    return total


class AffineMap(NamedTuple):
    """The vector ``matrix @ z + offset``."""

    matrix: LinearMap
    offset: Array

    def __call__(self, z: Array) -> Array:
        """Evaluate at one point."""
        return self.matrix @ z + self.offset


class Block(NamedTuple):
    """The log density ``-sum(weights * residual(z) * partner(z)) / 2``.

    Without a `partner` the residual is squared, which is the usual case. A partner expresses
    forms such as ``x @ P @ x`` without a root of ``P``. `weights` is one number or one per row,
    and may be negative: only the whole problem must be positive definite.
    """

    residual: AffineMap
    weights: float | Array = 1.0
    partner: AffineMap | None = None

    def log_density(self, z: Array) -> float:
        """Evaluate at one point."""
        left = self.residual(z)
        right = left if self.partner is None else self.partner(z)
        return -0.5 * float(np.dot(self.weights * left, right))


class KernelRoot(NamedTuple):
    """A lower triangular array, and the lower triangle of ``root @ root.T``. Neither may change."""

    root: Array
    kernel: Array


@dataclass(frozen=True)
class Problem:
    """A log density of degree two in a vector ``z``: blocks, a linear term and a constant.

    Attributes
    ----------
    size : int
        The length of ``z``.
    blocks : tuple of Block
        The terms of degree two.
    name_columns : callable
        Takes positions in ``z`` and returns the names of the variables that they belong to.
    linear : ndarray or None
        The log density includes ``linear @ z``.
    constant : float
        The rest of the log density.
    kernels : tuple of KernelRoot
        Arrays in the blocks whose product with their transpose a solver need not multiply out.
    """

    size: int
    blocks: tuple[Block, ...]
    name_columns: Callable[[Array], list[str]]
    linear: Array | None = None
    constant: float = 0.0
    kernels: tuple[KernelRoot, ...] = ()

    def log_density(self, z: Array) -> float:
        """Evaluate at one point, from the residuals."""
        with blas.single_threaded():
            linear = 0.0 if self.linear is None else float(self.linear @ z)
            return self.constant + linear + sum(block.log_density(z) for block in self.blocks)
