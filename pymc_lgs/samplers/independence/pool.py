"""Importance samples, from a proposal that is adapted until they are good enough for their use.

Weights cannot reveal a region that is never proposed, such as the tip of a thin curved ridge.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.proposal import Proposal, StudentMixture
from pymc_lgs.samplers.target import (
    NEGLIGIBLE_MASS,
    SUSPECTS,
    Mode,
    Target,
    effective_size,
    log_sum,
    normalized,
)

_MOST_EXAMINED = 200

_MOST_ROUNDS = 14
_EASY_ROUNDS, _EASY_COVERAGE = 2, 0.5
_MOST_ATTEMPTS = 4
_GOOD_EFFICIENCY = 0.73
_LEAST_EFFICIENCY = 0.06

_TAIL_POINTS = 1500
_HEAVIEST = 6
_EXTREMES = 12
_TAIL_SHARE = 0.25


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
    Raises `SamplerFailed` if they are holes inside the region that holds the mass.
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


@dataclass
class PoolRequirement:
    """What a pool must be good for."""

    shortfall: Callable[[Pool], float]
    """Returns the factor by which a pool should grow, or one if it will do."""
    most: int
    """The size beyond which a pool is not worth growing."""
    error: float
    """The Monte Carlo error of the result."""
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
    adaptation = _Adaptation(target, modes, rng)
    for attempt in range(_MOST_ATTEMPTS):
        pool = adaptation.adapt()
        if pool.efficiency < _LEAST_EFFICIENCY:
            raise SamplerFailed(f"the best proposal has an efficiency of {pool.efficiency:.1%}")
        planned = min(requirement.shortfall(pool) * len(pool), requirement.most)
        pool = _grown(target, pool, planned, requirement, rng)
        # At first, a heavy point is cheaper to learn from than to dilute.
        limit = min(1.6 * 2**attempt * len(pool), requirement.most)
        while (factor := requirement.shortfall(pool)) > 1 and factor * len(pool) <= limit:
            pool = _grown(target, pool, factor * len(pool), requirement, rng)
        if factor <= 1:
            if adaptation.was_easy() and pool.efficiency > _GOOD_EFFICIENCY:
                return pool
            heavy = max(requirement.error / 10, 20 / len(pool))
            uncovered, joined = _tail_search(target, pool, heavy, rng)
            # The search sees only the near part of what is missing, hence the wide margin.
            if uncovered < requirement.error / 30:
                return pool
            pool = joined
        adaptation.learn(pool)
    raise SamplerFailed("the density has tails that no proposal covers")


def _grown(
    target: Target, pool: Pool, size: float, requirement: PoolRequirement, rng: np.random.Generator
) -> Pool:
    batch = target.affordable(costs.LONG_BATCH, 16, 50_000)
    while (missing := int(size) - len(pool)) > 0:
        pool = pool.extended(target, min(missing, batch), rng)
        requirement.advance(min(batch / missing, 1))
    return pool


class _Adaptation:
    """Refits the proposal to the pools that it draws or is shown."""

    def __init__(self, target: Target, modes: Sequence[Mode], rng: np.random.Generator) -> None:
        self._target, self._rng = target, rng
        self._proposal = Proposal.around(modes, target.discrete)
        self._pools: list[Pool] = []
        self._rounds, self._coverage = 0, 0.0
        size = len(target.start)
        heavy = sum(mode.log_mass > modes[0].log_mass - 3 for mode in modes)
        self._least_size = 20 + 10 * size
        self._count = (400 + 100 * size + 3 * size**2) * max(min(len(modes), 4), heavy)

    def was_easy(self) -> bool:
        """Whether the shape has no thin ridge to search along.

        It must have been fitted soon, and the curvature at the modes must suit most of its mass.
        """
        return self._rounds <= _EASY_ROUNDS and self._coverage > _EASY_COVERAGE

    def adapt(self) -> Pool:
        """Return a pool from the first proposal that is good, or has stopped improving."""
        history: list[float] = []
        while True:
            pool = Pool.draw(self._target, self._proposal, self._count, self._rng)
            history.append(pool.efficiency)
            if not self._rounds:
                # The efficiency, put on the scale of two coordinates.
                self._coverage = pool.efficiency ** min(2 / pool.points.shape[1], 1)
            stalled = len(history) > 2 and 0.1 < history[-1] < 1.1 * max(history[:-1])
            good = self._rounds > 0 and history[-1] > _GOOD_EFFICIENCY
            if good or stalled or self._rounds >= _MOST_ROUNDS:
                return pool
            self.learn(pool)
            self._count = max(self._count, min(int(1.5 * self._count), 4000))

    def learn(self, pool: Pool) -> None:
        """Refit the proposal to this pool and the two before it, weighted by effective size."""
        self._rounds += 1
        self._pools = [*self._pools[-2:], pool]
        weights = [_tempered(p.log_weights, self._least_size) for p in self._pools]
        sizes = [effective_size(w) for w in [p.weights for p in self._pools[:-1]] + weights[-1:]]
        joined = np.concatenate([w * size for w, size in zip(weights, sizes)]) / sum(sizes)
        joined = _tail_weighted(joined, np.concatenate([p.log_density for p in self._pools]))
        points = np.vstack([p.points for p in self._pools])
        most = 1 if points.shape[1] == 1 else min(3 * self._rounds, 10)
        self._proposal = self._proposal.refit(points, joined, most, self._rng)


def _tempered(log_weights: Array, least_size: float) -> Array:
    """Return normalised weights, flattened just enough to be worth `least_size` points.

    They describe a density part of the way from the proposal to the target.
    """
    for power in 0.8 ** np.arange(80):
        weights = normalized(power * log_weights)
        if effective_size(weights) >= least_size:
            break
    return weights


def _tail_weighted(weights: Array, log_density: Array) -> Array:
    """Return the weights of a density of the same shape, with more of its mass in the tails.

    A proposal fitted to it reaches beyond the target in every direction in which the target
    extends, so its next sample shows whether there is more. Going by rank, unlike a power of the
    density, it stays proper however heavy the tails are.
    """
    order = log_density.argsort()
    order = order[weights[order] > 0]
    mass_below = weights[order].cumsum()
    raised = np.zeros(len(weights))
    raised[order] = weights[order] * (mass_below + 1e-5) ** -0.8
    return (1 - _TAIL_SHARE) * weights + _TAIL_SHARE * raised / raised.sum()


def _tail_search(
    target: Target, pool: Pool, heavy: float, rng: np.random.Generator
) -> tuple[float, Pool]:
    """Sample around the outermost and the heaviest points, along the local shape of the density.

    Returns the mass found at points that would each take more than the share `heavy` of the pool,
    and the pool with the new points, weighted as one sample from the mixture of their proposals.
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
    spread, size, roots = pool.spread, draws.shape[1], []
    for centre in centres:
        offsets = (draws - centre) / spread
        near = offsets[np.argsort((offsets**2).sum(axis=1))[: 6 + 4 * size]]
        moment = near.T @ near / len(near)
        roots.append(np.linalg.cholesky(moment + 1e-10 * (1 + moment.trace()) * np.eye(size)))
    ones = np.ones(len(centres))
    return StudentMixture(ones / len(ones), centres, spread[:, None] * np.array(roots), 3 * ones)
