"""Many Hamiltonian chains that step together, so that each gradient is one batch."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.metric import Metric
from pymc_lgs.samplers.target import SamplerFailed

type Gradient = Callable[[Array], tuple[Array, Array]]
"""Maps points, in rows, to their log densities and gradients."""

_DIVERGENCE = 1000.0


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
        self, gradient: Gradient, metric: Metric, sizes: Array, steps: int, rng: np.random.Generator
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
                # They wait at home, because absurd points can be very slow to evaluate.
                points[diverging], momenta[diverging], kick[diverging] = (
                    self.points[diverging],
                    0,
                    0,
                )
        rate = np.where(diverging, 0.0, np.exp(np.minimum(before - energy, 0)))
        stays = rng.random(len(rate)) >= rate
        points[stays], gradients[stays] = self.points[stays], self.gradients[stays]
        values[stays], energy[stays] = self.log_density[stays], before[stays]
        return type(self)(points, values, gradients, rate, diverging, energy)

    def take(self, which: Array) -> Self:
        """Return some of the walkers."""
        return type(self)(*(field[which] for field in self))

    @classmethod
    def stacked(cls, states: list[Self]) -> Self:
        """Return a history: each field has the iteration as its first axis."""
        return cls(*map(np.array, zip(*states)))
