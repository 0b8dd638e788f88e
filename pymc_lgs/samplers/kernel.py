"""Tierney's rejection chain: rejection sampling, corrected by independence Metropolis.

Rejection under a ceiling c leaves independent candidates from min(target, c * proposal). Where
the weight is below c they are exact draws; Metropolis steps make up for the excess elsewhere.
This wastes far fewer points than thinning a chain does.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_lgs.arrays import Array

_TAIL_MASS = 0.05


@dataclass(frozen=True)
class Candidates:
    """The points that survive rejection, and their log weights in excess of the ceiling."""

    indices: Array
    log_excess: Array

    @classmethod
    def select(cls, log_weights: Array, count: int, rng: np.random.Generator) -> Self:
        """Set the ceiling so that `count` points survive. More must have a positive weight.

        Given the next highest priority, the survivors are independent draws with that ceiling.
        """
        priority = log_weights + rng.standard_exponential(len(log_weights))
        order = np.argpartition(-priority, count)
        indices = rng.permutation(order[:count])
        return cls(indices, np.maximum(log_weights[indices] - priority[order[count]], 0))

    def walk(self, chains: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return each chain's states, as indices into the pool, and whether each step moved."""
        log_excess = self.log_excess.reshape(chains, -1)
        tolerance = log_excess + rng.standard_exponential(log_excess.shape)
        moved = []
        for offers, limits in zip(log_excess.tolist(), tolerance.tolist()):
            current = 0.0
            for offer, limit in zip(offers, limits):
                moved.append(move := limit >= current)
                if move:
                    current = offer
        accepted = np.array(moved)
        states = np.maximum.accumulate(np.arange(len(accepted)) * accepted)
        return self.indices[states].reshape(chains, -1), accepted.reshape(chains, -1)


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
