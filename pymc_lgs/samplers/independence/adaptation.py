"""Adaptation of the proposal, until its points are good enough for what is asked of them.

Weights cannot reveal a region that is never proposed, such as the tip of a thin curved ridge.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.copula import StudentMixture
from pymc_lgs.samplers.independence.pool import Pool
from pymc_lgs.samplers.independence.proposal import Proposal
from pymc_lgs.samplers.target import Mode, Target, effective_size, emphasized, tempered

_MOST_ROUNDS = 14
_EASY_ROUNDS, _EASY_COVERAGE = 2, 0.5
_MOST_ATTEMPTS = 4
_GOOD_EFFICIENCY = 0.73
_LEAST_EFFICIENCY = 0.06

_TAIL_POINTS = 1500
_HEAVIEST = 6
_EXTREMES = 12


@dataclass
class PoolRequirement:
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
    target: Target, modes: Sequence[Mode], requirement: PoolRequirement, rng: np.random.Generator
) -> Pool:
    """Return a pool that meets the requirement, from a proposal adapted as far as that takes.

    A pool that falls short is learnt from, so the next proposal covers what it uncovered.
    """
    learner = _Learner(target, modes, rng)
    for attempt in range(_MOST_ATTEMPTS):
        pool = learner.adapt()
        if pool.efficiency < _LEAST_EFFICIENCY:
            raise SamplerFailed(f"the best proposal has an efficiency of {pool.efficiency:.1%}")
        planned = min(requirement.shortfall(pool) * len(pool), requirement.most)
        pool = _grown(target, pool, planned, requirement, rng)
        # At first, a heavy point is cheaper to learn from than to dilute.
        limit = min(1.6 * 2**attempt * len(pool), requirement.most)
        while (factor := requirement.shortfall(pool)) > 1 and factor * len(pool) <= limit:
            pool = _grown(target, pool, factor * len(pool), requirement, rng)
        if factor <= 1:
            if learner.found_it_easy() and pool.efficiency > _GOOD_EFFICIENCY:
                return pool
            uncovered, joined = tail_search(
                target, pool, max(requirement.error / 10, 20 / len(pool)), rng
            )
            # The search sees only the near part of what is missing, hence the wide margin.
            if uncovered < requirement.error / 30:
                return pool
            pool = joined
        learner.learn(pool)
    raise SamplerFailed("the density has tails that no proposal covers")


def _grown(
    target: Target, pool: Pool, size: float, requirement: PoolRequirement, rng: np.random.Generator
) -> Pool:
    batch = target.affordable(costs.LONG_BATCH, 16, 50_000)
    while (missing := int(size) - len(pool)) > 0:
        pool = pool.extended(target, min(missing, batch), rng)
        requirement.advance(min(batch / missing, 1))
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
        """Whether the shape has no thin ridge to search along.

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


def tail_search(
    target: Target, pool: Pool, heavy: float, rng: np.random.Generator
) -> tuple[float, Pool]:
    """Sample around the outermost and the heaviest points, along the local shape of the density.

    Returns
    -------
    uncovered : float
        The mass found at points that would each take more than the share `heavy` of the pool.
    joined : Pool
        The pool and the new points, weighted as one sample from the mixture of their proposals.
    """
    local = _local_mixture(pool, rng)
    tail_points = local.draw(_TAIL_POINTS, rng)
    columns = np.hstack([pool.points.T, tail_points])
    log_density = np.append(pool.log_density, target.evaluate(tail_points.T))
    log_wide = np.append(pool.log_proposal, pool.proposal.log_density(tail_points))
    share = _TAIL_POINTS / len(log_density)
    log_both = np.logaddexp(np.log1p(-share) + log_wide, np.log(share) + local.log_density(columns))
    joined = Pool(pool.proposal, columns.T, log_density, log_both)
    uncovered = log_density - log_wide > pool.log_integral + np.log(heavy * len(pool))
    return float(joined.weights[uncovered].sum()), joined


def _local_mixture(pool: Pool, rng: np.random.Generator) -> StudentMixture:
    """Return components at the outermost points, each shaped like the draws nearest to it."""
    draws = pool.points[np.unique(rng.choice(len(pool), 2000, p=pool.weights))]
    extremes = draws[rng.permutation(np.append(draws.argmin(0), draws.argmax(0)))[:_EXTREMES]]
    centres = np.vstack([extremes, pool.points[np.argsort(-pool.weights)[:_HEAVIEST]]])
    spread = pool.spread
    roots = np.array([_local_root((draws - centre) / spread) for centre in centres])
    count = len(centres)
    return StudentMixture(
        np.full(count, 1 / count), centres, spread[:, None] * roots, np.full(count, 3.0)
    )


def _local_root(offsets: Array) -> Array:
    size = offsets.shape[1]
    near = offsets[np.argsort((offsets**2).sum(axis=1))[: 6 + 4 * size]]
    moment = near.T @ near / len(near)
    return np.linalg.cholesky(moment + 1e-10 * (1 + moment.trace()) * np.eye(size))
