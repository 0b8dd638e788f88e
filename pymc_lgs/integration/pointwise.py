"""The route that gives each point to the guarded exact solver."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import Factor
from pymc_lgs.factors.choose import solve
from pymc_lgs.factors.extended import ExtendedFactor
from pymc_lgs.integration.gradient import (
    add_block_gradient,
    add_entry_gradient,
    add_weight_gradient,
    pull_back,
)
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.linear_map import LinearMap
from pymc_lgs.problem.parametric import (
    ParametricBlock,
    ParametricProblem,
    block_rows,
    forms_of,
    rows_with_products,
)
from pymc_lgs.problem.parametric_map import CONSTANT
from pymc_lgs.runtime.arrays import Array

_DENSE_FLOATS = 2**22
_SECONDS_PER_SOLUTION, _SECONDS_PER_RETRY = 2e-4, 8e-4
_SLOWDOWN_IN_PAIRS = 70  # of double-double arithmetic, measured on walks and grouped rows


class Pointwise(Integrator):
    """Solves ``problem.at(c)`` afresh for every ``c``: the slowest route, and the most accurate.

    `charge` is told roughly the seconds that each solution took, and may raise to stop the work.
    """

    method = "the exact solver at each point"

    def __init__(
        self, problem: ParametricProblem, charge: Callable[[float], None] = lambda seconds: None
    ) -> None:
        self._problem, self._charge = problem, charge
        forms = [form for block in problem.blocks for form in forms_of(block)]
        shapes = [product.matrix.shape for form in forms for product in form.products]
        self.cost = (
            _SECONDS_PER_SOLUTION
            + 2e-7 * sum(len(form.entries.row) for form in forms)
            + sum(rows * columns * (1e-8 + 5e-11 * min(rows, columns)) for rows, columns in shapes)
        )
        self.gradient_cost = 5 * self.cost

    def solution(self, coefficients: Array) -> Factor | None:
        """Return the Gaussian at one vector of coefficients, or None if there is none."""
        if not np.isfinite(coefficients).all():
            return None
        try:
            with np.errstate(all="ignore"):
                solution = solve(self._problem.at(coefficients))
        except FloatingPointError:
            return None
        except UnidentifiedError:
            solution = None
        extended = solution is None or solution.method == ExtendedFactor.method
        slowdown = _SLOWDOWN_IN_PAIRS if extended else 1
        self._charge(_SECONDS_PER_RETRY + slowdown * (self.cost - _SECONDS_PER_SOLUTION))
        return solution if solution and np.isfinite(solution.log_normalizer) else None

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        solutions = map(self.solution, coefficients)
        return np.array([np.nan if each is None else each.log_normalizer for each in solutions])

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        draws = np.full((repeats.sum(), self._problem.size), np.nan)
        for point, out in zip(coefficients, np.split(draws, np.cumsum(repeats))):
            if len(out) and (solution := self.solution(point)) is not None:
                noise = rng.standard_normal((self._problem.size, len(out)))
                out[:] = solution.colour(noise).T + solution.mean
        return draws

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`."""
        values, gradients = zip(*map(self._gradient_at, coefficients))
        return np.array(values), np.array(gradients)

    def _gradient_at(self, coefficients: Array) -> tuple[float, Array]:
        solution = self.solution(coefficients)
        if solution is None:
            return np.nan, np.full(len(coefficients), np.nan)
        self._charge(self.gradient_cost - self.cost)
        mean = np.append(solution.mean, 1.0)
        gradient = np.zeros(len(coefficients))

        def times_covariance(matrix: Array) -> Array:
            return np.pad(solution.solve(matrix[:, :-1].T.copy()).T, [(0, 0), (0, 1)])

        with np.errstate(all="ignore"):
            pull_back(gradient, self._problem.remainder, coefficients, mean[None])
            for block in self._problem.blocks:
                dense = rows_with_products(block)
                if not dense.all():
                    _add_sparse_gradient(
                        gradient, block_rows(block, ~dense), coefficients, solution
                    )
                for piece in _pieces(block, dense, max(_DENSE_FLOATS // len(mean), 1)):
                    forms = (DenseMap(form, len(mean)) for form in forms_of(piece))
                    matrices = [form.at(coefficients[None])[0] for form in forms]
                    add_block_gradient(
                        gradient, piece, coefficients, matrices, times_covariance, mean
                    )
        gradient[0] = 0.0
        return solution.log_normalizer, gradient


def _pieces(block: ParametricBlock, marked: Array, rows: int) -> Iterator[ParametricBlock]:
    piece = (np.cumsum(marked) - 1) // rows
    for number in np.unique(piece[marked]):
        yield block_rows(block, marked & (piece == number))


def _add_sparse_gradient(
    gradient: Array, block: ParametricBlock, coefficients: Array, solution: Factor
) -> None:
    """Differentiate a block without products, asking only for variances of sparse rows."""
    size = len(solution.mean)
    forms = forms_of(block)
    maps = [form.at(coefficients, size) for form in forms]
    matrices = [each.matrix.tocsr() for each in maps]
    means = [each(solution.mean) for each in maps]
    weights = np.broadcast_to(block.weights * coefficients[block.coefficient], means[0].shape)
    mean = np.append(solution.mean, 1.0)
    for form, matrix, row_means in zip(forms, reversed(matrices), reversed(means)):
        entries = form.entries.take(form.entries.coefficient_ids() != 0)
        expected = row_means[entries.row] * mean[entries.column]
        if (latent := entries.column != CONSTANT).any():
            units = sparse.eye_array(size, format="csr")[entries.column[latent]]
            expected[latent] += _covariances(solution, matrix[entries.row[latent]], units)
        add_entry_gradient(gradient, entries, -weights[entries.row] * expected / len(forms))
    if np.any(block.coefficient):
        expected = _covariances(solution, matrices[0], matrices[-1]) + means[0] * means[-1]
        add_weight_gradient(gradient, block, expected)


def _covariances(solution: Factor, left: sparse.csr_array, right: sparse.csr_array) -> Array:
    """Return the covariance of each row of ``left @ z`` with that row of ``right @ z``."""

    def variances(rows: sparse.csr_array) -> Array:
        return solution.variances(LinearMap.of(rows))

    # Polarisation keeps its digits only between rows of equal variance.
    sds = [np.sqrt(np.maximum(variances(rows), 0)) for rows in (left, right)]
    left, right = (
        sparse.diags_array(1 / np.where(sd > 0, sd, 1)) @ rows
        for sd, rows in zip(sds, (left, right))
    )
    return sds[0] * sds[1] * (variances(left + right) / 2 - 1)
