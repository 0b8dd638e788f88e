"""Whether a factor has eight digits, and the error to raise when none can."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.factor import CANCELLATION, Factor
from pymc_lgs.solvers.problem import Problem
from pymc_lgs.solvers.products import Rounding

EPSILON = float(np.finfo(float).eps)
TOLERANCE = 1e-8

UNRESOLVED = 2e23
"""The inflation at which double-double arithmetic has eight digits left."""

UNRESOLVED_PRECISION = 1e14
"""The inflation at which a precision given in float64 may be a singular one, rounded."""


def is_sum_of_squares(problem: Problem) -> bool:
    """Say whether no block can cancel another."""
    return all(
        partner is None
        and (weights.min(initial=0) if isinstance(weights, np.ndarray) else weights) >= 0
        for _, weights, partner in problem.blocks
    )


def inflation(factor: Factor, magnitude: Array) -> Array:
    """Return each latent's variance in units of what it would be if the others were known.

    A relative error in the precision's entries is magnified by at most the sum of these.
    """
    return magnitude * factor.uncancelled_diagonal


def is_accurate(problem: Problem, factor: Factor, rounding: Rounding) -> bool:
    """Say whether a float64 factor of the multiplied-out precision has eight digits."""
    inflations = inflation(factor, rounding.magnitude)
    # Adding up n equal terms can lose about n / 10 units in the last place.
    bound = EPSILON * (inflations * np.maximum(rounding.terms, 10)).sum() / 10
    if bound < TOLERANCE and is_sum_of_squares(problem):
        return True
    # The bound grows with the number of latents, even where their errors do not add up.
    if not inflations.max(initial=0) < CANCELLATION / 4:
        return False
    with blas.single_threaded():
        return _measured_error(problem, factor) < TOLERANCE / 2


def _measured_error(problem: Problem, factor: Factor) -> float:
    """Estimate the largest relative error in any variance, by two steps of power iteration.

    Whitening the true precision, applied through the blocks, would give the identity if the
    factor were exact.
    """
    probe, error = np.random.default_rng(0).standard_normal(problem.size), 0.0
    for _ in range(2):
        if not (length := np.linalg.norm(probe)):
            break
        probe /= length
        probe -= factor.whiten(_precision_times(problem, factor.colour(probe)))
        error = float(np.linalg.norm(probe))
    return error


def _precision_times(problem: Problem, vector: Array) -> Array:
    total = np.zeros(problem.size)
    for (left, _), weights, partner in problem.blocks:
        if partner is None:
            total += left.transposed_times(weights * (left @ vector))
        else:
            total += left.transposed_times(weights * (partner.matrix @ vector)) / 2
            total += partner.matrix.transposed_times(weights * (left @ vector)) / 2
    return total


def require_identified(problem: Problem, inflations: Array, limit: float) -> None:
    """Raise `UnidentifiedError`, naming the variables, if an inflation reaches `limit`."""
    if np.abs(inflations).max() < limit:
        return
    names = quoted(problem.name_columns(np.flatnonzero(~(np.abs(inflations) < 1e-8 * limit))))
    raise UnidentifiedError(
        f"The model does not identify {names}: the density does not fall off along some "
        "combination of their elements, or falls too slowly for float64 to resolve. "
        "Give them more informative priors, or remove a redundant term."
    )
