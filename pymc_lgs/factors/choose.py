"""Solve a problem by the fastest factorisation that suits its structure and keeps eight digits."""

from collections.abc import Callable, Iterator

import numpy as np

from pymc_lgs.errors import TooLargeError, UnidentifiedError, quoted
from pymc_lgs.factors.accuracy import (
    TOLERANCE,
    UNRESOLVED,
    UNRESOLVED_PRECISION,
    from_normal_equations,
    inflation,
    is_accurate,
    is_sum_of_squares,
    precisely_refined,
    refined,
    require_identified,
)
from pymc_lgs.factors.banded import banded_factor
from pymc_lgs.factors.base import BreakdownError, Factor
from pymc_lgs.factors.covariance_form import CovarianceForm, KernelForm
from pymc_lgs.factors.dense import DenseFactor
from pymc_lgs.factors.extended import ExtendedFactor
from pymc_lgs.factors.low_rank import updated_factor
from pymc_lgs.precision.dense import add_pairs, normal_equations, require_dense_memory
from pymc_lgs.precision.sparse import SparseMatrix, SparsePrecision, is_dense, sparse_precision
from pymc_lgs.problem.fixed import Problem
from pymc_lgs.runtime.arrays import EPSILON
from pymc_lgs.runtime.chunks import retain_freed_memory

# Up to these sizes a dense factorisation is quicker than looking for structure, and than
# loading compiled kernels.
_ALWAYS_DENSE = 250
_NEVER_COMPILED = 2000

# A band is inverted by a loop, which in plain Python beats the dense inverse only if it is narrow.
_NARROW_BAND = 6
_WIDEST_BAND = 32

# Up to these, a problem that its own factorisation cannot resolve is tried as a dense one.
_DENSE_FALLBACK = 10_000
_CHEAP_QR_FLOPS = 1e10


def solve(problem: Problem) -> Factor:
    """Return the Gaussian that a problem defines.

    Raises
    ------
    UnidentifiedError
        If the precision is not positive definite, or too close to singular to resolve.
    TooLargeError
        If the factorisation would not fit in memory.
    FloatingPointError
        If the problem holds a number that is not finite.
    """
    retain_freed_memory()
    # Overflow and NaN are found in the results, where they can be told apart.
    with np.errstate(all="ignore"):
        for attempt in _ladder(problem):
            try:
                return attempt()
            except BreakdownError:
                continue
        return by_extended_cholesky(problem)


def _ladder(problem: Problem) -> Iterator[Callable[[], Factor]]:
    """Yield the float64 factorisations that suit a problem, the fastest first.

    Each raises `BreakdownError` unless it can show that it has eight digits.
    """
    dense = problem.size <= _ALWAYS_DENSE or is_dense(problem)
    if dense and problem.size > _ALWAYS_DENSE:
        yield lambda: by_covariance_form(problem, KernelForm.of_problem(problem))
    if not dense:
        precision = sparse_precision(problem)
        yield lambda: by_covariance_form(problem, CovarianceForm.of(problem, precision))
        yield lambda: by_sparse_cholesky(problem, precision)
        rank = 0 if precision.update is None else len(precision.update.rows)
        dense = rank > 0 and (problem.size <= _DENSE_FALLBACK or 2 * rank > problem.size)
    if dense:
        yield lambda: by_dense_cholesky(problem)
    rows = sum(block.residual.matrix.shape[0] for block in problem.blocks)
    if is_sum_of_squares(problem) and (dense or rows * problem.size**2 < _CHEAP_QR_FLOPS):
        yield lambda: by_qr(problem)


def by_covariance_form(problem: Problem, factor: CovarianceForm) -> Factor:
    """Solve through the covariance of the observations, which has checked its own accuracy."""
    return refined(problem, factor, factor.magnitude)


def by_dense_cholesky(problem: Problem) -> Factor:
    """Solve through the dense precision, or raise `BreakdownError`."""
    equations = normal_equations(problem)
    factor = DenseFactor.cholesky(equations.precision)
    if not is_accurate(problem, factor, equations.rounding):
        raise BreakdownError
    return from_normal_equations(problem, factor, equations)


def by_sparse_cholesky(problem: Problem, precision: SparsePrecision) -> Factor:
    """Solve through a sparse precision and its low-rank update, or raise `BreakdownError`."""
    matrix, update, rounding = precision
    magnitude = rounding.magnitude
    if update is None:
        factor = sparse_factor(matrix)
    elif 2 * len(update.rows) > problem.size:
        raise BreakdownError
    else:
        factor, pins = updated_factor(matrix, update, sparse_factor)
        rounding = rounding._replace(magnitude=magnitude + pins)
        magnitude = magnitude + update.magnitude
    if not is_accurate(problem, factor, rounding):
        raise BreakdownError
    return refined(problem, factor, magnitude)


def by_qr(problem: Problem) -> Factor:
    """Solve a sum of squares without squaring its condition number, or raise `BreakdownError`."""
    factor, magnitude = DenseFactor.qr(problem)
    inflations = inflation(factor, magnitude)
    require_identified(problem, inflations, 5 * UNRESOLVED)
    if not EPSILON * np.sqrt(inflations.sum()) < TOLERANCE / 5:
        raise BreakdownError
    return refined(problem, factor, magnitude)


def by_extended_cholesky(problem: Problem) -> Factor:
    """Solve in double-double arithmetic."""
    try:
        factor = ExtendedFactor(problem)
    except TooLargeError as error:
        names = quoted(problem.name_columns(np.arange(problem.size)))
        raise UnidentifiedError(
            f"The posterior of {names} is improper, or too close to improper for float64. {error}"
        ) from None
    limit = UNRESOLVED if is_sum_of_squares(problem) else UNRESOLVED_PRECISION
    require_identified(problem, inflation(factor, factor.magnitude), limit)
    return precisely_refined(problem, factor)


def sparse_factor(matrix: SparseMatrix) -> Factor:
    """Factorise one sparse matrix in float64, or raise `BreakdownError`."""
    size = len(matrix.diagonal)
    compiled = size > _NEVER_COMPILED
    if (factor := banded_factor(matrix, _WIDEST_BAND if compiled else _NARROW_BAND)) is not None:
        return factor
    matrix = SparseMatrix(matrix.diagonal, matrix.all_pairs())
    if compiled and 10 * len(matrix.pairs.row) < size**2:
        from pymc_lgs.factors.supernodal.factor import SupernodalFactor

        return SupernodalFactor.of(matrix)
    require_dense_memory(size)
    lower = np.diag(matrix.diagonal)
    add_pairs(lower, matrix.pairs)
    return DenseFactor.cholesky(lower)
