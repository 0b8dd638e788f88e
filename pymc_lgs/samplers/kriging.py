"""Gaussian process interpolation with a quadratic trend, which knows its own error."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg.lapack import dtrtri

from pymc_lgs.arrays import Array

_BLOCK = 512  # points at a time, so that the work stays in cache


@dataclass(frozen=True)
class Kriging:
    """An interpolant of a log density, in coordinates where its bulk is about standard normal.

    Attributes
    ----------
    nodes, lengths
        Where the values were given, and the kernel's lengthscale in each coordinate.
    misfit
        Minus twice the restricted log likelihood, by which lengthscales are compared.
    """

    nodes: Array
    lengths: Array
    misfit: float
    _variance: float
    _whitener: Array
    _trend_basis: Array
    _trend_whitener: Array
    _kernel_weights: Array
    _trend_weights: Array

    @classmethod
    def fit(cls, nodes: Array, values: Array, slack: Array, lengths: Array) -> Self:
        """Interpolate the values, each only as closely as its relative `slack` asks."""
        root = np.linalg.cholesky(_kernel(nodes, nodes, lengths) + np.diag(1e-11 * slack**2))
        whitener = dtrtri(root, lower=True)[0]
        basis, triangle = np.linalg.qr(whitener @ _trend(nodes))
        trend_whitener, whitened = np.linalg.inv(triangle), whitener @ values
        residual = whitened - basis @ (whitened @ basis)
        spare = len(nodes) - len(triangle)
        variance = residual @ residual / spare + 1e-12
        log_det = np.log(root.diagonal()).sum() + np.log(np.abs(triangle.diagonal())).sum()
        return cls(
            nodes,
            lengths,
            spare * np.log(variance) + 2 * log_det,
            variance,
            whitener,
            basis,
            trend_whitener,
            residual @ whitener,
            trend_whitener @ (whitened @ basis),
        )

    @classmethod
    def tuned(cls, nodes: Array, values: Array, slack: Array, lengths: Array) -> Self:
        """Fit, after one step of a search for each lengthscale."""
        best = cls.fit(nodes, values, slack, lengths)
        for axis in np.eye(len(lengths)):
            for factor in (1.5, 1 / 1.5):
                trial = cls.fit(nodes, values, slack, (best.lengths * factor**axis).clip(0.3, 15))
                if trial.misfit < best.misfit:
                    best = trial
                    break
        return best

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the interpolated values and their standard errors."""
        means, variances = [], []
        for block in np.split(points, range(_BLOCK, len(points), _BLOCK)):
            kernel, trend = _kernel(block, self.nodes, self.lengths), _trend(block)
            explained, unknown = self._error_factors(kernel, trend)
            means.append(kernel @ self._kernel_weights + trend @ self._trend_weights)
            variances.append(1 - _row_squares(explained) + _row_squares(unknown))
        return np.concatenate(means), np.sqrt(self._variance * np.abs(np.concatenate(variances)))

    def most_informative(self, points: Array, allowed: Array, most: int) -> Array:
        """Return the indices of points whose values would bring all errors within `allowed`."""
        explained, unknown = self._error_factors(
            _kernel(points, self.nodes, self.lengths), _trend(points)
        )
        prior = _kernel(points, points, self.lengths)
        covariance = self._variance * (prior - explained @ explained.T + unknown @ unknown.T)
        chosen: list[int] = []
        while len(chosen) < most and (excess := covariance.diagonal() / allowed**2).max() > 1:
            chosen.append(worst := int(excess.argmax()))
            covariance -= np.outer(covariance[worst], covariance[worst] / covariance[worst, worst])
        return np.array(chosen, dtype=int)

    def _error_factors(self, kernel: Array, trend: Array) -> tuple[Array, Array]:
        """Return roots of what the nodes take from the covariance and what the trend adds to it."""
        explained = kernel @ self._whitener.T
        return explained, trend @ self._trend_whitener - explained @ self._trend_basis


def _kernel(left: Array, right: Array, lengths: Array) -> Array:
    """Return a rational quadratic kernel, with distances compressed in the tails."""
    left, right = (3 * np.arcsinh(points / 3) / lengths for points in (left, right))
    values = left @ (-2 * right.T)
    values += 1 + _row_squares(left)[:, None]
    values += _row_squares(right)
    return np.reciprocal(values, out=values)


def _trend(points: Array) -> Array:
    padded = np.column_stack([np.ones(len(points)), points])
    row, column = np.nonzero(np.tri(padded.shape[1]))
    return padded[:, row] * padded[:, column]


def _row_squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->i", matrix, matrix)
