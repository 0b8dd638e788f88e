"""A pass of the filter over a whole series, and the smoother's pass back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.runtime.arrays import Array, distinct
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.systems.state_space.parameters import KalmanState
from pymc_lgs.systems.state_space.scalar import Scalar, is_scalar
from pymc_lgs.systems.state_space.steady import Steady, Watch, uniform_runs
from pymc_lgs.systems.state_space.taped import (
    Cursor,
    Keep,
    Motion,
    Sensing,
    Taped,
    require_room,
    work_per_step,
)

type Stretch = Taped | Scalar | Steady


class ForwardPass:
    """One run of the filter: step by step, except where its covariance has settled.

    Parameters
    ----------
    start : KalmanState
        The first state, before its observation.
    sensing, motion
        The observations and transitions.
    keep : {"last", "states", "tape"}
        How much to remember. Only a pass with a tape can be played backwards.

    Attributes
    ----------
    means : ndarray
        The filtered means that are kept.
    end : KalmanState
        The state after the last observation or transition.
    """

    def __init__(self, start: KalmanState, sensing: Sensing, motion: Motion, keep: Keep) -> None:
        sensing, self._log_density = _decorrelated(sensing)
        if motion.moves == len(sensing.y):  # the last transition leads to a step without data
            sensing = sensing._replace(
                y=np.pad(sensing.y, ((0, 1), (0, 0)), constant_values=np.nan)
            )
        sensing, motion = Sensing(*_plain(sensing)), Motion(motion.moves, *_plain(motion[1:]))
        steps, size = len(sensing.y), len(start.mean)
        kept = 1 if keep == "last" else steps
        require_room(3 * kept * size, steps, size)
        self.means, self.end = np.empty((kept, size)), start
        self._stretches: list[tuple[slice, Stretch]] = []
        self._inputs, self._scalar = (sensing, motion, keep), is_scalar(start, sensing)

        for run in uniform_runs(sensing, motion):
            for test in (watch := Watch(run.stop - run.start, size)):
                before = self._step_to(run.start + test)
                step = self._advance(Taped, before, run.start + test + 1)
                if not before.unresolved and watch.has_settled(before.root, step.end.root):
                    self._advance(Steady, step, run.stop)
                    break
        self._step_to(steps)
        del self._inputs

    def require_identified(self) -> None:
        """Raise unless the observations have fixed every diffuse direction."""
        if self.end.unresolved:
            raise UnidentifiedError(
                f"`y` leaves {self.end.unresolved} of the diffuse initial states undetermined. "
                "Give more data, or a finite `initial_cov`."
            )

    @property
    def log_likelihood(self) -> float:
        """The log density of the observations, integrated over the diffuse directions."""
        self.require_identified()
        return float(self._log_density)

    @property
    def releases(self) -> int:
        """How many standard normal numbers one draw of the path takes."""
        return self.means.shape[1] + sum(stretch.releases for _, stretch in self._stretches)

    def roots(self) -> Iterator[tuple[slice, Array]]:
        """Yield runs of steps, each with a stack of roots of its filtered covariances."""
        return ((run, stretch.roots) for run, stretch in self._stretches)

    def still_diffuse(self) -> tuple[Array, ...]:
        """Return the steps and the states whose filtered variance is infinite."""
        masks = [stretch.diffuse_roots.any(axis=2) for _, stretch in self._stretches]
        return np.nonzero(np.concatenate(masks))

    def backwards(self, noise: Array | None = None, roots: bool = False) -> tuple[Array, ...]:
        """Return the smoothed means, variances and deviations.

        The deviations, ``(steps, states, columns)``, are draws if `noise` gives a row for each
        release. Otherwise they are roots of each step's covariance, if `roots` asks for them.
        """
        self.require_identified()
        steps, (size, flat) = len(self.means), self.end.diffuse.shape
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
        (sensing, motion, keep), run = self._inputs, slice(self._reached, stop)
        means = self.means if keep == "last" else self.means[run]
        work = len(sensing.y) * work_per_step(means.shape[1])
        stretch = kind(origin, sensing.during(run), motion.into(run), means, keep, work)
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


def _decorrelated(sensing: Sensing) -> tuple[Sensing, float]:
    """Make the noise independent between series, and return the log determinant of doing so."""
    y, observation, roots = sensing
    if roots.ndim == 2:
        return sensing, 0.0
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
    return Sensing(whitened, seen, np.ones((1, len(eye)))), log_determinant
