"""Whether a factor has eight digits, and the mean and normaliser refined to as many."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.factors import double_double as dd
from pymc_lgs.factors.base import CANCELLATION, Factor
from pymc_lgs.precision.dense import NormalEquations
from pymc_lgs.precision.products import Rounding, require_finite
from pymc_lgs.problem.fixed import AffineMap, Problem
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array

TOLERANCE = 1e-8

UNRESOLVED = 2e23
"""The inflation at which double-double arithmetic has eight digits left."""

UNRESOLVED_PRECISION = 1e14
"""The inflation at which a precision given in float64 may be a singular one, rounded."""

_MOST_STEPS = 8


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


class _Slope(NamedTuple):
    """The log density at a point, its gradient as a sum of vectors, and the residuals' size."""

    log_density: float
    gradient: tuple[Array, ...]
    mean_square: float = 0.0


def from_normal_equations(problem: Problem, factor: Factor, equations: NormalEquations) -> Factor:
    """Locate the factor, with no further pass over the rows unless rounding calls for it."""
    _, shift, squares, (magnitude, terms) = equations
    if problem.linear is not None:
        shift = shift + problem.linear
    mean = factor.solve(shift)
    _locate(factor, mean, problem.constant + (shift @ mean - squares) / 2)
    if problem.size and is_sum_of_squares(problem):
        scale = math.sqrt(squares + magnitude @ mean**2)
        error = EPSILON * math.sqrt(terms.max()) * scale
        spread = math.sqrt(magnitude @ factor.inverse_diagonal)
        if _is_negligible(factor, 10 * error * spread, 10 * error * scale):
            return factor
    return refined(problem, factor, magnitude, mean)


def refined(
    problem: Problem, factor: Factor, magnitude: Array, start: Array | None = None
) -> Factor:
    """Locate the factor by Newton steps on the residuals, in pairs of floats if need be."""
    # These passes stream through memory, so threads would only wait for each other.
    with blas.single_threaded():
        slope = _climb(problem, factor, start, _slope)
    if not problem.size:
        return factor
    # A residual is rounded at the size of its terms, and a gradient at the size of the residuals.
    scale, misfit = math.sqrt((magnitude * factor.mean**2).sum()), math.sqrt(slope.mean_square)
    spread = math.sqrt(inflation(factor, magnitude).max())
    if is_sum_of_squares(problem):
        errors = scale + 10 * misfit * spread, 10 * scale * misfit
    else:
        errors = (scale + 10 * misfit) * spread, 10 * scale * (scale + misfit)
    if _is_negligible(factor, *(EPSILON * error for error in errors)):
        return factor
    return precisely_refined(problem, factor, factor.mean)


def precisely_refined(problem: Problem, factor: Factor, start: Array | None = None) -> Factor:
    """Locate the factor by Newton steps whose residuals and gradients are pairs of floats."""
    slope = _climb(problem, factor, start, _precise_slope)
    # What the last step added was computed in float64, and must not have swamped the total.
    if EPSILON * abs(slope.log_density) > TOLERANCE / 10 * (
        problem.size + abs(factor.log_normalizer)
    ):
        names = quoted(problem.name_columns(np.arange(problem.size)))
        raise UnidentifiedError(
            f"The posterior of {names} is "
            "narrower than the spacing of float64 numbers. Raise the smallest scale in the model, "
            "or centre the data."
        )
    return factor


def _locate(factor: Factor, mean: Array, peak: float) -> None:
    if not math.isfinite(factor.located(mean, float(peak)).log_normalizer):
        require_finite(factor.log_normalizer)


def _is_negligible(factor: Factor, error_in_sds: float, error_in_log: float) -> bool:
    """Say whether errors leave eight digits of the normaliser, and of each mean or its sd."""
    if error_in_log > TOLERANCE / 10 * (1 + abs(factor.log_normalizer)):
        return False
    if error_in_sds < TOLERANCE:
        return True
    return error_in_sds**2 < TOLERANCE**2 * (factor.mean**2 / factor.inverse_diagonal).min()


def _climb(
    problem: Problem,
    factor: Factor,
    start: Array | None,
    slope_at: Callable[[Problem, Array], _Slope],
) -> _Slope:
    point = factor.solve(_gradient_at_zero(problem)) if start is None else start
    previous = math.inf
    for _ in range(_MOST_STEPS):
        slope = slope_at(problem, point)
        step = sum(map(factor.solve, slope.gradient[1:]), factor.solve(slope.gradient[0]))
        # The squared length of the step in sds, which is twice what it adds to the log density.
        length = float(slope.gradient[0] @ step)
        point = point + step
        # A step is itself right to eight digits. It stops shrinking at the rounding of `point`.
        if not 1e-4 < length < previous / 4:
            break
        previous = length
    _locate(factor, point, slope.log_density + length / 2)
    return slope


def _gradient_at_zero(problem: Problem) -> Array:
    gradient = np.zeros(problem.size) if problem.linear is None else problem.linear.astype(float)
    for left, weights, right in problem.blocks:
        for one, other, share in _directions(left, right):
            if other.offset.any():
                gradient -= one.matrix.transposed_times(share * weights * other.offset)
    return gradient


def _directions(
    residual: AffineMap, partner: AffineMap | None
) -> list[tuple[AffineMap, AffineMap, float]]:
    """Return the terms of the product rule: the side that varies, the other side, and a share."""
    if partner is None:
        return [(residual, residual, 1.0)]
    return [(residual, partner, 0.5), (partner, residual, 0.5)]


def _slope(problem: Problem, point: Array) -> _Slope:
    gradient = np.zeros(problem.size) if problem.linear is None else problem.linear.astype(float)
    log_density, mean_square = problem.constant + float(gradient @ point), 0.0
    for residual, weights, partner in problem.blocks:
        left = residual(point)
        right = left if partner is None else partner(point)
        weighted = weights * right
        squares = float(weighted @ left)
        pull = residual.matrix.transposed_times(weighted)
        if partner is not None:
            pull = (pull + partner.matrix.transposed_times(weights * left)) / 2
        gradient -= pull
        log_density -= squares / 2
        mean_square = max(mean_square, abs(squares) / max(len(left), 1))
    return _Slope(log_density, (gradient,), mean_square)


def _precise_slope(problem: Problem, point: Array) -> _Slope:
    zeros = np.zeros(problem.size)
    gradient = (zeros if problem.linear is None else problem.linear.astype(float), zeros)
    terms = [problem.constant, *dd.dot(gradient, (point, zeros))]
    for residual, weights, partner in problem.blocks:
        directions = _directions(residual, partner)
        values = [
            dd.add(dd.times(other.matrix, (point, zeros)), (other.offset, 0.0))
            for _, other, _ in directions
        ]
        for (one, _, share), value in zip(directions, values):
            pull = dd.multiply((-share * weights, 0.0), value)
            gradient = dd.add(gradient, dd.times(one.matrix, pull, transpose=True))
        terms += dd.dot(dd.multiply((-0.5 * weights, 0.0), values[0]), values[-1])
    require_finite(np.array(terms))
    return _Slope(math.fsum(terms), gradient)
