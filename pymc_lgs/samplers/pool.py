"""Importance samples, and the adaptation of the proposal that they come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.proposal import Proposal
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target
from pymc_lgs.samplers.weights import effective_size, normalized, tempered

_MOST_ROUNDS = 12
_GOOD_EFFICIENCY = 0.7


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
    def efficiency(self) -> float:
        """The effective sample size per point."""
        return effective_size(self.weights) / len(self)


class Adaptation:
    """Refits the proposal to all the pools that it has been shown."""

    def __init__(self, target: Target, modes: Sequence[Mode], rng: np.random.Generator) -> None:
        self._target, self._rng = target, rng
        self._proposal = Proposal.around(modes, target.discrete)
        self._pools: list[Pool] = []
        size = len(target.start)
        self._least_worth = 20 + 10 * size
        self._count = (400 + 50 * size + 5 * size**2) * min(len(modes), 4)

    def run(self) -> Pool:
        """Adapt until the proposal is good or stops improving, and return a pool from it."""
        history: list[float] = []
        for _ in range(_MOST_ROUNDS):
            pool = Pool.draw(self._target, self._proposal, self._count, self._rng)
            history.append(pool.efficiency)
            stalled = len(history) > 3 and max(history[-2:]) < 1.1 * max(history[:-2])
            if self._pools and (history[-1] > _GOOD_EFFICIENCY or (stalled and history[-1] > 0.1)):
                break
            self.learn(pool)
            self._count = max(self._count, min(int(1.5 * self._count), 4000))
        return pool

    def learn(self, pool: Pool) -> None:
        """Refit the proposal to this pool and the few before it, each counted by its worth."""
        self._pools = [*self._pools[-2:], pool]
        weights = [tempered(p.log_weights, self._least_worth) for p in self._pools]
        trust = [effective_size(p.weights) for p in self._pools[:-1]] + [
            effective_size(weights[-1])
        ]
        joined = np.concatenate([w * t for w, t in zip(weights, trust)]) / sum(trust)
        points = np.vstack([p.points for p in self._pools])
        most = 1 if points.shape[1] == 1 or len(self._pools) == 1 else 2 * len(self._pools)
        self._proposal = self._proposal.refit(points, joined, most, self._rng)
