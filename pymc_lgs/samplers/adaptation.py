"""Adaptation of the proposal, until its points are good enough for what is asked of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_lgs.samplers.frontier import scout
from pymc_lgs.samplers.pool import Pool
from pymc_lgs.samplers.proposal import Proposal
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target
from pymc_lgs.samplers.weights import effective_size, emphasized, tempered

_MOST_ROUNDS = 14
_EASY_ROUNDS, _EASY_COVERAGE = 2, 0.5
_MOST_ATTEMPTS = 4
_GOOD_EFFICIENCY = 0.73
_LEAST_EFFICIENCY = 0.06


@dataclass
class Demand:
    """What a pool must be good for.

    Attributes
    ----------
    shortfall
        Returns the factor by which a pool should grow, or one if it will do.
    most
        The size beyond which a pool is not worth growing.
    error
        The Monte Carlo error of the result.
    progress
        Receives the fraction of the work done.
    """

    shortfall: Callable[[Pool], float]
    most: int
    error: float
    progress: Callable[[float], None]
    _done: float = 0.0

    def advance(self, share: float) -> None:
        """Report that this share of the foreseeable work is done, leaving room for a retry."""
        self._done += share * (1 - self._done) / 1.1
        self.progress(self._done)


def sufficient_pool(
    target: Target, modes: Sequence[Mode], demand: Demand, rng: np.random.Generator
) -> Pool:
    """Return a pool that meets the demand, from a proposal adapted as far as that takes.

    A pool that falls short is learnt from, so the next proposal covers what it uncovered.
    """
    learner = _Learner(target, modes, rng)
    for attempt in range(_MOST_ATTEMPTS):
        pool = learner.adapt()
        if pool.efficiency < _LEAST_EFFICIENCY:
            raise SamplerFailed(f"the best proposal has an efficiency of {pool.efficiency:.1%}")
        planned = min(demand.shortfall(pool) * len(pool), demand.most)
        pool = _grown(target, pool, planned, demand, rng)
        # At first, a heavy point is cheaper to learn from than to dilute.
        limit = min(1.6 * 2**attempt * len(pool), demand.most)
        while (factor := demand.shortfall(pool)) > 1 and factor * len(pool) <= limit:
            pool = _grown(target, pool, factor * len(pool), demand, rng)
        if factor <= 1:
            if learner.found_it_easy() and pool.efficiency > _GOOD_EFFICIENCY:
                return pool
            uncovered, joined = scout(target, pool, max(demand.error / 10, 20 / len(pool)), rng)
            # Scouts see only the near part of what is missing, hence the wide margin.
            if uncovered < demand.error / 30:
                return pool
            pool = joined
        learner.learn(pool)
    raise SamplerFailed("the density has tails that no proposal covers")


def _grown(
    target: Target, pool: Pool, size: float, demand: Demand, rng: np.random.Generator
) -> Pool:
    batch = target.affordable(0.5, 16, 50_000)
    while (missing := int(size) - len(pool)) > 0:
        pool = pool.extended(target, min(missing, batch), rng)
        demand.advance(min(batch / missing, 1))
    return pool


class _Learner:
    """Refits the proposal to the pools that it draws or is shown."""

    def __init__(self, target: Target, modes: Sequence[Mode], rng: np.random.Generator) -> None:
        self._target, self._rng = target, rng
        self._proposal = Proposal.around(modes, target.discrete)
        self._pools: list[Pool] = []
        self.rounds, self._coverage = 0, 0.0
        size = len(target.start)
        heavy = sum(mode.log_mass > modes[0].log_mass - 3 for mode in modes)
        self._least_worth = 20 + 10 * size
        self._count = (400 + 100 * size + 3 * size**2) * max(min(len(modes), 4), heavy)

    def found_it_easy(self) -> bool:
        """Whether the shape has no thin ridge to scout along.

        It must have been fitted soon, and the curvature at the modes must suit most of its mass.
        """
        return self.rounds <= _EASY_ROUNDS and self._coverage > _EASY_COVERAGE

    def adapt(self) -> Pool:
        """Return a pool from the first proposal that is good, or has stopped improving."""
        history: list[float] = []
        while True:
            pool = Pool.draw(self._target, self._proposal, self._count, self._rng)
            history.append(pool.efficiency)
            if not self.rounds:
                # The efficiency, put on the scale of two coordinates.
                self._coverage = pool.efficiency ** min(2 / pool.points.shape[1], 1)
            stalled = len(history) > 2 and 0.1 < history[-1] < 1.1 * max(history[:-1])
            good = self.rounds > 0 and history[-1] > _GOOD_EFFICIENCY
            if good or stalled or self.rounds >= _MOST_ROUNDS:
                return pool
            self.learn(pool)
            self._count = max(self._count, min(int(1.5 * self._count), 4000))

    def learn(self, pool: Pool) -> None:
        """Refit the proposal to this pool and the two before it, each counted by its worth."""
        self.rounds += 1
        self._pools = [*self._pools[-2:], pool]
        weights = [tempered(p.log_weights, self._least_worth) for p in self._pools]
        worth = [effective_size(w) for w in [p.weights for p in self._pools[:-1]] + weights[-1:]]
        joined = np.concatenate([w * share for w, share in zip(weights, worth)]) / sum(worth)
        joined = emphasized(joined, np.concatenate([p.log_density for p in self._pools]))
        points = np.vstack([p.points for p in self._pools])
        most = 1 if points.shape[1] == 1 else min(3 * self.rounds, 10)
        self._proposal = self._proposal.refit(points, joined, most, self._rng)
