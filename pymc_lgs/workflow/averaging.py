"""Average the folds' scores over draws of the hyperparameters, in bounded memory."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.linear_map import row_slices
from pymc_lgs.workflow.interpolation import Interpolant, interpolate
from pymc_lgs.workflow.reweighting import Averages, Reweighting

_CACHED_FLOATS = 2**17
_DRAWS_AT_ONCE = 32


def averaged(
    scores_at: Callable[[int], Array], draws: Array, smooth: bool
) -> tuple[Averages, Array]:
    """Return each fold's averages, and each draw's held-out log density summed over folds.

    Parameters
    ----------
    scores_at : callable
        Takes the number of a draw, and returns its scores with a column for each fold.
    draws : ndarray
        The hyperparameters' values, a draw to a row.
    smooth : bool
        Whether it is worth trying to interpolate between draws.
    """
    if smooth and (interpolant := interpolate(scores_at, draws)) is not None:
        return _by_folds(interpolant)
    return _by_draws(scores_at, draws)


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
    return Averages(*averages), terms[0].sum(axis=0) @ basis


def _by_draws(scores_at: Callable[[int], Array], draws: Array) -> tuple[Averages, Array]:
    scores, totals = scores_at(0), np.empty(len(draws))
    reweighting = Reweighting(scores.shape[1], len(draws))
    # In sorted order repeats are neighbours, and need no new factorisation.
    order, previous = np.lexsort(draws.T), 0
    for chunk in row_slices(len(draws), _DRAWS_AT_ONCE):
        batch = []
        for k in order[chunk]:
            if (draws[k] != draws[previous]).any():
                scores, previous = scores_at(k), k
            batch.append(scores)
            totals[k] = scores[0].sum()
        reweighting.add(np.stack(batch, axis=-1))
    return reweighting.averages(), totals
