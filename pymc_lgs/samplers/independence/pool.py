"""An importance sample, and what to make of its points at which the density failed."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.proposal import Proposal
from pymc_lgs.samplers.target import (
    NEGLIGIBLE_MASS,
    SUSPECTS,
    Target,
    effective_size,
    log_sum,
    normalized,
)

_MOST_EXAMINED = 200


@dataclass(frozen=True)
class Pool:
    """Independent points from one proposal, with the target's and the proposal's log density."""

    proposal: Proposal
    points: Array
    log_density: Array
    log_proposal: Array

    @classmethod
    def draw(cls, target: Target, proposal: Proposal, count: int, rng: np.random.Generator) -> Self:
        """Draw and evaluate `count` points."""
        points, log_proposal = proposal.draw(count, rng)
        return cls(proposal, points, target.evaluate(points), log_proposal)

    def extended(self, target: Target, count: int, rng: np.random.Generator) -> Self:
        """Return the pool with `count` more points."""
        more = self.draw(target, self.proposal, count, rng)
        return type(self)(
            self.proposal,
            np.vstack([self.points, more.points]),
            np.append(self.log_density, more.log_density),
            np.append(self.log_proposal, more.log_proposal),
        )

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def log_weights(self) -> Array:
        """The log importance weights, ``-inf`` where the evaluation failed."""
        log_weights = np.fmax(self.log_density - self.log_proposal, -np.inf)
        if log_weights.max() == -np.inf:
            raise SamplerFailed("no proposed point has positive density")
        return log_weights

    @cached_property
    def weights(self) -> Array:
        """The importance weights, summing to one."""
        return normalized(self.log_weights)

    @property
    def log_integral(self) -> float:
        """The importance sampling estimate of the log integral of the density."""
        return float(log_sum(self.log_weights) - np.log(len(self)))

    @property
    def spread(self) -> Array:
        """The target's mean absolute deviation in each coordinate."""
        return self.weights @ np.abs(self.points - self.weights @ self.points) + 1e-300

    @property
    def efficiency(self) -> float:
        """The effective sample size per point."""
        return effective_size(self.weights) / len(self)


class Failures(NamedTuple):
    """The share of the mass that failed points would hold, were they like their neighbours.

    If it is not negligible, `points` are some of them, drawn by that mass.
    """

    mass: float
    points: Array


def failures_in(target: Target, pool: Pool, rng: np.random.Generator) -> Failures:
    """Weigh the points at which the density is NaN.

    Failed points count as zero density. That is harmless where their mass is negligible, and it is
    what the model means where they lie beyond an edge of the support, as under a square root.

    Raises
    ------
    SamplerFailed
        If they are holes inside the region that holds the mass.
    """
    failed = np.isnan(pool.log_density)
    if not failed.any():
        return Failures(0.0, pool.points[:0])
    centre, spread = pool.weights @ pool.points, pool.spread
    lost = pool.points[rng.permutation(np.flatnonzero(failed))[:_MOST_EXAMINED]]
    valid = rng.permutation(np.flatnonzero(~failed))[:4000]
    neighbours = valid[_nearest((lost - centre) / spread, (pool.points[valid] - centre) / spread)]
    imputed = pool.weights[neighbours] * failed.sum() / len(lost)
    mass = float(imputed.sum() / (1 + imputed.sum()))
    if mass < NEGLIGIBLE_MASS:
        return Failures(mass, lost[:0])
    # Beyond an edge, going further from the valid neighbour fails too.
    suspects = rng.choice(len(lost), SUSPECTS, p=imputed / imputed.sum())
    inside = pool.points[neighbours[suspects]]
    outward = (lost[suspects] - inside) / spread
    outward *= spread / np.linalg.norm(outward, axis=1, keepdims=True)
    beyond = lost[suspects] + np.array([0.5, 2.0])[:, None, None] * outward
    if (target.height(beyond) > -np.inf).any(axis=0).mean() > 0.5:
        raise SamplerFailed(f"the density cannot be evaluated on about {mass:.1%} of its mass")
    return Failures(mass, target.rounded(lost[np.unique(suspects)]))


def _nearest(points: Array, others: Array) -> Array:
    return ((others**2).sum(axis=1) - 2 * points @ others.T).argmin(axis=1)
