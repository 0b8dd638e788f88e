"""Integrate by a Cholesky factor of the precision, whose pattern is analysed once."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from pymc_lgs.errors import TooLargeError
from pymc_lgs.factors.batch import Batch, SymbolicFactor, rounding_error, with_constant
from pymc_lgs.factors.elimination import EliminationPlan, elimination_plan
from pymc_lgs.factors.levels import LevelFactor
from pymc_lgs.factors.program import Program, program
from pymc_lgs.integration.method import Method
from pymc_lgs.integration.series import SeriesDraws
from pymc_lgs.precision.gram import Gram
from pymc_lgs.precision.parametric import Precision
from pymc_lgs.precision.rows import Rows
from pymc_lgs.problem.dense_map import add_block_gradient
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array

_LARGEST_TAIL = 6000


class Cholesky(Method):
    """A `Precision`, the plan that factorises it, and the rows whose moments may be read."""

    def __init__(
        self, precision: Precision, plan: SymbolicFactor, outputs: Sequence[Rows] = ()
    ) -> None:
        self.precision, self.plan, self.outputs = precision, plan, outputs
        self.name, self.size = plan.method, precision.size
        self.series_draws: SeriesDraws | None = None
        self.floats = max(precision.floats, plan.floats)
        if isinstance(plan, EliminationPlan):
            # Sparse steps run along the batch, which must be long enough to fill vector registers.
            self.fewest = int(np.clip(2**21 / self.floats, 1, 16 if plan.levels else 2))
        self.cost = float(plan.cost + precision.cost)
        self.gradient_cost = costs.DIRECT_GRADIENT * len(precision.direct) + 2 * self.cost

    @classmethod
    def of(cls, precision: Precision, outputs: Sequence[Rows] = ()) -> Self | None:
        """Analyse the pattern. None if its factor would not fit."""
        plan = elimination_plan(precision.pattern, dense=bool(precision.direct))
        if plan is not None and len(plan.tail) <= _LARGEST_TAIL:
            return cls(precision, plan, outputs)
        if precision.direct:
            return None
        from pymc_lgs.factors.supernodal.factor import SupernodalPlan  # which imports Numba

        try:
            return cls(precision, SupernodalPlan(precision.pattern), outputs)
        except TooLargeError:
            return None

    @property
    def is_mostly_dense(self) -> bool:
        """Whether most latents are left to a dense factor."""
        return isinstance(self.plan, EliminationPlan) and len(self.plan.tail) > self.size / 2

    def factor(self, coefficients: Array) -> Batch:
        """Return the Gaussians of a chunk of rows."""
        return self.plan.factor(self.precision.values(coefficients.T))

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for a chunk of rows."""
        factor = self.plan.factor(values := self.precision.values(coefficients.T))
        moments = factor.second_moments(self.precision.pattern)
        gradients = self.precision.gradient(coefficients.T, moments).T
        for block, stacks in zip(self.precision.direct, values.designs):
            assert isinstance(factor, LevelFactor)
            for gradient, point, root, *own in zip(
                gradients, coefficients, factor.tail_root, *stacks
            ):
                covariance = root[:, :-1] @ root[:, :-1].T
                add_block_gradient(gradient, block, point, own, covariance.__rmatmul__, root[:, -1])
        error = rounding_error(values.magnitudes, moments[: self.size + 1])
        return factor.log_normalizer, error, gradients

    def moments(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the outputs' means and variances, a column for each row, and each one's error."""
        factor = self.plan.factor(values := self.precision.values(coefficients.T))
        mean = with_constant(factor.mean, 1.0)
        pieces = [
            rows.moments(coefficients.T, mean, factor.covariances(*rows.places))
            for rows in self.outputs
        ]
        means, variances = (np.concatenate(own) if own[1:] else own[0] for own in zip(*pieces))
        squares = mean**2 + with_constant(factor.inverse_diagonal, 0.0)
        error = rounding_error(values.magnitudes, squares) + 0 * factor.log_normalizer
        return means, variances, error

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        precision, plan = self.precision, self.plan
        if precision.direct or precision.weighted or not isinstance(plan, EliminationPlan):
            return None
        return program(precision.terms, plan)

    def draw_near(self, reference: Array, grams: list[Gram]) -> None:
        """Let draws near `reference`, where this must be accurate, share the one factor there."""
        solve_cost = (
            self.plan.solve_cost + 3 * costs.SPARSE_PRODUCT * self.precision.terms.table.size
        )
        self.series_draws = SeriesDraws(self, solve_cost, grams, self.precision.terms, reference)

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost if self.series_draws is None else min(self.cost, self.series_draws.cost)

    def draw(
        self, coefficients: Array, repeats: Array, rng: np.random.Generator, wanted: Array | slice
    ) -> Array:
        """Return ``repeats[b]`` independent draws of the `wanted` latents for each row ``b``."""
        if self.series_draws is None or not self.series_draws.pays(repeats):
            return super().draw(coefficients, repeats, rng, wanted)
        draws = self.series_draws.draw(coefficients, repeats, rng, wanted)
        return self.redraw_missing(draws, coefficients, repeats, rng, wanted)
