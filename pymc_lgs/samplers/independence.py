"""Draws from a target, and its integral, by independent proposals evaluated in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.kernel import Candidates
from pymc_lgs.samplers.modes import find_mode
from pymc_lgs.samplers.pool import Adaptation
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target
from pymc_lgs.samplers.weights import log_sum

__all__ = ["Chains", "find_mode", "integrate", "sample"]


@dataclass(frozen=True)
class Chains:
    """Markov chains."""

    theta: Array
    log_density: Array
    accepted: Array
    failures: int = 0
    failed_mass: float = 0.0
    interpolation_error: float | None = None


def sample(
    target: Target,
    modes: Sequence[Mode],
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progress: Callable[[float], None] = lambda fraction: None,
) -> Chains:
    """Draw chains."""
    pool = Adaptation(target, modes, rng).run()
    count = chains * (draws + 20)
    if pool.efficiency < 0.05:
        raise SamplerFailed("no proposal fits the density")
    pool = pool.extended(target, int(1.5 * max(count, 1000) / pool.efficiency), rng)
    candidates = Candidates.select(pool.log_weights, count, rng)
    if candidates.holding_time(0.05) > 4:
        raise SamplerFailed("the chains stick")
    states, accepted = (a[:, 20:] for a in candidates.walk(chains, rng))
    progress(1.0)
    return Chains(target.rounded(pool.points[states]), pool.log_density[states], accepted)


def integrate(
    target: Target, modes: Sequence[Mode], rng: np.random.Generator, tolerance: float = 0.01
) -> tuple[float, float]:
    """Return the log integral and its standard error."""
    pool = Adaptation(target, modes, rng).run().extended(target, 5000, rng)
    error = np.sqrt((1 / pool.efficiency - 1) / len(pool))
    return float(log_sum(pool.log_weights) - np.log(len(pool))), float(error)
