"""The quadratic form in the latents ``z`` and the data ``y``, and its curvature along ``y``.

With ``z`` integrated out the data has the precision ``Q_yy - Q_yz @ inv(Q_zz) @ Q_zy``. Its blocks
on the diagonal and the slope of the log density give any points' distribution given the others.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.comparison.observations import ObservedData
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.factors.base import is_selection
from pymc_lgs.factors.choose import solve
from pymc_lgs.problem.fixed import AffineMap, LinearMap, Part, Problem
from pymc_lgs.problem.parametric import CONSTANT, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array

# Relative errors, with a margin: of the latents' response to a point, and of a sum.
_RESPONSE_ROUNDING = 1e-13
_SUM_ROUNDING = 1e-13


class JointProblem:
    """A problem over ``(z, y)``, split into one over ``z`` at the data and its slopes in ``y``.

    The first is `problem`. Data that is marked as `left_out` counts as part of ``z``.
    """

    def __init__(self, observations: ObservedData, left_out: Array | None = None) -> None:
        whole, self._values = observations.split.problem, observations.values
        columns = _data_columns(observations)
        if left_out is not None:
            columns, self._values = columns[~left_out], self._values[~left_out]
        # One place more than the unknowns, so that the last one answers to CONSTANT.
        self._in_data, self._in_latents = np.full((2, whole.size + 1), CONSTANT)
        self._in_data[columns] = np.arange(len(columns))
        latents = np.flatnonzero(self._in_data[:-1] == CONSTANT)
        self._in_latents[latents] = np.arange(len(latents))

        blocks = tuple(
            block._replace(
                residual=self._at_data(block.residual),
                partner=block.partner and self._at_data(block.partner),
            )
            for block in whole.blocks
        )
        self.problem = replace(
            whole,
            size=len(latents),
            blocks=blocks,
            remainder=self._at_data(whole.remainder),
            name_columns=lambda positions: whole.name_columns(latents[positions]),
        )
        self._slopes = [
            [self._slope(form) for form in (block.residual, block.partner) if form is not None]
            for block in whole.blocks
        ]
        self._linear = self._slope(whole.remainder)

    def at(self, coefficients: Array) -> "Joint":
        """Solve for the latents at one vector of coefficients."""
        count = len(self._values)

        def matrix(form: ParametricMap) -> Any:
            if not (len(form.entries.row) or form.products):
                return None
            slopes = form.at(coefficients, count).matrix
            dense = any(4 * values.shape[1] > count for values, _ in slopes.split()[0])
            return slopes.toarray() if dense else slopes.tocsr()

        slopes = [[matrix(form) for form in forms] for forms in self._slopes]
        linear = np.zeros(count) if (row := matrix(self._linear)) is None else row.sum(axis=0)
        return Joint(self.problem.at(coefficients), slopes, linear)

    def separate_slopes(self) -> list[Entries] | None:
        """Return each block's slopes, if every point has one squared residual to itself."""
        squares = [own[0] for own in self._slopes if len(own) == 1]
        others = [self._linear, *(form for own in self._slopes if len(own) > 1 for form in own)]
        if any(f.products for f in (*squares, *others)) or any(len(f.entries.row) for f in others):
            return None
        points = np.concatenate([form.entries.column for form in squares])
        shared = any(np.bincount(form.entries.row, minlength=1).max() > 1 for form in squares)
        if shared or (np.bincount(points, minlength=len(self._values)) != 1).any():
            return None
        return [own[0].entries for own in self._slopes]

    def _at_data(self, form: ParametricMap) -> ParametricMap:
        _, column, value, _ = entries = form.entries
        factors = np.append(self._values, 1.0)[self._in_data[column]]
        entries = entries._replace(column=self._in_latents[column], value=value * factors)
        products = tuple(p._replace(inner=self._at_data(p.inner)) for p in form.products)
        return ParametricMap(form.rows, entries, products)

    def _slope(self, form: ParametricMap) -> ParametricMap:
        entries = form.entries._replace(column=self._in_data[form.entries.column])
        products = (p._replace(inner=self._slope(p.inner)) for p in form.products)
        return ParametricMap(
            form.rows,
            entries.take(entries.column != CONSTANT),
            tuple(p for p in products if len(p.inner.entries.row) or p.inner.products),
        )


def _data_columns(observations: ObservedData) -> Array:
    """Return the unknown that stands for each element of the data."""
    split, count = observations.split, len(observations.values)
    extraction, size = split.extraction, split.problem.size
    if not extraction.implied:
        return np.arange(size - count, size)
    columns = []
    for name, data in observations.data.items():
        form = extraction.form(observations.traced.variables[name].input)
        row, column, value, _ = form.entries
        if len(row) != data.size or (value != 1).any() or form.entries.coefficient_ids().any():
            raise NotConjugateError(
                f"The data of {quoted([name])} feeds a recursion or a long sum, so its points "
                "cannot be left out in closed form. Write the recursion on latent states."
            )
        columns.append(column[np.argsort(row)])
    return np.concatenate(columns)


class _Multiplicand(NamedTuple):
    """One side of a block's product: ``latents(z) + slopes @ (y - data)``."""

    latents: AffineMap
    slopes: Any
    value: Array

    def change(self, responses: Array, directions: Array) -> Array:
        moved = self.latents.matrix @ responses
        return moved if self.slopes is None else moved + self.slopes @ directions


class Joint:
    """The form at fixed hyperparameters.

    `problem` is the density of ``z`` at the data. `slopes` holds, for each block, the derivative in
    ``y`` of its residual and any partner (None for zero), and `linear` that of the other terms.

    Attributes
    ----------
    solution : Factor
        The posterior of ``z``.
    pull : ndarray
        Minus the derivative of the log density in each element of ``y``.
    diagonal : ndarray
        Of ``Q_yy``: each point's precision given ``z`` and the other points.
    rows : int
        The number of residuals, which is the cost of a direction in `along`.
    """

    def __init__(self, problem: Problem, slopes: Sequence[Sequence[Any]], linear: Array) -> None:
        self.solution, self._problem, self._linear = solve(problem), problem, linear
        # Minus twice the log density is the sum of `weights * left * right`, with both orders of
        # a product that is no square.
        self._products: list[tuple[Array, _Multiplicand, _Multiplicand]] = []
        for block, own in zip(problem.blocks, slopes):
            maps = [side for side in (block.residual, block.partner) if side is not None]
            sides = [_Multiplicand(m, s, m(self.solution.mean)) for m, s in zip(maps, own)]
            weights = np.broadcast_to(block.weights / len(sides), len(sides[0].value))
            self._products += [(weights, *pair) for pair in zip(sides, sides[::-1])]
        self.rows = sum(len(weights) for weights, *_ in self._products)

        self._weighted = [
            (_weighted_transpose(left.slopes, weights), right)
            for weights, left, right in self._products
            if left.slopes is not None
        ]
        self._curved = [
            (weighted, _weighted_transpose(right.slopes))
            for weighted, right in self._weighted
            if right.slopes is not None
        ]
        self.pull = sum(weighted @ right.value for weighted, right in self._weighted) - linear
        self.diagonal = reduce(add, [(a * b).sum(axis=1) for a, b in self._curved])

    @property
    def width(self) -> int:
        """The number of dense columns in `coupling`."""
        maps = [right.latents.matrix for _, right in self._weighted]
        return sum(values.shape[1] for matrix in maps for values, _ in matrix.split()[0])

    def curvature(self, points: Array) -> Any:
        """Return the rows and columns of ``Q_yy`` for some points, sparse where it is."""
        return reduce(add, [a[points] @ b[points].T for a, b in self._curved])

    def coupling(self, points: slice | Array) -> LinearMap:
        """Return the rows of ``Q_yz`` for some points."""
        parts = []
        for weighted, right in self._weighted:
            chosen = weighted[points]
            parts += [Part(_times(chosen, v), mixing) for v, mixing in right.latents.matrix.parts]
        return LinearMap((chosen.shape[0], self._problem.size), tuple(parts))

    def along(self, points: Array, directions: Array) -> tuple[Array, Array, Array]:
        """Return the data's precision and pull along some directions, free of cancellation.

        The latents follow each direction to their new optimum, and the residuals that are left
        are squared and summed. An error in that optimum enters only at second order.

        Each column of `directions` moves the `points` of ``y``. The third result is the precision
        that rounding alone could give each direction.
        """
        moves = np.zeros((len(self.pull), directions.shape[1]))
        moves[points] = directions
        responses = np.zeros((self._problem.size, directions.shape[1]))
        # The second round removes the error that an ill-conditioned solve leaves.
        for _ in range(2):
            forces = sum(
                left.latents.matrix.transposed_times(w[:, None] * right.change(responses, moves))
                for w, left, right in self._products
            )
            responses = responses - self.solution.solve(np.asarray(forces))

        errors = responses * _RESPONSE_ROUNDING * np.cos(np.arange(len(responses)) ** 2)[:, None]
        precision, floor, pull = 0.0, 0.0, -self._linear @ moves
        if self._problem.linear is not None:
            pull -= self._problem.linear @ responses
        for weights, left, right in self._products:
            change = left.change(responses, moves)
            other = change if right is left else right.change(responses, moves)
            precision = precision + (change.T * weights) @ other
            pull += (weights * right.value) @ change
            rounding = (left.latents.matrix @ errors) ** 2 + _SUM_ROUNDING * abs(change * other)
            floor = floor + abs(weights) @ rounding
        return np.asarray(precision), pull, np.asarray(floor)


def _weighted_transpose(matrix: Any, weights: Array | None = None) -> Any:
    if not sparse.issparse(matrix):
        return matrix.T if weights is None else matrix.T * weights
    transposed = matrix.T.tocsr()
    if weights is not None:
        transposed.data *= weights[transposed.indices]
    return transposed


def _times(left: Any, right: Any) -> Any:
    """Multiply, without letting SciPy copy all of a dense `right` to pick some of its rows."""
    if sparse.issparse(left) and not sparse.issparse(right) and is_selection(left):
        picked = right[left.indices].astype(float, copy=False)
        picked *= left.data[:, None]
        return picked
    return left @ right
