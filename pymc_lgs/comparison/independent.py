"""The scores of points that are independent given the latents, for many draws at once.

Each such point is one squared residual, so its scores follow from that residual's posterior mean
and variance, which a batched factor gives.
"""

from typing import Self

import numpy as np

from pymc_lgs.comparison.folds import whitened_scores
from pymc_lgs.integration.cholesky import CholeskyMethod
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.integration.method import TOLERANCE
from pymc_lgs.precision.reduction import row_lengths
from pymc_lgs.problem.parametric import ParametricBlock, ParametricProblem
from pymc_lgs.problem.parametric_map import Entries
from pymc_lgs.runtime import chunks, costs
from pymc_lgs.runtime.arrays import Array

_MOST_PAIRS = 1e7


class IndependentPoints:
    """`point_scores` for a batch of coefficients. Make one with `of`.

    Attributes
    ----------
    seconds : float
        Roughly the time for one draw.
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

    @classmethod
    def of(
        cls,
        problem: ParametricProblem,
        slopes: list[Entries],
        typical: Array,
        draws: int,
        budget: float,
    ) -> Self | None:
        """Prepare the scores, unless those of all the draws would exceed `budget` seconds.

        `slopes` holds, for each block, the derivatives of its rows in the points.
        """
        observed = [(block, own) for block, own in zip(problem.blocks, slopes) if len(own.row)]
        residuals = [block.residual for block, _ in observed]
        pairs = sum((row_lengths(form) ** 2).sum() / 2 for form in residuals)
        least = pairs * (costs.LISTING + draws * costs.SPARSE_PRODUCT / 2)
        if pairs > _MOST_PAIRS or least > budget:
            return None
        if not isinstance(
            method := Integrator(problem, typical, outputs=residuals).fast, CholeskyMethod
        ):
            return None
        points = cls(method, observed)
        worthwhile = draws * points.seconds <= budget and points.scores(typical[None])[1].all()
        return points if worthwhile else None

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
        scores = whitened_scores(
            root * abs(slope), slack, np.copysign(root, slope) * means[self._rows]
        )
        # The error in a leverage is at most that of the log normaliser, which adds them all up.
        return scores, np.isfinite(scores[0].sum(axis=0)) & (error < TOLERANCE * slack.min(axis=0))
