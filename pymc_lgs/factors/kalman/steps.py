"""What the filter reads, and a run of steps that it takes one by one."""

from collections import Counter
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from pymc_lgs.factors.kalman.kernels import FIX, RELEASE, TINY, run_filter, run_smoother
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.jit import Kernel
from pymc_lgs.runtime.memory import require_memory

type Keep = Literal["last", "states", "tape"]

_work_so_far: Counter[Kernel] = Counter()


class KalmanState(NamedTuple):
    """The state ``mean + root @ normal + diffuse @ flat``.

    `unresolved` counts the flat variables that no observation has fixed yet.
    """

    mean: Array
    root: Array
    diffuse: Array
    unresolved: int


class Measurements(NamedTuple):
    """Observations less their offset, with stacks of their matrices and of sds or roots."""

    y: Array
    observation: Array
    noise: Array

    def during(self, steps: slice) -> Self:
        """Return the part for some steps."""
        return type(self)(self.y[steps], *_parts(self[1:], steps))


class Transitions(NamedTuple):
    """How many transitions to make, with stacks of their matrices, drifts and noise roots."""

    moves: int
    transition: Array
    drift: Array
    shocks: Array

    def into(self, steps: slice) -> Self:
        """Return the transitions that lead to some steps."""
        moves = slice(max(steps.start - 1, 0), steps.stop - 1)
        return type(self)(moves.stop - moves.start, *_parts(self[1:], moves))


class Cursor:
    """The smoother's belief about ``w``, the white coordinates of the step that it has reached.

    Column 0 of `w` is the mean. The others, up to `used`, are draws if `noise` has columns and
    a row for each release to come, and otherwise a root of the covariance.
    """

    def __init__(self, w: Array, used: int, noise: Array) -> None:
        self.w, self.used, self.noise = w, used, noise


class Steps(NamedTuple):
    """Some consecutive steps: observations with independent noise, and the moves into them.

    `means` receives the filtered means. `work`, of the whole pass, decides whether to compile.
    """

    observed: Measurements
    moving: Transitions
    means: Array
    keep: Keep
    work: int


class Taped:
    """A run of steps from the state `start`, with a root and a piece of tape each.

    `degenerate`, and for a single step `gains`, are as `run_filter` leaves them.
    """

    def __init__(self, start: KalmanState, run: Steps) -> None:
        observed, moving, means, keep, work = run
        size, flat = start.diffuse.shape
        steps, series = observed.y.shape
        kept, taped = (1 if keep == "last" else steps), (steps if keep == "tape" else 0)
        per_triangle = size * (size - 1) // 2
        per_step = per_triangle + (series + moving.shocks.shape[2]) * (size + 1)
        capacity = max(taped, 1) * per_step + (flat + 1) * (per_triangle + flat + 2 * size + 3)
        require_room(kept * size * (size + 1) + 3 * capacity, steps, size)
        # Pages that are never written cost nothing, so these bounds may be generous.
        tape = np.empty((capacity, 3), np.uint16), np.empty((capacity, 2))
        self.roots = np.empty((kept, size, size))
        diffuse_roots = np.empty((kept if start.unresolved else 0, size, flat))
        self.gains = np.zeros((series if steps == 1 else 0, size + 1))
        self._means, self._marks = means, np.zeros(taped and taped + 1, np.int64)
        self._work = work

        mean, root = start.mean.copy(), np.zeros((size, size + 1 + flat), order="F")
        root[:, : start.root.shape[1]], root[:, size + 1 :] = start.root, start.diffuse
        history = means, self.roots, diffuse_roots, self._marks, self.gains
        arguments = mean, root, start.unresolved, tuple(observed), tuple(moving), history, tape
        self.log_density, unresolved, diffuse_steps, self.degenerate = run_kernel(
            run_filter, work, *arguments
        )
        self.end = KalmanState(mean, root[:, :size], root[:, size + 1 :], unresolved)
        self.diffuse_roots = diffuse_roots[:diffuse_steps]
        self._tape = tuple(part[: self._marks[-1] if taped else 0] for part in tape)

    @property
    def noise_size(self) -> int:
        """How many standard normal numbers one draw of these steps takes."""
        return int(np.count_nonzero(self._tape[0][:, 0] == RELEASE))

    def backwards(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Fill `results` as `run_smoother` does, and move `cursor` to the step before."""
        self._undo(self._tape, cursor, results)
        if len(cursor.noise):
            cursor.noise = cursor.noise[self.noise_size * len(results[0]) // len(self.roots) :]

    def linear_map(self) -> tuple[Array, Array]:
        """Return the matrices that give the earlier ``w`` from one step's and its innovations."""
        codes, size = self._tape[0].copy(), self.roots.shape[1]
        sources = codes[codes[:, 0] >= FIX, 0]
        # With a column of its own for each, an innovation can be followed like a draw.
        codes[codes[:, 0] == FIX, 0] = RELEASE
        columns = np.eye(size + len(sources))
        w = np.zeros((size + 1, 1 + len(columns)))
        w[:size, 1:] = columns[:size]
        results = np.empty((1, size)), np.empty((1, size)), np.empty((0, 0, 0))
        noise = columns[size:][::-1].copy()
        self._undo((codes, self._tape[1]), Cursor(w, w.shape[1], noise), results)
        return w[:size, 1 : size + 1], w[:size, size + 1 :][:, sources == FIX]

    def _undo(self, tape: Any, cursor: Cursor, results: tuple[Array, ...]) -> None:
        history = self._means, self.roots, self.diffuse_roots, self._marks
        arguments = history, tape, cursor.w, cursor.used, cursor.noise, results
        work = self._work * (1 + cursor.w.shape[1] // 4)
        cursor.used = run_kernel(run_smoother, work, *arguments)


def require_room(floats: float, steps: int, size: int) -> None:
    """Raise unless what is kept of some steps fits in memory."""
    what = f"Keeping {steps:,} steps of {size:,} states"
    require_memory(floats, what, "`log_likelihood` and `update` keep only one.")


def work_per_step(size: int) -> int:
    """Return roughly how many operations the filter takes for one step."""
    return 200 + 20 * size**2


def run_kernel(kernel: Kernel, work: int, *arguments: Any) -> Any:
    """Run a kernel, which is interpreted until all its calls together are worth compiling."""
    _work_so_far[kernel] += work
    with np.errstate(all="ignore"):
        return kernel(*arguments, steps=_work_so_far[kernel])


def _parts(stacks: tuple[Array, ...], steps: slice) -> list[Array]:
    return [stack if len(stack) == 1 else stack[steps] for stack in stacks]


class Scalar:
    """A run like `Taped` of a single state, each of whose steps begins with a move.

    With positive noise every variance is a sum or a ratio of positive terms, and needs no rotation.
    That makes "series: exponential kernel, 1e6 uneven points" 5.3 times as fast.
    """

    degenerate = -1

    def __init__(self, start: KalmanState, run: Steps) -> None:
        observed, moving, means, keep, work = run
        self._means, self._work, self.noise_size = means, work // 8, len(observed.y)
        require_room(4 * len(means), self.noise_size, 1)
        self.roots, self.diffuse_roots = np.empty((len(means), 1, 1)), start.diffuse[None][:0]
        self._links = np.empty((len(means) if keep == "tape" else 0, 3))
        history = means, self.roots, self._links
        arguments = start.mean[0], start.root[0, 0], tuple(observed), tuple(moving), history
        self.log_density = run_kernel(_scalar_forwards, self._work, *arguments)
        self.end = start._replace(mean=means[-1].copy(), root=self.roots[-1].copy())

    def backwards(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Fill `results` as `run_smoother` does, and move `cursor` to the step before."""
        history, work = (self._means, self.roots, self._links), self._work * cursor.used // 2
        run_kernel(_scalar_backwards, work, history, cursor.w[0], cursor.noise, results)
        cursor.noise = cursor.noise[self.noise_size :]
        cursor.used = max(cursor.used, 2)


@Kernel
def _scalar_forwards(mean: float, root: float, observed: Any, moving: Any, history: Any) -> float:
    """Filter, and return the log likelihood.

    Each step's link gives the earlier ``w`` from a multiple of its own, a shift, and fresh noise.
    """
    (y, observation, noise_sd), (_, transition, drift, shocks) = observed, moving
    means, roots, links = history
    variance, total, product = root * root, 0.0, 1.0
    for t in range(len(y)):
        decay, spread, shift = transition[min(t, len(transition) - 1), 0, 0], 0.0, 0.0
        for shock in range(shocks.shape[2]):
            spread += shocks[min(t, len(shocks) - 1), 0, shock] ** 2
        mean = decay * mean + drift[min(t, len(drift) - 1), 0]
        variance = predicted = decay * decay * variance + spread
        for series in range(y.shape[1]):
            if np.isnan(y[t, series]):
                continue
            weight = observation[min(t, len(observation) - 1), series, 0]
            noise = noise_sd[min(t, len(noise_sd) - 1), series] ** 2
            innovation, expected = y[t, series] - weight * mean, weight * weight * variance + noise
            share = variance / expected
            mean, shift = mean + share * weight * innovation, shift + share * weight * innovation
            variance = share * noise
            total += innovation * (innovation / expected) + 2 * LOG_ROOT_2PI
            # A logarithm for every step would take most of the time.
            if not TINY < product * expected < 1 / TINY:
                total, product = total + np.log(product), 1.0
            product *= expected
        reach, root = decay * root, np.sqrt(variance)
        means[min(t, len(means) - 1), 0], roots[min(t, len(roots) - 1), 0, 0] = mean, root
        if len(links) and predicted < TINY**2:
            links[t, 0], links[t, 1], links[t, 2] = 0.0, 0.0, 1.0
        elif len(links):
            reach /= predicted
            links[t, 0], links[t, 1], links[t, 2] = reach * root, reach * shift, spread / predicted
    return -(total + np.log(product)) / 2


@Kernel
def _scalar_backwards(history: Any, w: Array, noise: Array, results: Any) -> None:
    """Follow the links back from `w`, which holds a mean and then deviations."""
    (means, roots, links), (smoothed, variances, deviations) = history, results
    mean, variance = w[0], 0.0
    for k in range(1, len(w)):
        variance += w[k] ** 2
    for t in range(len(means) - 1, -1, -1):
        root, multiple = roots[t, 0, 0], links[t, 0]
        smoothed[t, 0], variances[t, 0] = means[t, 0] + root * mean, root * root * variance
        if len(noise):
            sd = np.sqrt(links[t, 2])
            for k in range(len(w) - 1):
                deviations[t, 0, k] = root * w[k + 1]
                w[k + 1] = multiple * w[k + 1] + sd * noise[len(means) - 1 - t, k]
        elif len(deviations):
            deviations[t, 0, 0] = root * np.sqrt(variance)
        mean, variance = multiple * mean + links[t, 1], multiple * multiple * variance + links[t, 2]
    for k in range(1, 0 if len(noise) else len(w)):
        w[k] = np.sqrt(variance) if k == 1 else 0.0
    w[0] = mean
