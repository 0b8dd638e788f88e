"""The proposal: around each mode, flexible margins joined by a mixture copula."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.copula import Histogram, Spline, StudentMixture
from pymc_lgs.samplers.target import Mode, effective_size, log_sum, normalized

_GUARD_SHARE = 0.015
_LEAST_SHARE = 0.1  # split among the modes whatever their mass, so that a light one is learnt too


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
        size, worth = len(points), effective_size(weights)
        if worth < 5 + 2 * size:
            return self
        relevant = weights > 1e-4 / len(weights)
        rows, weights = self.frame @ (points[:, relevant] - self.centre), weights[relevant]
        margins = tuple(margin.refit(row, weights) for margin, row in zip(self.margins, rows))
        # The few points far out in a heavy tail would otherwise set the scale of the bulk.
        scores = np.array([m.to_normal(row)[0] for m, row in zip(margins, rows)]).clip(-5, 5)
        components = int(np.clip(worth / (8 * (size + 1) * (size + 2)), 1, most))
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
    """A copula for each mode, and a Cauchy guard on each that adaptation cannot take away.

    The guards have unbounded support, so nothing that the fits have missed is out of reach.
    """

    shares: Array
    fits: tuple[Copula, ...]
    guards: tuple[Copula, ...]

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
        return type(self)(_floored(masses / masses.sum(), _LEAST_SHARE), fits, self.guards)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return independent points ``(count, d)``, in no random order, and their log density."""
        counts = rng.multinomial(count, self._all_shares())
        columns = np.hstack([c.draw(n, rng) for c, n in zip(self.fits + self.guards, counts)])
        return columns.T, self.log_density(columns)

    def log_density(self, columns: Array) -> Array:
        """Return the normalised log density at each column."""
        return log_sum(self._log_terms(columns))

    def _all_shares(self) -> Array:
        return np.outer([1 - _GUARD_SHARE, _GUARD_SHARE], self.shares).ravel()

    def _log_terms(self, columns: Array) -> Array:
        log_densities = np.array([c.log_density(columns) for c in self.fits + self.guards])
        return log_densities + np.log(self._all_shares())[:, None]


def _floored(shares: Array, spread: float) -> Array:
    return (1 - spread) * shares + spread / len(shares)
