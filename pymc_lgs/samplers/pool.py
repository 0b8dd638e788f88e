"""An importance sample."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.proposal import Proposal
from pymc_lgs.samplers.target import SamplerFailed, Target
from pymc_lgs.samplers.weights import effective_size, log_sum, normalized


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
