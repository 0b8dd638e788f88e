"""Integrate by a Cholesky factor of the precision, whose pattern is analysed once."""

from collections.abc import Sequence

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


def analysed(precision: Precision, like: Method | None = None) -> SymbolicFactor | None:
    """Analyse a pattern, unless `like` has done so. None if its factor would not fit."""
    dense, known = bool(precision.direct), isinstance(like, CholeskyMethod) and like
    if known and known.precision.pattern.equals(precision.pattern) and not dense:
        return known.plan
    plan = elimination_plan(precision.pattern, dense)
    if plan is not None and len(plan.tail) <= _LARGEST_TAIL:
        return plan
    if dense:
        return None
    from pymc_lgs.factors.supernodal.factor import SupernodalPlan  # which imports Numba

    try:
        return SupernodalPlan(precision.pattern)
    except TooLargeError:
        return None


class CholeskyMethod(Method):
    """A `Precision`, and the plan that factorises it.

    Parameters
    ----------
    outputs : sequence of Rows
        What `moments` reads. The pattern must cover their places.
    grams : list of Gram, optional
        The whole problem, if it is all summed, which lets draws near a reference share a factor.
    """

    def __init__(
        self,
        precision: Precision,
        plan: SymbolicFactor,
        outputs: Sequence[Rows] = (),
        grams: list[Gram] | None = None,
    ) -> None:
        self.precision, self.plan, self.outputs, self._grams = precision, plan, outputs, grams
        self.name, self.size = plan.method, precision.size
        self._series: SeriesDraws | None = None
        self.floats = max(precision.floats, plan.floats)
        if isinstance(plan, EliminationPlan):
            # Sparse steps run along the batch, which must be long enough to fill vector registers.
            self.fewest = int(np.clip(2**21 / self.floats, 1, 16 if plan.levels else 2))
        self.cost = float(plan.cost + precision.cost)
        self.gradient_cost = costs.DIRECT_GRADIENT * len(precision.direct) + 2 * self.cost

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
            members = zip(gradients, coefficients, factor.tail_root, *stacks)
            for gradient, point, root, *own in members:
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

    def draw_near(self, reference: Array | None) -> None:
        """Let draws near `reference`, where this must be accurate, share the one factor there."""
        self._series, terms = None, self.precision.terms
        if reference is not None and self._grams is not None:
            solve_cost = self.plan.solve_cost + 3 * costs.SPARSE_PRODUCT * terms.table.size
            self._series = SeriesDraws(self, solve_cost, self._grams, terms, reference.copy())

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost if self._series is None else min(self.cost, self._series.cost)

    def draw(
        self, coefficients: Array, repeats: Array, rng: np.random.Generator, wanted: Array | slice
    ) -> Array:
        """Return ``repeats[b]`` independent draws of the `wanted` latents for each row ``b``."""
        if self._series is None or not self._series.pays(repeats):
            return super().draw(coefficients, repeats, rng, wanted)
        draws = self._series.draw(coefficients, repeats, rng, wanted)
        return self.redraw_missing(draws, coefficients, repeats, rng, wanted)
