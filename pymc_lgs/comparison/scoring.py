"""The scores of a model's folds at draws of its hyperparameters, one by one or in batches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_lgs.analysis.split import side_by_side
from pymc_lgs.comparison.folds import Groups, ImproperFoldError, point_scores
from pymc_lgs.comparison.independent import IndependentPoints
from pymc_lgs.comparison.joint import JointProblem
from pymc_lgs.comparison.observations import ObservedData, group_codes
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node
from pymc_lgs.runtime import blas, costs
from pymc_lgs.runtime.arrays import Array


class Scorer:
    """Scores every fold, given the hyperparameters.

    Attributes
    ----------
    codes, labels : ndarray or None
        The group of each observation and the label of each group, if the folds are groups.
    """

    def __init__(self, observations: ObservedData, groups: Any) -> None:
        self._observations, split = observations, observations.split
        self._problem = JointProblem(observations)
        self._unknowns = split.problem.size
        self._inputs = [variable.value for variable in split.hyperparameters]
        self._plan = Evaluator(split.coefficient_nodes, self._inputs)
        self.codes: Array | None = None
        self.labels: Array | None = None
        self._score, self._log_jacobian = point_scores, observations.log_jacobian
        if groups is not None:
            codes, self.labels = group_codes(groups, observations)
            self.codes, self._score = codes, Groups(codes).scores
            self._log_jacobian = np.bincount(codes, observations.log_jacobian)

    def coefficients(self, values: dict[Node, Array], count: int) -> Array:
        """Return a row for each of `count` values of the hyperparameters."""
        return side_by_side(self._plan(*(values[node] for node in self._inputs)), count)

    def at(self, coefficients: Array) -> Array:
        """Return the scores, with a column for each fold, by the guarded solver."""
        try:
            with np.errstate(all="ignore"), blas.threads_for(self._unknowns**3):
                scores = self._score(self._problem.at(coefficients))
        except FloatingPointError:
            raise self._observations.split.not_finite() from None
        except ImproperFoldError as error:
            raise UnidentifiedError(
                f"Without {self._describe(error.folds)} the posterior is improper, or too nearly "
                "so for float64, and predicts nothing. Give a proper prior to the variables that "
                "no other observation informs."
            ) from None
        if not np.isfinite(scores).all():
            raise self._observations.split.not_finite()
        scores[:2] += self._log_jacobian
        return scores

    def batched(self, typical: Array, draws: int, solves: float) -> Callable[[Array], Array] | None:
        """Return a function like `at` for rows of coefficients, which it puts on a last axis.

        There is none unless the points are independent, and the function would score `draws` rows
        sooner than `at` scores `solves` of them.
        """
        problem, count = self._problem.problem, len(self._log_jacobian)
        slopes = self._problem.separate_slopes() if self.labels is None and problem.size else None
        if slopes is None:
            return None
        budget = solves * (costs.LOO_SOLVE + costs.LOO_SOLVED_POINT * count)
        points = IndependentPoints.of(problem, slopes, typical, draws, budget)
        if points is None:
            return None

        def scores_at(coefficients: Array) -> Array:
            scores, trusted = points.scores(coefficients)
            if self._log_jacobian.any():
                scores[:2] += self._log_jacobian[:, None]
            for k in np.flatnonzero(~trusted):
                scores[..., k] = self.at(coefficients[k])
            return scores

        return scores_at

    def _describe(self, folds: Array) -> str:
        any_of = "any one of " if len(folds) > 1 else ""
        if self.labels is None:
            return any_of + self._observations.describe(folds)
        return f"{any_of}the group{'s' if any_of else ''} {quoted(self.labels[folds])}"


class AtDraws:
    """The scores at some of the draws `given`, which are asked for by their numbers."""

    def __init__(self, scorer: Scorer, given: dict[Node, Array]) -> None:
        self._scorer, self._given = scorer, given

    def __call__(self, draw: int) -> Array:
        """Return one draw's scores."""
        return self._scorer.at(self._coefficients(np.array([draw]))[0])

    def batched(self, solves: float) -> Callable[[Array], Array] | None:
        """Return a function for many draws, if for all it is quicker than so many single calls."""
        draws = len(next(iter(self._given.values())))
        many = self._scorer.batched(self._coefficients(np.array([draws // 2]))[0], draws, solves)
        return many and (lambda which: many(self._coefficients(which)))

    def _coefficients(self, which: Array) -> Array:
        values = {node: batch[which] for node, batch in self._given.items()}
        return self._scorer.coefficients(values, len(which))
