"""The density to be sampled, and what is known of its peaks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_lgs.arrays import Array

_NARROWEST_RIDGE = 0.4
_NUDGES = np.linspace(-1e-12, 1e-12, 12)  # many, as coarse rounding often repeats itself


class SamplerFailed(RuntimeError):
    """The sampler's own checks show that it cannot do the job. The message is the reason."""


@dataclass(frozen=True)
class Target:
    """A log density that is evaluated in batches.

    Attributes
    ----------
    log_density
        Maps points ``(B, d)`` in unconstrained coordinates to values ``(B,)``, Jacobians
        included. ``-inf`` is zero density and NaN is a failed evaluation.
    start
        Where the search for modes begins. It may be far off, or outside the support.
    discrete
        Marks the coordinates that are integers, held as floats.
    cost
        A deterministic estimate of the seconds that one point takes.
    """

    log_density: Callable[[Array], Array]
    start: Array
    discrete: Array
    cost: float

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

    def verified_above(self, ceiling: float) -> Self:
        """Return the target in which a value above the ceiling fails unless it can be reproduced.

        At absurd points, such as a noise of 1e-40, rounding can pass for a towering peak. Unlike
        a real one, it changes when the last digits of the point do.
        """

        def log_density(points: Array) -> Array:
            values = self.evaluate(points)
            high = np.flatnonzero(values > ceiling)
            again = self.evaluate(points[high] * (1 + _NUDGES[:, None, None]))
            values[high[~(np.abs(again - values[high]) < 1).all(axis=0)]] = np.nan
            return values

        return replace(self, log_density=log_density)

    def rounded(self, points: Array) -> Array:
        """Return the points with their discrete coordinates at the nearest integers."""
        return np.where(self.discrete, np.rint(points), points)

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """Return the number of points that take about this long, within bounds."""
        return int(min(max(seconds / max(self.cost, 1e-9), least), most))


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
    """A local maximum and the shape of the density around it.

    Attributes
    ----------
    point, log_density
        The position ``(d,)`` and the value there.
    root
        Square root of the Laplace covariance of the continuous coordinates.
    profiles
        One for each discrete coordinate, in order.
    """

    point: Array
    log_density: float
    root: Array
    profiles: tuple[Profile, ...] = ()

    @property
    def ceiling(self) -> float:
        """A log density that would be a surprise, if this is the highest mode."""
        return self.log_density + 5

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the mass, up to a constant that all modes share."""
        return self.log_density + float(np.linalg.slogdet(self.root)[1])

    def frame(self) -> Array:
        """Return the matrix that standardises the continuous coordinates and widens any ridge.

        It mixes coordinates only along a ridge, as skew and long tails belong to single ones.
        """
        sds = np.linalg.norm(self.root, axis=1)
        axes, widths, _ = np.linalg.svd(self.root / sds[:, None])
        return axes / np.minimum(widths / _NARROWEST_RIDGE, 1) @ axes.T / sds
