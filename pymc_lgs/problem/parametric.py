"""Gaussian problems, and affine maps, whose numbers depend on a vector of coefficients.

The coefficients are whatever functions of the hyperparameters a model multiplies its latents by:
``1 / sigma``, a group's sd, the entries of a Cholesky factor. Coefficient 0 is always 1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.problem.fixed import AffineMap, Block, KernelRoot, LinearMap, Part, Problem
from pymc_lgs.runtime.arrays import Array, is_uniform, pick, repeated, run_of, tally

CONSTANT = -1
"""The column that stands for the number 1 in place of a latent."""


class Entries(NamedTuple):
    """A sparse matrix with ``value * coefficients[coefficient]`` at each ``(row, column)``.

    Entries come in any order, and repeats add up. `coefficient` is None where all would be 0.
    The arrays may be read-only or broadcast.
    """

    row: Array
    column: Array
    value: Array
    coefficient: Array | None = None

    @classmethod
    def joined(cls, pieces: Sequence["Entries"]) -> "Entries":
        """Return the sum of several matrices."""
        pieces = [piece for piece in pieces if len(piece.row)]
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return cls(np.empty(0, int), np.empty(0, int), np.empty(0))
        row, column, value = (np.concatenate([piece[k] for piece in pieces]) for k in range(3))
        if all(piece.coefficient is None for piece in pieces):
            return cls(row, column, value)
        return cls(row, column, value, np.concatenate([p.coefficient_ids() for p in pieces]))

    def coefficient_ids(self) -> Array:
        """Return `coefficient` as an array in every case."""
        return repeated(0, len(self.row)) if self.coefficient is None else self.coefficient

    def take(self, which: Array) -> "Entries":
        """Return the entries that a mask or an array of positions selects."""
        if which.dtype == bool:
            if which.all():
                return self
            which = np.flatnonzero(which)
        return self.mapped(lambda array: pick(array, which))

    def mapped(self, function: Callable[[Array], Array]) -> "Entries":
        """Return the entries with a function applied to each of their arrays."""
        row, column, value, ids = self
        ids = ids if ids is None else function(ids)
        return Entries(function(row), function(column), function(value), ids)

    def values_at(self, coefficients: Array) -> Array:
        """Return the number in each entry."""
        if self.coefficient is None:
            return self.value
        return self.value * coefficients[self.coefficient]


class CoefficientMatrix(NamedTuple):
    """A dense matrix whose elements, in C order, are the coefficients from `start` on."""

    start: int
    shape: tuple[int, int]

    def at(self, coefficients: Array) -> Array:
        """Return the matrix as a view. Leading axes of `coefficients` are kept."""
        flat = coefficients[..., self.start : self.start + self.shape[0] * self.shape[1]]
        return flat.reshape(*coefficients.shape[:-1], *self.shape)


class DenseProduct(NamedTuple):
    """The vector ``select @ matrix @ inner(z)``."""

    select: Entries
    matrix: Array | CoefficientMatrix
    inner: "ParametricMap"


@dataclass(frozen=True)
class ParametricMap:
    """The vector ``entries @ append(z, 1)`` plus each of the dense products."""

    rows: int
    entries: Entries
    products: tuple[DenseProduct, ...] = ()

    def at(self, coefficients: Array, size: int) -> AffineMap:
        """Return the numeric map, over `size` latents, for one vector of coefficients."""
        entries = Entries(*self.entries[:2], self.entries.values_at(coefficients))
        offset = np.zeros(self.rows)
        if (constant := entries.column == CONSTANT).any():
            row, _, value, _ = entries.take(constant)
            tally(offset, row, value)
            entries = entries.take(~constant)
        parts = [Part(_sparse(entries, (self.rows, size)))] if len(entries.row) else []
        for select, matrix, inner in self.products:
            dense = matrix.at(coefficients) if isinstance(matrix, CoefficientMatrix) else matrix
            dense = _selected(select, coefficients, dense, self.rows)
            inner_map, inner_offset = inner.at(coefficients, size)
            if inner_offset.any():
                offset += dense[:, 0] * inner_offset if inner.rows == 1 else dense @ inner_offset
            for values, mixing in inner_map.parts:
                if sparse.issparse(values):
                    parts.append(Part(dense, values if mixing is None else values @ mixing))
                else:
                    parts.append(Part(dense @ values, mixing))
        return AffineMap(LinearMap((self.rows, size), tuple(parts)), offset)


def _sparse(entries: Entries, shape: tuple[int, int]) -> sparse.csr_array:
    row, column, value, _ = entries
    if run_of(row) == slice(0, shape[0]):
        return sparse.csr_array((np.array(value), np.array(column), np.arange(len(row) + 1)), shape)
    return sparse.csr_array((value, (row, column)), shape)


def _selected(select: Entries, coefficients: Array, matrix: Array, rows: int) -> Array:
    """Return ``select @ matrix``, which is `matrix` itself where `select` is the identity."""
    value = select.values_at(coefficients)
    whole = run_of(select.row) == slice(0, rows) == run_of(select.column)
    if whole and rows == len(matrix) and is_uniform(value) and value[0] == 1:
        return matrix
    return sparse.csr_array((value, (select.row, select.column)), (rows, len(matrix))) @ matrix


class ParametricBlock(NamedTuple):
    """A `Block` whose row weights are ``weights * coefficients[coefficient]``.

    `weights` is one number or one per row. `coefficient` is one index or one per row.
    """

    residual: ParametricMap
    weights: float | Array
    coefficient: int | Array = 0
    partner: ParametricMap | None = None

    def at(self, coefficients: Array, size: int) -> Block:
        """Return the numeric block for one vector of coefficients."""
        partner = None if self.partner is None else self.partner.at(coefficients, size)
        weights = self.weights * coefficients[self.coefficient]
        return Block(self.residual.at(coefficients, size), weights, partner)


@dataclass(frozen=True)
class ParametricProblem:
    """A log density of degree two in ``z``, whose numbers depend on coefficients.

    Attributes
    ----------
    size : int
        The length of ``z``.
    coefficient_count : int
        The length of a vector of coefficients. An exact model has only coefficient 0.
    blocks : tuple of ParametricBlock
        The terms of degree two.
    remainder : ParametricMap
        One row: the terms of degree one and zero.
    name_columns, kernels
        As in `Problem`.
    """

    size: int
    coefficient_count: int
    blocks: tuple[ParametricBlock, ...]
    remainder: ParametricMap
    name_columns: Callable[[Array], list[str]]
    kernels: tuple[KernelRoot, ...] = ()

    def at(self, coefficients: Array) -> Problem:
        """Return the problem for one vector of coefficients."""
        matrix, offset = self.remainder.at(coefficients, self.size)
        return Problem(
            self.size,
            tuple(block.at(coefficients, self.size) for block in self.blocks),
            self.name_columns,
            matrix.toarray()[0] if matrix.parts else None,
            float(offset[0]),
            self.kernels,
        )


def forms_of(block: ParametricBlock) -> tuple[ParametricMap, ...]:
    """Return the residual, and the partner if there is one."""
    return (block.residual,) if block.partner is None else (block.residual, block.partner)


def columns_in(form: ParametricMap) -> Array:
    """Return the distinct columns of a form's entries, those inside its products included."""
    inside = [columns_in(product.inner) for product in form.products]
    return np.unique(np.concatenate([form.entries.column, *inside]))


def rows_with_products(block: ParametricBlock) -> Array:
    """Mark the rows that a dense product contributes to."""
    marked = np.zeros(block.residual.rows, bool)
    for form in forms_of(block):
        for product in form.products:
            marked[product.select.row] = True
    return marked


def block_rows(block: ParametricBlock, kept: Array) -> ParametricBlock:
    """Return the block of the rows that the mask `kept` marks. Dense matrices are shared."""
    if kept.all():
        return block
    weights, coefficient = (
        np.asarray(each)[kept] if np.ndim(each) else each
        for each in (block.weights, block.coefficient)
    )
    partner = None if block.partner is None else _form_rows(block.partner, kept)
    return ParametricBlock(_form_rows(block.residual, kept), weights, coefficient, partner)  # type: ignore[arg-type]


def _form_rows(form: ParametricMap, kept: Array) -> ParametricMap:
    position = np.cumsum(kept) - 1

    def restricted(entries: Entries) -> Entries:
        entries = entries.take(kept[entries.row])
        return entries._replace(row=position[entries.row])

    products = (product._replace(select=restricted(product.select)) for product in form.products)
    used = tuple(product for product in products if len(product.select.row))
    return ParametricMap(int(kept.sum()), restricted(form.entries), used)
