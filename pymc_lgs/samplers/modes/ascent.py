"""Ascents from many starts in the same batches, by finite differences."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.target import Mode, Target

_MOST_ITERATIONS, _ITERATIONS_PER_COORDINATE = 60, 3
_FIRST_SPACING = 0.05
_SPACING_IN_SDS = 0.25
_LONGEST_STEP = 50.0  # in spacings, before the line search stretches it
_FINE_LINE, _COARSE_LINE = 2.0 ** np.arange(-5, 3), 3.0 ** np.arange(-2, 2)
_SMALL_GAIN = 0.05  # nats; the proposal adapts afterwards, so a rough mode will do
_SAME_MODE_SDS = 2.0
_HOPELESS_DROP = 30.0


@dataclass
class _Ascents:
    """The ascents under way, one in each row.

    Differences are taken along the columns of `bases`, which follow the curvature. A ridge, or
    scales that differ by many orders of magnitude, then cost no accuracy. The last slope and step
    are in units of those columns.
    """

    numbers: Array
    points: Array
    heights: Array
    bases: Array
    slopes: Array
    steps: Array
    reaches: Array
    stalls: Array
    measuring: Array
    """Whether the whole Hessian is to be measured, and not only its diagonal."""

    def take(self, which: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def derivatives(self, target: Target, embed: Array) -> tuple[Array, Array, Array]:
        """Return the gradients, the negative Hessians, and which ascents have met a wall.

        Hessians that are not measured come from BFGS.
        """
        count, size = self.slopes.shape
        row, column = np.triu_indices(size, 1)
        units, whole = self.bases.mT @ embed, self.measuring
        crosses = units[whole][:, row] + units[whole][:, column]
        offsets = np.concatenate([part.reshape(-1, embed.shape[1]) for part in (units, crosses)])
        owners = np.append(np.arange(count).repeat(size), np.flatnonzero(whole).repeat(len(row)))
        around = target.height(self.points[owners] + np.array([offsets, -offsets]))
        # A wall acts as a steep slope, so the basis shrinks until it fits inside the support.
        rise = np.where(around > -np.inf, around - self.heights[owners], -1.0).clip(-1e100, 1e100)
        bends, first = -rise.sum(axis=0), count * size
        slopes = (rise[0, :first] - rise[1, :first]).reshape(count, size) / 2
        diagonal = bends[:first].reshape(count, size)
        curvatures = diagonal[:, :, None] * np.eye(size)
        if whole.any():
            measured, own = curvatures[whole], diagonal[whole]
            mixed = bends[first:].reshape(len(own), -1) - own[:, row] - own[:, column]
            measured[:, row, column] = measured[:, column, row] = mixed / 2
            curvatures[whole] = measured
        if not whole.all():
            update = _secant_update(diagonal, self.steps, self.slopes - slopes)
            curvatures[~whole] += update[~whole]
        return slopes, curvatures, np.bincount(owners, (around == -np.inf).any(axis=0)) > 0

    def set_steps(self, slopes: Array, curvatures: Array) -> tuple[Array, Array, Array]:
        """Set Newton's steps and adapt the bases.

        Returns the roots of Laplace's covariances, whether each is that of a concave peak which the
        differences resolve, and the rise that each step promises.
        """
        bends, axes = np.linalg.eigh(curvatures)
        slopes, directions = np.einsum("ni,nij->nj", slopes, axes), self.bases @ axes
        concave, bends = bends[:, 0] > 0, np.maximum(np.abs(bends), 1e-12)
        # Far from the mode the values are huge, and differences must stay above their rounding.
        sizes, steepness = np.abs(self.heights)[:, None], np.maximum(np.abs(slopes), 1e-12)
        stretches = np.sqrt(np.maximum(_SPACING_IN_SDS**2, 1e-7 * sizes) / bends)
        resolved = concave & ((stretches > 0.2) & (stretches < 300)).all(axis=1)
        # On a straight slope the curvature is no guide to the distance at which it ends.
        factors = np.minimum(stretches, np.maximum(1.0, 1e-2 * sizes) / steepness).clip(0.03, 10)
        self.bases, self.slopes = directions * factors[:, None], slopes * factors
        self.steps = slopes / np.maximum(bends, steepness / _LONGEST_STEP) / factors
        return directions / np.sqrt(bends)[:, None], resolved, (slopes**2 / bends).sum(axis=1) / 2

    def search_lines(self, target: Target, embed: Array) -> Array:
        """Move to the first peak on each line, as a later one may belong to another mode."""
        cheap = target.cost < costs.CHEAP_POINT
        lengths = np.outer(self.reaches, _FINE_LINE if cheap else _COARSE_LINE)
        strides = np.einsum("nij,nj->ni", self.bases, self.steps) @ embed
        lines = self.points[:, None] + lengths[:, :, None] * strides[:, None]
        heights = target.height(lines)
        peaks = heights > self.heights[:, None]
        peaks[:, :-1] &= heights[:, :-1] > heights[:, 1:]
        best, moved = peaks.argmax(axis=1), peaks.any(axis=1)
        rows = np.arange(len(best))
        gains = np.where(moved, heights[rows, best] - self.heights, 0)
        self.points[moved] = lines[rows, best][moved]
        self.heights[moved] = heights[rows, best][moved]
        self.steps *= (lengths[rows, best] * moved)[:, None]
        self.bases[~moved] /= 4
        # Long lines are tried only on evidence, as absurd points can be very slow to evaluate.
        at_end = best == lengths.shape[1] - 1
        self.reaches = np.where(at_end, np.minimum(6 * self.reaches, 36), np.where(moved, 1, 0.1))
        self.stalls = np.where(gains < _SMALL_GAIN / 5, self.stalls + 1, 0)
        return gains


@np.errstate(all="ignore")
def climb(target: Target, starts: Array, modes: list[Mode]) -> Array:
    """Ascend from each start in the continuous coordinates, and add any new mode to `modes`.

    Returns the position in `modes` at which each ascent ended, or -1 if it was given up.
    """
    embed = np.eye(len(target.start))[~target.discrete]
    count, size = len(starts), len(embed)
    ends, leaders = np.full(count, -1), np.arange(count)
    active = _Ascents(
        numbers=np.arange(count),
        points=np.array(starts),
        heights=target.height(starts),
        bases=np.tile(_FIRST_SPACING * np.eye(size), (count, 1, 1)),
        slopes=np.zeros((count, size)),
        steps=np.zeros((count, size)),
        reaches=np.ones(count),
        stalls=np.zeros(count, int),
        measuring=np.full(count, size <= 2 or target.cost * size**2 < costs.CHEAP_HESSIAN),
    )
    active = active.take(active.heights > -np.inf)

    def finish(rows: Array, roots: Array | None) -> None:
        for row in rows[np.argsort(-active.heights[rows])]:
            point, height = active.points[row], active.heights[row]
            [end] = reached(modes, point[None], height[None], target.discrete)
            if end < 0:
                root = _widths(target, point, height, embed) if roots is None else roots[row]
                modes.append(Mode(point.copy(), float(height), root, regular=roots is not None))
            ends[active.numbers[row]] = end if end >= 0 else len(modes) - 1

    for iteration in range(_MOST_ITERATIONS + _ITERATIONS_PER_COORDINATE * size if size else 0):
        ends[active.numbers] = reached(modes, active.points, active.heights, target.discrete)
        active = active.take(ends[active.numbers] < 0)
        if not len(active.numbers):
            break
        # The height of a spike is no measure for others.
        heaviest = max(modes, key=lambda mode: mode.log_mass, default=None)
        best = heaviest.log_density if heaviest and heaviest.regular else -np.inf
        shortfalls = best - _HOPELESS_DROP - active.heights
        slopes, curvatures, walled = active.derivatives(target, embed)
        roots, resolved, gains = active.set_steps(slopes, curvatures)
        arrived = resolved & (gains < _SMALL_GAIN)
        finish(np.flatnonzero(arrived & walled), None)
        # A mode without mass is not worth an exact Hessian, and the others need one each.
        done = arrived & (active.measuring | walled | (shortfalls > 0))
        finish(np.flatnonzero(done & ~walled), roots)
        if len(rows := np.flatnonzero(arrived & ~done)):
            numbers = active.numbers[rows]
            leaders[numbers] = numbers[_leaders(target, active.points[rows], roots[rows])]
        active.measuring |= arrived | (active.stalls >= 2) & (shortfalls < 0)
        going = ~done & (leaders[active.numbers] == active.numbers)
        active, shortfalls = active.take(going), shortfalls[going]
        if not going.any():
            break
        gains = active.search_lines(target, embed)
        stalled = active.stalls >= 4
        finish(np.flatnonzero(stalled & (shortfalls < 0)), None)
        crawling = (iteration > 12 + 2 * size) & (100 * gains < shortfalls)
        active = active.take(~stalled & ~crawling)
    finish(np.arange(len(active.numbers)), None)
    return ends[leaders[leaders]]


def reached(modes: list[Mode], points: Array, heights: Array, discrete: Array) -> Array:
    """Return the position of a mode on whose flank each point lies, or -1.

    Beyond a mode's core, the height must be about what its curvature predicts.
    """
    if not modes:
        return np.full(len(points), -1)
    gaps = points - np.array([mode.point for mode in modes])[:, None]
    scores = gaps[:, :, ~discrete] @ np.array([mode.whitener for mode in modes]).mT
    expected = (scores**2).sum(axis=2) / 2
    drops = np.array([mode.log_density for mode in modes])[:, None] - heights
    core = (expected < _SAME_MODE_SDS**2 / 2) & (drops > -4 * _SMALL_GAIN)
    flank = (expected < 4 + len(discrete)) & (np.abs(drops - expected) < 0.4 * expected)
    near = (core | flank) & ~gaps[:, :, discrete].any(axis=2)
    return np.where(near.any(axis=0), np.where(near, expected, np.inf).argmin(axis=0), -1)


def _leaders(target: Target, points: Array, roots: Array) -> Array:
    """Return, for each ascent, the first that has come to the same place."""
    gaps = points - points[:, None]
    scores = np.linalg.solve(roots, gaps[:, :, ~target.discrete].mT)
    near = np.linalg.norm(scores, axis=1) < _SAME_MODE_SDS
    return (near & ~gaps[:, :, target.discrete].any(axis=2)).argmax(axis=0)


def _secant_update(diagonal: Array, steps: Array, changes: Array) -> Array:
    """Return what BFGS adds to diagonal curvatures, to match the slopes' changes over the steps."""
    predicted = diagonal * steps
    seen, expected = ((each * steps).sum(axis=1) for each in (changes, predicted))
    usable = (diagonal > 0).all(axis=1) & (seen > 1e-3 * expected) & (expected > 0)
    gained, lost = (
        each * (usable / np.sqrt(np.where(usable, bend, 1)))[:, None]
        for each, bend in ((changes, seen), (predicted, expected))
    )
    return gained[:, :, None] * gained[:, None] - lost[:, :, None] * lost[:, None]


def _widths(target: Target, point: Array, height: float, embed: Array) -> Array:
    """Return how far the density stays high along each axis, at a wall, a cusp or a plateau."""
    distances = np.geomspace(1e-9, 1e6, 31)
    offsets = np.multiply.outer(np.outer([-1, 1], distances), embed)
    high = target.height(point + offsets) > height - 1
    unbroken = np.logical_and.accumulate(high, axis=1).sum(axis=1).max(axis=0)
    return np.diag(distances[np.maximum(unbroken - 1, 0)])
