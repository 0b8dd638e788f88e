"""Draw at coefficients near the reference without factoring again.

With the latents rescaled, the precision is ``Q + D``, where ``Q`` is the reference's and ``D``
reweights some of the sums of squares in ``Q``, typically the priors. The extreme weights bound the
spectrum of ``K = I + inv(Q) @ D``. A draw is ``inv(K)`` times a mean plus ``K ** -0.5`` times a
draw from the reference, and on a known interval one Chebyshev series gives both to any accuracy.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.factors.levels import LevelFactor
from pymc_lgs.factors.program import Program
from pymc_lgs.integration.batched import Batched
from pymc_lgs.integration.integrator import Integrator, redraw_missing
from pymc_lgs.integration.reweighting import Reweighting, reweighting
from pymc_lgs.precision.columns import monomials_at
from pymc_lgs.precision.gram import Gram
from pymc_lgs.precision.reduction import Terms
from pymc_lgs.runtime import blas, chunks
from pymc_lgs.runtime.arrays import Array

_ERROR_IN_SDS = 1e-6
_USUAL_SOLVES = 6
_SECONDS_PER_ENTRY = 6e-10
_HIGHEST_DEGREE = 30
_SETUP_IN_FACTORISATIONS = 10


class SeriesDraws(Integrator):
    """Adds to `route` a faster way to draw near `reference`, for costly factorisations.

    Parameters
    ----------
    route : Batched
        Does everything else. It must be accurate at `reference` and have no direct blocks.
    grams, terms
        The problem that `route` was built from.
    reference : ndarray
        The coefficients at which the one factorisation is made.
    """

    def __init__(self, route: Batched, grams: list[Gram], terms: Terms, reference: Array) -> None:
        self._route, self._grams, self._terms, self._reference = route, grams, terms, reference
        self.cost, self.gradient_cost, self.method = route.cost, route.gradient_cost, route.method
        plan = route.plan
        entries = sum(len(level.slots) for level in plan.levels)
        self._solve_cost = _SECONDS_PER_ENTRY * (entries + 3 * terms.table.size)
        self._solve_cost += 3e-11 * len(plan.tail) ** 2 + 5e-9 * plan.size

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw near the reference."""
        return min(self.cost, _USUAL_SOLVES * self._solve_cost)

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        return self._route.log_normalizer(coefficients)

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normalisers, trusted or not, and their estimated errors."""
        return self._route.estimate(coefficients)

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`."""
        return self._route.gradient(coefficients)

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        return self._route.program()

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        spared = self.cost * (np.count_nonzero(repeats) - _SETUP_IN_FACTORISATIONS)
        if self.draw_cost * repeats.sum() >= spared or (series := self._series) is None:
            return self._route.draw(coefficients, repeats, rng)
        step_cost = self._solve_cost + _SECONDS_PER_ENTRY * series.weights.gram.nnz
        draws = np.full((repeats.sum(), self._route.plan.size), np.nan)
        point = np.repeat(np.arange(len(repeats)), repeats)
        with np.errstate(all="ignore"):
            degree = _degree(*series.weights.bounds(coefficients.T), 1.0)[point]
        # Points that need like degrees share a chunk. Those too far away are factored after all.
        order = np.argsort(degree, kind="stable")
        order = order[degree[order] <= min(self.cost / step_cost, _HIGHEST_DEGREE)]

        def work(rows: slice, rng: np.random.Generator) -> None:
            draws[order[rows]] = series.draw(coefficients[point[order[rows]]].T, rng).T

        seconds = _USUAL_SOLVES * step_cost * len(order)
        chunks.run_random(work, chunks.slices(len(order), draws.shape[1], 48), seconds, rng)
        return redraw_missing(draws, self._route, coefficients, repeats, rng)

    @cached_property
    def _series(self) -> "_Series | None":
        with np.errstate(all="ignore"), blas.single_threaded():
            covariance = _TriangularSolver(self._route.factor(self._reference[None])[0])
            weights = reweighting(self._grams, covariance.position, self._reference)
            if weights is None:
                return None
            return _Series(covariance, weights, self._terms, self._reference)


class _Step(NamedTuple):
    rows: slice
    variance: Array
    ratios: sparse.csr_array
    transposed: sparse.csr_array


class _TriangularSolver:
    """One factorisation, applied to many columns. Latents are in the order of elimination."""

    def __init__(self, factor: LevelFactor) -> None:
        plan, size = factor.plan, factor.plan.size
        order = np.concatenate([*(level.pivots for level in plan.levels), plan.tail[:-1]])
        self.position = np.argsort(order)
        self._steps, start = [], 0
        for level, variance, ratios in factor.columns:
            stop, latent = start + len(level.pivots), level.neighbour < size
            places = (level.owner[latent], self.position[level.neighbour[latent]] - stop)
            matrix = sparse.csr_array((ratios[latent, 0], places), (stop - start, size - stop))
            self._steps.append(_Step(slice(start, stop), variance, matrix, matrix.T.tocsr()))
            start = stop
        self._tail = slice(start, size)
        self._root = np.ascontiguousarray(factor.tail_root()[0, :-1, :-1])
        self._dense = self._root @ self._root.T

    def times(self, columns: Array) -> Array:
        """Multiply by the covariance, in place."""
        for rows, variance, _, transposed in self._steps:
            columns[rows.stop :] -= transposed @ columns[rows]
            columns[rows] *= variance
        columns[self._tail] = self._dense @ columns[self._tail]
        return self._substitute_back(columns)

    def colour(self, noise: Array) -> Array:
        """Multiply by a root of the covariance, in place."""
        for step in self._steps:
            noise[step.rows] *= np.sqrt(step.variance)
        noise[self._tail] = self._root @ noise[self._tail]
        return self._substitute_back(noise)

    def _substitute_back(self, columns: Array) -> Array:
        for rows, _, ratios, _ in reversed(self._steps):
            columns[rows] -= ratios @ columns[rows.stop :]
        return columns


class _Series:
    """The Chebyshev series. Coefficients and draws are columns."""

    def __init__(
        self, covariance: _TriangularSolver, weights: Reweighting, terms: Terms, reference: Array
    ) -> None:
        self._covariance, self.weights, self._table = covariance, weights, terms.table
        size = len(covariance.position)
        border = (terms.row == size) & (terms.column < size)
        places = (covariance.position[terms.column[border]], terms.monomial[border])
        self._border = sparse.csr_array(
            (-terms.value[border], places), (size, terms.table.shape[1])
        )
        self._reference_linear = self._linear(reference[:, None])
        self._reference_mean = covariance.times(self._reference_linear.copy())

    def draw(self, coefficients: Array, rng: np.random.Generator) -> Array:
        """Return a draw for each column, or NaN if the mean lies too far from the reference's."""
        scales, change = self.weights.at(coefficients)
        pull = scales * self._linear(coefficients) - self._reference_linear
        pull -= change(self._reference_mean)
        step = self._covariance.times(pull.copy())
        distance = np.sqrt(np.abs(np.einsum("ij,ij->j", pull, step)))
        deviation = self._covariance.colour(rng.standard_normal(step.shape))

        low, high = self.weights.bounds(coefficients)
        degrees = _degree(low, high, distance)
        reached = degrees <= _HIGHEST_DEGREE
        degree = int(degrees[reached].max(initial=1))
        middle, radius = (high + low) / 2, np.maximum((high - low) / 2, 1e-12)
        angles = np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1)
        transform = np.cos(np.outer(np.arange(degree + 1), angles)) * 2 / (degree + 1)
        transform[0] /= 2
        nodes = middle + radius * np.cos(angles)[:, None]
        inverse, root = transform @ (1 / nodes), transform @ nodes**-0.5

        # Clenshaw's recurrence, in the operator (K - middle) / radius.
        current, previous = inverse[-1] * step + root[-1] * deviation, np.zeros(1)
        for k in reversed(range(degree)):
            following = self._covariance.times(change(current))
            following += (1 - middle) * current
            following *= (2 if k else 1) / radius
            following += inverse[k] * step
            following += root[k] * deviation
            following -= previous
            current, previous = following, current
        current += self._reference_mean
        current *= np.where(reached, scales, np.nan)
        return current[self._covariance.position]

    def _linear(self, coefficients: Array) -> Array:
        return self._border @ monomials_at(self._table, coefficients)


def _degree(low: Array, high: Array, distance: Array | float) -> Array:
    """Return the degree that suffices on ``[low, high]`` for a mean `distance` sds away.

    The Chebyshev coefficients of ``1 / x`` are ``2 * rate**k / sqrt(low * high)``, those of its
    root fall faster, and interpolation at most doubles the error of truncation.
    """
    spread = np.sqrt(high / low)
    rate = (spread - 1) / (spread + 1)
    factor = 4 * spread * (1 + distance) / (1 - rate)
    return np.where(rate < 1, np.ceil(np.log(_ERROR_IN_SDS / factor) / np.log(rate)) - 1, np.inf)
