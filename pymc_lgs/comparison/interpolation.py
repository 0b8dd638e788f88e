"""Interpolate the folds' scores between draws of the hyperparameters, where each takes a solve.

A kernel interpolant grows by the draw about which it knows least, so each new draw first tests it
where it is weakest. After a run of such tests it must also pass stricter ones at typical draws,
which catch scores that are not smooth. It gains 15-fold on the row "`loo`, GP of 200 points".
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pymc_lgs.runtime.arrays import Array

_MOST_DIMENSIONS = 8
_MOST_SHARE = 0.3
_MOST_NODES = 300
_MOST_FLOATS = 2e8
_EXHAUSTED = 1e-14

# A test passes if each error is below the first plus the second times the score's sd over draws.
_ABSOLUTE = 0.03
_RELATIVE = 0.3
_SHORTEST_RUN = 4
_TYPICAL_DRAWS = 6
_TYPICAL_STRICTNESS = 6


class Interpolant(NamedTuple):
    """The scores ``terms @ basis``, with draws along the last axis."""

    terms: Array
    basis: Array


def expected_nodes(dimensions: int) -> float:
    """Return roughly how many exact scores `interpolate` needs, which may be infinitely many."""
    return 8 * 2.0**dimensions if dimensions <= _MOST_DIMENSIONS else np.inf


def interpolate(scores_at: Callable[[int], Array], draws: Array) -> Interpolant | None:
    """Return a checked interpolant, or None where evaluating each draw is the better way.

    Parameters
    ----------
    scores_at : callable
        Takes the number of a draw, and returns an array with a column for each fold.
    draws : ndarray
        The hyperparameters' values, a draw to a row.
    """
    points = _standardised(draws)
    count, dimensions = points.shape
    if not 0 < dimensions <= _MOST_DIMENSIONS:
        return None
    node = int((points**2).sum(axis=1).argmin())
    terms = scores_at(node)[None]
    most = int(min(_MOST_SHARE * count, _MOST_NODES, _MOST_FLOATS / terms[0].size))
    basis, covariance = np.ones((most + 1, count)), np.zeros((most + 1, most + 1))
    # The kernel is that of a function's differences from its value at the first node.
    anchor = _kernel(points, node) - 0.5
    unknown, passed = 1 - 2 * anchor, 0

    typical = np.arange(1, _TYPICAL_DRAWS + 1) * count // (_TYPICAL_DRAWS + 1)
    at_typical = cache(scores_at)

    def miss(scores: Array, draw: int, known: int) -> Array:
        return scores - np.tensordot(basis[:known, draw], terms[:known], 1)

    for k in range(1, most):
        node = int(unknown.argmax())
        if unknown[node] < _EXHAUSTED:
            break
        error = miss(scores_at(node), node, k)
        column = _kernel(points, node) - anchor - anchor[node] - basis[1:k, node] @ basis[1:k]
        basis[k] = column / np.sqrt(unknown[node])
        unknown -= basis[k] ** 2
        if k == len(terms):
            terms, full = np.empty((min(2 * k, most), *error.shape)), terms
            terms[:k] = full
        terms[k], known = error / basis[k, node], k + 1
        centred = (basis[k] - basis[k].mean()) / (count - 1)
        covariance[k, :known] = covariance[:known, k] = basis[:known] @ centred
        used = terms[:known], covariance[:known, :known]
        passed = passed + 1 if _is_small(error, *used) else 0
        if passed >= max(_SHORTEST_RUN, dimensions + 1) and all(
            _is_small(_TYPICAL_STRICTNESS * miss(at_typical(j), j, known), *used) for j in typical
        ):
            return Interpolant(np.moveaxis(terms[:known], 0, -1), basis[:known])
    return None


def _standardised(draws: Array) -> Array:
    """Return coordinates in which scores are smooth: linear near zero, logarithmic far from it."""
    draws = draws[:, np.ptp(draws, axis=0) > 0]
    values = np.arcsinh(draws / np.maximum(np.median(abs(draws), axis=0), draws.std(axis=0) / 100))
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    axes, lengths, _ = np.linalg.svd(values, full_matrices=False)
    return axes[:, lengths > 1e-6] * np.sqrt(len(draws))


def _kernel(points: Array, node: int) -> Array:
    squares = ((points - points[node]) ** 2).sum(axis=1)
    # The trace of a shorter scale keeps later nodes informative in float64.
    return (1 - 1e-4) / np.sqrt(1 + squares / 400) + 1e-4 / np.sqrt(1 + squares / 10)


def _is_small(error: Array, terms: Array, covariance: Array) -> bool:
    """Judge the error in each score, and that in their sum over folds, where it may pile up."""

    def within(errors: Array, weights: Array) -> bool:
        variances = np.einsum("i...,i...->...", weights, np.tensordot(covariance, weights, 1))
        return bool((abs(errors) <= _ABSOLUTE + _RELATIVE * np.sqrt(abs(variances))).all())

    doubtful = abs(error) > _ABSOLUTE
    totals = terms[:, 0].sum(axis=1)
    return within(error[0].sum(), totals) and within(error[doubtful], terms[:, doubtful])
