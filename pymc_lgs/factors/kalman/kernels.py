"""A square-root Kalman filter that records its steps, and a smoother that plays them backwards.

The state is ``mean + root @ w``. The columns of `root` are, in order, a lower triangle whose ``w``
are standard normal, one spare column through which noise enters, and the diffuse directions,
whose ``w`` are flat. The filter only ever changes the basis of ``w``, two columns at a time, and
writes each change on a tape. Undoing the tape gives the earlier ``w`` in terms of the later ones.
No covariance is subtracted or inverted, so singular noise and vague priors need no special care,
and skipping zeros makes a step of a trend or seasonal model quadratic in the number of states.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.jit import Kernel

# What the tape can hold, and what undoing it does.
ROTATE = 0  # turn w[i] and w[j] back
SHEAR = 1  # add a multiple of w[j] to w[i]
FIX = 2  # an observation gave w[i] a value
RELEASE = 3  # no later observation depends on w[i], so it keeps its prior

# A sum this small beside its terms is taken for an exact zero, wherever rank is at stake.
_CANCELLED = 1e-11
# The square of anything smaller underflows.
TINY = 1e-150

type Tape = tuple[Array, Array]


# A call that is not inlined counts references to its arrays, which triples the time of a step.
inlined = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract", "reassoc"})


@inlined
def _write(tape: Tape, at: int, kind: int, i: int, j: int, first: float, second: float) -> int:
    codes, numbers = tape
    codes[at, 0], codes[at, 1], codes[at, 2] = kind, i, j
    numbers[at, 0], numbers[at, 1] = first, second
    return at + 1


@inlined
def _rotate(root: Array, row: int, i: int, j: int, tape: Tape, at: int) -> int:
    """Move the entry of column `j` in `row` into column `i`. Both are zero in earlier rows."""
    a, b = root[row, i], root[row, j]
    root[row, j] = 0.0
    if abs(b) < TINY:
        return at
    length = np.sqrt(a * a + b * b)
    cos, sin = a / length, b / length
    root[row, i] = length
    left, right = np.uint64(i), np.uint64(j)
    for r in range(np.uint64(row + 1), np.uint64(len(root))):
        a, b = root[r, left], root[r, right]
        root[r, left], root[r, right] = cos * a + sin * b, cos * b - sin * a
    return _write(tape, at, ROTATE, i, j, cos, sin)


@inlined
def _unless_cancelled(total: float, magnitude: float) -> float:
    return 0.0 if abs(total) < _CANCELLED * magnitude + TINY else total


@inlined
def _exact_product(weights: Array, root: Array, column: int) -> float:
    total = magnitude = 0.0
    for k in range(len(weights)):
        total += weights[k] * root[k, column]
        magnitude += abs(weights[k] * root[k, column])
    return _unless_cancelled(total, magnitude)


@inlined
def _gather(root: Array, loads: Array, i: int, j: int, exact: bool, tape: Tape, at: int) -> int:
    """Rotate so that an observation sees column `i` and no longer column `j`."""
    length = np.sqrt(loads[i] ** 2 + loads[j] ** 2)
    cos, sin = loads[i] / length, loads[j] / length
    loads[i] = length
    for r in range(len(root)):
        a, b = root[r, i], root[r, j]
        root[r, i], root[r, j] = cos * a + sin * b, cos * b - sin * a
        if exact:
            root[r, j] = _unless_cancelled(root[r, j], abs(cos * b) + abs(sin * a))
    return _write(tape, at, ROTATE, i, j, cos, sin)


@inlined
def _restore_triangle(root: Array, tape: Tape, at: int) -> int:
    size = len(root)
    for row in range(size - 1):
        for j in range(size - 1, row, -1):
            if root[row, j] != 0.0:
                at = _rotate(root, row, j - 1, j, tape, at)
    return at


@inlined
def _absorb_spare(root: Array, tape: Tape, at: int) -> int:
    spare = len(root)
    for row in range(spare):
        at = _rotate(root, row, row, spare, tape, at)
    return _write(tape, at, RELEASE, spare, spare, 0.0, 0.0)


@inlined
def _fix(mean: Array, root: Array, column: int, value: float, tape: Tape, at: int) -> int:
    for r in range(len(mean)):
        mean[r] += root[r, column] * value
        root[r, column] = 0.0
    return _write(tape, at, FIX, column, column, value, 0.0)


@inlined
def _gather_diffuse(root: Array, weights: Array, loads: Array, tape: Tape, at: int) -> Any:
    """Leave one diffuse column that an observation sees. Return it, or -1 if it sees none."""
    pivot = -1
    for j in range(len(root) + 1, root.shape[1]):
        loads[j] = _exact_product(weights, root, j)
        if loads[j] != 0.0 and pivot < 0:
            pivot = j
        elif loads[j] != 0.0:
            at = _gather(root, loads, pivot, j, True, tape, at)
    return pivot, at


@inlined
def _resolve(
    mean: Array, root: Array, loads: Array, pivot: int, innovation: float, tape: Tape, at: int
) -> int:
    """Solve an observation for the flat ``w[pivot]``, and substitute."""
    for j in range(len(root) + 1):
        multiple = -loads[j] / loads[pivot]
        for r in range(len(root)):
            root[r, j] += multiple * root[r, pivot]
        at = _write(tape, at, SHEAR, pivot, j, multiple, 0.0)
    at = _fix(mean, root, pivot, innovation / loads[pivot], tape, at)
    return _absorb_spare(root, tape, _restore_triangle(root, tape, at))


@inlined
def _move_diffuse(root: Array, transition: Array, scratch: Array) -> None:
    for j in range(len(root) + 1, root.shape[1]):
        for r in range(len(root)):
            scratch[r] = _exact_product(transition[r], root, j)
        for r in range(len(root)):
            root[r, j] = scratch[r]


@inlined
def _load(mean: Array, root: Array, weights: Array, loads: Array) -> float:
    """Set ``loads = weights @ root`` for the triangle, and return ``weights @ mean``."""
    total = 0.0
    for j in range(len(mean)):
        loads[j] = 0.0
    for k in range(len(mean)):
        weight = weights[k]
        if weight != 0.0:
            total += weight * mean[k]
            for j in range(k + 1):
                loads[j] += weight * root[k, j]
    return total


@inlined
def _move(mean: Array, root: Array, transition: Array, drift: Array, moved: Array) -> None:
    size = len(mean)
    for r in range(size):
        moved[r, size] = drift[r] + _load(mean, root, transition[r], moved[r])
    for r in range(size):
        mean[r] = moved[r, size]
        for j in range(size):
            root[r, j] = moved[r, j]


@inlined
def _copy_columns(root: Array, start: int, into: Array) -> None:
    for r in range(len(root)):
        for j in range(into.shape[1]):
            into[r, j] = root[r, start + j]


@inlined
def _at_step(stack: Array, t: int) -> Array:
    return stack[min(t, len(stack) - 1)]


@Kernel
def run_filter(
    mean: Array, root: Array, unresolved: int, observed: Any, moving: Any, history: Any, tape: Tape
) -> tuple[float, int, int, int]:
    """Filter, changing `mean` and `root` in place. Arrays of length one hold for every step.

    Each step is a move and then an observation. The first has no move if `moves` is one short.
    `gains` receives, for each series, the mean's response to an innovation of one sd, then that sd.

    Returns the log likelihood, the number of diffuse directions still unresolved, the number of
    steps that ended with any, and the first step whose observation has no density, or -1.
    """
    y, observation, noise_sd = observed
    moves, transition, drift, shocks = moving
    means, roots, diffuse_roots, marks, gains = history
    size = spare = len(mean)
    loads, moved = np.empty(root.shape[1]), np.empty((size, size + 1))
    log_likelihood, diffuse_steps = 0.0, 0
    at = _restore_triangle(root, tape, 0)
    for t in range(len(y)):
        move = t + moves - len(y)
        if move >= 0:
            _move(mean, root, _at_step(transition, move), _at_step(drift, move), moved)
            if unresolved:
                _move_diffuse(root, _at_step(transition, move), loads)
            at = _restore_triangle(root, tape, at)
            for shock in range(shocks.shape[2]):
                for r in range(size):
                    root[r, spare] = shocks[min(move, len(shocks) - 1), r, shock]
                at = _absorb_spare(root, tape, at)

        for series in range(y.shape[1]):
            if np.isnan(y[t, series]):
                continue
            weights, sd = _at_step(observation, t)[series], _at_step(noise_sd, t)[series]
            innovation = y[t, series] - _load(mean, root, weights, loads)
            loads[spare] = sd
            if unresolved:
                pivot, at = _gather_diffuse(root, weights, loads, tape, at)
                if pivot >= 0:
                    log_likelihood -= np.log(abs(loads[pivot]))
                    at = _resolve(mean, root, loads, pivot, innovation, tape, at)
                    unresolved -= 1
                    continue
            for j in range(size - 1, -1, -1):
                if sd == 0.0:
                    loads[j] = _exact_product(weights, root, j)
                if abs(loads[j]) > TINY:
                    at = _gather(root, loads, spare, j, sd == 0.0, tape, at)
            if loads[spare] == 0.0:
                return log_likelihood, unresolved, diffuse_steps, t
            innovation /= loads[spare]
            log_likelihood -= 0.5 * innovation**2 + np.log(loads[spare]) + LOG_ROOT_2PI
            if len(gains):
                for r in range(size):
                    gains[series, r] = root[r, spare]
                gains[series, size] = loads[spare]
            at = _fix(mean, root, spare, innovation, tape, at)

        for r in range(size):
            means[min(t, len(means) - 1), r] = mean[r]
        _copy_columns(root, 0, _at_step(roots, t))
        if unresolved:
            diffuse_steps = t + 1
            _copy_columns(root, spare + 1, _at_step(diffuse_roots, t))
        if len(marks):
            marks[t + 1] = at
        else:
            at = 0
    return log_likelihood, unresolved, diffuse_steps, -1


@inlined
def _dot(left: Array, right: Array, width: int) -> float:
    """Return the covariance of two rows, whose first elements are means."""
    total = 0.0
    for k in range(np.uint64(1), np.uint64(width)):
        total += left[k] * right[k]
    return total


@inlined
def _compress(w: Array, lower: Array) -> int:
    """Replace the noise columns of `w` by fewer with the same covariance. Return the new width."""
    rank, width = 0, np.uint64(w.shape[1])
    lower[:] = 0.0
    for i in range(len(w)):
        square = _dot(w[i], w[i], w.shape[1])
        if square < TINY**2:
            continue
        lower[i, rank] = np.sqrt(square)
        for j in range(i + 1, len(w)):
            product = _dot(w[i], w[j], w.shape[1])
            if product != 0.0:
                lower[j, rank] = product / lower[i, rank]
                product /= square
                for k in range(np.uint64(1), width):
                    w[j, k] -= product * w[i, k]
        rank += 1
    for i in range(len(w)):
        for k in range(np.uint64(1), width):
            w[i, k] = 0.0
        for k in range(rank):
            w[i, 1 + k] = lower[i, k]
    return 1 + rank


@inlined
def _emit(
    w: Array, used: int, roots: Array, diffuse_roots: Array, t: int, r: int, state: Array
) -> None:
    """Set `state` to row `r` of the root at step `t` times `w`."""
    at = min(t, len(roots) - 1)
    for k in range(used):
        state[k] = roots[at, r, 0] * w[0, k]
    for j in range(1, r + 1):
        weight = roots[at, r, j]
        for k in range(used):
            state[k] += weight * w[j, k]
    for j in range(diffuse_roots.shape[2] if t < len(diffuse_roots) else 0):
        for k in range(used):
            state[k] += diffuse_roots[t, r, j] * w[roots.shape[1] + 1 + j, k]


@Kernel
def run_smoother(history: Any, tape: Tape, w: Array, used: int, noise: Array, results: Any) -> int:
    """Undo the tape on `w`, whose first column is a mean and whose others are deviations.

    The deviations are draws if `noise` has a row for each release, and otherwise a root of the
    covariance. `results` are the means, variances and, unless empty, each step's deviations.
    A history of one step is repeated. Returns how many columns of `w` are `used` at the end.
    """
    codes, numbers = tape
    means, roots, diffuse_roots, marks = history
    smoothed, variances, deviations = results
    lower, state, drawn = np.empty((len(w), len(w))), np.empty(w.shape[1]), 0
    for t in range(len(smoothed) - 1, -1, -1):
        taped = min(t, len(roots) - 1)
        for r in range(means.shape[1]):
            _emit(w, used, roots, diffuse_roots, t, r, state)
            smoothed[t, r], variances[t, r] = means[taped, r] + state[0], _dot(state, state, used)
            for k in range(1, used if len(deviations) else 0):
                deviations[t, r, k - 1] = state[k]
        for at in range(marks[taped + 1] - 1, marks[taped] - 1, -1):
            kind, i, j = codes[at, 0], codes[at, 1], codes[at, 2]
            first, second = numbers[at, 0], numbers[at, 1]
            if kind == ROTATE:
                for k in range(used):
                    a, b = w[i, k], w[j, k]
                    w[i, k], w[j, k] = first * a - second * b, second * a + first * b
            elif kind == SHEAR:
                for k in range(used):
                    w[i, k] += first * w[j, k]
            else:
                for k in range(used):
                    w[i, k] = 0.0
                if kind == FIX:
                    w[i, 0] = first
                elif len(noise):
                    for k in range(1, used):
                        w[i, k] = noise[drawn, k - 1]
                    drawn += 1
                else:
                    if used == w.shape[1]:
                        used = _compress(w, lower)
                    w[i, used] = 1.0
                    used += 1
    return used
