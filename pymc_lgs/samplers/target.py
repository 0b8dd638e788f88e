"""The density to be sampled, what is known of its peaks, and importance weights on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array

NEGLIGIBLE_MASS = 1e-3
"""The share of the mass that may lie, unexamined, at points where the density fails."""
SUSPECTS = 32
"""How many such points a sampler reports where they hold more."""

_NARROWEST_RIDGE = 0.4
_SHARES_OF_THE_WAY = np.array([0, 0.07, 0.19, 0.37, 0.53, 0.71, 0.88, 1])[:, None, None]
_NUDGES = np.linspace(-1e-12, 1e-12, 13)  # many, as coarse rounding often repeats itself


@dataclass(frozen=True)
class Hyperprior:
    """What is known of the coordinates before the data. It only guides the search for modes."""

    log_density: Callable[[Array], Array] = lambda points: np.zeros(len(points))
    """It may be improper."""
    values: Callable[[Array], Array] = np.asarray
    """Maps points to the model's own values, each of which rises with its coordinate."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Those of the variables whose elements the coordinates are. Empty for one vector."""
    only_scales: bool = False
    """Whether all are scales of Gaussian terms, which seldom have more than one mode."""


@dataclass(frozen=True)
class Target:
    """A log density that is evaluated in batches, in unconstrained coordinates."""

    log_density: Callable[[Array], Array]
    """Maps ``(B, d)`` to ``(B,)``, Jacobians included. ``-inf`` is zero density, NaN a failure."""
    start: Array
    """Where the search for modes begins. It may be far off, or outside the support."""
    discrete: Array
    """Marks the coordinates that are integers, held as floats."""
    cost: float
    """A deterministic estimate of the seconds that one point takes."""
    prior: Hyperprior = Hyperprior()

    def evaluate(self, points: Array) -> Array:
        """Return the log density at points ``(..., d)``, with ``+inf`` counted as a failure."""
        if not points.size:
            return np.empty(points.shape[:-1])
        # Overflow is expected: the search and the proposal's tails reach absurd values on purpose.
        with np.errstate(all="ignore"):
            values = self.log_density(self.rounded(points).reshape(-1, points.shape[-1]))
        return np.where(values == np.inf, np.nan, values).reshape(points.shape[:-1])

    def height(self, points: Array) -> Array:
        """Return the log density with failures as ``-inf``, for comparing points."""
        return np.fmax(self.evaluate(points), -np.inf)

    def valley_depths(self, point: Array, others: Array) -> Array:
        """Return how far the log density dips on the line from the point, or points, to others."""
        heights = self.height(point + _SHARES_OF_THE_WAY * (others - point)).clip(min=-1e300)
        left, right = np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1]
        return (np.minimum(left, right) - heights).max(axis=0)

    def variables(self) -> list[Array]:
        """Return the numbers of each variable's coordinates, in the variable's shape."""
        shapes = self.prior.shapes or (self.start.shape,)
        parts = np.split(np.arange(len(self.start)), np.cumsum([prod(shape) for shape in shapes]))
        return [part.reshape(shape) for part, shape in zip(parts, shapes)]

    def restricted(self, point: Array, axes: Array, shapes: tuple[tuple[int, ...], ...]) -> Self:
        """Return the density in some coordinates, with the others held at the point."""

        def on_axes(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
            def at(rows: Array) -> Array:
                points = np.tile(point, (len(rows), 1))
                points[:, axes] = rows
                return function(points)

            return lambda rows: np.concatenate(
                [at(part) for part in np.array_split(rows, 1 + len(rows) * len(point) // 2**22)]
            )

        prior = Hyperprior(
            on_axes(self.prior.log_density),
            on_axes(lambda points: self.prior.values(points)[:, axes]),
            shapes,
            self.prior.only_scales,
        )
        density = on_axes(self.log_density)
        return type(self)(density, self.start[axes], self.discrete[axes], self.cost, prior)

    def jitter(self, points: Array) -> Array:
        """Return how much the log density varies with the last digits of each point."""
        return np.ptp(self.evaluate(points * (1 + _NUDGES[:, None, None])), axis=0)

    def verified_above(self, ceiling: float) -> Self:
        """Return the target in which a value above the ceiling fails unless it can be reproduced.

        At absurd points, such as a noise of 1e-40, rounding can pass for a towering peak. Unlike
        a real one, it changes when the last digits of the point do.
        """

        def log_density(points: Array) -> Array:
            values = self.evaluate(points)
            if len(high := np.flatnonzero(values > ceiling)):
                values[high[~(self.jitter(points[high]) < 1)]] = np.nan
            return values

        return replace(self, log_density=log_density)

    def rounded(self, points: Array) -> Array:
        """Return the points with their discrete coordinates at the nearest integers."""
        return np.where(self.discrete, np.rint(points), points)

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """Return the number of points that take about this long, within bounds."""
        return int(min(max(seconds / max(self.cost, costs.ELEMENT), least), most))


@dataclass(frozen=True)
class Profile:
    """The log density along one discrete coordinate, at increasing integer positions."""

    positions: Array
    log_density: Array

    def is_smooth(self) -> bool:
        """Return whether it is a single wide hump, which a continuous density fits as well."""
        top = self.log_density.max()
        rises = np.diff(self.log_density[self.log_density > top - 20]) > 0
        return bool((self.log_density > top - 2).sum() > 10 and (rises[1:] <= rises[:-1]).all())


@dataclass(frozen=True)
class Mode:
    """A local maximum and the shape of the density around it."""

    point: Array
    log_density: float
    root: Array
    """Square root of the Laplace covariance of the continuous coordinates."""
    profiles: tuple[Profile, ...] = ()
    """One for each discrete coordinate, in order."""
    regular: bool = True
    """Whether it is a smooth peak: not a wall, a cusp, a plateau or the end of a long climb."""

    @property
    def ceiling(self) -> float:
        """A log density that would be a surprise, if this is the highest mode."""
        return self.log_density + 5

    @cached_property
    def log_mass(self) -> float:
        """Laplace's estimate of the mass, up to a constant that all modes share."""
        return self.log_density + float(np.linalg.slogdet(self.root)[1])

    @cached_property
    def whitener(self) -> Array:
        """The inverse of `root`."""
        return np.linalg.inv(self.root)

    @property
    def sds(self) -> Array:
        """Laplace's estimate of the sd of each continuous coordinate."""
        return np.linalg.norm(self.root, axis=1)

    def frame(self) -> Array:
        """Return the matrix that standardises the continuous coordinates and widens any ridge.

        It mixes coordinates only along a ridge, as skew and long tails belong to single ones.
        """
        sds = self.sds
        axes, widths, _ = np.linalg.svd(self.root / sds[:, None])
        return axes / np.minimum(widths / _NARROWEST_RIDGE, 1) @ axes.T / sds


def along(point: Array, axes: Array | int, positions: Array) -> Array:
    """Return copies of the point, each with one of the axes at one of the positions."""
    return np.where(np.equal.outer(axes, np.arange(len(point))), positions[..., None], point)


def log_sum(log_terms: Array) -> Array:
    """Return the log of the sum over the first axis."""
    top = np.maximum(log_terms.max(axis=0), -1e300)
    # The floor keeps exp off its slow path for denormal numbers.
    return top + np.log(np.exp(np.maximum(log_terms - top, -700)).sum(axis=0))


def normalized(log_weights: Array) -> Array:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(weights: Array) -> float:
    """Return the number of equally weighted points that these weights are worth."""
    return float(weights.sum() ** 2 / (weights @ weights))
