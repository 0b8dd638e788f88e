"""The integral over the latents at any coefficients, by the fastest method that is accurate there.

`CholeskyMethod` serves nearly every problem, after a change of basis where that saves digits or
makes the precision diagonal. Each method estimates its own rounding error, and the doubtful points
go to `Pointwise`, which climbs the same ladder of factorisations as an exact posterior.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from pymc_lgs.factors.elimination import EliminationPlan
from pymc_lgs.factors.program import Program
from pymc_lgs.integration.basis import Basis, diagonalised
from pymc_lgs.integration.cholesky import CholeskyMethod, analysed
from pymc_lgs.integration.exchangeable import Exchangeable
from pymc_lgs.integration.method import TOLERANCE, Method
from pymc_lgs.integration.pointwise import Pointwise
from pymc_lgs.integration.woodbury import Woodbury
from pymc_lgs.precision.gram import gram, terms_of
from pymc_lgs.precision.parametric import Precision
from pymc_lgs.precision.reduction import longest_row, sort_blocks
from pymc_lgs.precision.rows import Rows
from pymc_lgs.problem.parametric import ParametricMap, ParametricProblem, forms_of
from pymc_lgs.runtime import blas, costs
from pymc_lgs.runtime.arrays import Array

_COMFORTABLE = TOLERANCE / 100
_ROUGH = 1e-3  # an error that leaves the mean good enough to centre on
_LONGEST_ROW = 2500
_MOST_DIRECT_FLOATS = 3e7
_MOST_WHITENED_COLUMNS = 1500
_MOST_WHITENED_FLOATS = 1e8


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
        self._problem, self._outputs, self._exact = problem, outputs, Pointwise(problem, charge)
        self.fast: Method = self._exact
        self._basis = Basis()
        self.tune(reference)

    def tune(self, reference: Array) -> None:
        """Move to other typical coefficients, keeping all that is accurate there too."""
        with np.errstate(all="ignore"), blas.single_threaded():
            # Whitening makes the precision dense, which the new reference may not need.
            if self.fast is self._exact or all(part is not None for part in self._basis):
                self._adopt(Basis(), reference, None)
            error = 0.0 if self.fast is self._exact else self.fast.error(reference)
            for basis in self._bases(reference, error) if error > _COMFORTABLE else ():
                if self._adopt(basis, reference, error / 10):
                    error = self.fast.error(reference)
                if error < _COMFORTABLE:
                    break
        self.ill_conditioned, self._log_jacobian = error > TOLERANCE, self._basis.log_jacobian()
        if isinstance(self.fast, CholeskyMethod):
            self.fast.draw_near(None if self.ill_conditioned else reference)
        usual = self._exact if self.ill_conditioned else self.fast
        self.cost, self.gradient_cost = usual.cost, usual.gradient_cost
        self.draw_cost, self.method = usual.draw_cost, usual.name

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

    def _adopt(self, basis: Basis, reference: Array, most_error: float | None) -> bool:
        """Work in another basis from now on, if it has a fast method that is accurate enough."""
        outputs = [basis.substituted_map(form) for form in self._outputs]
        found = _fast_method(basis.substituted(self._problem), outputs, reference, self.fast)
        if found is None or (most_error is not None and not found[0].error(reference) < most_error):
            return False
        self.fast, self._basis = found[0], basis if found[1] is None else basis.then(found[1])
        return True

    def _bases(self, reference: Array, error: float) -> Iterator[Basis]:
        """Yield the bases that centre the reference's Gaussian, and that also whiten it."""
        problem, (origin, axes) = self._problem, self._basis
        exact = cache(partial(self._exact.solution, reference))
        if isinstance(self.fast, CholeskyMethod) and axes is None and error < _ROUGH:
            shift = self.fast.factor(reference[None]).mean[:, 0]
            yield Basis(shift if origin is None else origin + shift)
        elif problem.size and (factor := exact()) is not None:
            yield Basis(factor.mean)
        forms = [form for block in problem.blocks for form in forms_of(block)]
        columns = problem.size * len(set().union(*map(_coefficients_in, forms)))
        small = columns <= _MOST_WHITENED_COLUMNS
        small &= columns * sum(form.rows for form in forms) <= _MOST_WHITENED_FLOATS
        if small and problem.size and (factor := exact()) is not None:
            yield Basis(factor.mean, factor.colour(np.eye(problem.size)))


def _fast_method(
    problem: ParametricProblem, outputs: Sequence[ParametricMap], reference: Array, like: Method
) -> tuple[Method, Array | None] | None:
    """Return the fastest method, if any fits, and the axes that it works in, if it has any."""
    size, (summed, weighted, direct) = problem.size, sort_blocks(problem)
    # The special methods rely on the terms being all there is, and read no moments.
    plain = not (weighted or direct or outputs)
    if plain and (wide := Woodbury.of(summed, size)) and wide.error(reference) < np.inf:
        return wide, None
    dense_floats = size * sum(block.residual.rows for block in direct)
    longest = max(map(longest_row, summed + weighted), default=0)
    if not summed or dense_floats > _MOST_DIRECT_FLOATS or longest > _LONGEST_ROW:
        return None

    grams = [gram(block, size) for block in summed]
    terms, rows = terms_of(grams, size), [Rows(form, size) for form in outputs]
    if plain and (merged := Exchangeable.of(terms, size)):
        return merged, None
    precision = Precision(size, terms, weighted, direct, [each.places for each in rows])
    if (plan := analysed(precision, like)) is None:
        return None
    method = CholeskyMethod(precision, plan, rows, grams if plain else None)
    dense = isinstance(plan, EliminationPlan) and len(plan.tail) > size / 2
    if plain and dense and (found := diagonalised(terms, size, reference)):
        simpler = analysed(rotated := Precision(size, found[0]))
        # If much stays dense, drawing near the reference is the greater saving.
        if simpler and simpler.cost < max(plan.cost / 20, costs.NEGLIGIBLE_POINT):
            method = CholeskyMethod(rotated, simpler)
            method.name = "simultaneous diagonalisation"
            return method, found[1]
    return method, None


def _coefficients_in(form: ParametricMap) -> set[int]:
    own = set(np.unique(form.entries.coefficient_ids()).tolist())
    return own.union(*(_coefficients_in(product.inner) for product in form.products))
