"""The scores of a model's folds at draws of its hyperparameters, one by one or in batches."""

from typing import Any

import numpy as np

from pymc_lgs.analysis.split import side_by_side, unpacked
from pymc_lgs.comparison.averaging import BatchScores
from pymc_lgs.comparison.folds import Groups, ImproperFoldError, point_scores, whitened_scores
from pymc_lgs.comparison.joint import JointProblem
from pymc_lgs.comparison.observations import ObservedData, group_codes
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.integration.cholesky import CholeskyMethod
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.integration.method import TOLERANCE
from pymc_lgs.precision.reduction import row_lengths
from pymc_lgs.problem.parametric import Entries, ParametricBlock
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array

_MOST_PAIRS = 1e7


class IndependentPoints:
    """`point_scores` for a batch of coefficients, in roughly `seconds` for each.

    A point that is independent given the latents is one squared residual, so its scores follow from
    that residual's posterior mean and variance, which a batched factor gives. `observed` pairs each
    block that has points with the derivatives of its rows in them.
    """

    def __init__(
        self, method: CholeskyMethod, observed: list[tuple[ParametricBlock, Entries]]
    ) -> None:
        weights, rows, start = [], [], 0
        for block, own in observed:
            value, ids = (np.broadcast_to(a, block.residual.rows)[own.row] for a in block[1:3])
            weights.append(own._replace(value=value, coefficient=ids))
            rows.append(start + own.row)
            start += block.residual.rows
        slope = Entries.joined([own for _, own in observed])
        order = np.argsort(slope.column)
        self._weight, self._slope = Entries.joined(weights).take(order), slope.take(order)
        self._method, self._rows = method, np.concatenate(rows)[order]
        self._floats = max(method.floats, *(each.floats for each in method.outputs))
        self.seconds = 3 * method.cost + sum(each.cost for each in method.outputs)
        self.seconds += costs.LOO_POINT * len(order)

    def scores(self, coefficients: Array) -> tuple[Array, Array]:
        """Return scores with the draws along a last axis, and which draws rounding has spared."""
        count = len(coefficients)
        scores, trusted = np.empty((3, len(self._rows), count)), np.empty(count, bool)

        def work(rows: slice) -> None:
            scores[..., rows], trusted[rows] = self._chunk(coefficients[rows])

        fewest = int(np.clip(2**21 / self._floats, 1, 16))
        chunks.run(work, chunks.slices(count, self._floats, fewest), count * self.seconds)
        return scores, trusted

    def _chunk(self, coefficients: Array) -> tuple[Array, Array]:
        means, variances, error = self._method.moments(coefficients)
        by_column = np.ascontiguousarray(coefficients.T)
        weight, slope = (
            entries.value[:, None] * by_column[entries.coefficient_ids()]
            for entries in (self._weight, self._slope)
        )
        slack, root = 1 - weight * variances[self._rows], np.sqrt(weight)
        pull = np.copysign(root, slope) * means[self._rows]
        scores = whitened_scores(root * abs(slope), slack, pull)
        # The error in a leverage is at most that of the log normaliser, which adds them all up.
        return scores, np.isfinite(scores[0].sum(axis=0)) & (error < TOLERANCE * slack.min(axis=0))


class Scorer:
    """Scores every fold at a draw, which is the hyperparameters' values end to end.

    If the folds are groups, `codes` numbers each observation's and `labels` names them.
    """

    def __init__(self, observations: ObservedData, groups: Any) -> None:
        self._observations, split = observations, observations.split
        self._problem = JointProblem(observations)
        self._inputs = [variable.value for variable in split.hyperparameters]
        self._plan = Evaluator(split.coefficient_nodes, self._inputs)
        self.codes: Array | None = None
        self.labels: Array | None = None
        self._score, self._log_jacobian = point_scores, observations.log_jacobian
        if groups is not None:
            codes, self.labels = group_codes(groups, observations)
            self.codes, self._score = codes, Groups(codes).scores
            self._log_jacobian = np.bincount(codes, observations.log_jacobian)

    def at(self, draw: Array) -> Array:
        """Return the scores, with a column for each fold, by the guarded solver."""
        split, [coefficients] = self._observations.split, self._coefficients(draw[None])
        try:
            with np.errstate(all="ignore"), blas.threads_for(split.problem.size**3):
                scores = self._score(self._problem.at(coefficients))
        except FloatingPointError:
            raise split.not_finite() from None
        except ImproperFoldError as error:
            raise UnidentifiedError(
                f"Without {self._describe(error.folds)} the posterior is improper, or too nearly "
                "so for float64, and predicts nothing. Give a proper prior to the variables that "
                "no other observation informs."
            ) from None
        if not np.isfinite(scores).all():
            raise split.not_finite()
        scores[:2] += self._log_jacobian
        return scores

    def batched(self, draws: Array, solves: float) -> BatchScores | None:
        """Return a function like `at` for some numbers of `draws`, which it puts on a last axis.

        There is none unless the points are independent, and the function would score all the draws
        sooner than `at` scores `solves` of them.
        """
        budget = solves * (costs.LOO_SOLVE + costs.LOO_SOLVED_POINT * len(self._log_jacobian))
        if self.labels is not None or (points := self._independent(draws, budget)) is None:
            return None

        def scores_at(which: Array) -> Array:
            scores, trusted = points.scores(self._coefficients(draws[which]))
            if self._log_jacobian.any():
                scores[:2] += self._log_jacobian[:, None]
            for k in np.flatnonzero(~trusted):
                scores[..., k] = self.at(draws[which[k]])
            return scores

        return scores_at

    def _independent(self, draws: Array, budget: float) -> IndependentPoints | None:
        problem, count = self._problem.problem, len(draws)
        if not problem.size or (slopes := self._problem.separate_slopes()) is None:
            return None
        observed = [(block, own) for block, own in zip(problem.blocks, slopes) if len(own.row)]
        residuals = [block.residual for block, _ in observed]
        pairs = sum((row_lengths(form) ** 2).sum() / 2 for form in residuals)
        least = pairs * (costs.LISTING + count * costs.SPARSE_PRODUCT / 2)
        if pairs > _MOST_PAIRS or least > budget:
            return None
        typical = self._coefficients(draws[[count // 2]])
        method = Integrator(problem, typical[0], outputs=residuals).fast
        if not isinstance(method, CholeskyMethod):
            return None
        points = IndependentPoints(method, observed)
        worthwhile = count * points.seconds <= budget and points.scores(typical)[1].all()
        return points if worthwhile else None

    def _coefficients(self, draws: Array) -> Array:
        return side_by_side(self._plan(*unpacked(draws, self._inputs)), len(draws))

    def _describe(self, folds: Array) -> str:
        any_of = "any one of " if len(folds) > 1 else ""
        if self.labels is None:
            return any_of + self._observations.describe(folds)
        return f"{any_of}the group{'s' if any_of else ''} {quoted(self.labels[folds])}"
