"""Separate modes for Hamiltonian walkers: a metric for each, and jumps that weigh them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient, Walkers
from pymc_lgs.samplers.hmc.warmup import Metric
from pymc_lgs.samplers.target import normalized

_FEWEST_STATES = 8
_OPEN_BORDER = 0.04  # the share of a region's steps that cross into another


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


@dataclass(frozen=True)
class Regions:
    """A Gaussian fit to each mode. A point belongs to the fit under which it is likeliest.

    Attributes
    ----------
    centres, metrics
        The fits' means and the roots of their covariances.
    heights
        The mean log density in each.
    """

    centres: Array
    metrics: tuple[Metric, ...]
    heights: Array

    @classmethod
    def around(cls, history: Walkers, members: list[Array], metric: Metric) -> Self:
        """Return a rough first fit to each cluster. `metric` serves where that tells nothing."""
        groups = [Walkers(*(np.concatenate(field[:, own]) for field in history)) for own in members]
        return cls(
            np.array([own.points.mean(axis=0) for own in groups]),
            tuple(metric.rescaled(own.points, own.gradients) for own in groups),
            np.array([own.log_density.mean() for own in groups]),
        )

    def __len__(self) -> int:
        return len(self.metrics)

    @cached_property
    def _log_volumes(self) -> Array:
        return np.array([metric.log_volume for metric in self.metrics])

    def labels(self, points: Array) -> Array:
        """Return the region of each point, for any leading axes."""
        if len(self) == 1:
            return np.zeros(points.shape[:-1], int)
        squares = [(m.whiten(points - c) ** 2).sum(-1) for c, m in zip(self.centres, self.metrics)]
        return (np.stack(squares, axis=-1) / 2 + self._log_volumes).argmin(axis=-1)

    def metric(self, labels: Array) -> LocalMetrics:
        """Return the metric for points with these labels."""
        return LocalMetrics(self.metrics, labels)

    def refit(self, history: Walkers, rng: np.random.Generator) -> Self:
        """Fit to the walkers' states. Regions between which they walk freely become one."""
        labels = self.labels(history.points)
        steps = np.zeros((len(self), len(self)))
        np.add.at(steps, (labels[:-1], labels[1:]), 1)
        open_ = np.minimum(steps, steps.T) > _OPEN_BORDER * steps.sum(axis=1)
        merged = connected_components(open_, directed=False)[1]
        fits = []
        for label in np.flatnonzero(np.bincount(merged[labels].ravel()) >= _FEWEST_STATES):
            own = history.take(merged[labels] == label)
            metric = self.metrics[np.argmax(merged == label)].refit(own.points, own.gradients, rng)
            fits.append((own.points.mean(axis=0), metric, own.log_density.mean()))
        centres, metrics, heights = zip(*fits)
        return type(self)(np.array(centres), metrics, np.array(heights))

    def jump(self, walkers: Walkers, gradient: Gradient, rng: np.random.Generator) -> Walkers:
        """Offer each walker the point that is placed in another region as it is in its own."""
        chances = 0.8 * normalized(self.heights + self._log_volumes) + 0.2 / len(self)
        old = self.labels(walkers.points)
        new = rng.choice(len(self), len(old), p=chances)
        # Mirror images are skewed in opposite directions.
        signs = np.where(self.centres < -np.array([m.scales for m in self.metrics]), -1, 1)
        white = self.metric(old).whiten(walkers.points - self.centres[old]) * signs[old]
        points = self.centres[new] + self.metric(new).push(white * signs[new])
        values, gradients = gradient(points)
        worth = self._log_volumes - np.log(chances)
        gains = values + worth[new] - walkers.log_density - worth[old]
        taken = np.isfinite(values + gradients.sum(axis=1)) & (self.labels(points) == new)
        taken &= gains > -rng.standard_exponential(len(old))
        return walkers.where(taken, points, values, gradients)
