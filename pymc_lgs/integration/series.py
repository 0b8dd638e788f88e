"""Draw at coefficients near the reference without factoring again.

With the latents rescaled, the precision is ``Q + D``, where ``Q`` is the reference's and ``D``
reweights some of the sums of squares in ``Q``, typically the priors. The extreme weights bound the
spectrum of ``K = I + inv(Q) @ D``. A draw is ``inv(K)`` times a mean plus ``K ** -0.5`` times a
draw from the reference, and on a known interval one Chebyshev series gives both to any accuracy.
This gains over 4x on the benchmark's "crossed, 1,000 x 300".
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.factors.batch import Batch
from pymc_lgs.integration.method import Method, count_of
from pymc_lgs.precision.columns import joined_monomials, monomials_at
from pymc_lgs.precision.gram import Gram, Terms
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array, distinct

_ERROR_IN_SDS = 1e-6
_USUAL_SOLVES = 6
_HIGHEST_DEGREE = 30
_COLUMNS = 48  # among which one pass over the factor is shared


class Reweighting(NamedTuple):
    """``diag(s) @ Q(c) @ diag(s) = sum(w[k] * Q[k])``, with every ``Q[k]`` semidefinite.

    At the reference, the scales ``s`` and the weights ``w`` are 1. An *amplitude* is the multiple
    that an extended column carries, the root of its block's weight included, relative to that at
    the reference. A scale is one over an amplitude and a weight is the squared ratio of two.
    Coefficients run along the first axis of every argument.
    """

    table: Array
    """For each amplitude, the coefficient of the weight and then the factors."""
    signs: Array
    """Those of the weights' coefficients at the reference."""
    at_reference: Array
    scale: Array
    """The amplitude that each latent is divided by."""
    ratio: Array
    """The two amplitudes of each weight."""
    weight: Array
    """The weight of each extended column whose weight can differ from 1."""
    gram: sparse.csr_array
    """The rows of the Gram matrix for those columns, over the latents."""
    by_latent: sparse.csr_array
    """Sums those columns into their latents."""

    def bounds(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the least and the greatest weight."""
        weights = self._weights(self._amplitudes(coefficients))
        return weights.min(axis=0, initial=1.0), weights.max(axis=0, initial=1.0)

    def at(self, coefficients: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the scales, and a function that multiplies by ``sum((w[k] - 1) * Q[k])``."""
        amplitudes = self._amplitudes(coefficients)
        excess = (self._weights(amplitudes) - 1)[self.weight]

        def change(columns: Array) -> Array:
            return self.by_latent @ (excess * (self.gram @ columns))

        return (1 / amplitudes)[self.scale], change

    def _amplitudes(self, coefficients: Array) -> Array:
        return _absolute(self.table, self.signs[:, None], coefficients) / self.at_reference[:, None]

    def _weights(self, amplitudes: Array) -> Array:
        # The product with 0 passes on an amplitude that is not finite.
        return (amplitudes[self.ratio[0]] / amplitudes[self.ratio[1]]) ** 2 + 0 * amplitudes.sum(0)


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


def reweighting(grams: list[Gram], size: int, reference: Array) -> Reweighting | None:
    """Find a `Reweighting`, or None if there is none."""
    columns, tables, pairs, start = [], [], [], 0
    for left, coefficient, i, j, value, sign, _ in grams:
        latent = left.column[i] < size
        if not latent.any():
            continue
        # A Potential such as ``-0.5 / sd**2 * squares`` has a negative coefficient and weight.
        if not sign * reference[coefficient] > 0:
            return None
        own = left.column < size
        number = np.cumsum(own) - 1 + start
        pairs.append((number[i[latent]], number[j[latent]], sign * value[latent]))
        columns.append(left.column[own])
        tables.append(np.vstack([np.full(len(own), coefficient), left.factors])[:, own])
        start += int(own.sum())
    i, j, value = map(np.concatenate, zip(*pairs))
    column = np.concatenate(columns)
    table = np.vstack(
        [np.concatenate([t[0] for t in tables]), joined_monomials([t[1:] for t in tables])]
    )
    example, amplitude = distinct(table)
    table = table[:, example]
    signs = np.sign(reference[table[0]])
    at_reference = _absolute(table, signs, reference)

    # Scale so that the best connected columns keep the weight 1: each latent by its own, which
    # suits a non-centred model, or else all by the same, which suits a centred one. Last, count
    # only links between unlike amplitudes, for a field whose own prior has the most links.
    degree = np.bincount(np.concatenate([i, j]), minlength=start)
    unlike = np.bincount(np.concatenate([i, j]), np.tile(amplitude[i] != amplitude[j], 2), start)
    common = np.full(size, amplitude[degree.argmax()])

    def separate(links: Array) -> Array:
        order = np.lexsort((-links, column))
        latents, first = np.unique(column[order], return_index=True)
        scale = common.copy()
        scale[latents] = amplitude[order[first]]
        return scale

    for scale in (separate(degree), common, separate(unlike)):
        varies = amplitude != scale[column]
        ratio = np.array([amplitude, scale[column]]) * varies
        example, weight = distinct(ratio)
        if np.array_equal(weight[i], weight[j]):
            value = value * at_reference[amplitude[i]] * at_reference[amplitude[j]] / (1 + (i == j))
            places = (np.concatenate([i, j]), column[np.concatenate([j, i])])
            rows = sparse.csr_array((np.tile(value, 2), places), (start, size))[varies]
            by_latent = sparse.eye_array(size, format="csr")[:, column[varies]]
            return Reweighting(
                table,
                signs,
                at_reference,
                scale,
                ratio[:, example],
                weight[varies],
                rows,
                by_latent,
            )
    return None


def _absolute(table: Array, signs: Array, coefficients: Array) -> Array:
    return np.sqrt(signs * coefficients[table[0]]) * monomials_at(table[1:], coefficients)
