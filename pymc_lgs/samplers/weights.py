"""Arithmetic on importance weights."""

import numpy as np

from pymc_lgs.arrays import Array

_TAIL_SHARE = 0.25


def log_sum(log_terms: Array) -> Array:
    """Return the log of the sum over the first axis."""
    top = np.maximum(log_terms.max(axis=0), -1e300)
    # The floor keeps exp off its slow path for denormal numbers.
    return top + np.log(np.exp(np.maximum(log_terms - top, -700)).sum(axis=0))


def normalized(log_weights: Array) -> Array:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(weights: Array) -> float:
    """Return the number of equally weighted points that these weights are worth."""
    return float(weights.sum() ** 2 / (weights @ weights))


def tempered(log_weights: Array, least_size: float) -> Array:
    """Return normalised weights, flattened just enough to be worth `least_size` points.

    They describe a density part of the way from the proposal to the target.
    """
    for power in 0.8 ** np.arange(80):
        weights = normalized(power * log_weights)
        if effective_size(weights) >= least_size:
            break
    return weights


def tail_index(weights: Array) -> float:
    """Return Hill's estimate of the Pareto shape of the largest weights.

    Their variance is finite below 0.5, and above 0.7 their mean converges uselessly slowly.
    """
    count = int(np.sqrt(np.count_nonzero(weights)))
    largest = np.log(np.sort(weights)[-count - 1 :])
    return float(largest[1:].mean() - largest[0])


def emphasized(weights: Array, log_density: Array) -> Array:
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
