"""What the routes that solve a chunk of points at a time have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.parametric import chunks
from pymc_lgs.solvers.parametric.integrator import Integrator

TOLERANCE = 3e-6
"""The largest estimated rounding error in a log normaliser that a fast route returns."""

# The same estimate bounds a draw's error in sds. A million draws could not reveal this mean error.
_MEAN_DRAW_ERROR, _WORST_DRAW_ERROR = 3e-4, 0.1
_SECONDS_PER_NORMAL = 1e-8


class Chunk(NamedTuple):
    """The Gaussians of several points."""

    log_normalizer: Array
    error: Array
    """An estimate of the rounding error in each log normaliser. NaN if there is none."""
    draw: Callable[[Array, np.random.Generator], Array]
    """Takes sorted numbers of points, and returns a draw for each as a row."""


class FastRoute(Integrator):
    """A route whose results are also NaN wherever rounding might have spoilt them.

    Attributes
    ----------
    size : int
        The number of latents.
    floats : int
        The size, per point, of the largest array that `solve` makes.
    fewest : int
        The fewest points that make an efficient chunk.
    """

    size: int
    floats: int
    fewest: int

    @abstractmethod
    def solve(self, coefficients: Array) -> Chunk:
        """Solve the problem for each row of `coefficients`."""

    @abstractmethod
    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for each row."""

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        values, errors = self.estimate(coefficients)
        return np.where(_trusted(values, errors), values, np.nan)

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normalisers, trusted or not, and their estimated errors."""
        values, errors = np.empty((2, len(coefficients)))

        def work(rows: slice) -> None:
            values[rows], errors[rows], _ = self.solve(coefficients[rows])

        jobs = chunks.slices(len(values), self.floats, self.fewest)
        chunks.run(work, jobs, self.cost * len(values))
        return values, errors

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        result = np.empty((repeats.sum(), self.size))
        used = np.flatnonzero(repeats)
        starts = np.cumsum(repeats[used]) - repeats[used]
        errors = np.empty(len(used))

        def work(rows: slice, rng: np.random.Generator) -> None:
            values, error, draw = self.solve(coefficients[used[rows]])
            which = np.repeat(np.arange(len(values)), repeats[used[rows]])
            out = result[starts[rows.start] :][: len(which)]
            for part in chunks.slices(len(which), self.size, 64):
                out[part] = draw(which[part], rng)
            errors[rows] = np.where(_trusted(values, error, _WORST_DRAW_ERROR), error, np.inf)

        jobs = chunks.slices(len(used), self.floats, self.fewest)
        seconds = self.cost * len(used) + _SECONDS_PER_NORMAL * result.size
        chunks.run_random(work, jobs, seconds, rng)
        each = errors.repeat(repeats[used])
        if not each.max(initial=0) < _MEAN_DRAW_ERROR:
            # The few draws far down the tail of a scale would each take the exact solver long.
            ranked = np.sort(each)
            limit = ranked[ranked.cumsum() >= _MEAN_DRAW_ERROR * np.arange(1, len(each) + 1)]
            result[each >= limit.min(initial=np.inf)] = np.nan
        return result

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`."""
        values, gradients = np.empty(len(coefficients)), np.empty(coefficients.shape)

        def work(rows: slice) -> None:
            found, errors, gradients[rows] = self.differentiate(coefficients[rows])
            values[rows] = np.where(_trusted(found, errors), found, np.nan)

        jobs = chunks.slices(len(values), self.floats, self.fewest)
        if len(jobs) > 1:
            chunks.run(work, jobs, self.gradient_cost * len(values))
        else:
            with np.errstate(all="ignore"), blas.threads_for(self.floats**1.5):
                work(jobs[0])
        gradients[:, 0] = 0.0
        return values, gradients

    def error(self, coefficients: Array) -> float:
        """Estimate the rounding error at one point. It is infinite if there is no solution."""
        values, error, _ = self.solve(coefficients[None])
        return float(error[0]) if np.isfinite(values + error).all() else np.inf


def _trusted(values: Array, error: Array, tolerance: float = TOLERANCE) -> Array:
    return np.isfinite(values) & (error < tolerance)
