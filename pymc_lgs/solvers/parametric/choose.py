"""Choose how to integrate a family from its structure."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric import chunks, elimination
from pymc_lgs.solvers.parametric.assembly import TOLERANCE
from pymc_lgs.solvers.parametric.basis import Basis
from pymc_lgs.solvers.parametric.batched import Batched
from pymc_lgs.solvers.parametric.family import Family
from pymc_lgs.solvers.parametric.form import Form
from pymc_lgs.solvers.parametric.gram import gram
from pymc_lgs.solvers.parametric.guarded import Guarded
from pymc_lgs.solvers.parametric.integrator import Integrator
from pymc_lgs.solvers.parametric.pencil import diagonalised
from pymc_lgs.solvers.parametric.pointwise import Pointwise
from pymc_lgs.solvers.parametric.reduction import split, terms_of
from pymc_lgs.solvers.parametric.rows import forms_of

_COMFORTABLE = TOLERANCE / 100
_LARGEST_TAIL = 6000
_PENCIL_SIZES = range(8, 1500)
_MOST_WHITENED_COLUMNS = 1500
_MOST_WHITENED_FLOATS = 1e8


class _Candidate(NamedTuple):
    route: Integrator
    basis: Basis
    error: float
    """The estimated rounding error at the reference. NaN if the factorisation failed."""


def integrator(family: Family, reference_coefficients: Array) -> Integrator:
    """Return the fastest route that is accurate for `family`.

    Parameters
    ----------
    family : Family
        The problems.
    reference_coefficients : ndarray
        A typical vector of coefficients, such as that at the posterior mode. It affects only
        speed: results are right at any coefficients.
    """
    exact = Pointwise(family)
    with np.errstate(all="ignore"), chunks.one_blas_thread():
        best = _candidate(family, Basis(), reference_coefficients)
        if best is None:
            return exact
        if not best.error < _COMFORTABLE:
            for basis in _better_bases(family, exact, reference_coefficients):
                other = _candidate(basis.substituted(family), basis, reference_coefficients)
                if other is not None and (other.error < best.error / 10 or np.isnan(best.error)):
                    best = other
                if best.error < _COMFORTABLE:
                    break
    route = Guarded(best.route, best.basis, exact)
    if best.error > TOLERANCE:
        route.cost, route.gradient_cost = exact.cost, exact.gradient_cost
    return route


def _candidate(family: Family, basis: Basis, reference: Array) -> _Candidate | None:
    size = family.size
    reduced, direct = split(family)
    grams = [gram(block, size) for block in reduced]
    terms = terms_of(grams)
    planned = elimination.plan(size, terms.row, terms.column, dense=bool(direct))
    if planned is None or (tail := len(planned[0].tail)) > _LARGEST_TAIL:
        return None
    if not direct and tail > size / 2 and size in _PENCIL_SIZES:
        pencil = diagonalised(terms, size, reference)
        if pencil is not None:
            terms, basis = pencil[0], basis.then(pencil[1])
            planned = elimination.plan(size, terms.row, terms.column)
    route = Batched(terms, *planned, direct)
    return _Candidate(route, basis, route.factor(reference[None])[1][0])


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
