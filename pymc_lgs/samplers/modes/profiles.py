"""Exploration of a discrete coordinate whose support is unknown."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.target import Profile, Target, along

_PROBES = np.unique(np.rint(1.5 ** np.arange(52)))
_HOPELESS_DROP = 50.0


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
    likely = np.flatnonzero(values >= values.max() - _HOPELESS_DROP)
    low = likely[0] if possible[0] == 0 else possible[0]
    high = likely[-1] if possible[-1] == last else possible[-1]
    return probed.positions[max(low - 1, 0)] + 1, probed.positions[min(high + 1, last)] - 1
