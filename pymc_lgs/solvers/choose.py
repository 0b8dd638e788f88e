"""Solve a problem by the factorisation that suits its structure."""

import numpy as np
from scipy import linalg

from pymc_lgs.arrays import Array
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.solvers.linear_map import LinearMap
from pymc_lgs.solvers.problem import Problem
from pymc_lgs.solvers.solution import Solution


def solve(problem: Problem) -> Solution:
    """Return the Gaussian that `problem` defines."""
    return _Dense(problem)


class _Dense(Solution):
    method = "dense Cholesky"

    def __init__(self, problem: Problem) -> None:
        size = problem.size
        precision = np.zeros((size, size))
        shift = np.zeros(size) if problem.linear is None else problem.linear.astype(float)
        for residual, weights, partner in problem.blocks:
            other = partner or residual
            left, right = residual.matrix.toarray().T * weights, other.matrix.toarray()
            precision += left @ right
            shift -= (left @ other.offset + (weights * residual.offset) @ right) / 2
        precision = (precision + precision.T) / 2
        if not np.isfinite(precision.sum() + shift.sum() + problem.constant):
            raise FloatingPointError("The problem holds a number that is not finite.")
        try:
            root = linalg.cholesky(precision)
        except linalg.LinAlgError:
            names = quoted(problem.name_columns(np.arange(size)))
            raise UnidentifiedError(f"The model does not identify {names}.") from None
        self._root = linalg.solve_triangular(root, np.eye(size))
        self.mean = self.solve(shift)
        volume = np.log(np.sqrt(2 * np.pi) / np.diag(root)).sum()
        self.log_normalizer = problem.log_density(self.mean) + float(volume)

    def variances(self, rows: LinearMap) -> Array:
        return ((rows @ self._root) ** 2).sum(axis=1)

    def covariance(self, rows: LinearMap) -> Array:
        root = rows @ self._root
        return root @ root.T

    def solve(self, columns: Array) -> Array:
        return self._root @ (self._root.T @ columns)

    def colour(self, noise: Array) -> Array:
        return self._root @ noise
