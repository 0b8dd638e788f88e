"""Draw at coefficients near the reference without factoring again.

With the latents rescaled, the precision is ``Q + D``, where ``Q`` is the reference's and ``D``
reweights some of the sums of squares in ``Q``, typically the priors. The extreme weights bound the
spectrum of ``K = I + inv(Q) @ D``. A draw is ``inv(K)`` times a mean plus ``K ** -0.5`` times a
draw from the reference, and on a known interval one Chebyshev series gives both to any accuracy.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_lgs.factors.batch import Batch
from pymc_lgs.integration.method import Method, count_of
from pymc_lgs.integration.reweighting import Reweighting, reweighting
from pymc_lgs.precision.columns import monomials_at
from pymc_lgs.precision.gram import Gram, Terms
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array

_ERROR_IN_SDS = 1e-6
_USUAL_SOLVES = 6
_HIGHEST_DEGREE = 30
_COLUMNS = 48  # among which one pass over the factor is shared


class SeriesDraws:
    """Draws near `reference` for a `method` whose factorisations are costly.

    Parameters
    ----------
    solve_cost : float
        Roughly the seconds for one of many solves with one factor.
    grams, terms
        The whole problem.

    Attributes
    ----------
    cost : float
        Roughly the seconds for one draw.
    """

    def __init__(
        self, method: Method, solve_cost: float, grams: list[Gram], terms: Terms, reference: Array
    ) -> None:
        self._method, self._grams, self._terms, self._reference = method, grams, terms, reference
        self._solve_cost, self.cost = solve_cost, _USUAL_SOLVES * solve_cost

    def pays(self, repeats: Array) -> bool:
        """Say whether the series exists, and should beat a factorisation at each point."""
        spared = self._method.cost * np.count_nonzero(repeats) - self.cost * repeats.sum()
        return spared > costs.SERIES and self.series is not None

    def draw(
        self, coefficients: Array, repeats: Array, rng: np.random.Generator, wanted: Array | slice
    ) -> Array:
        """Do as `Method.draw`, with NaN for the points that lie too far away."""
        series, size = self.series, self._method.size
        assert series is not None
        step_cost = self._solve_cost + costs.multiplying(series.weights.gram)
        draws = np.empty((repeats.sum(), count_of(wanted, size)))
        draws[:, 0], point = np.nan, np.repeat(np.arange(len(repeats)), repeats)
        with np.errstate(all="ignore"):
            degree = _degree(*series.weights.bounds(coefficients.T), 1.0)[point]
        # Points that need like degrees share a chunk.
        order = np.argsort(degree, kind="stable")
        order = order[degree[order] <= min(self._method.cost / step_cost, _HIGHEST_DEGREE)]

        def work(rows: slice, rng: np.random.Generator) -> None:
            draws[order[rows]] = series.draw(coefficients[point[order[rows]]].T, rng)[wanted].T

        fewest = min(_COLUMNS, -(-len(order) // 2))
        chunks.run_random(
            work, chunks.slices(len(order), size, fewest), self.cost * len(order), rng
        )
        return draws

    @cached_property
    def series(self) -> "_Series | None":
        """The series, unless the precision is no reweighted sum of squares."""
        with np.errstate(all="ignore"), blas.single_threaded():
            if (weights := reweighting(self._grams, self._method.size, self._reference)) is None:
                return None
            factor = self._method.factor(self._reference[None])
            return _Series(factor, weights, self._terms, self._reference)


class _Series:
    """The Chebyshev series. Coefficients and draws are columns."""

    def __init__(self, factor: Batch, weights: Reweighting, terms: Terms, reference: Array) -> None:
        self._factor, self.weights, self._table = factor, weights, terms.table
        border = (terms.row == factor.size) & (terms.column < factor.size)
        entries = (-terms.value[border], (terms.column[border], terms.monomial[border]))
        self._border = sparse.csr_array(entries, (factor.size, terms.table.shape[1]))
        self._reference_linear = self._linear(reference[:, None])
        self._reference_mean = factor.solve(self._reference_linear)

    def draw(self, coefficients: Array, rng: np.random.Generator) -> Array:
        """Return a draw for each column, or NaN if the mean lies too far from the reference's."""
        scales, change = self.weights.at(coefficients)
        pull = scales * self._linear(coefficients) - self._reference_linear
        pull -= change(self._reference_mean)
        step = self._factor.solve(pull)
        distance = np.sqrt(np.abs(np.einsum("ij,ij->j", pull, step)))
        deviation = self._factor.colour(rng.standard_normal(step.shape))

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
            following = self._factor.solve(change(current))
            following += (1 - middle) * current
            following *= (2 if k else 1) / radius
            following += inverse[k] * step
            following += root[k] * deviation
            following -= previous
            current, previous = following, current
        current += self._reference_mean
        current *= np.where(reached, scales, np.nan)
        return current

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
