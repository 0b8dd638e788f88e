"""Where other modes may lie: on lines through a mode along each axis, and at its images.

Images follow from the changes that often leave a likelihood nearly as it was.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

import numpy as np
from scipy.special import ndtr

from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes.starts import PriorMargins
from pymc_lgs.samplers.target import Mode, Profile, Target, along

_CORE_SDS = 5.0
_HOPELESS_DROP = 300.0
_LEAST_RIPPLE = 0.02
_MOST_REFINEMENTS = 10

_PROBES = np.unique(np.rint(1.5 ** np.arange(52)))
_UNLIKELY_DROP = 50.0

_RATIOS = np.array([2, 3, 4, 5, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 3 / 2, 2 / 3])
_MOST_LABELS = 12
_MOST_PAIRED = 30
_MOST_DIFFERENCES = 5
_MOST_ELEMENTS = 50_000
_FARTHEST, _BISECTIONS = 30.0, 32  # on the scale of arcsinh


def scan(
    target: Target,
    margins: PriorMargins,
    mode: Mode,
    seconds: float,
    fine_seconds: float,
    rng: np.random.Generator,
) -> tuple[Array, bool]:
    """Return the other peaks on the continuous axes through a mode, and if any line was rough.

    The lines cover the prior and the surroundings of the mode in about `seconds`. Those that show
    several peaks are refined for up to `fine_seconds`, as a period's true peak can be very narrow.
    The best peaks come first.
    """
    axes = np.flatnonzero(~target.discrete)
    if not len(axes):
        return np.empty((0, len(mode.point))), False
    count = target.affordable(seconds / len(axes) / 4, 3, 32)
    evenly = (np.arange(count)[:, None] + rng.random((count, len(mode.point)))) / count
    spread = margins.quantiles(np.vstack([evenly, ndtr(9 * evenly - 4.5)]))[:, axes]
    reach = np.maximum(30, 100 * mode.sds)
    distances = 3 * mode.sds * (reach / 3 / mode.sds) ** evenly[:, axes]
    centre = mode.point[axes]
    positions = np.sort(np.vstack([spread, centre - distances, centre, centre + distances]), axis=0)
    heights = target.height(along(mode.point, axes, positions))
    rough = _peaks(heights).sum(axis=0) > 2
    points, values = [], []
    for line, (x, y) in enumerate(zip(positions.T, heights.T)):
        if rough[line]:
            most = target.affordable(fine_seconds / rough.sum(), 4 * count, 20_000)
            x, y = _refined(target, mode.point, axes[line], x, y, most)
        # Counting the room at each distance makes a low, wide plateau a peak too.
        distance = np.abs(x - centre[line])
        mass = y + np.log(np.maximum(distance / (_CORE_SDS * mode.sds[line]), 1))
        other = _peaks(mass) & (distance > 2 * mode.sds[line] * ~rough[line])
        other &= (x != centre[line]) & (mass > mode.log_density - _HOPELESS_DROP)
        points.append(along(mode.point, axes[line], x[other]))
        values.append(mass[other])
    return np.vstack(points)[np.argsort(-np.concatenate(values))], bool(rough.any())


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


def best_integers(target: Target, mode: Mode) -> Mode:
    """Move each discrete coordinate in turn to the top of its profile."""
    point, height, profiles = mode.point.copy(), mode.log_density, []
    for axis in np.flatnonzero(target.discrete).tolist():
        profiles.append(found := _profile(target, point, axis))
        best = found.log_density.argmax()
        if found.log_density[best] > height + 1e-6:
            point[axis], height = found.positions[best], float(found.log_density[best])
    return replace(mode, point=point, log_density=height, profiles=tuple(profiles))


def other_values(target: Target, mode: Mode) -> Array:
    """Return the mode with each indicator at its other values, which the rest may yet follow."""
    starts = [np.empty((0, len(mode.point)))]
    for axis, found in zip(np.flatnonzero(target.discrete).tolist(), mode.profiles):
        values = found.positions[found.log_density > -np.inf]
        if len(values) <= 8:
            starts.append(along(mode.point, axis, values[values != mode.point[axis]]))
    return np.vstack(starts)


def _profile(target: Target, point: Array, axis: int) -> Profile:
    """Return the density along a discrete coordinate, at every integer if that is affordable.

    A longer range is covered by a stride, which is refined around the best position.
    """
    probes = point[axis] + np.concatenate([-_PROBES[::-1], [0], _PROBES])
    found = Profile(probes, target.height(along(point, axis, probes)))
    low, high = _extent(found)
    count = target.affordable(costs.LONG_BATCH, 256, 16_384)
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


def images(
    target: Target,
    point: Array,
    sds: Array,
    others: Array,
    seconds: float,
    rng: np.random.Generator,
) -> Array:
    """Return the images of a mode that lie beyond a valley, the highest first.

    They are the changes of sign, the swaps, the multiples and the fractions of the variables'
    values, and the steps that lead from one of the `others` to another. `sds` are the widths of the
    continuous coordinates.
    """
    size, variables = len(point), target.variables()
    most = max(_MOST_ELEMENTS // size, 10)  # of each kind
    with np.errstate(all="ignore"):
        [values] = target.prior.values(point[None])
        groups = islice(_groups(variables, size), most)
        wanted = [np.where(np.isin(np.arange(size), group), -values, values) for group in groups]
        # Changes of sign that lead from one mode to another are likely to do so from here too.
        signs = np.sign(target.prior.values(others))
        wanted[:0] = values * signs * signs[0]
        wanted += [values[order] for order in islice(_swaps(variables, size), most)]
        for axis in range(min(size, most // len(_RATIOS), _MOST_PAIRED)):
            wanted.extend(values * np.where(np.arange(size) == axis, _RATIOS[:, None], 1))
        points = _coordinates(target, np.array(wanted), values, point)
    peaks = others[:_MOST_DIFFERENCES]
    # A step from the mode itself would only copy another, and pass for finding it a second time.
    steps = peaks[:, None] - peaks[(peaks != point).any(axis=1)]
    points = np.vstack([point + steps.reshape(-1, size), points])
    points = target.rounded(points[np.isfinite(points).all(axis=1)])
    gaps = np.abs(points - point)
    apart = (gaps[:, ~target.discrete] > 2 * sds).any(axis=1)
    points = points[apart | gaps[:, target.discrete].any(axis=1)]
    points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
    points = points[: target.affordable(seconds / 2, 4 * min(size, _MOST_PAIRED), 5000)]
    heights = target.height(points)
    order = np.argsort(-heights)[: np.count_nonzero(heights > -np.inf)]
    shares = rng.uniform(0.4, 0.6, (len(order), 1))
    between = target.height(point + shares * (points[order] - point))
    return points[order[between < heights[order]]]


def _slices(variables: list[Array]) -> dict[int, list[Array]]:
    """Return the variables by the length of each of their short axes, which is put first."""
    found: dict[int, list[Array]] = {}
    for own in variables:
        for axis, length in enumerate(own.shape):
            if 1 < length <= _MOST_LABELS:
                found.setdefault(length, []).append(np.moveaxis(own, axis, 0).reshape(length, -1))
    return found


def _groups(variables: list[Array], size: int) -> Iterator[Array]:
    """Yield the sets of coordinates that might change sign together, the likelier first."""
    yield from variables
    for alike in _slices(variables).values():
        yield from (part for each in alike for part in each)
        yield from np.hstack(alike)
    yield from (np.append(*pair) for pair in combinations(variables[:_MOST_PAIRED], 2))
    if size <= _MOST_PAIRED:
        yield from (np.arange(*ends) for ends in combinations(range(size + 1), 2))
        yield from map(np.array, combinations(range(size), 2))
    else:
        yield from np.arange(size)[:, None]


def _swaps(variables: list[Array], size: int) -> Iterator[Array]:
    """Yield orders of the coordinates in which two labels, variables or elements change places."""
    pairs: list[tuple[Array, ...]] = []
    for alike in _slices(variables).values():
        for rows in (np.hstack(alike), *alike):
            pairs.extend(combinations(rows, 2))
    # Components may be written out one after the other, or one parameter after the other.
    for first, second in combinations(range(size * (size <= _MOST_PAIRED)), 2):
        for run in range(1, min(second - first, size - second, 3) + 1):
            pairs.append((first + np.arange(run), second + np.arange(run)))
    for left, right in pairs:
        order = np.arange(size)
        order[left], order[right] = right, left
        yield order


def _coordinates(target: Target, wanted: Array, values: Array, point: Array) -> Array:
    """Return points that have the wanted values, or NaN. `point` has the given `values`."""
    changed, guess = wanted != values, np.zeros(wanted.shape)
    for step in _FARTHEST / 2.0 ** np.arange(1, _BISECTIONS + 1):
        found = target.prior.values(np.where(changed, np.sinh(guess), point))
        guess += np.where(found < wanted, step, -step)
    missed = ~np.isclose(found, wanted, rtol=1e-3, atol=1e-6) & ~target.discrete
    guess = np.where(target.discrete, wanted, np.where(missed, np.nan, np.sinh(guess)))
    return np.where(changed, guess, point)
