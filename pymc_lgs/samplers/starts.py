"""Points from which to climb: the peaks of a wide scan, then those in sight of each mode."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.profiles import extent
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target

_STRATA = 5
_CORE_SDS = 5.0
_NEAR = 4.0
_HOPELESS_DROP = 300.0
_MIRROR_TOLERANCE = 6.0
_FARTHEST = 1e9
_FAR_OFFSETS = np.array([-1e12, -1e4, -10, 0, 10, 1e4, 1e12])


def first_starts(target: Target, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the separate peaks of an even scan around the start, and their heights."""
    size = len(target.start)
    centre = _inside_support(target, rng) if target.discrete.any() else target.start
    count = target.affordable(0.004, 64 if size <= 2 else 16, 128 if size == 1 else 256)
    cube = _lattice(count, size, rng)
    reach = {1: 30.0, 2: 12.0}.get(size, 3.0)
    points = centre + np.sinh(np.arcsinh(reach) * (2 * cube - 1))
    for axis in np.flatnonzero(target.discrete).tolist():
        low, high = extent(target, centre, axis)
        points[1:, axis] = np.floor(low + (high - low + 1) * cube[1:, axis])

    heights, along = _heights_and_lines(target, points, centre, _FAR_OFFSETS)
    if heights.max() == -np.inf:
        point = _inside_support(target, rng)[None]
        return point, target.height(point)
    most = target.affordable(0.005 / size**2, *((4, 8) if size <= 2 else (1, 4)))
    peaks = _isolated(cube, heights)[:most]
    # Which stretch of a changepoint is best cannot be told until the other coordinates have moved.
    for strata in (_STRATA * cube[:, target.discrete].T).astype(int):
        best = [np.where(strata == s, heights, -np.inf).argmax() for s in range(_STRATA)]
        peaks = np.union1d(peaks, best)
    peaks = peaks[heights[peaks] > -np.inf]
    distant, distant_heights = _distant_location(target, centre, along)
    return np.vstack([points[peaks], distant]), np.append(heights[peaks], distant_heights)


def _isolated(cube: Array, heights: Array) -> Array:
    """Return the indices of the points that are far from every higher one, highest first."""
    count, size = cube.shape
    order = np.argsort(-heights, kind="stable")[: np.isfinite(heights).sum()]
    cube = cube[order]
    squares = (cube**2).sum(axis=1)
    gaps = squares[:, None] + squares - 2 * cube @ cube.T
    isolation = np.where(np.tri(len(order), k=-1, dtype=bool), gaps, np.inf).min(axis=1)
    return order[isolation > min(2 * count ** (-1 / size), 0.28 * size**0.5) ** 2]


def _distant_location(target: Target, centre: Array, along: Array) -> tuple[Array, Array]:
    """Return a start at the vertices of the parabolas that peak far along the axes, if any do.

    An ascent towards distant data would inflate the noise instead, and under a heavy-tailed prior
    on the location that is a mode of its own.
    """
    axes = np.eye(len(centre))[~target.discrete]
    shifts, least = [], []
    for step, axis in zip(*_line_peaks(along)):
        x, y = _FAR_OFFSETS[step - 1 : step + 2], along[step - 1 : step + 2, axis]
        if np.isfinite(y).sum() < 3:
            continue
        left, right = np.diff(y) / np.diff(x)
        shifts.append(axes[axis] * (x[0] + x[1] + left / (left - right) * (x[2] - x[0])) / 2)
        least.append(y[1])
    shift = np.reshape(shifts, (-1, len(centre)))
    better = shift[target.height(centre + shift) > least]
    points = centre + better.sum(axis=0, keepdims=True)[: len(better)]
    heights = target.height(points)
    return points[heights > -np.inf], heights[heights > -np.inf]


def _heights_and_lines(
    target: Target, points: Array, centre: Array, offsets: Array
) -> tuple[Array, Array]:
    """Return the heights at the points and along each continuous axis, from a single batch."""
    lines = centre + np.multiply.outer(offsets, np.eye(len(centre))[~target.discrete])
    heights = target.height(np.vstack([points, lines.reshape(-1, len(centre))]))
    return heights[: len(points)], heights[len(points) :].reshape(lines.shape[:2])


def _line_peaks(along: Array) -> tuple[Array, ...]:
    """Return the step and the axis of each point that tops its neighbours, but for the middle."""
    padded = np.pad(along, [(1, 1), (0, 0)], constant_values=-np.inf)
    peaks = along > np.maximum(padded[:-2], padded[2:])
    peaks[len(peaks) // 2] = False
    return np.nonzero(peaks)


def _lattice(count: int, size: int, rng: np.random.Generator) -> Array:
    """Return well spread points in the unit cube, beginning with its centre."""
    # The golden ratio and the plastic number give the most even lattices in 1 and 2 dimensions.
    ratio = {1: 1.618033988749895, 2: 1.324717957244746}.get(size)
    if ratio is None:
        return np.vstack([np.full(size, 0.5), rng.random((count - 1, size))])
    return (0.5 + np.outer(np.arange(count), ratio ** -np.arange(1.0, size + 1))) % 1


def _inside_support(target: Target, rng: np.random.Generator) -> Array:
    """Return a point of positive density, searching ever further from the start."""
    size = len(target.start)
    points = target.start[None]
    for scale in np.geomspace(1, _FARTHEST, 28):
        heights = target.height(points)
        if heights.max() > -np.inf:
            return target.rounded(points[heights.argmax()])
        shape = (target.affordable(0.01, 32, 512), size)
        points = target.start + scale ** rng.uniform(-0.2, 1.5, shape) * rng.normal(size=shape)
    raise SamplerFailed("no point of positive density was found")


def other_starts(target: Target, mode: Mode) -> Array:
    """Return starts that may lead from this mode to another."""
    size = len(mode.point)
    axes = np.eye(size)[~target.discrete]
    distances = np.geomspace(0.3, 100, target.affordable(0.001 / size, 4, 24))
    offsets = np.concatenate([-distances[::-1], [0], distances])
    flips = np.vstack([axes.sum(axis=0), axes, *(axes[i] + axes[:i] for i in range(len(axes)))])
    mirrors = (mode.point - 2 * flips * mode.point)[: target.affordable(0.002, size + 16, 256)]
    near = np.abs(offsets) < _NEAR
    along = np.full((len(offsets), len(axes)), -np.inf)
    mirrored, along[near] = _heights_and_lines(target, mirrors, mode.point, offsets[near])
    # Absurd points can be very slow to evaluate, so a line ends where the density has collapsed.
    alive = along[near][np.where(offsets < 0, 0, -1)] > mode.log_density - _HOPELESS_DROP
    steps, lines = np.nonzero(alive & ~near[:, None])
    along[steps, lines] = target.height(mode.point + offsets[steps, None] * axes[lines])

    # Counting the room at each distance makes a low, wide plateau a peak too.
    core = _CORE_SDS * np.linalg.norm(mode.root, axis=1)
    masses = along + np.log(np.maximum(np.abs(offsets)[:, None] / core, 1))
    steps, lines = _line_peaks(masses)
    order = np.argsort(-masses[steps, lines])[:4]
    order = order[masses[steps, lines][order] > mode.log_density - _HOPELESS_DROP]
    sds_away = np.linalg.norm(np.linalg.solve(mode.root, axes @ (mirrors - mode.point).T), axis=0)
    starts = [
        mode.point + offsets[steps[order], None] * axes[lines[order]],
        mirrors[(np.abs(mirrored - mode.log_density) < _MIRROR_TOLERANCE) & (sds_away > _CORE_SDS)],
    ]

    # Another value of an indicator may be likely only once the continuous coordinates follow.
    for axis, found in zip(np.flatnonzero(target.discrete), mode.profiles):
        values = found.positions[found.log_density > -np.inf]
        if len(values) <= 8:
            starts.append(np.where(np.arange(size) == axis, values[:, None], mode.point))
    return np.vstack(starts)
