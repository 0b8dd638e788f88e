"""The definition of a problem, evaluated densely and with no code of the library."""

from typing import NamedTuple

import mpmath
import numpy as np


class Answer(NamedTuple):
    log_normalizer: float
    mean: np.ndarray
    root: np.ndarray
    """The lower Cholesky factor of the precision."""

    def whiten(self, draws):
        return (draws - self.mean) @ self.root


def _entries(entries, coefficients, shape):
    matrix = np.zeros(shape, coefficients.dtype)
    scales = 1 if entries.coefficient is None else coefficients[entries.coefficient]
    np.add.at(matrix, (entries.row, entries.column), entries.value * scales)
    return matrix


def dense(form, coefficients, size):
    total = _entries(form.entries, coefficients, (form.rows, size + 1))
    for select, matrix, inner in form.products:
        if not isinstance(matrix, np.ndarray):
            matrix = coefficients[matrix.start :][: np.prod(matrix.shape)].reshape(matrix.shape)
        left = _entries(select, coefficients, (form.rows, len(matrix)))
        total = total + left @ (matrix @ dense(inner, coefficients, size))
    return total


def _expanded(problem, coefficients):
    """Return Q, h and k of the log density k + h @ z - z @ Q @ z / 2."""
    whole = np.zeros((problem.size + 1,) * 2, coefficients.dtype)
    for residual, weights, coefficient, partner in problem.blocks:
        left = dense(residual, coefficients, problem.size)
        right = left if partner is None else dense(partner, coefficients, problem.size)
        whole = whole + (left.T * (weights * coefficients[coefficient])) @ right
    whole = (whole + whole.T) / 2
    rest = dense(problem.remainder, coefficients, problem.size)[0]
    return whole[:-1, :-1], rest[:-1] - whole[-1, :-1], rest[-1] - whole[-1, -1] / 2


def answer(problem, coefficients):
    precision, shift, constant = _expanded(problem, coefficients)
    root = np.linalg.cholesky(precision)
    mean = np.linalg.solve(precision, shift)
    volume = np.log(np.sqrt(2 * np.pi) / np.diag(root)).sum()
    return Answer(constant + shift @ mean / 2 + volume, mean, root)


def precise_answer(problem, coefficients):
    """The same with 60 digits, for small problems."""
    with mpmath.workdps(60):
        exact = np.array([mpmath.mpf(each) for each in coefficients])
        precision, shift, constant = _expanded(problem, exact)
        precision, shift = mpmath.matrix(precision.tolist()), mpmath.matrix(shift.tolist())
        root, mean = mpmath.cholesky(precision), mpmath.lu_solve(precision, shift)
        volume = sum(mpmath.log(mpmath.sqrt(2 * mpmath.pi) / root[k, k]) for k in range(root.rows))
        value = float(constant + (shift.T * mean)[0] / 2 + volume)
        return Answer(value, np.array(mean.tolist(), float)[:, 0], np.array(root.tolist(), float))


def slope(problem, coefficients, direction, step=1e-3):
    """The derivative of the log normaliser along `direction`, by a five-point difference."""
    values = [
        answer(problem, coefficients + k * step * direction).log_normalizer for k in (-2, -1, 1, 2)
    ]
    return np.dot([1, -8, 8, -1], values) / (12 * step)
