"""Draws from a target, and its integral, by independent proposals evaluated in batches.

Rejection under a ceiling c leaves independent candidates from min(target, c * proposal). Where
the weight is below c they are exact draws; Metropolis steps make up for the excess elsewhere.
This wastes far fewer points than thinning a chain does.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.pool import (
    Failures,
    Pool,
    PoolRequirement,
    failures_in,
    sufficient_pool,
)
from pymc_lgs.samplers.independence.surrogate import Surrogate, worth_interpolating
from pymc_lgs.samplers.modes.search import MOST_MODES
from pymc_lgs.samplers.target import Mode, Target, effective_size, normalized

_WARMUP = 15
_MOST_LEFT_OUT = 0.01  # of the mass, in modes that get no proposal of their own
_USUAL_NODES = 300
_LEAST_CANDIDATES = 2000  # fewer would leave the checks blind
_LARGEST_LOG_DENSITY = 1e11  # beyond it, rounding hides the shape
_INTERPOLATION_SHARE = 0.25  # of the Monte Carlo error

_TAIL_MASS = 0.05


@dataclass(frozen=True)
class Chains:
    """Markov chains, and what the sampler found on the way."""

    theta: Array
    """The draws, ``(chains, draws, d)``."""
    log_density: Array
    accepted: Array
    failures: Failures
    interpolation_error: float | None
    """The measured root mean square error of the log density, if it was interpolated."""
    log_integral: float
    """A rough estimate, from the same proposals."""


@dataclass(frozen=True)
class Integral:
    """A log integral, its standard error, and the points at which the density was NaN."""

    log_integral: float
    error: float
    failures: Failures


def sample(
    target: Target,
    modes: Sequence[Mode],
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Chains:
    """Draw Markov chains from the target, given its modes, the heaviest first.

    `progress` is called with the fraction of the work done, which never decreases and ends at one.
    Raises `SamplerFailed` if no proposal is found on which the chains mix well.
    """
    length = max(draws + _WARMUP, -(-_LEAST_CANDIDATES // chains))
    count = chains * length

    def shortfall(pool: Pool) -> float:
        supply = effective_size(pool.weights) / count
        if supply < 1.05:
            return 1.15 / supply
        excess = stickiness(pool.weights, count)
        return 1.1 * excess if excess > 1 else 1.0

    requirement = PoolRequirement(shortfall, most=20 * count, error=count**-0.5, progress=progress)
    pool, interpolation_error = _checked_pool(target, modes, requirement, rng)
    failures = failures_in(target, pool, rng)
    states, accepted = metropolis(pool.log_weights, chains, length, rng)
    states, accepted = states[:, length - draws :], accepted[:, length - draws :]
    progress(1.0)
    return Chains(
        target.rounded(pool.points[states]),
        pool.log_density[states],
        accepted,
        failures,
        interpolation_error,
        pool.log_integral,
    )


def seconds(target: Target, count: int) -> float:
    """Predict the time that evaluations take, for `count` draws of a density without surprises."""
    if worth_interpolating(target):
        return _USUAL_NODES * target.cost
    return (1.3 * max(count, _LEAST_CANDIDATES) + 1800 + 600 * len(target.start)) * target.cost


def integrate(
    target: Target, modes: Sequence[Mode], rng: np.random.Generator, tolerance: float = 0.01
) -> Integral:
    """Return the log integral of the density, by importance sampling.

    Discrete coordinates are summed over. The error is at most about `tolerance`. Raises
    `SamplerFailed` if the weights are too uneven for their standard error to be believed.
    """

    def variance(pool: Pool) -> float:
        return (1 / pool.efficiency - 1) / len(pool)

    def shortfall(pool: Pool) -> float:
        lack = max(variance(pool) / tolerance**2, _LEAST_CANDIDATES / effective_size(pool.weights))
        if lack > 1:
            return 1.15 * lack
        return 2.0 if tail_index(pool.weights) > 0.6 else 1.0

    most = int(20 * max(tolerance**-2, _LEAST_CANDIDATES))
    requirement = PoolRequirement(shortfall, most, tolerance, progress=lambda fraction: None)
    pool, interpolation_error = _checked_pool(target, modes, requirement, rng)
    error = np.sqrt(variance(pool) + (interpolation_error or 0) ** 2)
    return Integral(pool.log_integral, float(error), failures_in(target, pool, rng))


def _checked_pool(
    target: Target, modes: Sequence[Mode], requirement: PoolRequirement, rng: np.random.Generator
) -> tuple[Pool, float | None]:
    """Return a pool that meets the requirement, and its measured error if it was interpolated."""
    if abs(modes[0].log_density) > _LARGEST_LOG_DENSITY:
        raise SamplerFailed(f"the log density reaches {modes[0].log_density:.1e}")
    if normalized(np.array([mode.log_mass for mode in modes]))[MOST_MODES:].sum() > _MOST_LEFT_OUT:
        raise SamplerFailed(f"the density has more than {MOST_MODES} modes")
    modes = modes[:MOST_MODES]
    target = target.verified_above(max(mode.ceiling for mode in modes))
    if worth_interpolating(target):
        tolerance = _INTERPOLATION_SHARE * requirement.error
        # Whatever goes wrong with the surrogate, the true density remains.
        with suppress(SamplerFailed, np.linalg.LinAlgError):
            surrogate = Surrogate(target, modes, tolerance, rng)
            for _ in range(3):
                pool = sufficient_pool(surrogate.target, modes, requirement, rng)
                error = surrogate.measure_error(pool, rng)
                if error <= tolerance:
                    return pool, error
    return sufficient_pool(target, modes, requirement, rng), None


def metropolis(
    log_weights: Array, chains: int, length: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return each chain's states, as indices into the pool, and whether each step moved.

    The ceiling is set so that one candidate survives for each step. Given the next highest
    priority, they are independent draws with that ceiling. More must have a positive weight.
    """
    count, shape = chains * length, (chains, length)
    priority = log_weights + rng.standard_exponential(len(log_weights))
    order = np.argpartition(-priority, count)
    candidates = rng.permutation(order[:count])
    log_excess = np.maximum(log_weights[candidates] - priority[order[count]], 0).reshape(shape)
    tolerance = log_excess + rng.standard_exponential(shape)
    moved = []
    for offers, limits in zip(log_excess.tolist(), tolerance.tolist()):
        current = 0.0
        for offer, limit in zip(offers, limits):
            moved.append(move := limit >= current)
            if move:
                current = offer
    accepted = np.array(moved)
    states = np.maximum.accumulate(np.arange(count) * accepted)
    return candidates[states].reshape(shape), accepted.reshape(shape)


def tail_index(weights: Array) -> float:
    """Return Hill's estimate of the Pareto shape of the largest weights.

    Their variance is finite below 0.5, and above 0.7 their mean converges uselessly slowly.
    """
    count = int(np.sqrt(np.count_nonzero(weights)))
    largest = np.log(np.sort(weights)[-count - 1 :])
    return float(largest[1:].mean() - largest[0])


def stickiness(weights: Array, count: int) -> float:
    """Return how much longer than is tolerable the chains would stick, with `count` survivors.

    At one, the tail ESS is at least 40% of the draws and no single state is likely to spoil it.
    Being a function of the weights alone, it judges the proposal and not the luck of one chain.
    """
    weights = np.sort(weights)[::-1]
    above = weights.cumsum()
    # The ceiling under which `count` points are expected to survive.
    ceiling = ((1 - above + weights)[:count] / (count - np.arange(count))).min()
    stickiest = weights[: np.searchsorted(above, _TAIL_MASS) + 1]
    stays = np.maximum(stickiest / ceiling, 1)
    autocorrelation_time = 2 * np.average(stays, weights=stickiest) - 1
    return float(max(0.4 * autocorrelation_time, 3 * stays[0] / np.sqrt(_TAIL_MASS * count)))
