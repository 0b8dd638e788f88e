"""The proposal: around each mode, monotone margins joined by a mixture copula.

Points are columns, unless their shape is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import lgamma
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.target import Mode, effective_size, log_sum, normalized

_OUTER_POINTS = 4
_TAIL_SCORE = 1.0

_EM_STEPS = 12
_EM_POINTS = 100  # for each component and coordinate
_CAUCHY_SHARE = 0.04

_DEFENSIVE_SHARE = 0.015
_LEAST_SHARE = 0.1  # split among the modes whatever their mass, so that a light one is learnt too


@dataclass(frozen=True)
class Spline:
    """A piecewise linear map between a continuous coordinate and its normal score."""

    knots: Array
    scores: Array

    def refit(self, values: Array, weights: Array) -> Self:
        """Return the map through weighted quantiles, with as many knots as the sample supports."""
        order = values.argsort()
        ranks = weights[order].cumsum() - weights[order] / 2
        # The knots go as far into each tail as there are points to place them by.
        outer = [ranks[_OUTER_POINTS], 1 - ranks[-1 - _OUTER_POINTS]]
        low, high = ndtri(np.clip(outer, 2e-4, 0.15))
        count = int(np.clip(1.2 * effective_size(weights) ** (1 / 3), 3, 18))
        scores = np.linspace(low, -high, count)
        knots = np.interp(ndtr(scores), ranks, values[order])
        gaps = np.diff(knots)
        if gaps.min() <= 0:
            return self
        # A tail that the sample has not reached yet looks like an edge, and a proposal with that
        # edge would never learn better. So no tail may be lighter than a Gaussian one.
        left, right = np.searchsorted(scores, [-_TAIL_SCORE, _TAIL_SCORE])
        gaps[:left] = np.maximum.accumulate(gaps[:left][::-1])[::-1]
        gaps[right - 1 :] = np.maximum.accumulate(gaps[right - 1 :])
        widened = np.append(0, gaps.cumsum())
        return type(self)(widened + knots[left] - widened[left], scores)

    def from_normal(self, scores: Array) -> Array:
        """Return the values that have these normal scores."""
        return _linear(scores, self.scores, self.knots)[0]

    def to_normal(self, values: Array) -> tuple[Array, Array]:
        """Return the normal scores and the log derivative of the map."""
        scores, slopes = _linear(values, self.knots, self.scores)
        return scores, np.log(slopes)


def _linear(x: Array, inputs: Array, outputs: Array) -> tuple[Array, Array]:
    """Return the broken line through the points, continued at both ends, and its slope."""
    piece = np.searchsorted(inputs[1:-1], x)
    slope = ((outputs[1:] - outputs[:-1]) / (inputs[1:] - inputs[:-1]))[piece]
    return outputs[piece] + slope * (x - inputs[piece]), slope


@dataclass(frozen=True)
class Histogram:
    """The map for a discrete coordinate, each integer spread evenly over its unit interval.

    There is one bin for each position of the profile, so the map is as jagged as the density.
    """

    edges: Array
    masses: Array
    log_profile: Array

    @classmethod
    def of(cls, positions: Array, log_profile: Array) -> Self:
        """Return a flattened profile, which allows for other values of the other coordinates."""
        inner = np.floor((positions[1:] + positions[:-1]) / 2) + 0.5
        edges = np.concatenate([[positions[0] - 0.5], inner, [positions[-1] + 0.5]])
        drop = np.minimum(log_profile.max() - log_profile, 1e6)
        widths = np.diff(edges)
        masses = 0.1 * normalized(-2 * np.log1p(drop))
        masses += sum(0.45 * normalized(np.log(widths) - power * drop) for power in (1, 0.4))
        return cls(edges, masses, -drop)

    def refit(self, values: Array, weights: Array) -> Self:
        """Return the histogram that gives each run of bins the weight that fell in it.

        Within a run it follows the power of the profile that fits the sample best.
        """
        size, bins = effective_size(weights), len(self.masses)
        counts = np.bincount(self._bin(values), weights, bins)
        reach = -ndtri(min(1 / size, 0.1))
        levels = ndtr(np.linspace(-reach, reach, int(np.sqrt(size)) + 2))
        cuts = np.searchsorted(counts.cumsum(), levels)
        firsts = np.unique(np.concatenate([[0], cuts, cuts + 1]).clip(max=bins - 1))
        run = np.searchsorted(firsts, np.arange(bins), side="right") - 1
        relative = self.log_profile - np.maximum.reduceat(self.log_profile, firsts)[run]
        shapes = np.exp(np.outer([0, 0.25, 0.5, 0.75, 1], relative).clip(min=-200))
        shapes *= np.diff(self.edges)
        factors = np.add.reduceat(counts, firsts) / np.add.reduceat(shapes, firsts, axis=1)
        options = 0.98 * (shapes * factors[:, run]) + 0.02 * self.masses
        return replace(self, masses=options[(np.log(options) @ counts).argmax()])

    def from_normal(self, scores: Array) -> Array:
        """Return the values that have these normal scores."""
        return np.interp(ndtr(scores), self._cumulative(), self.edges)

    def to_normal(self, values: Array) -> tuple[Array, Array]:
        """Return the normal scores and the log derivative of the map."""
        scores = ndtri(np.interp(values, self.edges, self._cumulative()).clip(1e-15, 1 - 1e-15))
        log_height = np.log(self.masses / np.diff(self.edges))[self._bin(values)]
        log_slope = log_height + (scores**2 + np.log(2 * np.pi)) / 2
        inside = (self.edges[0] <= values) & (values <= self.edges[-1])
        return scores, np.where(inside, log_slope, -np.inf)

    def _bin(self, values: Array) -> Array:
        return np.searchsorted(self.edges[1:-1], values)

    def _cumulative(self) -> Array:
        return np.append(0, self.masses.cumsum())


@dataclass(frozen=True)
class StudentMixture:
    """Components with shares ``(K,)``, means ``(K, d)``, scale roots ``(K, d, d)`` and dfs."""

    shares: Array
    means: Array
    roots: Array
    dfs: Array

    @classmethod
    def fit(cls, points: Array, weights: Array, components: int, rng: np.random.Generator) -> Self:
        """Fit near-Gaussian components to standardised points, and add a defensive Cauchy one."""
        whole = _moments(points, weights[None], np.eye(len(points)))
        shares, means, covariances = whole
        if components > 1:
            shares, means, covariances = _em(points, weights, components, whole[2][0], rng)
        return cls(
            np.append((1 - _CAUCHY_SHARE) * shares, _CAUCHY_SHARE),
            np.vstack([means, whole[1]]),
            np.linalg.cholesky(np.vstack([covariances, 2 * whole[2]])),
            np.append(np.full(len(shares), 4.0 + 4 * len(points)), 1.0),
        )

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent draws, grouped by component."""
        groups = []
        counts = rng.multinomial(count, self.shares)
        for size, mean, root, df in zip(counts, self.means, self.roots, self.dfs):
            spread = np.sqrt(df / rng.chisquare(df, size))
            groups.append(mean[:, None] + root @ rng.standard_normal((len(mean), size)) * spread)
        return np.hstack(groups)

    def log_density(self, points: Array) -> Array:
        """Return the normalised log density at each point."""
        dfs = self.dfs[:, None]
        distances = _squared_distances(points, self.means, self.roots)
        return log_sum(self._log_peaks - (dfs + len(points)) / 2 * np.log(1 + distances / dfs))

    @cached_property
    def _log_peaks(self) -> Array:
        half = self.means.shape[1] / 2
        constants = [
            lgamma(v / 2 + half) - lgamma(v / 2) - half * np.log(np.pi * v) for v in self.dfs
        ]
        return (np.log(self.shares) + constants - np.linalg.slogdet(self.roots)[1])[:, None]


def _em(
    points: Array, weights: Array, components: int, overall: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the shares, means and covariances of a Gaussian mixture, by weighted EM."""
    most = _EM_POINTS * components * (1 + len(points))
    if len(weights) > most:
        kept = rng.random(len(weights)) < most * weights
        points, weights = points[:, kept], normalized(np.log(weights[kept].clip(min=1 / most)))
    # Seeds that are far from the mean are more likely, since the tails need components most.
    chance = weights * (points**2).sum(axis=0)
    means = points[:, rng.choice(len(weights), components, p=chance / chance.sum())].T
    shares = np.full(components, 1 / components)
    covariances = np.tile(overall, (components, 1, 1))
    for _ in range(_EM_STEPS):
        roots = np.linalg.cholesky(covariances)
        log_peaks = np.log(shares) - np.linalg.slogdet(roots)[1]
        log_terms = log_peaks[:, None] - _squared_distances(points, means, roots) / 2
        owned = np.exp(np.maximum(log_terms - log_terms.max(axis=0), -50))
        owned *= weights / owned.sum(axis=0)
        shares, means, covariances = _moments(points, owned, overall)
    return shares, means, covariances


def _moments(points: Array, owned: Array, prior: Array) -> tuple[Array, Array, Array]:
    """Return each component's share, mean and covariance, from its weights ``(K, n)``.

    A few pseudo-observations with the prior covariance keep a component from collapsing.
    """
    shares = owned.sum(axis=1)
    means = owned @ points.T / shares[:, None]
    centred = points - means[:, :, None]
    scatter = (centred * owned[:, None]) @ centred.transpose(0, 2, 1)
    pseudo = 2 / effective_size(owned.sum(axis=0))
    covariances = (scatter + pseudo * prior) / (shares + pseudo)[:, None, None]
    return shares / shares.sum(), means, covariances


def _squared_distances(points: Array, means: Array, roots: Array) -> Array:
    whitened = np.linalg.inv(roots) @ (points - means[:, :, None])
    return np.einsum("kdn,kdn->kn", whitened, whitened)


@dataclass(frozen=True)
class Copula:
    """A mixture over normal scores, mapped by its margins to the coordinates of a mode's frame."""

    centre: Array
    frame: Array
    margins: tuple[Spline | Histogram, ...]
    mixture: StudentMixture

    @classmethod
    def laplace(cls, mode: Mode, discrete: Array, df: float, follow_profiles: bool) -> Self:
        """Return a Student-t with the mode's curvature."""
        size = len(discrete)
        frame, root, continuous = np.eye(size), np.eye(size), np.ix_(~discrete, ~discrete)
        frame[continuous] = mode.frame()
        root[continuous] = 1.2 * frame[continuous] @ mode.root
        unit = np.array([0.0, 1.0])
        margins: list[Spline | Histogram] = [Spline(unit, unit)] * size
        for axis, profile in zip(np.flatnonzero(discrete), mode.profiles):
            offsets = profile.positions - mode.point[axis]
            near = offsets[profile.log_density >= profile.log_density.max() - 2]
            if follow_profiles and not profile.is_smooth():
                margins[axis] = Histogram.of(offsets, profile.log_density)
            else:
                root[axis, axis] = 1 + np.abs(near).max()
        mixture = StudentMixture(np.ones(1), np.zeros((1, size)), root[None], np.array([df]))
        return cls(mode.point[:, None], frame, tuple(margins), mixture)

    def refit(self, points: Array, weights: Array, most: int, rng: np.random.Generator) -> Self:
        """Return the fit to weighted points, with as many components as they support."""
        size, effective = len(points), effective_size(weights)
        if effective < 5 + 2 * size:
            return self
        relevant = weights > 1e-4 / len(weights)
        rows, weights = self.frame @ (points[:, relevant] - self.centre), weights[relevant]
        margins = tuple(margin.refit(row, weights) for margin, row in zip(self.margins, rows))
        # The few points far out in a heavy tail would otherwise set the scale of the bulk.
        scores = np.array([m.to_normal(row)[0] for m, row in zip(margins, rows)]).clip(-5, 5)
        components = int(np.clip(effective / (8 * (size + 1) * (size + 2)), 1, most))
        mixture = StudentMixture.fit(scores, weights / weights.sum(), components, rng)
        return replace(self, margins=margins, mixture=mixture)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return draws as columns."""
        scores = self.mixture.draw(count, rng)
        rows = np.array([margin.from_normal(row) for margin, row in zip(self.margins, scores)])
        return self.centre + np.linalg.inv(self.frame) @ rows

    def log_density(self, points: Array) -> Array:
        """Return the normalised log density at each column."""
        rows = self.frame @ (points - self.centre)
        scores, log_slopes = zip(*(m.to_normal(row) for m, row in zip(self.margins, rows)))
        log_jacobian = sum(log_slopes) + np.linalg.slogdet(self.frame)[1]
        return self.mixture.log_density(np.array(scores)) + log_jacobian


@dataclass(frozen=True)
class Proposal:
    """A copula for each mode, and a defensive Cauchy on each that adaptation leaves alone.

    Those have unbounded support, so nothing that the fits have missed is out of reach.
    """

    shares: Array
    fits: tuple[Copula, ...]
    defensive: tuple[Copula, ...]

    @classmethod
    def around(cls, modes: Sequence[Mode], discrete: Array) -> Self:
        """Return the first proposal, from the curvature at the modes."""
        df = 3.0 + len(discrete) / 2
        return cls(
            _floored(normalized(np.array([mode.log_mass for mode in modes])), 0.5),
            tuple(Copula.laplace(mode, discrete, df, follow_profiles=True) for mode in modes),
            tuple(Copula.laplace(mode, discrete, 1.0, follow_profiles=False) for mode in modes),
        )

    def refit(self, points: Array, weights: Array, most: int, rng: np.random.Generator) -> Self:
        """Return the fit to weighted points ``(n, d)``, with at most `most` components a mode."""
        columns = np.ascontiguousarray(points.T)
        owned = weights[None]
        if len(self.fits) > 1:
            log_terms = self._log_terms(columns)
            owned = np.exp(log_terms - log_sum(log_terms)).reshape(2, len(self.fits), -1)
            owned = owned.sum(axis=0) * weights + 1e-300
        masses = owned.sum(axis=1)
        fits = tuple(
            fit.refit(columns, mine / mass, most, rng)
            for fit, mine, mass in zip(self.fits, owned, masses)
        )
        return type(self)(_floored(masses / masses.sum(), _LEAST_SHARE), fits, self.defensive)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return independent points ``(count, d)``, in no random order, and their log density."""
        counts = rng.multinomial(count, self._all_shares())
        columns = np.hstack([c.draw(n, rng) for c, n in zip(self.fits + self.defensive, counts)])
        return columns.T, self.log_density(columns)

    def log_density(self, columns: Array) -> Array:
        """Return the normalised log density at each column."""
        return log_sum(self._log_terms(columns))

    def _all_shares(self) -> Array:
        return np.outer([1 - _DEFENSIVE_SHARE, _DEFENSIVE_SHARE], self.shares).ravel()

    def _log_terms(self, columns: Array) -> Array:
        log_densities = np.array([c.log_density(columns) for c in self.fits + self.defensive])
        return log_densities + np.log(self._all_shares())[:, None]


def _floored(shares: Array, spread: float) -> Array:
    return (1 - spread) * shares + spread / len(shares)
