"""Newton's method by finite differences, from several starts in the same batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.target import Mode, Target

_MOST_ITERATIONS = 60
_FIRST_SPACING = 0.05
_SPACING_IN_SDS = 0.25
_LONGEST_STEP = 50.0  # in spacings, before the line search stretches it
_SMALL_GAIN = 0.05  # nats; the proposal adapts afterwards, so a rough mode will do
_SAME_MODE_SDS = 2.0


@dataclass
class _Climber:
    """One ascent. Differences are taken along the columns of `basis`, which follow the curvature.

    A ridge, or scales that differ by many orders of magnitude, then cost no accuracy.
    """

    point: Array
    height: float
    basis: Array
    root: Array | None = None
    reach: float = 1.0
    stalls: int = 0
    done: bool = False

    def newton_step(self, around: Array) -> Array:
        """Return the step that the values on the stencil suggest, and adapt the basis to them."""
        # A wall acts as a steep slope, so the basis shrinks until it fits inside the support.
        rise = np.where(np.isfinite(around), around - self.height, -1.0)
        slope, curvature = _differences(np.clip(rise, -1e100, 1e100), len(self.basis))
        bend, axes = np.linalg.eigh(curvature)
        slope, directions = slope @ axes, self.basis @ axes
        concave = bend.min() > 0
        bend = np.maximum(np.abs(bend), 1e-12)

        # Far from the mode the values are huge, and differences must stay above their rounding.
        wanted_bend = max(_SPACING_IN_SDS**2, 1e-7 * abs(self.height))
        stretch = np.sqrt(wanted_bend / bend)
        resolved = stretch.min() > 0.2 and stretch.max() < 300
        self.root = directions / np.sqrt(bend) if concave and resolved else None
        self.done = self.root is not None and (slope**2 / bend).sum() < 2 * _SMALL_GAIN

        # On a straight slope the curvature is no guide to the distance at which it ends.
        straight = max(1.0, 1e-2 * abs(self.height)) / np.maximum(np.abs(slope), 1e-12)
        self.basis = directions * np.clip(np.minimum(stretch, straight), 0.03, 10.0)
        return directions @ (slope / np.maximum(bend, np.abs(slope) / _LONGEST_STEP))

    def advance(self, candidates: Array, heights: Array) -> None:
        """Move to the first peak on the line, as a later one may belong to another mode."""
        falls = (heights > self.height) & (heights > np.append(heights[1:], -np.inf))
        best = falls.argmax()
        gain = heights[best] - self.height
        # Long lines are tried only on evidence, as absurd points can be very slow to evaluate.
        self.reach = min(6 * self.reach, 36) if best == len(heights) - 1 else 1.0
        if gain > 0:
            self.point, self.height = candidates[best], float(heights[best])
        else:
            self.basis = self.basis / 4
        self.stalls = self.stalls + 1 if gain < _SMALL_GAIN / 5 else 0
        self.done = self.stalls >= 4


def climb(target: Target, starts: Array, heights: Array, known: Sequence[Mode] = ()) -> list[Mode]:
    """Return the known modes and the distinct new ones that the starts lead to, highest first.

    Only the continuous coordinates move.
    """
    embed = np.eye(len(target.start))[~target.discrete]
    stencil = _stencil(len(embed))
    lengths = 2.0 ** np.arange(-5, 3) if target.cost < 1e-4 else 3.0 ** np.arange(-2, 2)
    basis = _FIRST_SPACING * np.eye(len(embed))
    climbers = [_Climber(m.point, m.log_density, basis, m.root, done=True) for m in known]
    climbers += [_Climber(x, float(h), basis, done=not len(embed)) for x, h in zip(starts, heights)]

    for _ in range(_MOST_ITERATIONS):
        climbers = _distinct(climbers, target.discrete)
        active = [c for c in climbers if not c.done]
        if not active:
            break
        around = target.height(np.array([c.point + stencil @ c.basis.T @ embed for c in active]))
        steps = [c.newton_step(values) @ embed for c, values in zip(active, around)]
        lines = np.array([c.point + np.outer(c.reach * lengths, s) for c, s in zip(active, steps)])
        lines = lines[[not c.done for c in active]]
        for climber, line, values in zip(
            [c for c in active if not c.done], lines, target.height(lines)
        ):
            climber.advance(line, values)
    for climber in climbers:
        if climber.root is None:
            climber.root = _widths(target, climber, embed)
    return [
        Mode(c.point, c.height, c.root)
        for c in _distinct(climbers, target.discrete)
        if c.root is not None
    ]


def _widths(target: Target, climber: _Climber, embed: Array) -> Array:
    """Return how far the density stays high along each axis, at a wall, a cusp or a plateau."""
    distances = np.geomspace(1e-9, 1e6, 31)
    offsets = np.multiply.outer(np.outer([-1, 1], distances), embed)
    high = target.height(climber.point + offsets) > climber.height - 1
    unbroken = np.logical_and.accumulate(high, axis=1).sum(axis=1).max(axis=0)
    return np.diag(distances[np.maximum(unbroken - 1, 0)])


def _distinct(climbers: list[_Climber], discrete: Array) -> list[_Climber]:
    """Drop each climber that has come close to a higher one."""

    def covers(high: _Climber, low: _Climber) -> bool:
        gap = low.point - high.point
        if gap[discrete].any() or high.root is None:
            return not gap.any()
        return bool(np.linalg.norm(np.linalg.solve(high.root, gap[~discrete])) < _SAME_MODE_SDS)

    kept: list[_Climber] = []
    for climber in sorted(climbers, key=lambda c: -c.height):
        if not any(covers(high, climber) for high in kept):
            kept.append(climber)
    return kept


def _stencil(size: int) -> Array:
    """Return the unit vectors and the sums of their pairs, followed by the negatives of both."""
    unit = np.eye(size)
    row, column = _pairs(size)
    forward = np.vstack([unit, unit[row] + unit[column]])
    return np.vstack([forward, -forward])


def _differences(rise: Array, size: int) -> tuple[Array, Array]:
    """Return the gradient and the negative Hessian from the rise at each point of the stencil."""
    forward, backward = rise.reshape(2, -1)
    bend = -(forward + backward)
    row, column = _pairs(size)
    curvature = np.diag(bend[:size])
    curvature[row, column] = curvature[column, row] = (bend[size:] - bend[row] - bend[column]) / 2
    return (forward - backward)[:size] / 2, curvature


def _pairs(size: int) -> tuple[Array, ...]:
    return np.nonzero(np.arange(size)[:, None] < np.arange(size))
