"""Choose how to integrate a family from its structure.

`Wide` serves few rows over many independent latents, and `Batched` nearly everything else, after a
change of basis where that saves digits or makes the precision diagonal. `Nearby` speeds up its
draws. Each estimates its own rounding error, and `Guarded` hands the doubtful points to
`Pointwise`, which also takes the families that are too large for the others.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.parametric import elimination
from pymc_lgs.solvers.parametric.basis import Basis
from pymc_lgs.solvers.parametric.batched import Batched
from pymc_lgs.solvers.parametric.family import Family, FamilyBlock
from pymc_lgs.solvers.parametric.fast import TOLERANCE
from pymc_lgs.solvers.parametric.form import Form
from pymc_lgs.solvers.parametric.gram import gram
from pymc_lgs.solvers.parametric.guarded import Guarded
from pymc_lgs.solvers.parametric.integrator import Integrator
from pymc_lgs.solvers.parametric.nearby import Nearby
from pymc_lgs.solvers.parametric.pencil import diagonalised
from pymc_lgs.solvers.parametric.pointwise import Pointwise
from pymc_lgs.solvers.parametric.reduction import longest_row, split, terms_of
from pymc_lgs.solvers.parametric.rows import forms_of
from pymc_lgs.solvers.parametric.wide import Wide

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
    family: Family,
    reference_coefficients: Array,
    charge: Callable[[float], None] = lambda seconds: None,
) -> Integrator:
    """Return the fastest route that is accurate for `family`.

    Parameters
    ----------
    family : Family
        The problems.
    reference_coefficients : ndarray
        A typical vector of coefficients, such as that at the posterior mode. It affects only
        speed: results are right at any coefficients.
    charge : callable
        As in `Pointwise`.
    """
    if not family.size:
        return _Nothing()
    exact, reference = Pointwise(family, charge), np.array(reference_coefficients, float)
    with np.errstate(all="ignore"), blas.single_threaded():
        best = _candidate(family, Basis(), reference)
        if best is None:
            return exact
        for basis in _better_bases(family, exact, reference) if best.error > _COMFORTABLE else ():
            other = _candidate(basis.substituted(family), basis, reference)
            if other is not None and other.error < best.error / 10:
                best = other
            if best.error < _COMFORTABLE:
                break
    return Guarded(best.route, best.basis, exact, strained=best.error > TOLERANCE)


def _candidate(family: Family, basis: Basis, reference: Array) -> _Candidate | None:
    reduced, direct = split(family)
    if not reduced:
        return None
    wide = None if direct else Wide.of(reduced, family.size)
    if wide is not None and (error := wide.error(reference)) < np.inf:
        return _Candidate(wide, basis, error)
    dense_floats = family.size * sum(block.residual.rows for block in direct)
    if (
        dense_floats > _MOST_DIRECT_FLOATS
        or max(map(longest_row, reduced), default=0) > _LONGEST_ROW
    ):
        return None
    return _batched(family.size, reduced, direct, basis, reference)


def _batched(
    size: int, reduced: list[FamilyBlock], direct: list[FamilyBlock], basis: Basis, reference: Array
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
    return _Candidate(Nearby(route, grams, terms, reference), basis, error)


def _better_bases(family: Family, exact: Pointwise, reference: Array) -> Iterator[Basis]:
    """Yield the bases that centre the reference's Gaussian, and that also whiten it."""
    solution = exact.solution(reference)
    if solution is None:
        return
    yield Basis(solution.mean)
    forms = [form for block in family.blocks for form in forms_of(block)]
    columns = family.size * len(set().union(*map(_coefficients_in, forms)))
    rows = sum(form.rows for form in forms)
    if columns <= _MOST_WHITENED_COLUMNS and rows * columns <= _MOST_WHITENED_FLOATS:
        yield Basis(solution.mean, solution.colour(np.eye(family.size)))


def _coefficients_in(form: Form) -> set[int]:
    own = set(np.unique(form.entries.coefficient_ids()).tolist())
    return own.union(*(_coefficients_in(product.inner) for product in form.products))


class _Nothing(Integrator):
    """The integral over no latents, of a family without terms."""

    cost = gradient_cost = 0.0
    method = "none"

    def log_normalizer(self, coefficients: Array) -> Array:
        return np.zeros(len(coefficients))

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        return np.empty((repeats.sum(), 0))

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        return np.zeros(len(coefficients)), np.zeros_like(coefficients)
