"""Average the folds' scores over draws of the hyperparameters, in bounded memory.

The weights are Pareto-smoothed as by Vehtari, Simpson, Gelman, Yao and Gabry (2024), with the tail
fitted as by Zhang and Stephens (2009). Only the largest ratios are kept, and the others summed.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array, distinct
from pymc_lgs.runtime.chunks import BATCH_FLOATS, CACHED_FLOATS, batches, slices

_FEWEST_DRAWS_AT_ONCE = 64
# A tail whose ratios differ by less than this share has no shape worth estimating.
_FLAT = 1e-8

# The limits of interpolation.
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

type BatchScores = Callable[[Array], Array]


class Averages(NamedTuple):
    """For each fold: log densities averaged over the hyperparameters, and their diagnostics."""

    held_out: Array
    fitted: Array
    pit: Array
    pareto_k: Array
    effective_draws: Array


def averaged(
    scores_at: Callable[[int], Array],
    draws: Array,
    smooth: bool,
    batched: Callable[[float], BatchScores | None] = lambda solves: None,
) -> tuple[Averages, Array]:
    """Return each fold's averages, and the held-out log densities with a column for each draw.

    Those have a row for each fold or, where the folds are too many, one row with their sum.

    Parameters
    ----------
    scores_at : callable
        Takes the number of a draw, and returns its scores with a column for each fold.
    draws : ndarray
        The hyperparameters' values, a draw to a row.
    smooth : bool
        Whether it is worth trying to interpolate between draws.
    batched : callable, optional
        Takes a number of calls to `scores_at`. If it can score all draws in less time than those
        take, it returns a function from numbers of draws to their scores along a last axis.
    """
    # In sorted order repeats are neighbours, and need no new factorisation.
    order = np.lexsort(draws.T)
    # Roughly how many solves an interpolant would take.
    nodes = 8 * 2.0 ** draws.shape[1] if smooth and draws.shape[1] <= _MOST_DIMENSIONS else np.inf
    if nodes < len(draws) and (many := batched(nodes)) is not None:
        return _by_draws(many, order)
    if smooth and (interpolant := _interpolant(scores_at, draws)) is not None:
        return _by_folds(*interpolant)
    return _by_draws(batched(np.inf) or _one_by_one(scores_at, draws), order)


def _kept(rows: Array, draws: int) -> Array:
    return rows if 2 * len(rows) * draws <= BATCH_FLOATS else rows.sum(axis=0, keepdims=True)


def _by_folds(terms: Array, basis: Array) -> tuple[Averages, Array]:
    draws = basis.shape[1]
    averages = np.empty((len(Averages._fields), terms.shape[1]))

    def fill(chunks: Sequence[slice]) -> None:
        for folds in chunks:
            reweighting = ImportanceAverage(folds.stop - folds.start, draws)
            reweighting.add(terms[:, folds] @ basis)
            averages[:, folds] = reweighting.averages()

    blas.in_parallel(fill, slices(terms.shape[1], draws / 2), least=2)
    return Averages(*averages), _kept(terms[0], draws) @ basis


def _by_draws(scores_at: BatchScores, order: Array) -> tuple[Averages, Array]:
    """Score the draws in batches, in the given order."""
    count, folds = len(order), scores_at(order[:1]).shape[1]
    chunks = batches(count, 4 * folds, _FEWEST_DRAWS_AT_ONCE)
    totals = np.empty((len(_kept(np.empty((folds, 0)), count)), count))
    # At least two parts, for two threads.
    cuts = slices(folds, max(chunks[0].stop / 2, 128, CACHED_FLOATS / -(-folds // 2)))
    parts = [(cut, ImportanceAverage(cut.stop - cut.start, count)) for cut in cuts]
    averages = np.empty((len(Averages._fields), folds))
    for chunk in chunks:
        scores = scores_at(order[chunk])
        totals[:, order[chunk]] = _kept(scores[0], count)

        def add(share: Sequence[Any], scores: Array = scores, end: int = chunk.stop) -> None:
            for cut, reweighting in share:
                reweighting.add(scores[:, cut])
                if end == count:
                    averages[:, cut] = reweighting.averages()

        blas.in_parallel(add, parts, least=1)
    return Averages(*averages), totals


def _one_by_one(scores_at: Callable[[int], Array], draws: Array) -> BatchScores:
    """Return a function for many draws that does not solve again where the last one repeats."""
    (example, label), solved = distinct(draws.T), lru_cache(1)(scores_at)
    return lambda which: np.stack([solved(draw) for draw in example[label[which]]], axis=-1)


def good_k(draws: int) -> float:
    """Return the largest Pareto k at which so many draws can be trusted."""
    return min(1 - 1 / np.log10(draws), 0.7)


class ImportanceAverage:
    """Averages the scores of some folds over draws, each fold without its own influence."""

    def __init__(self, folds: int, draws: int) -> None:
        self._draws, self._tail_length = draws, int(min(draws / 5, 3 * np.sqrt(draws)))
        # The largest log ratios, with the one below them, and the PIT value of each.
        self._log_ratios = self._pits = np.empty((folds, 0))
        # Logs of sums over the other draws: of the ratios, their squares, and the ratios times PIT.
        self._bulk = np.full((3, folds), -np.inf)
        self._fitted = np.full(folds, -np.inf)

    def add(self, scores: Array) -> None:
        """Take the result of `point_scores` or `Groups.scores` for draws along a last axis."""
        held_out, fitted, *z_scores = scores
        pits = special.ndtr(z_scores[0]) if z_scores else np.ones_like(fitted)
        top, densities = _scaled(fitted)
        self._fitted = np.logaddexp(self._fitted, top + np.log(densities.sum(axis=1)))
        log_ratios, pits = np.hstack([self._log_ratios, -held_out]), np.hstack([self._pits, pits])
        if (surplus := log_ratios.shape[1] - self._tail_length - 1) <= 0:
            self._log_ratios, self._pits = log_ratios, pits
            return
        largest = np.arange(len(pits))[:, None], log_ratios.argpartition(surplus)[:, surplus:]
        self._log_ratios, self._pits = log_ratios[largest], pits[largest]
        log_ratios[largest] = -np.inf
        self._bulk = np.logaddexp(self._bulk, _log_sums(log_ratios, pits))

    def averages(self) -> Averages:
        """Smooth the tails and finish the sums, once every draw has been added."""
        order = np.arange(len(self._pits))[:, None], self._log_ratios.argsort()
        raw = self._log_ratios[order]
        smoothed, shape = _smoothed(raw)
        total, squares, pit = np.logaddexp(self._bulk, _log_sums(smoothed, self._pits[order]))
        # A ratio times its density is 1, except where smoothing changed the ratio.
        top, changes = _scaled(smoothed - raw)
        count = np.logaddexp(np.log(self._draws - raw.shape[1]), top + np.log(changes.sum(axis=1)))
        fitted = self._fitted - np.log(self._draws)
        return Averages(
            count - total, fitted, np.exp(pit - total), shape, np.exp(2 * total - squares)
        )


def _scaled(logs: Array) -> tuple[Array, Array]:
    top = logs.max(axis=1)
    return top, np.exp(logs - top[:, None])


def _log_sums(log_ratios: Array, pits: Array) -> Array:
    top, ratios = _scaled(log_ratios)
    squares, weighted = (np.einsum("ij,ij->i", ratios, other) for other in (ratios, pits))
    with np.errstate(divide="ignore"):
        return np.log([ratios.sum(axis=1), squares, weighted]) + np.outer([1, 2, 1], top)


def _smoothed(log_ratios: Array) -> tuple[Array, Array]:
    """Replace all but the first of each sorted row by quantiles of a generalised Pareto fit."""
    top, ratios = _scaled(log_ratios)
    excess = ratios[:, 1:] - ratios[:, :1]
    shaped, shapes, smoothed = excess[:, -1] > _FLAT, np.zeros(len(top)), log_ratios.copy()
    shapes[shaped], scale = _pareto_fit(excess[shaped])
    log_survival = np.log1p(-(np.arange(excess.shape[1]) + 0.5) / excess.shape[1])
    quantiles = -np.outer(scale, log_survival)
    quantiles *= special.exprel(-np.outer(shapes[shaped], log_survival))
    smoothed[shaped, 1:] = np.log(np.minimum(ratios[shaped, :1] + quantiles, 1)) + top[shaped, None]
    return smoothed, shapes


def _pareto_fit(excess: Array) -> tuple[Array, Array]:
    """Return the shape and scale of each sorted row, by a posterior mean over a grid."""
    length = excess.shape[1]
    points = 30 + int(np.sqrt(length))
    # Repeated draws can tie with the cutoff.
    least = np.where(excess > 0, excess, np.inf).min(axis=1)
    quartile = np.maximum(excess[:, int(length / 4 + 0.5) - 1], np.maximum(least, 1e-200))
    spread = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    rates = 1 / excess[:, -1] + np.outer(spread, 1 / (3 * quartile))
    shapes = np.stack([np.log(1 - rate[:, None] * excess).mean(axis=1) for rate in rates])
    weights = special.softmax(length * (np.log(-rates / shapes) - shapes - 1), axis=0)
    rate = (weights * rates).sum(axis=0)
    shape = np.log1p(-rate[:, None] * excess).mean(axis=1)
    return (length * shape + 5) / (length + 10), -shape / rate


def _interpolant(scores_at: Callable[[int], Array], draws: Array) -> tuple[Array, Array] | None:
    """Return two factors of all draws' scores, or None where solving at each is the better way.

    A kernel interpolant grows by the draw about which it knows least, so each new draw first tests
    it where it is weakest. After a run of such tests it must also pass stricter ones at typical
    draws, which catch scores that are not smooth. It gains 15-fold on "`loo`, GP of 200 points".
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
            return np.moveaxis(terms[:known], 0, -1), basis[:known]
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
