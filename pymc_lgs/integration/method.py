"""What the ways to integrate a parametric problem have in common."""

from abc import ABC, abstractmethod

import numpy as np

from pymc_lgs.factors.batch import Batch
from pymc_lgs.factors.program import Program
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array

TOLERANCE = 3e-6
"""The largest estimated rounding error in a log normaliser that a method returns."""

# The same estimate bounds a draw's error in sds. A million draws could not reveal this mean error.
_MEAN_DRAW_ERROR, _WORST_DRAW_ERROR = 3e-4, 0.1


class Method(ABC):
    """Factorises a problem at rows of coefficients. Where rounding may spoil a result, it is NaN.

    Attributes
    ----------
    name : str
        The method, in words.
    size : int
        The number of latents.
    cost, gradient_cost : float
        Roughly the seconds for each row of a long batch.
    floats : float
        The largest array for each row.
    fewest : int
        The fewest rows that make an efficient chunk.
    """

    name: str
    size: int
    cost: float
    gradient_cost: float
    floats: float
    fewest = 1

    @abstractmethod
    def factor(self, coefficients: Array) -> Batch:
        """Return the Gaussians of a chunk of rows."""

    @abstractmethod
    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for a chunk of rows."""

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        return None

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normalisers, trusted or not, and their estimated errors."""
        values, errors = np.empty((2, len(coefficients)))

        def work(rows: slice) -> None:
            factor = self.factor(coefficients[rows])
            values[rows], errors[rows] = factor.log_normalizer, factor.error

        chunks.run(work, self._chunks(len(values)), self.cost * len(values))
        return values, errors

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row."""
        return _trusted(*self.estimate(coefficients))

    def error(self, coefficients: Array) -> float:
        """Estimate the rounding error at one point. It is infinite if there is no solution."""
        factor = self.factor(coefficients[None])
        return (
            float(factor.error[0]) if np.isfinite(factor.log_normalizer + factor.error) else np.inf
        )

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row."""
        values, gradients = np.empty(len(coefficients)), np.empty(coefficients.shape)

        def work(rows: slice) -> None:
            found, errors, gradients[rows] = self.differentiate(coefficients[rows])
            values[rows] = _trusted(found, errors)

        if len(jobs := self._chunks(len(values))) > 1:
            chunks.run(work, jobs, self.gradient_cost * len(values))
        else:
            with np.errstate(all="ignore"), blas.threads_for(self.floats**1.5):
                work(jobs[0])
        gradients[:, 0] = 0 * values
        return values, gradients

    def draw(
        self, coefficients: Array, repeats: Array, rng: np.random.Generator, wanted: Array | slice
    ) -> Array:
        """Return ``repeats[b]`` independent draws of the `wanted` latents for each row ``b``."""
        result = np.empty((repeats.sum(), count_of(wanted, self.size)))
        used = np.flatnonzero(repeats)
        starts, errors = np.cumsum(repeats[used]) - repeats[used], np.empty(len(used))

        def work(rows: slice, rng: np.random.Generator) -> None:
            factor = self.factor(coefficients[used[rows]])
            which = np.repeat(np.arange(len(factor.peak)), repeats[used[rows]])
            out = result[starts[rows.start] :][: len(which)]
            for part in chunks.slices(len(which), self.size, 64):
                out[part] = factor.draw(which[part], rng, wanted)
            failed = np.isnan(_trusted(factor.log_normalizer, factor.error, _WORST_DRAW_ERROR))
            errors[rows] = np.where(failed, np.inf, factor.error)

        seconds = self.cost * len(used) + costs.NORMAL * result.size
        chunks.run_random(work, self._chunks(len(used)), seconds, rng)
        each = errors.repeat(repeats[used])
        if not each.max(initial=0) < _MEAN_DRAW_ERROR:
            # The few draws far down the tail of a scale would each take the exact solver long.
            ranked = np.sort(each)
            limit = ranked[ranked.cumsum() >= _MEAN_DRAW_ERROR * np.arange(1, len(each) + 1)]
            result[each >= limit.min(initial=np.inf)] = np.nan
        return result

    def redraw_missing(
        self,
        draws: Array,
        coefficients: Array,
        repeats: Array,
        rng: np.random.Generator,
        wanted: Array | slice,
    ) -> Array:
        """Replace the rows of `draws` that are NaN by draws from `factor`, in place."""
        if (missing := np.isnan(draws[:, 0])).any():
            point = np.repeat(np.arange(len(repeats)), repeats)[missing]
            counts = np.bincount(point, minlength=len(repeats))
            draws[missing] = Method.draw(self, coefficients, counts, rng, wanted)
        return draws

    def _chunks(self, count: int) -> list[slice]:
        return chunks.slices(count, self.floats, self.fewest)


def count_of(wanted: Array | slice, size: int) -> int:
    """Return how many of `size` latents are wanted."""
    return len(range(size)[wanted] if isinstance(wanted, slice) else wanted)


def _trusted(values: Array, error: Array, tolerance: float = TOLERANCE) -> Array:
    return np.where(np.isfinite(values) & (error < tolerance), values, np.nan)
