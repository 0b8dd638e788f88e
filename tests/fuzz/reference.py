"""The exact posterior of a draft, from its NumPy twin. Nothing here imports the library."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from tests.fuzz.densities import HALF_LOG_TWO_PI
from tests.fuzz.twin import flat

# The far probes reach the thresholds of twists that are linear near the origin.
_PROBE_SCALES = np.array([1.0, 1.0, 30.0, 30.0, 1e4, -1e4])


class NotGaussianError(AssertionError):
    pass


class Moments(NamedTuple):
    """With the magnitudes of the terms that add up to each mean and each deviation."""

    mean: np.ndarray
    loading: np.ndarray
    mean_magnitude: np.ndarray
    sd_magnitude: np.ndarray


class Reference:
    """Integrates over the variables in `gaussian`, given the values of all the others.

    The twin is evaluated at the origin, at each unit vector and at some probes, which must bear
    out the affine map that the others give.
    """

    def __init__(self, draft, gaussian, given):
        frees = [draft.free[name] for name in gaussian]
        if any(free.backward for free in frees):
            raise NotGaussianError("a constrained variable was taken for Gaussian")
        ends = np.cumsum([free.dimension for free in frees])
        self.size = size = ends[-1]
        self._probes = np.random.default_rng(0).standard_normal((size, 6)) * _PROBE_SCALES
        coordinates = np.hstack([np.zeros((size, 1)), np.eye(size), self._probes])
        self.points = {name: value[..., None] for name, value in given.items()}
        for name, free, rows in zip(gaussian, frees, np.split(coordinates, ends[:-1])):
            self.points[name] = free.spanned(rows)

        with np.errstate(all="ignore"):
            parts = map(self._affine, draft.density(self.points))
            (left, left_map), (right, right_map), (rest, rest_map) = parts
        half = left_map.T @ right_map / 2
        precision = half + half.T
        factor = cho_factor(precision)
        self.cov = cho_solve(factor, np.eye(size))
        self.mean = cho_solve(factor, rest_map[0] - (left @ right_map + right @ left_map) / 2)

        squares = (left + left_map @ self.mean) * (right + right_map @ self.mean)
        terms = [rest, rest_map[0] * self.mean, -squares / 2]
        terms = np.concatenate([*terms, HALF_LOG_TWO_PI - np.log(np.diag(factor[0]))])
        self.log_normalizer, self.log_magnitude = terms.sum(), abs(terms).sum()
        self.condition = np.diag(precision) @ np.diag(self.cov)

    def _affine(self, values):
        values = np.broadcast_to(values, (len(values), 1 + self.size + len(_PROBE_SCALES)))
        origin, units, probed = np.split(values, [1, 1 + self.size], axis=1)
        matrix = units - origin
        magnitude = (1 + abs(origin) + abs(matrix)) @ abs(self._probes) + abs(origin)
        if not (abs(origin + matrix @ self._probes - probed) <= 1e-11 * magnitude).all():
            raise NotGaussianError("something that is not affine was taken for affine")
        return origin[:, 0], matrix

    def moments(self, values):
        """Of an array that was computed from `points`; its covariance is ``loading @ cov @ .T``."""
        origin, matrix = self._affine(flat(values))
        spread = abs(matrix) @ np.sqrt(np.diag(self.cov))
        magnitude = abs(origin) + abs(matrix) @ abs(self.mean) + spread
        return Moments(origin + matrix @ self.mean, matrix, magnitude, spread)
