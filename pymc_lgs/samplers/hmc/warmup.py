"""The way from a starting point to the bulk of a density, and the metric learnt on it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient, Walkers

_LEVEL_ITERATIONS = 4
_STEPS = 3
_LEAST_JITTER = 1e-6  # the metric is learnt from the differences between walkers

_MOST_AXES = 40
_LEAST_STRETCH = 1.25
_POINTS_PER_AXIS = 3


@dataclass(frozen=True)
class Metric:
    """The map ``diag(scales) @ (I + axes @ diag(stretches - 1) @ axes.T)``. Vectors are rows.

    For a Gaussian, the geometric mean of the points' covariance and the inverse of the gradients'
    is the true covariance, wherever the points lie. So it can be learnt before chains converge.
    """

    scales: Array
    axes: Array
    stretches: Array

    @classmethod
    def diagonal(cls, scales: Array) -> Self:
        """Return the map that only rescales coordinates."""
        return cls(scales, np.empty((len(scales), 0)), np.empty(0))

    @property
    def log_volume(self) -> float:
        """The log determinant of the map."""
        return float(np.log(self.scales).sum() + np.log(self.stretches).sum())

    def rescaled(self, points: Array, gradients: Array) -> Self:
        """Return a diagonal fit that a few wild points, far from the bulk, do not spoil."""
        spread, force = (np.median(np.abs(a - np.roll(a, 1, 0)), 0) for a in (points, gradients))
        return self.diagonal(self._scales(spread, force))

    def refit(self, points: Array, gradients: Array, rng: np.random.Generator) -> Self:
        """Return the fit to a sample, with the few directions that are most stretched or shrunk."""
        points, gradients = points - points.mean(axis=0), gradients - gradients.mean(axis=0)
        scales = self._scales(points.std(axis=0), gradients.std(axis=0))
        points, gradients = points / scales, gradients * scales
        width = min(_MOST_AXES, len(points) // (2 * _POINTS_PER_AXIS))
        basis = np.linalg.qr(np.hstack([_widest(a, width, rng) for a in (points, gradients)]))[0]
        spread, force = (_regularised_gram(a @ basis) for a in (points, gradients))
        inverse_root = _power(force, -0.5)
        root = force @ inverse_root
        variances, axes = np.linalg.eigh(
            inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
        )
        kept = np.abs(np.log(variances)) > 2 * np.log(_LEAST_STRETCH)
        return type(self)(scales, basis @ axes[:, kept], np.sqrt(variances[kept]))

    def _scales(self, spread: Array, force: Array) -> Array:
        scales = np.sqrt(spread / force)
        return np.where(np.isfinite(scales) & (scales > 0), scales, self.scales)

    def push(self, white: Array) -> Array:
        """Map steps to the density's own coordinates."""
        return self.scales * self._stretched(white, self.stretches)

    def pull(self, gradients: Array) -> Array:
        """Map gradients to white coordinates."""
        return self._stretched(gradients * self.scales, self.stretches)

    def whiten(self, steps: Array) -> Array:
        """Undo `push`."""
        return self._stretched(steps / self.scales, 1 / self.stretches)

    def _stretched(self, rows: Array, stretches: Array) -> Array:
        if not len(stretches):
            return rows
        return rows + (rows @ self.axes * (stretches - 1)) @ self.axes.T


class Warmup(NamedTuple):
    """The walkers' states after each iteration, and a rough tuning at the end."""

    states: list[Walkers]
    metric: Metric
    step_size: float

    @property
    def history(self) -> Walkers:
        """The states once the walkers had stopped climbing."""
        return Walkers.stacked(self.states[-_LEVEL_ITERATIONS:])


@np.errstate(all="ignore")
def warm_up(
    gradient: Gradient,
    starts: Array,
    rng: np.random.Generator,
    jitter: float = 1.0,
    iterations: int = 200,
) -> Warmup:
    """Move a walker from around each row of `starts` until nearly all have stopped climbing.

    `jitter` is how far around, and `iterations` is the most to make.

    Raises
    ------
    SamplerFailed
        If there is no density around the starts.
    """
    count, size = starts.shape
    jitter = max(jitter, _LEAST_JITTER)
    walkers = Walkers.around(gradient, starts, rng.uniform(-jitter, jitter, starts.shape))
    metric = Metric.diagonal(np.ones(size))
    # Far from the bulk the curvature differs from place to place, so each has its own step size.
    sizes, states, heights = np.full(count, 0.7 * size**-0.25), [], []
    for iteration in range(iterations):
        metric = metric.rescaled(walkers.points, walkers.gradients)
        states.append(walkers := walkers.moved(gradient, metric, sizes, _STEPS, rng))
        rate = walkers.acceptance_rate
        sizes = np.minimum(sizes * np.where(rate > 0.01, 2 ** (1.5 * rate - 1), 0.3), 1.0)
        heights.append(np.quantile(walkers.log_density, 0.15))
        if iteration >= 2 * _LEVEL_ITERATIONS:
            gain = heights[-1] - heights[-1 - _LEVEL_ITERATIONS]
            if gain < 0.5 * np.sqrt(size) and np.median(rate) > 0.01:
                break
    return Warmup(states, metric, float(np.median(sizes)))


def _widest(rows: Array, count: int, rng: np.random.Generator) -> Array:
    """Return columns that roughly span the `count` leading principal components."""
    basis = rng.standard_normal((rows.shape[1], min(count, rows.shape[1])))
    for _ in range(2):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    return basis


def _regularised_gram(rows: Array) -> Array:
    gram = rows.T @ rows / len(rows)
    return gram + 1e-7 * (1 + np.diag(gram).max()) * np.eye(len(gram))


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T
