"""Textbook log densities, on arrays that end in the axis over points."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from tests.fuzz.twin import aligned, flat

HALF_LOG_TWO_PI = 0.5 * np.log(2 * np.pi)
_NO_ROWS = np.empty((0, 1))


class Density(NamedTuple):
    """``rest - sum(left * right) / 2``, which is Gaussian if all three parts are affine."""

    left: np.ndarray
    right: np.ndarray
    rest: np.ndarray

    @property
    def value(self):
        return self.rest[0] - 0.5 * (self.left * self.right).sum(axis=0)


def total(*densities):
    left, right, rest = (np.concatenate(aligned(*parts)) for parts in zip(*densities))
    return Density(*aligned(left, right, rest.sum(axis=0, keepdims=True)))


def summed(terms):
    return Density(_NO_ROWS, _NO_ROWS, flat(np.atleast_1d(terms)).sum(axis=0, keepdims=True))


def products(left, right, constant=0.0):
    left, right = np.broadcast_arrays(left, right)
    return Density(flat(left), flat(right), np.full((1, 1), constant))


def normal(deviation, sd):
    standard = deviation / sd
    sd = np.atleast_1d(sd)
    logs = np.broadcast_to(np.log(sd) + HALF_LOG_TWO_PI, (*standard.shape[:-1], sd.shape[-1]))
    return total(products(standard, standard), summed(-logs))


def mv_normal(deviation, cov):
    """Independent vectors, under one plain matrix or a stack with one for each."""
    vectors = deviation.reshape(-1, *deviation.shape[-2:])
    roots = np.broadcast_to(np.linalg.cholesky(cov), (len(vectors), *cov.shape[-2:]))
    standard = np.array(
        [solve_triangular(r, v, lower=True, check_finite=False) for r, v in zip(roots, vectors)]
    )
    logs = np.log(np.diagonal(roots, 0, 1, 2)) + HALF_LOG_TWO_PI
    return products(standard, standard, -logs.sum())
