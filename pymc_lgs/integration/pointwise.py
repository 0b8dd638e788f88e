"""Integrate by solving the fixed problem at each point, as for an exact posterior."""

from collections.abc import Callable
from math import prod

import numpy as np
from scipy import sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import Factor
from pymc_lgs.factors.batch import Stack
from pymc_lgs.factors.choose import solve
from pymc_lgs.factors.extended import ExtendedFactor
from pymc_lgs.integration.method import Method
from pymc_lgs.problem.dense_map import (
    DenseMap,
    add_block_gradient,
    add_entry_gradient,
    add_weight_gradient,
    pull_back,
)
from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.problem.parametric import (
    CONSTANT,
    ParametricBlock,
    ParametricProblem,
    block_rows,
    forms_of,
    rows_with_products,
)
from pymc_lgs.runtime import chunks, costs
from pymc_lgs.runtime.arrays import Array


class Pointwise(Method):
    """Solves ``problem.at(c)`` afresh for every ``c``: the slowest method, and the most accurate.

    `charge` is told roughly the seconds that each solution took, and may raise to stop the work.
    """

    floats = chunks.CACHED_FLOATS
    name = "the exact solver at each point"

    def __init__(self, problem: ParametricProblem, charge: Callable[[float], None]) -> None:
        self._problem, self._charge, self.size = problem, charge, problem.size
        forms = [form for block in problem.blocks for form in forms_of(block)]
        shapes = [product.matrix.shape for form in forms for product in form.products]
        self.cost = costs.SOLVE + costs.SOLVED_ENTRY * sum(len(form.entries.row) for form in forms)
        for shape in shapes:
            self.cost += prod(shape) * (10 * costs.ELEMENT + 2 * costs.DENSE_PRODUCT * min(shape))
        self.gradient_cost = 5 * self.cost

    def solution(self, coefficients: Array) -> Factor | None:
        """Return the Gaussian at one vector of coefficients, or None if there is none."""
        if not np.isfinite(coefficients).all():
            return None
        try:
            solution = solve(self._problem.at(coefficients))
        except FloatingPointError:
            return None
        except UnidentifiedError:
            solution = None
        extended = solution is None or solution.method == ExtendedFactor.method
        slowdown = costs.DOUBLE_DOUBLE_SLOWDOWN if extended else 1
        self._charge(costs.RETRY + slowdown * (self.cost - costs.SOLVE))
        return solution if solution and np.isfinite(solution.log_normalizer) else None

    def factor(self, coefficients: Array) -> Stack:
        """Return the Gaussians of a chunk of rows."""
        return Stack([self.solution(point) for point in coefficients], self.size)

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for a chunk of rows."""
        values, gradients = zip(*map(self._gradient_at, coefficients))
        return np.array(values), np.zeros(len(values)), np.array(gradients)

    def _gradient_at(self, coefficients: Array) -> tuple[float, Array]:
        solution = self.solution(coefficients)
        if solution is None:
            return np.nan, np.full(len(coefficients), np.nan)
        self._charge(self.gradient_cost - self.cost)
        mean = np.append(solution.mean, 1.0)
        gradient = np.zeros(len(coefficients))

        def times_covariance(matrix: Array) -> Array:
            return np.pad(solution.solve(matrix[:, :-1].T.copy()).T, [(0, 0), (0, 1)])

        pull_back(gradient, self._problem.remainder, coefficients, mean[None])
        for block in self._problem.blocks:
            dense = rows_with_products(block)
            if not dense.all():
                _add_sparse_gradient(gradient, block_rows(block, ~dense), coefficients, solution)
            order = np.cumsum(dense) - 1
            for rows in chunks.batches(int(dense.sum()), len(mean)):
                piece = block_rows(block, dense & (rows.start <= order) & (order < rows.stop))
                forms = (DenseMap(form, len(mean)) for form in forms_of(piece))
                matrices = [form.at(coefficients[None])[0] for form in forms]
                add_block_gradient(gradient, piece, coefficients, matrices, times_covariance, mean)
        return solution.log_normalizer, gradient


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
