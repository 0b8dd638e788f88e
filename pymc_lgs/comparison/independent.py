"""The scores of points that are independent given the latents, for many draws at once.

Each such point is one squared residual, so its scores follow from that residual's posterior mean
and variance. Both are constant linear maps of moments that a batched factorisation gives.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.comparison.folds import whitened_scores
from pymc_lgs.factors import elimination
from pymc_lgs.integration.batched import Batched
from pymc_lgs.integration.integrator import TOLERANCE
from pymc_lgs.precision.assembly import rounding_error
from pymc_lgs.precision.columns import Products, expand, joined_monomials
from pymc_lgs.precision.gram import gram
from pymc_lgs.precision.reduction import split, terms_of
from pymc_lgs.problem.parametric import ParametricBlock, ParametricProblem
from pymc_lgs.problem.parametric_map import Entries, ParametricMap
from pymc_lgs.runtime import chunks
from pymc_lgs.runtime.arrays import Array, distinct

_MOST_PAIRS = 1e7
_SECONDS_TO_LIST_A_PAIR = 4e-8
_SECONDS_PER_PAIR = 2e-10
_SECONDS_PER_PRODUCT = 3e-9
_SECONDS_PER_POINT = 2e-8


class _Residuals(NamedTuple):
    """Each point's residual, as ``matrix @ (products of factors * append(z, 1)[column])``."""

    matrix: sparse.csr_array
    column: Array
    factors: Array
    weight: Entries
    slope: Entries
    """The derivative of the residual in the point's own value."""


class IndependentPoints:
    """`point_scores` for a batch of coefficients. Make one with `of`.

    Attributes
    ----------
    seconds : float
        Roughly the time for one draw.
    """

    def __init__(
        self, route: Batched, residuals: _Residuals, pairs: "_ColumnPairs", slots: Array
    ) -> None:
        self._route, self._residuals, self._pairs = route, residuals, pairs
        self._products = Products(residuals.factors)
        self._mean_slots, self._pair_slots = np.split(slots, [len(residuals.column)])
        points, products = pairs.matrix.shape
        self._floats = max(route.floats, points, products)
        self.seconds = 3 * route.cost + _SECONDS_PER_PRODUCT * products
        self.seconds += _SECONDS_PER_PAIR * pairs.matrix.size + _SECONDS_PER_POINT * points

    @classmethod
    def of(
        cls, problem: ParametricProblem, slopes: list[Entries], draws: int, budget: float
    ) -> "IndependentPoints | None":
        """Prepare the scores, unless those of all the draws would exceed `budget` seconds.

        `slopes` holds, for each block, the derivatives of its rows in the points.
        """
        observed = [(block, own) for block, own in zip(problem.blocks, slopes) if len(own.row)]
        count = sum((_lengths(block.residual)[own.row] ** 2).sum() / 2 for block, own in observed)
        least = count * (_SECONDS_TO_LIST_A_PAIR + draws * _SECONDS_PER_PAIR)
        if count > _MOST_PAIRS or least > budget:
            return None
        reduced, direct = split(problem)
        if direct:
            return None
        terms = terms_of([gram(block, problem.size) for block in reduced])
        residuals = _residuals(observed, problem.size)
        column, pairs = residuals.column, _ColumnPairs.of(residuals, problem.size)
        ends = column[pairs.left], column[pairs.right]
        # Sums that happen to be zero leave the precision's pattern, but their moments are needed.
        high = np.concatenate([terms.row, np.full(len(column), problem.size), np.maximum(*ends)])
        low = np.concatenate([terms.column, column, np.minimum(*ends)])
        if (plan := elimination.plan(problem.size, high, low)) is None:
            return None
        own, slots = np.split(plan.slots, [len(terms.row)])
        points = cls(Batched(terms, plan._replace(slots=own), []), residuals, pairs, slots)
        return points if draws * points.seconds <= budget else None

    def scores(self, coefficients: Array) -> tuple[Array, Array]:
        """Return scores with the draws along a last axis, and which draws rounding has spared."""
        count = len(coefficients)
        scores, trusted = np.empty((3, self._pairs.matrix.shape[0], count)), np.empty(count, bool)

        def work(rows: slice) -> None:
            scores[..., rows], trusted[rows] = self._chunk(coefficients[rows])

        fewest = int(np.clip(2**21 / self._floats, 1, 16))
        chunks.run(work, chunks.slices(count, self._floats, fewest), count * self.seconds)
        return scores, trusted

    def _chunk(self, coefficients: Array) -> tuple[Array, Array]:
        factor, magnitudes, _ = self._route.factor(coefficients)
        moments, residuals = factor.second_moments(factor.tail_root()), self._residuals
        by_column, (squares, left, right) = np.ascontiguousarray(coefficients.T), self._pairs
        scales, means = self._products.at(by_column), moments[self._mean_slots]
        covariances = moments[self._pair_slots] - means[left] * means[right]
        covariances *= scales[left] * scales[right]
        weight, slope = (
            entries.value[:, None] * by_column[entries.coefficient_ids()]
            for entries in (residuals.weight, residuals.slope)
        )
        slack = 1 - weight * (squares @ covariances)
        root = np.sqrt(weight)
        pull = np.copysign(root, slope) * (residuals.matrix @ (scales * means))
        scores = whitened_scores(root * abs(slope), slack, pull)
        # The error in a leverage is at most that of the log normaliser, which adds them all up.
        error = rounding_error(magnitudes, moments[: len(magnitudes)])
        finite = np.isfinite(factor.log_normalizer + scores[0].sum(axis=0))
        return scores, finite & (error < TOLERANCE * slack.min(axis=0))


class _ColumnPairs(NamedTuple):
    """Each residual's variance, as `matrix` times the covariances of pairs of its columns."""

    matrix: Array | sparse.csr_array
    left: Array
    right: Array

    @classmethod
    def of(cls, residuals: _Residuals, size: int) -> "_ColumnPairs":
        latent = np.flatnonzero(residuals.column < size)
        rows = residuals.matrix[:, latent]
        rows.sort_indices()
        lengths = np.diff(rows.indptr).astype(np.intp)
        left, right = elimination.pairs_in_rows(rows.indptr)
        values = rows.data[left] * rows.data[right] * np.where(left == right, 1, 2)
        left, right = latent[rows.indices[left]], latent[rows.indices[right]]
        example, label = distinct([left, right])
        pointers = np.append(0, np.cumsum(lengths * (lengths + 1) // 2))
        matrix = sparse.csr_array((values, np.array(label), pointers), (len(lengths), len(example)))
        filled = 4 * matrix.nnz > np.prod(matrix.shape)
        return cls(matrix.toarray() if filled else matrix, left[example], right[example])


def _lengths(form: ParametricMap) -> Array:
    """Return roughly how many terms each row has."""
    lengths = np.bincount(form.entries.row, minlength=form.rows).astype(float)
    for select, _, inner in form.products:
        lengths += np.bincount(select.row, minlength=form.rows) * _lengths(inner).sum()
    return lengths


def _residuals(observed: list[tuple[ParametricBlock, Entries]], size: int) -> _Residuals:
    """Gather the blocks' rows, in the order of the points."""
    extensions = [expand(block.residual, size) for block, _ in observed]
    matrices, weights = [], []
    for (block, own), (form, column, _) in zip(observed, extensions):
        matrices.append(form.at(np.ones(1), len(column)).matrix.tocsr()[own.row])
        value, ids = (np.broadcast_to(a, form.rows)[own.row] for a in block[1:3])
        weights.append(own._replace(value=value, coefficient=ids))
    weight, slope = Entries.joined(weights), Entries.joined([own for _, own in observed])
    order = np.argsort(slope.column)
    return _Residuals(
        sparse.block_diag(matrices, format="csr")[order],
        np.concatenate([extension.column for extension in extensions]),
        joined_monomials([extension.factors for extension in extensions]),
        weight.take(order),
        slope.take(order),
    )
