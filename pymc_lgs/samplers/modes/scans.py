"""Lines through a mode along each axis, continuous or discrete."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes.starts import PriorMargins
from pymc_lgs.samplers.target import Mode, Profile, Target, along

_CORE_SDS = 5.0
_HOPELESS_DROP = 300.0
_LEAST_RIPPLE = 0.02
_MOST_REFINEMENTS = 10

_PROBES = np.unique(np.rint(1.5 ** np.arange(52)))
_UNLIKELY_DROP = 50.0


class Peaks(NamedTuple):
    """Points that may lead to other modes, the best first, and whether any line was rough."""

    points: Array
    rough: bool


def scan(
    target: Target,
    margins: PriorMargins,
    mode: Mode,
    seconds: float,
    fine_seconds: float,
    rng: np.random.Generator,
) -> Peaks:
    """Return the other peaks on the continuous axes through a mode.

    The lines cover the prior and the surroundings of the mode in about `seconds`. Those that show
    several peaks are refined for up to `fine_seconds`, as a period's true peak can be very narrow.
    """
    axes = np.flatnonzero(~target.discrete)
    if not len(axes):
        return Peaks(np.empty((0, len(mode.point))), False)
    count = target.affordable(seconds / len(axes) / 4, 3, 32)
    evenly = (np.arange(count)[:, None] + rng.random((count, len(mode.point)))) / count
    spread = margins.quantiles(np.vstack([evenly, ndtr(9 * evenly - 4.5)]))[:, axes]
    reach = np.maximum(30, 100 * mode.sds)
    distances = 3 * mode.sds * (reach / 3 / mode.sds) ** evenly[:, axes]
    centre = mode.point[axes]
    positions = np.sort(np.vstack([spread, centre - distances, centre, centre + distances]), axis=0)
    heights = target.height(along(mode.point, axes, positions))

    # Counting the room at each distance makes a low, wide plateau a peak too.
    def masses(line: int, x: Array, y: Array) -> Array:
        return y + np.log(np.maximum(np.abs(x - centre[line]) / (_CORE_SDS * mode.sds[line]), 1))

    rough = _peaks(heights).sum(axis=0) > 2
    points, values = [], []
    for line, (x, y) in enumerate(zip(positions.T, heights.T)):
        if rough[line]:
            most = target.affordable(fine_seconds / rough.sum(), 4 * count, 20_000)
            x, y = _refined(target, mode.point, axes[line], x, y, most)
        mass = masses(line, x, y)
        other = _peaks(mass) & (np.abs(x - centre[line]) > 2 * mode.sds[line] * ~rough[line])
        other &= (x != centre[line]) & (mass > mode.log_density - _HOPELESS_DROP)
        points.append(along(mode.point, axes[line], x[other]))
        values.append(mass[other])
    return Peaks(np.vstack(points)[np.argsort(-np.concatenate(values))], bool(rough.any()))


def _peaks(heights: Array) -> Array:
    """Mark the points that top their neighbours along the first axis, by more than rounding."""
    edge = np.full_like(heights[:1], -np.inf)
    before, after = np.concatenate([edge, heights[:-1]]), np.concatenate([heights[1:], edge])
    # A point beside a failure may only be the last of a slope.
    lower = np.minimum(before, after)
    return (heights >= before) & (heights > after) & (heights > lower + _LEAST_RIPPLE)


def _refined(
    target: Target, point: Array, axis: int, x: Array, y: Array, most: int
) -> tuple[Array, Array]:
    """Halve the intervals around the turns of a line, with at most `most` more points.

    Where the points are too sparse for the ripples, they turn nearly everywhere.
    """
    for passes_left in range(_MOST_REFINEMENTS, 0, -1):
        turns = _peaks(y) | _peaks(-y) & (y > -np.inf)
        near = np.convolve(turns, np.ones(4))[2:-2] > 0
        chosen = np.flatnonzero(near & (np.minimum(y[:-1], y[1:]) > -np.inf))
        if len(chosen) > most / 2:
            # The widest gaps among the higher ones are the likeliest to hide a peak.
            tops = np.maximum(y[chosen], y[chosen + 1])
            promise = np.log(np.diff(x)[chosen] + 1e-300) - np.log(5 + y.max() - tops)
            chosen = np.sort(chosen[np.argsort(-promise)[: most // min(passes_left, 2)]])
        if not len(chosen):
            break
        middles, most = (x[chosen] + x[chosen + 1]) / 2, most - len(chosen)
        x = np.insert(x, chosen + 1, middles)
        y = np.insert(y, chosen + 1, target.height(along(point, axis, middles)))
    return x, y


def profile(target: Target, point: Array, axis: int) -> Profile:
    """Return the density along a discrete coordinate, at every integer if that is affordable.

    A longer range is covered by a stride, which is refined around the best position.
    """
    found = _probe(target, point, axis)
    low, high = _extent(found)
    count = target.affordable(0.5, 256, 16_384)
    while True:
        stride = np.ceil((high - low + 1) / count)
        fresh = np.setdiff1d(np.arange(low, high + 1, stride), found.positions)
        positions = np.concatenate([found.positions, fresh])
        values = np.concatenate([found.log_density, target.height(along(point, axis, fresh))])
        order = positions.argsort()
        found = Profile(positions[order], values[order])
        if stride == 1:
            return found
        best, reach = positions[values.argmax()], max((high - low) // 16, count // 2 - 1)
        low, high = best - reach, best + reach


def _probe(target: Target, point: Array, axis: int) -> Profile:
    positions = point[axis] + np.concatenate([-_PROBES[::-1], [0], _PROBES])
    return Profile(positions, target.height(along(point, axis, positions)))


def _extent(probed: Profile) -> tuple[float, float]:
    """Return the bounds of the support, or on an unbounded side those of the mass.

    A bounded side is searched to its end, since a changepoint can peak again beyond any valley.
    """
    values, last = probed.log_density, len(probed.positions) - 1
    possible = np.flatnonzero(values > -np.inf)
    likely = np.flatnonzero(values >= values.max() - _UNLIKELY_DROP)
    low = likely[0] if possible[0] == 0 else possible[0]
    high = likely[-1] if possible[-1] == last else possible[-1]
    return probed.positions[max(low - 1, 0)] + 1, probed.positions[min(high + 1, last)] - 1
