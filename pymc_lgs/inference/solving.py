"""Solve an exact model in unknowns from which its latents can be read back."""

from collections.abc import Sequence

import numpy as np

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.lowering import UnplannedError
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.graph.node import Node
from pymc_lgs.solvers.accuracy import EPSILON, TOLERANCE
from pymc_lgs.solvers.choose import solve
from pymc_lgs.solvers.linear_map import LinearMap
from pymc_lgs.solvers.problem import AffineMap
from pymc_lgs.solvers.solution import Solution

NO_THETA = np.empty((1, 0))

_TRIVIAL_DENSE = 1000
_CHEAP_DENSE = 3000
_WORST_LOSS = 1e-5


def solved(conditional: Conditional, outputs: Sequence[Node] = ()) -> tuple[Conditional, Solution]:
    """Return the solution, and the form of the model that it belongs to.

    An innovation is a difference of states. Where it is far smaller than they are, rounding would
    swamp it, and the model is solved again in terms of the innovations themselves.
    """
    try:
        solution = _solution(conditional)
    except UnidentifiedError:
        if not conditional.extraction.implied or conditional.family.size > _CHEAP_DENSE:
            raise
    else:
        losses = _losses(conditional, solution) if conditional.extraction.implied else {}
        limit = TOLERANCE / 10 if conditional.family.size <= _CHEAP_DENSE else _WORST_LOSS
        if not (swamped := [name for name, loss in losses.items() if loss > limit]):
            return conditional, solution
        if conditional.family.size > _CHEAP_DENSE:
            raise UnidentifiedError(
                f"The steps that {quoted(swamped)} makes are too small beside their running total "
                "for float64 to resolve. Take the level out of the sum, or centre the data."
            )
    direct = Conditional(
        conditional.traced, conditional.gaussian, conditional.terms, outputs, False
    )
    return direct, _solution(direct)


def view_of(node: Node, conditional: Conditional, solution: Solution) -> tuple[Solution, AffineMap]:
    """Return a solution, and an affine node as a map of its unknowns."""
    try:
        form = conditional.extraction.form(node)
    except UnplannedError:
        # A running sum that no density uses is dense in these unknowns: solve in others.
        other = Conditional(conditional.traced, conditional.gaussian, conditional.terms, [node])
        conditional, solution = solved(other, [node])
        form = conditional.extraction.form(node)
    return solution, form.at(np.ones(len(conditional.extraction.table)), conditional.family.size)


def _solution(conditional: Conditional) -> Solution:
    try:
        with np.errstate(all="ignore"):
            problem = conditional.family.at(conditional.coefficients(NO_THETA)[0])
        solution = solve(problem)
    except FloatingPointError:
        raise conditional.not_finite() from None
    conditional.verify(NO_THETA[0])
    return solution


def _losses(conditional: Conditional, solution: Solution) -> dict[str, float]:
    """Return the relative rounding error of each latent, read back from the unknowns."""
    losses, size = {}, len(solution.mean)
    # The solver keeps eight digits of a variance that cancels. Where it is cheap, keep more.
    spread = (
        np.sqrt(solution.variances(LinearMap.identity(size))) if size <= _TRIVIAL_DENSE else None
    )
    for variable in conditional.latents:
        form = conditional.recovered[variable.input]
        row, column, value, _ = form.entries
        terms = value * np.append(solution.mean, 1.0)[column]
        error = EPSILON * np.bincount(row, abs(terms), form.rows)
        means = abs(np.bincount(row, terms, form.rows))
        if not form.rows or (
            spread is None
            and error.max() <= TOLERANCE / 10 * np.median(means[:: 1 + form.rows // 999])
        ):
            continue
        variances = solution.variances(form.at(np.ones(1), size).matrix)
        loss = error / (means + np.sqrt(variances))
        if spread is not None:
            reach = np.bincount(row, abs(value) * np.append(spread, 0.0)[column], form.rows)
            loss = np.maximum(loss, 100 * EPSILON * reach**2 / variances)
        losses[variable.rv.name] = float(loss.max())
    return losses
