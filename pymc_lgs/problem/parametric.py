"""A Gaussian problem for every value of the coefficients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_lgs.problem.fixed import Block, KernelRoot, Problem
from pymc_lgs.problem.parametric_map import Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array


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
