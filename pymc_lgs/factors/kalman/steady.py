"""A run of steps over which the filter's covariance has settled, so that only the mean moves.

The covariance does not depend on the values that are observed. Once a step leaves its root as it
was but for rounding, every further step with the same matrices and gaps repeats that step.

That makes "kalman: `smooth`, 30 dense states, 1e4 steps" 28 times as fast, and "series: trend and
12 seasons, 1e5 steps" 4.7 times.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pymc_lgs.factors.kalman.kernels import inlined
from pymc_lgs.factors.kalman.steps import (
    Cursor,
    Measurements,
    Steps,
    Taped,
    Transitions,
    run_kernel,
    work_per_step,
)
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.jit import Kernel

# The work between two tests of whether a root has settled, which dwarfs that of a test.
_WORK_BETWEEN_TESTS = 200_000
# The relative changes that are ignored: in one step, and projected over the whole run.
_ROUNDING = 1e-13
_DRIFT = 1e-10


def uniform_runs(observed: Measurements, moving: Transitions) -> list[slice]:
    """Return the runs of steps that share their matrices and gaps, and are worth testing."""
    steps, shortest = len(observed.y), 4 * _spacing(moving.transition.shape[1])
    if steps <= shortest:
        return []
    differs = np.zeros(steps + 1, bool)
    differs[[1, steps]] = True
    seen, moved = (np.isnan(observed.y), *observed[1:]), (moving.transition, moving.shocks)
    for first, stacks in enumerate([seen, moved], 1):
        for stack in (stack for stack in stacks if len(stack) > 1):
            if (changes := (stack[1:] != stack[:-1]).reshape(len(stack) - 1, -1)).any():
                differs[first : first + len(changes)] |= changes.any(axis=1)
    starts = np.flatnonzero(differs)
    return [slice(*starts[k : k + 2].tolist()) for k in np.flatnonzero(np.diff(starts) >= shortest)]


class SettlingTest:
    """Says at which steps of a uniform run to test a root, and whether it has settled by then."""

    def __init__(self, steps: int, size: int) -> None:
        self._steps, self._least = steps, _spacing(size)
        self._gap, self._earlier = self._least, np.full((size, size), np.nan)

    def __iter__(self) -> Iterator[int]:
        step = self._gap
        while step + self._least < self._steps:
            yield step
            self._gap = max(self._least, step // 4)
            step += self._gap

    def has_settled(self, before: Array, after: Array) -> bool:
        """Judge a lower triangular root on both sides of the step under test.

        One step reveals a cycle, and the steps since the last test reveal a slow drift.
        """
        scale = abs(after) + abs(after.diagonal())[:, None]
        drift, self._earlier = abs(after - self._earlier) * (self._steps / self._gap), after
        return bool(((abs(after - before) <= _ROUNDING * scale) & (drift <= _DRIFT * scale)).all())


class Steady:
    """Repeats of a single `Taped` step, which ended at the mean and root that these start from."""

    degenerate = -1

    def __init__(self, step: Taped, run: Steps) -> None:
        observed, moving, means, keep, work = run
        self._step, self._means, self._work = step, means, work
        self.roots, self.diffuse_roots = step.roots, step.diffuse_roots
        self.end = step.end._replace(mean=step.end.mean.copy())
        seen, self._steps = np.flatnonzero(~np.isnan(observed.y[0])), len(observed.y)
        self.noise_size = self._steps * step.noise_size
        gains, sds = step.gains[seen, :-1], step.gains[seen, -1]
        self._innovations = np.empty((self._steps if keep == "tape" else 1, len(seen)))
        sensing = observed.y, seen, observed.observation[0, seen], 1 / sds, gains
        motion, history = (moving.transition[0], moving.drift), (means, self._innovations)
        squares = run_kernel(_steady_forwards, work, self.end.mean, sensing, motion, history)
        self.log_density = -squares / 2 - self._steps * (np.log(sds) + LOG_ROOT_2PI).sum()

    def backwards(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Fill `results` as `run_smoother` does, and move `cursor` to the step before."""
        size = self.roots.shape[1]
        w = cursor.w[:size, 0].copy()
        if cursor.noise.shape[1]:
            self._step.backwards(cursor, results)
        else:
            self._spread(cursor, results)
        maps = tuple(map(np.ascontiguousarray, (*self._step.linear_map(), self.roots[0])))
        history = self._means, self._innovations
        run_kernel(_steady_backwards, self._work, w, maps, history, results[0])
        cursor.w[:size, 0] = w

    def _spread(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Repeat the step's tape until the smoothed covariance settles too."""
        size, stop = self.roots.shape[1], self._steps

        def back_to(start: int) -> Array:
            nonlocal stop
            self._step.backwards(cursor, tuple(part[start:stop] for part in results))
            upper, stop = np.linalg.qr(cursor.w[:size, 1:].T, mode="r"), start
            return upper.T * np.where(upper.diagonal() < 0, -1, 1)

        for test in (settling := SettlingTest(self._steps, size)):
            if settling.has_settled(back_to(self._steps - test), back_to(stop - 1)):
                for part in filter(len, results[1:]):
                    part[:stop] = part[stop]
                return
        back_to(0)


def _spacing(size: int) -> int:
    return max(_WORK_BETWEEN_TESTS // work_per_step(size), 16)


@inlined
def _row_times(matrix: Array, row: int, vector: Array) -> float:
    total = 0.0
    for k in range(np.uint64(len(vector))):
        total += matrix[row, k] * vector[k]
    return total


@Kernel
def _steady_forwards(mean: Array, observed: Any, moving: Any, history: Any) -> float:
    """Filter `mean` in place with fixed gains, and return the sum of the squared innovations."""
    (y, seen, observation, scales, gains), (transition, drift) = observed, moving
    (means, innovations), moved, squares = history, np.empty(len(mean)), 0.0
    if len(mean) == len(seen) == 1:  # several times faster, as the state stays in a register
        state, decay, weight, scale = mean[0], transition[0, 0], observation[0, 0], scales[0]
        for t in range(len(y)):
            state = drift[min(t, len(drift) - 1), 0] + decay * state
            innovation = y[t, seen[0]] - weight * state
            state += gains[0, 0] * scale * innovation
            means[min(t, len(means) - 1), 0] = state
            innovations[min(t, len(innovations) - 1), 0] = scale * innovation
            squares += (scale * innovation) ** 2
        mean[0] = state
        return squares
    for t in range(len(y)):
        for r in range(len(mean)):
            moved[r] = drift[min(t, len(drift) - 1), r] + _row_times(transition, r, mean)
        for s in range(len(seen)):
            innovation = (y[t, seen[s]] - _row_times(observation, s, moved)) * scales[s]
            for r in range(len(mean)):
                moved[r] += gains[s, r] * innovation
            innovations[min(t, len(innovations) - 1), s] = innovation
            squares += innovation**2
        for r in range(len(mean)):
            mean[r] = means[min(t, len(means) - 1), r] = moved[r]
    return squares


@Kernel
def _steady_backwards(w: Array, maps: Any, history: Any, smoothed: Array) -> None:
    """Carry the mean of `w` back in place, and write the smoothed means."""
    (from_later, from_innovations, root), (means, innovations) = maps, history
    earlier = np.empty(len(w))
    if len(w) == innovations.shape[1] == 1:
        later = w[0]
        for t in range(len(means) - 1, -1, -1):
            smoothed[t, 0] = means[t, 0] + root[0, 0] * later
            later = from_later[0, 0] * later + from_innovations[0, 0] * innovations[t, 0]
        w[0] = later
        return
    for t in range(len(means) - 1, -1, -1):
        for r in range(len(w)):
            total = _row_times(from_later, r, w)
            for s in range(innovations.shape[1]):
                total += from_innovations[r, s] * innovations[t, s]
            earlier[r], smoothed[t, r] = total, means[t, r] + _row_times(root, r, w)
        for r in range(len(w)):
            w[r] = earlier[r]
