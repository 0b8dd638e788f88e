"""Choose how to integrate a problem from its structure.

`Woodbury` serves few rows over many independent latents, and `Batched` most else, after a
change of basis where that saves digits or makes the precision diagonal. `SeriesDraws` speeds up its
draws. Each estimates its own rounding error, and `WithFallback` hands the doubtful points to
`Pointwise`, which also takes the problems that are too large for the others.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pymc_lgs.factors import elimination
from pymc_lgs.integration.basis import Basis, diagonalised
from pymc_lgs.integration.batched import Batched
from pymc_lgs.integration.integrator import TOLERANCE, Integrator, WithFallback
from pymc_lgs.integration.pointwise import Pointwise
from pymc_lgs.integration.series import SeriesDraws
from pymc_lgs.integration.woodbury import Woodbury
from pymc_lgs.precision.gram import gram
from pymc_lgs.precision.reduction import longest_row, split, terms_of
from pymc_lgs.problem.parametric import ParametricBlock, ParametricProblem, forms_of
from pymc_lgs.problem.parametric_map import ParametricMap
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array

_COMFORTABLE = TOLERANCE / 100
_LONGEST_ROW = 2500
_LARGEST_TAIL = 6000
_MOST_DIRECT_FLOATS = 3e7
_CHEAP_SECONDS = 1e-4
_PENCIL_SIZES = range(8, 1500)
_MOST_WHITENED_COLUMNS = 1500
_MOST_WHITENED_FLOATS = 1e8


class _Candidate(NamedTuple):
    route: Integrator
    basis: Basis
    error: float
    """The estimated rounding error at the reference."""


def integrator(
    problem: ParametricProblem,
    reference_coefficients: Array,
    charge: Callable[[float], None] = lambda seconds: None,
) -> Integrator:
    """Return the fastest route that is accurate for `problem`.

    Parameters
    ----------
    problem : ParametricProblem
        The problems.
    reference_coefficients : ndarray
        A typical vector of coefficients, such as that at the posterior mode. It affects only
        speed: results are right at any coefficients.
    charge : callable
        As in `Pointwise`.
    """
    if not problem.size:
        return _Nothing()
    exact, reference = Pointwise(problem, charge), np.array(reference_coefficients, float)
    with np.errstate(all="ignore"), blas.single_threaded():
        best = _candidate(problem, Basis(), reference)
        if best is None:
            return exact
        for basis in _better_bases(problem, exact, reference) if best.error > _COMFORTABLE else ():
            other = _candidate(basis.substituted(problem), basis, reference)
            if other is not None and other.error < best.error / 10:
                best = other
            if best.error < _COMFORTABLE:
                break
    return WithFallback(best.route, best.basis, exact, ill_conditioned=best.error > TOLERANCE)


def _candidate(problem: ParametricProblem, basis: Basis, reference: Array) -> _Candidate | None:
    reduced, direct = split(problem)
    if not reduced:
        return None
    wide = None if direct else Woodbury.of(reduced, problem.size)
    if wide is not None and (error := wide.error(reference)) < np.inf:
        return _Candidate(wide, basis, error)
    dense_floats = problem.size * sum(block.residual.rows for block in direct)
    if (
        dense_floats > _MOST_DIRECT_FLOATS
        or max(map(longest_row, reduced), default=0) > _LONGEST_ROW
    ):
        return None
    return _batched(problem.size, reduced, direct, basis, reference)


def _batched(
    size: int,
    reduced: list[ParametricBlock],
    direct: list[ParametricBlock],
    basis: Basis,
    reference: Array,
) -> _Candidate | None:
    grams = [gram(block, size) for block in reduced]
    terms = terms_of(grams)
    plan = elimination.plan(size, terms.row, terms.column, dense=bool(direct))
    if plan is None or len(plan.tail) > _LARGEST_TAIL:
        return None
    mostly_dense = not direct and len(plan.tail) > size / 2 and size in _PENCIL_SIZES
    if mostly_dense and (pencil := diagonalised(terms, size, reference)):
        rotated, axes = pencil
        simpler = elimination.plan(size, rotated.row, rotated.column)
        # If much stays dense, drawing near the reference is the greater saving.
        if simpler and simpler.cost < max(plan.cost / 20, _CHEAP_SECONDS):
            route = Batched(rotated, simpler, [])
            route.method = "simultaneous diagonalisation"
            return _Candidate(route, basis.then(axes), route.error(reference))
    route = Batched(terms, plan, direct)
    error = route.error(reference)
    if direct or error > TOLERANCE:
        return _Candidate(route, basis, error)
    return _Candidate(SeriesDraws(route, grams, terms, reference), basis, error)


def _better_bases(
    problem: ParametricProblem, exact: Pointwise, reference: Array
) -> Iterator[Basis]:
    """Yield the bases that centre the reference's Gaussian, and that also whiten it."""
    solution = exact.solution(reference)
    if solution is None:
        return
    yield Basis(solution.mean)
    forms = [form for block in problem.blocks for form in forms_of(block)]
    columns = problem.size * len(set().union(*map(_coefficients_in, forms)))
    rows = sum(form.rows for form in forms)
    if columns <= _MOST_WHITENED_COLUMNS and rows * columns <= _MOST_WHITENED_FLOATS:
        yield Basis(solution.mean, solution.colour(np.eye(problem.size)))


def _coefficients_in(form: ParametricMap) -> set[int]:
    own = set(np.unique(form.entries.coefficient_ids()).tolist())
    return own.union(*(_coefficients_in(product.inner) for product in form.products))


class _Nothing(Integrator):
    """The integral over no latents, of a problem without terms."""

    cost = gradient_cost = 0.0
    method = "none"

    def log_normalizer(self, coefficients: Array) -> Array:
        return np.zeros(len(coefficients))

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        return np.empty((repeats.sum(), 0))

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        return np.zeros(len(coefficients)), np.zeros_like(coefficients)
