"""Many Hamiltonian chains that step together, so that each gradient is one batch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array

type Gradient = Callable[[Array], tuple[Array, Array]]
"""Maps points, in rows, to their log densities and gradients."""

_DIVERGENCE = 1000.0


class Preconditioner(Protocol):
    """What a trajectory needs of a `Metric`."""

    def push(self, white: Array) -> Array:
        """Map steps to the density's own coordinates."""

    def pull(self, gradients: Array) -> Array:
        """Map gradients to white coordinates."""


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
        metric: Preconditioner,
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
