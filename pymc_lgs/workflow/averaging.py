"""Average the folds' scores over draws of the hyperparameters, in bounded memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.linear_map import row_slices
from pymc_lgs.workflow.interpolation import Interpolant, expected_nodes, interpolate
from pymc_lgs.workflow.reweighting import Averages, Reweighting

_CACHED_FLOATS = 2**17
_BATCH_FLOATS = 2**20
_KEPT_FLOATS = 2**21
_FEWEST_DRAWS_AT_ONCE = 64

type Batched = Callable[[Array], Array]


def averaged(
    scores_at: Callable[[int], Array],
    draws: Array,
    smooth: bool,
    batched: Callable[[float], Batched | None] = lambda solves: None,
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
    nodes = expected_nodes(draws.shape[1]) if smooth else np.inf
    if nodes < len(draws) and (many := batched(nodes)) is not None:
        return _by_draws(many, order)
    if smooth and (interpolant := interpolate(scores_at, draws)) is not None:
        return _by_folds(interpolant)
    return _by_draws(batched(np.inf) or _one_by_one(scores_at, draws), order)


def _kept(rows: Array, draws: int) -> Array:
    return rows if len(rows) * draws <= _KEPT_FLOATS else rows.sum(axis=0, keepdims=True)


def _by_folds(interpolant: Interpolant) -> tuple[Averages, Array]:
    terms, basis = interpolant
    draws = basis.shape[1]
    averages = np.empty((len(Averages._fields), terms.shape[1]))

    def fill(chunks: Sequence[slice]) -> None:
        for folds in chunks:
            reweighting = Reweighting(folds.stop - folds.start, draws)
            reweighting.add(terms[:, folds] @ basis)
            averages[:, folds] = reweighting.averages()

    blas.in_parallel(fill, row_slices(terms.shape[1], _CACHED_FLOATS // draws), least=2)
    return Averages(*averages), _kept(terms[0], draws) @ basis


def _by_draws(scores_at: Batched, order: Array) -> tuple[Averages, Array]:
    """Score the draws in batches, in the given order."""
    count, folds = len(order), scores_at(order[:1]).shape[1]
    at_once = min(max(_BATCH_FLOATS // folds, _FEWEST_DRAWS_AT_ONCE), count)
    totals = np.empty((len(_kept(np.empty((folds, 0)), count)), count))
    cuts = row_slices(folds, min(_CACHED_FLOATS // max(at_once, 256), -(-folds // 2)))
    parts = [(cut, Reweighting(cut.stop - cut.start, count)) for cut in cuts]
    averages = np.empty((len(Averages._fields), folds))
    for chunk in row_slices(count, at_once):
        scores = scores_at(order[chunk])
        totals[:, order[chunk]] = _kept(scores[0], count)

        def add(share: Sequence[Any], scores: Array = scores, end: int = chunk.stop) -> None:
            for cut, reweighting in share:
                reweighting.add(scores[:, cut])
                if end == count:
                    averages[:, cut] = reweighting.averages()

        blas.in_parallel(add, parts, least=1)
    return Averages(*averages), totals


def _one_by_one(scores_at: Callable[[int], Array], draws: Array) -> Batched:
    """Return a function for many draws that does not solve again where the last one repeats."""
    previous, scores = None, np.empty(0)

    def each(draw: int) -> Array:
        nonlocal previous, scores
        if previous is None or (draws[draw] != draws[previous]).any():
            previous, scores = draw, scores_at(draw)
        return scores

    return lambda which: np.stack([each(draw) for draw in which], axis=-1)
