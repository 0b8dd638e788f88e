"""Reference answers that share no code with the solvers, and helpers to state problems."""

from decimal import Decimal, localcontext

import numpy as np
from scipy import sparse

from pymc_lgs.problem.fixed import AffineMap, Block, LinearMap, Part, Problem

as_decimal = np.vectorize(lambda number: Decimal(float(number)), otypes=[object])


def affine(matrix, offset=0.0):
    matrix = matrix if isinstance(matrix, LinearMap) else LinearMap.of(matrix)
    return AffineMap(matrix, np.broadcast_to(np.asarray(offset, float), matrix.shape[0]))


def normal(matrix, observed=0.0, sd=1.0):
    return Block(affine(matrix, -np.asarray(observed)), 1 / np.square(sd, dtype=float))


def pick(index, size, scale=1.0):
    count = len(index)
    return sparse.csr_array((np.full(count, scale), index, np.arange(count + 1)), (count, size))


def parts(size, *pieces):
    """Return a map from pairs of a matrix and its first latent, or its mixing."""
    placed = [
        Part(values, pick(at + np.arange(values.shape[1]), size) if isinstance(at, int) else at)
        for values, at in pieces
    ]
    return LinearMap((pieces[0][0].shape[0], size), tuple(placed))


def differences(size, order=1):
    matrix = sparse.eye_array(size, format="csr")
    for _ in range(order):
        matrix = matrix[1:] - matrix[:-1]
    return matrix


def problem(*blocks, size=None, **terms):
    size = blocks[0].residual.matrix.shape[1] if size is None else size
    return Problem(size, blocks, lambda columns: [f"z{k}" for k in columns], **terms)


class Oracle:
    """The posterior by the textbook formulas, in 90 digits if `exact` and in float64 otherwise."""

    def __init__(self, problem, exact=True):
        self.number = as_decimal if exact else lambda array: np.asarray(array, float)
        size, number = problem.size, self.number
        with localcontext(prec=90):
            total = number(np.zeros((size + 1, size + 1)))
            for residual, weights, partner in problem.blocks:
                left, right = (
                    np.column_stack([self.dense(side.matrix), number(side.offset)])
                    for side in (residual, partner or residual)
                )
                total += (left.T * number(weights)) @ right
            total = (total + total.T) / 2
            shift = -total[-1, :-1] + number(0 if problem.linear is None else problem.linear)
            self.cov, log_determinant = (_eliminate if exact else _lapack)(total[:-1, :-1])
            mean = self.cov @ shift
            peak = number(problem.constant) + (shift @ mean - total[-1, -1]) / 2
        self.mean, self.sd = mean.astype(float), np.sqrt(self.cov.diagonal().astype(float))
        self.log_normalizer = float(peak) + (size * np.log(2 * np.pi) - log_determinant) / 2

    def dense(self, matrix):
        total = self.number(np.zeros(matrix.shape))
        for part in matrix.parts:
            values, mixing = (each.toarray() if sparse.issparse(each) else each for each in part)
            values = self.number(values)
            total += values if mixing is None else values @ self.number(mixing)
        return total

    def covariance(self, rows):
        with localcontext(prec=90):
            dense = self.dense(rows)
            return (dense @ self.cov @ dense.T).astype(float)

    def variances(self, rows):
        with localcontext(prec=90):
            dense = self.dense(rows)
            return (dense @ self.cov * dense).sum(axis=1).astype(float)

    def check(self, solution, tolerance):
        """Compare each mean, against its size or its sd, each sd, and the normaliser."""
        errors = np.abs(solution.mean - self.mean) / np.maximum(np.abs(self.mean), self.sd)
        np.testing.assert_array_less(errors, tolerance)
        sds = np.sqrt(solution.variances(LinearMap.identity(len(self.mean))))
        np.testing.assert_allclose(sds, self.sd, rtol=tolerance)
        np.testing.assert_allclose(
            solution.log_normalizer, self.log_normalizer, rtol=tolerance, atol=tolerance
        )


def _lapack(matrix):
    return np.linalg.inv(matrix), np.linalg.slogdet(matrix)[1]


def _eliminate(matrix):
    """Return the inverse and the log determinant by Gauss-Jordan sweeps."""
    swept, log_determinant = matrix.copy(), Decimal(0)
    for k in range(len(swept)):
        pivot, column = swept[k, k], swept[k].copy()
        log_determinant += pivot.ln()
        swept -= np.outer(column / pivot, column)
        swept[k] = swept[:, k] = column / pivot
        swept[k, k] = -1 / pivot
    return -swept, float(log_determinant)
