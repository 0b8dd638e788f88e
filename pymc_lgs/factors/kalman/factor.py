"""A Gaussian path, factorised by a pass of the filter and read by the smoother's pass back."""

from functools import cached_property
from typing import Any

import numpy as np

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.kalman.kernels import TINY
from pymc_lgs.factors.kalman.steady import SettlingTest, Steady, uniform_runs
from pymc_lgs.factors.kalman.steps import (
    Cursor,
    KalmanState,
    Keep,
    Measurements,
    Scalar,
    Steps,
    Taped,
    Transitions,
    require_room,
    work_per_step,
)
from pymc_lgs.runtime.arrays import Array, distinct
from pymc_lgs.runtime.memory import require_memory

type Stretch = Taped | Scalar | Steady


class KalmanFactor:
    """The Gaussian of ``z``, the states of all steps end to end, given the observations.

    It answers to the names of a `Factor`, but has no `whiten`: with singular noise there is no
    precision. The filter runs step by step, except where its covariance has settled.

    `start` is the state before the first observation, and `end` the one after the last observation
    or transition. Keeping "last" gives `log_normalizer` and `end`, "states" the filtered moments
    too, and "tape" everything.
    """

    def __init__(
        self, start: KalmanState, observed: Measurements, moving: Transitions, keep: Keep
    ) -> None:
        observed, self._log_density = _decorrelated(observed)
        if moving.moves == len(observed.y):  # the last transition leads to a step without data
            y = np.pad(observed.y, ((0, 1), (0, 0)), constant_values=np.nan)
            observed = observed._replace(y=y)
        observed = Measurements(*_plain(observed))
        moving = Transitions(moving.moves, *_plain(moving[1:]))
        steps, size = len(observed.y), len(start.mean)
        kept = 1 if keep == "last" else steps
        require_room(3 * kept * size, steps, size)
        self.filtered_means, self.end = np.empty((kept, size)), start
        self._stretches: list[tuple[slice, Stretch]] = []
        self._inputs = observed, moving, keep
        self._scalar = size == 1 and observed.noise.min(initial=1.0) > TINY

        for run in uniform_runs(observed, moving):
            for test in (settling := SettlingTest(run.stop - run.start, size)):
                before = self._step_to(run.start + test)
                step = self._advance(Taped, before, run.start + test + 1)
                if not before.unresolved and settling.has_settled(before.root, step.end.root):
                    self._advance(Steady, step, run.stop)
                    break
        self._step_to(steps)
        del self._inputs

    @property
    def log_normalizer(self) -> float:
        """The log density of the observations, integrated over the diffuse directions."""
        self._require_identified()
        return float(self._log_density)

    @property
    def mean(self) -> Array:
        """The smoothed mean of ``z``."""
        return self._smoothed[0].ravel()

    @property
    def inverse_diagonal(self) -> Array:
        """The smoothed variance of each element of ``z``."""
        return self._smoothed[1].ravel()

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers one draw of the path takes."""
        return len(self.end.mean) + sum(stretch.noise_size for _, stretch in self._stretches)

    def colour(self, columns: Array) -> Array:
        """Turn standard normal columns of `noise_size` rows into deviations of ``z``."""
        return self._backwards(columns)[2].reshape(self.filtered_means.size, columns.shape[1])

    def step_roots(self) -> Array:
        """Return a root of each step's smoothed covariance, as ``(steps, states, any)``."""
        return self._backwards(roots=True)[2]

    def filtered_variances(self) -> Array:
        """Return each state's variance given the steps up to its own; infinite while diffuse."""
        variances = np.empty_like(self.filtered_means)
        for run, stretch in self._stretches:
            variances[run] = np.einsum("tij,tij->ti", stretch.roots, stretch.roots)
        variances[self.still_diffuse] = np.inf
        return variances

    def filtered_covariances(self) -> Array:
        """Return a matrix of them for each step, with NaN beside an infinite variance."""
        cov = np.empty((*self.filtered_means.shape, len(self.end.mean)))
        for run, stretch in self._stretches:
            cov[run] = stretch.roots @ stretch.roots.mT
        step, state = self.still_diffuse
        cov[step, state, :] = cov[step, :, state] = np.nan
        cov[step, state, state] = np.inf
        return cov

    @property
    def still_diffuse(self) -> tuple[Array, ...]:
        """The steps and the states whose filtered variance is infinite."""
        masks = [stretch.diffuse_roots.any(axis=2) for _, stretch in self._stretches]
        return np.nonzero(np.concatenate(masks))

    def _require_identified(self) -> None:
        if self.end.unresolved:
            raise UnidentifiedError(
                f"`y` leaves {self.end.unresolved} of the diffuse initial states undetermined. "
                "Give more data, or a finite `initial_cov`."
            )

    @cached_property
    def _smoothed(self) -> tuple[Array, ...]:
        return self._backwards()

    def _backwards(self, noise: Array | None = None, roots: bool = False) -> tuple[Array, ...]:
        """Return the smoothed means, variances and deviations.

        The deviations, ``(steps, states, columns)``, are draws if `noise` gives a row for each
        release. Otherwise they are roots of each step's covariance, if `roots` asks for them.
        """
        self._require_identified()
        steps, (size, flat) = len(self.filtered_means), self.end.diffuse.shape
        columns = max(2 * size + 5, size + flat + 2) if noise is None else noise.shape[1]
        shape = (steps if roots or noise is not None else 0, size, columns)
        require_memory(np.prod(shape), f"A result of shape {shape}", "Use `.mean` and `.sd`.")
        results = np.empty((steps, size)), np.empty((steps, size)), np.zeros(shape)
        # Nothing follows the last step, so all that is still free keeps its prior.
        last, rest = (np.eye(size), np.empty((0, 0))) if noise is None else np.split(noise, [size])
        cursor = Cursor(np.zeros((size + 1 + flat, 1 + columns)), 1 + last.shape[1], rest)
        cursor.w[:size, 1 : cursor.used] = last
        for run, stretch in reversed(self._stretches):
            stretch.backwards(cursor, tuple(part[run] for part in results))
        return results

    @property
    def _reached(self) -> int:
        return self._stretches[-1][0].stop if self._stretches else 0

    def _step_to(self, stop: int) -> KalmanState:
        """Filter the steps before `stop` one by one."""
        if self._scalar:
            ahead = 1
            while self._reached < stop and (self.end.unresolved or not self._reached):
                self._advance(Taped, self.end, min(self._reached + ahead, stop))
                ahead *= 8
        if self._reached < stop:
            self._advance(Scalar if self._scalar else Taped, self.end, stop)
        return self.end

    def _advance(self, kind: type[Stretch], origin: Any, stop: int) -> Any:
        """Filter the steps before `stop` as one stretch, and return it."""
        (observed, moving, keep), run = self._inputs, slice(self._reached, stop)
        means = self.filtered_means if keep == "last" else self.filtered_means[run]
        work = len(observed.y) * work_per_step(means.shape[1])
        stretch = kind(origin, Steps(observed.during(run), moving.into(run), means, keep, work))
        if stretch.degenerate >= 0:
            raise ValueError(
                f"At step {run.start + stretch.degenerate} the past fixes an observation exactly, "
                "so it has no density. Give `observation_cov` a positive variance."
            )
        self._stretches.append((run, stretch))
        self.end = stretch.end
        self._log_density += stretch.log_density
        if not np.isfinite(self._log_density + sum(part.sum() for part in self.end[:3])):
            raise ValueError("The state overflows float64, because `transition` is explosive.")
        return stretch


def _plain(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """Return arrays of the one type that the kernels are compiled for."""
    return tuple(np.require(array, float, ["C", "W", "A"]) for array in arrays)


def _decorrelated(observed: Measurements) -> tuple[Measurements, float]:
    """Make the noise independent between series, and return the log determinant of doing so."""
    y, observation, roots = observed
    if roots.ndim == 2:
        return observed, 0.0
    missing, eye = np.isnan(y), np.eye(y.shape[1])
    which: Any = slice(None)
    if missing.any():
        gaps = missing
        if len(roots) == 1:  # steps with the same gaps share a factorisation
            example, which = distinct([*np.packbits(missing, axis=1).T.astype(int)])
            gaps = missing[example]
        # A missing series gets a unit noise of its own, so that it stays out of the others.
        roots = np.concatenate([roots * ~gaps[:, :, None], eye * gaps[:, :, None]], axis=2)
    lower = np.linalg.qr(roots.mT, mode="r").mT
    whiten = np.linalg.inv(lower)
    log_sds = np.log(np.abs(lower.diagonal(axis1=1, axis2=2))).sum(axis=1)[which]
    seen = (whiten @ observation)[which] if len(observation) == 1 else whiten[which] @ observation
    y = np.where(missing, 0.0, y)
    whitened = y @ whiten[0].T if len(whiten) == 1 else np.einsum("tij,tj->ti", whiten[which], y)
    whitened[missing] = np.nan
    log_determinant = -np.broadcast_to(log_sds, len(y)).sum()
    return Measurements(whitened, seen, np.ones((1, len(eye)))), log_determinant
