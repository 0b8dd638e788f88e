"""A Gaussian problem for every value of the coefficients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.form import Form
from pymc_lgs.solvers.problem import Block, Problem


class FamilyBlock(NamedTuple):
    """A `Block` whose row weights are ``weights * coefficients[coefficient]``.

    `weights` is one number or one per row. `coefficient` is one index or one per row.
    """

    residual: Form
    weights: float | Array
    coefficient: int | Array = 0
    partner: Form | None = None

    def at(self, coefficients: Array, size: int) -> Block:
        """Return the numeric block for one vector of coefficients."""
        partner = None if self.partner is None else self.partner.at(coefficients, size)
        weights = self.weights * coefficients[self.coefficient]
        return Block(self.residual.at(coefficients, size), weights, partner)


@dataclass(frozen=True)
class Family:
    """A log density of degree two in ``z``, whose numbers depend on coefficients.

    Attributes
    ----------
    size : int
        The length of ``z``.
    coefficient_count : int
        The length of a vector of coefficients. An exact model has only coefficient 0.
    blocks : tuple of FamilyBlock
        The terms of degree two.
    remainder : Form
        One row: the terms of degree one and zero.
    name_columns : callable
        As in `Problem`.
    """

    size: int
    coefficient_count: int
    blocks: tuple[FamilyBlock, ...]
    remainder: Form
    name_columns: Callable[[Array], list[str]]

    def at(self, coefficients: Array) -> Problem:
        """Return the problem for one vector of coefficients."""
        matrix, offset = self.remainder.at(coefficients, self.size)
        return Problem(
            self.size,
            tuple(block.at(coefficients, self.size) for block in self.blocks),
            self.name_columns,
            matrix.toarray()[0] if matrix.parts else None,
            float(offset[0]),
        )
