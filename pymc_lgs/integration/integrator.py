"""The integral over the latents at any coefficients, by the fastest method that is accurate there.

`Cholesky` serves nearly every problem, after a change of basis where that saves digits or makes the
precision diagonal. Each method estimates its own rounding error, and the doubtful points go to
`Pointwise`, which climbs the same ladder of factorisations as an exact posterior.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_lgs.factors.program import Program
from pymc_lgs.integration.basis import Basis, diagonalised
from pymc_lgs.integration.cholesky import Cholesky
from pymc_lgs.integration.exchangeable import Exchangeable
from pymc_lgs.integration.method import TOLERANCE, Method
from pymc_lgs.integration.pointwise import Pointwise
from pymc_lgs.integration.woodbury import Woodbury
from pymc_lgs.precision.gram import gram, terms_of
from pymc_lgs.precision.parametric import Precision
from pymc_lgs.precision.reduction import longest_row, sort_blocks
from pymc_lgs.precision.rows import Rows
from pymc_lgs.problem.parametric import ParametricProblem, forms_of
from pymc_lgs.problem.parametric_map import ParametricMap
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array

_COMFORTABLE = TOLERANCE / 100
_LONGEST_ROW = 2500
_MOST_DIRECT_FLOATS = 3e7
_CHEAP_SECONDS = 1e-4
_DIAGONALISED_SIZES = range(8, 1500)
_MOST_WHITENED_COLUMNS = 1500
_MOST_WHITENED_FLOATS = 1e8


class _Candidate(NamedTuple):
    method: Method
    basis: Basis
    error: float
    """The estimated rounding error at the reference."""


class Integrator:
    """Integrates the latents out of a problem, and draws them, for rows of coefficients.

    Where the problem is not finite or not positive definite, results are NaN. That case neither
    raises nor warns.

    Parameters
    ----------
    problem : ParametricProblem
        The problem.
    reference : ndarray
        Typical coefficients, such as those at the posterior mode. They affect only the speed.
    charge : callable
        As in `Pointwise`.
    outputs : sequence of ParametricMap
        Affine functions of the latents, for `moments`.

    Attributes
    ----------
    fast : Method
        What each row is tried with first.
    cost, gradient_cost, draw_cost : float
        Roughly the seconds for each row of a long batch. They follow from the structure.
    method : str
        What is usually done, in words.
    ill_conditioned : bool
        Whether rounding, and not size, keeps the reference from a fast method. Costs may then be
        far lower elsewhere.
    """

    def __init__(
        self,
        problem: ParametricProblem,
        reference: Array,
        charge: Callable[[float], None] = lambda seconds: None,
        outputs: Sequence[ParametricMap] = (),
    ) -> None:
        self._exact, reference = Pointwise(problem, charge), np.array(reference, float)
        with np.errstate(all="ignore"), blas.single_threaded():
            best = _candidate(problem, outputs, Basis(), reference)
            best = best or _Candidate(self._exact, Basis(), 0.0)
            for basis in (
                _bases(problem, self._exact, reference) if best.error > _COMFORTABLE else ()
            ):
                moved = [basis.substituted_map(form) for form in outputs]
                other = _candidate(basis.substituted(problem), moved, basis, reference)
                if other is not None and other.error < best.error / 10:
                    best = other
                if best.error < _COMFORTABLE:
                    break
        self.fast, self._basis, self._log_jacobian = *best[:2], best.basis.log_jacobian()
        self.ill_conditioned = best.error > TOLERANCE
        usual = self._exact if self.ill_conditioned else self.fast
        self.cost, self.gradient_cost = usual.cost, usual.gradient_cost
        self.draw_cost, self.method = usual.draw_cost, usual.name

    def retune(self, reference: Array) -> bool:
        """Move to another reference, if that takes no new set-up, and say whether it did."""
        if self.fast is self._exact or self._basis.origin is not None or self.ill_conditioned:
            return False
        with np.errstate(all="ignore"), blas.single_threaded():
            if not self.fast.error(reference) <= _COMFORTABLE:
                return False
        if isinstance(self.fast, Cholesky) and (series := self.fast.series_draws):
            self.fast.draw_near(reference, series.grams)
        return True

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normalisers that the fast method alone gives, and their errors."""
        values, errors = self.fast.estimate(coefficients)
        return values + self._log_jacobian, errors

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row."""
        values = self.fast.log_normalizer(coefficients) + self._log_jacobian
        if (declined := self._declined(values)).any():
            values[declined] = self._exact.log_normalizer(coefficients[declined])
        return values

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row; coefficient 0 has none."""
        values, gradients = self.fast.gradient(coefficients)
        values += self._log_jacobian
        if (declined := self._declined(values)).any():
            values[declined], gradients[declined] = self._exact.gradient(coefficients[declined])
        return values, gradients

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        found = self.fast.program()
        return found and found._replace(offset=np.array(self._log_jacobian))

    def draw(
        self,
        coefficients: Array,
        repeats: Array,
        rng: np.random.Generator,
        wanted: Array | None = None,
    ) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``, one draw a row.

        `wanted` lists, in order, the only positions in ``z`` to return.
        """
        size, (origin, axes) = self.fast.size, self._basis
        if not (size if wanted is None else len(wanted)):
            return np.empty((repeats.sum(), 0))
        chosen = slice(None) if wanted is None or len(wanted) == size else wanted
        if axes is None:
            draws = self.fast.draw(coefficients, repeats, rng, chosen)
        else:
            draws = self.fast.draw(coefficients, repeats, rng, slice(None)) @ axes[chosen].T
        if origin is not None:
            draws += origin[chosen]
        if self.fast is not self._exact:
            self._exact.redraw_missing(draws, coefficients, repeats, rng, chosen)
        return draws

    def _declined(self, values: Array) -> Array:
        return np.isnan(values) & (self.fast is not self._exact)


def _candidate(
    problem: ParametricProblem, outputs: Sequence[ParametricMap], basis: Basis, reference: Array
) -> _Candidate | None:
    """Return the fastest method for a problem that is already in `basis`, if any fits."""
    size, (summed, weighted, direct) = problem.size, sort_blocks(problem)
    # The other methods rely on the terms being all there is, and read no moments.
    plain = not (weighted or direct or outputs)
    wide = Woodbury.of(summed, size) if plain else None
    if wide is not None and (error := wide.error(reference)) < np.inf:
        return _Candidate(wide, basis, error)
    dense_floats = size * sum(block.residual.rows for block in direct)
    longest = max(map(longest_row, summed + weighted), default=0)
    if not summed or dense_floats > _MOST_DIRECT_FLOATS or longest > _LONGEST_ROW:
        return None

    grams = [gram(block, size) for block in summed]
    terms, rows = terms_of(grams, size), [Rows(form, size) for form in outputs]
    method: Cholesky | Exchangeable | None = Exchangeable.of(terms, size) if plain else None
    if method is not None:
        return _Candidate(method, basis, method.error(reference))
    precision = Precision(size, terms, weighted, direct, [each.places for each in rows])
    if (method := Cholesky.of(precision, rows)) is None:
        return None
    dense = plain and size in _DIAGONALISED_SIZES and method.is_mostly_dense
    if dense and (found := diagonalised(terms, size, reference)):
        simpler, axes = Cholesky.of(Precision(size, found[0])), found[1]
        # If much stays dense, drawing near the reference is the greater saving.
        if simpler and simpler.plan.cost < max(method.plan.cost / 20, _CHEAP_SECONDS):
            simpler.name = "simultaneous diagonalisation"
            return _Candidate(simpler, basis.then(axes), simpler.error(reference))
    if (error := method.error(reference)) < TOLERANCE and plain:
        method.draw_near(reference, grams)
    return _Candidate(method, basis, error)


def _bases(problem: ParametricProblem, exact: Pointwise, reference: Array) -> Iterator[Basis]:
    """Yield the bases that centre the reference's Gaussian, and that also whiten it."""
    if not problem.size or (factor := exact.solution(reference)) is None:
        return
    yield Basis(factor.mean)
    forms = [form for block in problem.blocks for form in forms_of(block)]
    columns = problem.size * len(set().union(*map(_coefficients_in, forms)))
    rows = sum(form.rows for form in forms)
    if columns <= _MOST_WHITENED_COLUMNS and rows * columns <= _MOST_WHITENED_FLOATS:
        yield Basis(factor.mean, factor.colour(np.eye(problem.size)))


def _coefficients_in(form: ParametricMap) -> set[int]:
    own = set(np.unique(form.entries.coefficient_ids()).tolist())
    return own.union(*(_coefficients_in(product.inner) for product in form.products))
