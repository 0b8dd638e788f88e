"""Hamiltonian chains that step together, their metric, and their way to the bulk of a density."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array

_DIVERGENCE = 1000.0
_LEVEL_ITERATIONS = 4
_WARMUP_STEPS = 3
_LEAST_JITTER = 1e-6  # the metric is learnt from the differences between walkers

_MOST_AXES = 40
_LEAST_STRETCH = 1.25
_POINTS_PER_AXIS = 3

type Gradient = Callable[[Array], tuple[Array, Array]]
"""Maps points, in rows, to their log densities and gradients."""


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
        spreads = (np.median(np.abs(a - np.roll(a, 1, 0)), 0) for a in (points, gradients))
        return self.diagonal(self._scales(*spreads))

    def refit(self, points: Array, gradients: Array, rng: np.random.Generator) -> Self:
        """Return the fit to a sample, with the few directions that are most stretched or shrunk."""
        points, gradients = points - points.mean(axis=0), gradients - gradients.mean(axis=0)
        scales = self._scales(points.std(axis=0), gradients.std(axis=0))
        points, gradients = points / scales, gradients * scales
        width = min(_MOST_AXES, len(points) // (2 * _POINTS_PER_AXIS))
        basis = np.linalg.qr(np.hstack([_widest(a, width, rng) for a in (points, gradients)]))[0]
        spread, steepness = (_regularised_gram(a @ basis) for a in (points, gradients))
        inverse_root = _power(steepness, -0.5)
        root = steepness @ inverse_root
        covariance = inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
        variances, axes = np.linalg.eigh(covariance)
        kept = np.abs(np.log(variances)) > 2 * np.log(_LEAST_STRETCH)
        return type(self)(scales, basis @ axes[:, kept], np.sqrt(variances[kept]))

    def _scales(self, spread: Array, steepness: Array) -> Array:
        scales = np.sqrt(spread / steepness)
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


class LocalMetrics(NamedTuple):
    """Acts as a `Metric` on rows, each in the metric that its label names."""

    metrics: tuple[Metric, ...]
    labels: Array

    def push(self, white: Array) -> Array:
        """Map steps to the density's own coordinates."""
        return self._each(Metric.push, white)

    def pull(self, gradients: Array) -> Array:
        """Map gradients to white coordinates."""
        return self._each(Metric.pull, gradients)

    def whiten(self, steps: Array) -> Array:
        """Undo `push`."""
        return self._each(Metric.whiten, steps)

    def _each(self, method: Callable[[Metric, Array], Array], rows: Array) -> Array:
        if len(self.metrics) == 1:
            return method(self.metrics[0], rows)
        out = np.empty(rows.shape)
        for label, metric in enumerate(self.metrics):
            own = self.labels == label
            out[own] = method(metric, rows[own])
        return out


class Walkers(NamedTuple):
    """The state of each chain, and how its last transition went."""

    points: Array
    log_density: Array
    gradients: Array
    acceptance_rate: Array
    diverging: Array
    energy: Array

    @classmethod
    def around(cls, gradient: Gradient, starts: Array, jitter: Array) -> Self:
        """Place walkers at ``starts + jitter``, or closer to a start where there is no density."""
        for _ in range(12):
            values, gradients = gradient(starts + jitter)
            lost = ~np.isfinite(values + gradients.sum(axis=1))
            if not lost.any():
                return cls(starts + jitter, values, gradients, np.ones(len(lost)), lost, -values)
            jitter = jitter / np.where(lost, 4, 1)[:, None]
        raise SamplerFailed("the density or its gradient is not finite around the start")

    def moved(
        self,
        gradient: Gradient,
        metric: Metric | LocalMetrics,
        sizes: Array,
        steps: int,
        rng: np.random.Generator,
    ) -> Self:
        """Return the walkers after one trajectory of `steps` leapfrog steps, of their own sizes."""
        points, sizes = self.points, sizes[:, None]
        momenta = rng.standard_normal(points.shape)
        before = np.einsum("ij,ij->i", momenta, momenta) / 2 - self.log_density
        kick, diverging = metric.pull(self.gradients) * (sizes / 2), np.zeros(len(points), bool)
        for _ in range(steps):
            momenta += kick
            points = points + metric.push(momenta) * sizes
            values, gradients = gradient(points)
            kick = metric.pull(gradients) * (sizes / 2)
            momenta += kick
            energy = np.einsum("ij,ij->i", momenta, momenta) / 2 - values
            diverging |= ~(energy - before < _DIVERGENCE) | (values == np.inf)
            if diverging.any():
                # They go back to their start, because absurd points can be very slow to evaluate.
                points[diverging] = self.points[diverging]
                momenta[diverging] = kick[diverging] = 0
        rate = np.where(diverging, 0.0, np.exp(np.minimum(before - energy, 0)))
        stays = rng.random(len(rate)) >= rate
        points[stays], gradients[stays] = self.points[stays], self.gradients[stays]
        values[stays], energy[stays] = self.log_density[stays], before[stays]
        return type(self)(points, values, gradients, rate, diverging, energy)

    def where(self, moved: Array, points: Array, log_density: Array, gradients: Array) -> Self:
        """Return the walkers with the marked ones at other points."""
        return self._replace(
            points=np.where(moved[:, None], points, self.points),
            log_density=np.where(moved, log_density, self.log_density),
            gradients=np.where(moved[:, None], gradients, self.gradients),
        )

    def take(self, which: Array | int) -> Self:
        """Return some of the walkers, or from a history some of the iterations."""
        return type(self)(*(field[which] for field in self))

    def log_masses(self) -> Array:
        """Return Laplace's estimate of the mass around each walker of a history.

        Each coordinate's width is read from the size of its gradient.
        """
        widths = -np.log(np.abs(self.gradients).mean(axis=0) + 1e-300)
        return self.log_density.mean(axis=0) + widths.sum(axis=1)

    def mass_margin(self) -> float:
        """Return by how much `log_masses` must fall short to show that a mode has no mass."""
        return 15 + 3 * self.points.shape[-1] ** 0.5

    @classmethod
    def stacked(cls, states: list[Self]) -> Self:
        """Return a history: each field has the iteration as its first axis."""
        return cls(*map(np.array, zip(*states)))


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

    `jitter` is how far around, and `iterations` is the most to make. Raises `SamplerFailed` if
    there is no density around the starts.
    """
    count, size = starts.shape
    jitter = max(jitter, _LEAST_JITTER)
    walkers = Walkers.around(gradient, starts, rng.uniform(-jitter, jitter, starts.shape))
    metric = Metric.diagonal(np.ones(size))
    # Far from the bulk the curvature differs from place to place, so each has its own step size.
    sizes, states, heights = np.full(count, 0.7 * size**-0.25), [], []
    for iteration in range(iterations):
        metric = metric.rescaled(walkers.points, walkers.gradients)
        states.append(walkers := walkers.moved(gradient, metric, sizes, _WARMUP_STEPS, rng))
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
