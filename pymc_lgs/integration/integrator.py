"""What every route for a `ParametricProblem` offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_lgs.factors.program import Program
from pymc_lgs.integration.basis import Basis
from pymc_lgs.runtime import blas, chunks
from pymc_lgs.runtime.arrays import Array

TOLERANCE = 3e-6
"""The largest estimated rounding error in a log normaliser that a fast route returns."""

# The same estimate bounds a draw's error in sds. A million draws could not reveal this mean error.
_MEAN_DRAW_ERROR, _WORST_DRAW_ERROR = 3e-4, 0.1
_SECONDS_PER_NORMAL = 1e-8


class Integrator(ABC):
    """Integrates the latents out of a `ParametricProblem`, and draws them, for any coefficients.

    Where the problem is not finite or not positive definite, results are NaN. That case neither
    raises nor warns.

    Attributes
    ----------
    cost : float
        Roughly the seconds per row of a large call to `log_normalizer`. It is estimated from the
        structure, so it is the same on every run.
    gradient_cost : float
        Likewise for `gradient`.
    method : str
        The route, in words.
    ill_conditioned : bool
        Whether rounding, and not size, keeps the reference from a fast route. Costs may then be
        far lower elsewhere.
    """

    cost: float
    gradient_cost: float
    method: str
    ill_conditioned = False

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost

    @abstractmethod
    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return quick log normalisers, and the rounding error that each may have."""
        return self.log_normalizer(coefficients), np.zeros(len(coefficients))

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        return None

    @abstractmethod
    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``, one draw a row."""

    @abstractmethod
    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`.

        A gradient's element 0, for the coefficient that is always 1, is 0.
        """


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


class WithFallback(Integrator):
    """Asks `fast`, which works in `basis`, and asks `exact` wherever the answer is NaN."""

    def __init__(
        self, fast: Integrator, basis: Basis, exact: Integrator, ill_conditioned: bool
    ) -> None:
        self.fast, self._basis, self._exact, self.ill_conditioned = (
            fast,
            basis,
            exact,
            ill_conditioned,
        )
        self._log_jacobian, usual = basis.log_jacobian(), exact if ill_conditioned else fast
        self.cost, self.gradient_cost, self.method = usual.cost, usual.gradient_cost, usual.method

    @property
    def draw_cost(self) -> float:
        """Roughly the seconds for one draw at new coefficients."""
        return self.cost if self.ill_conditioned else self.fast.draw_cost

    def log_normalizer(self, coefficients: Array) -> Array:
        """Return the log of the integral over ``z`` for each row of `coefficients`."""
        result = self.fast.log_normalizer(coefficients) + self._log_jacobian
        if (declined := np.isnan(result)).any():
            result[declined] = self._exact.log_normalizer(coefficients[declined])
        return result

    def estimate(self, coefficients: Array) -> tuple[Array, Array]:
        """Return what the fast route alone gives, and its estimated errors."""
        values, errors = self.fast.estimate(coefficients)
        return values + self._log_jacobian, errors

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        found = self.fast.program()
        return found and found._replace(offset=np.array(self._log_jacobian))

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        """Return ``repeats[b]`` independent draws of ``z`` for each row ``b``."""
        draws = self._basis.restore(self.fast.draw(coefficients, repeats, rng))
        return redraw_missing(draws, self._exact, coefficients, repeats, rng)

    def gradient(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log normaliser and its gradient for each row of `coefficients`."""
        values, gradients = self.fast.gradient(coefficients)
        values += self._log_jacobian
        if (declined := np.isnan(values)).any():
            values[declined], gradients[declined] = self._exact.gradient(coefficients[declined])
        return values, gradients


def redraw_missing(
    draws: Array, route: Integrator, coefficients: Array, repeats: Array, rng: np.random.Generator
) -> Array:
    """Replace the rows of `draws` that are NaN by draws from `route`, in place."""
    if (missing := np.isnan(draws[:, 0])).any():
        point = np.repeat(np.arange(len(repeats)), repeats)[missing]
        draws[missing] = route.draw(coefficients, np.bincount(point, minlength=len(repeats)), rng)
    return draws
