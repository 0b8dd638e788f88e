"""The modes of a density with many coordinates, as clusters of Hamiltonian walkers.

Each walker is an independent search, and far cheaper than an ascent by finite differences. Where
it ends is typical of the mass, which the peak of a funnel is not.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient, Walkers
from pymc_lgs.samplers.hmc.warmup import warm_up
from pymc_lgs.samplers.modes.propriety import among
from pymc_lgs.samplers.modes.scans import images
from pymc_lgs.samplers.modes.search import MOST_MODES, find_modes
from pymc_lgs.samplers.target import Mode, Target

_MOST_ROUNDS = 6
_MOST_SEARCHED = 16  # coordinates
_MOST_EXPLORED = 6  # clusters in one round
_MOST_IMAGES, _MOST_HINTS = 64, 12
_WALKERS_PER_START = 4
_LEAST_VALLEY, _LEAST_RISE = 3.0, 16.0
_MOST_LINKS = 6


class Clusters(NamedTuple):
    """Walkers in the modes that may have mass.

    Attributes
    ----------
    history, members
        Their last few states, and the numbers of those in each mode, the heaviest first.
    disagreement
        As in `Modes`.
    """

    history: Walkers
    members: list[Array]
    disagreement: float = 0.0


def find_clusters(
    target: Target,
    gradient: Gradient,
    history: Walkers,
    rng: np.random.Generator,
    seconds: float,
    known: Sequence[Mode] = (),
) -> Clusters:
    """Sort walkers by their modes, and send more to the modes that they have missed.

    Those are sought among the images of each cluster, and by `find_modes` in the small variables,
    such as a period or a lengthscale, with the others held at the best cluster.

    Parameters
    ----------
    history
        The last few states of walkers that have stopped climbing.
    seconds
        The predicted time of the sampling, which sets the effort.
    known
        The modes from a search in all coordinates, which makes that in a few needless.

    Raises
    ------
    SamplerFailed
        If there are too many modes to weigh.
    """
    explored, margin = set[int](), history.mass_margin()
    searched, disagreement = np.inf if known else -np.inf, 0.0
    starts = [mode.point for mode in known[: 2 * MOST_MODES] if mode.regular]
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        members, masses = _sorted(target, history)
        fresh = [k for k, own in enumerate(members) if explored.isdisjoint(own.tolist())]
        if not fresh or not rounds_left:
            break
        typical = history.points[-1, [own[0] for own in members]]
        sds = 1 / np.abs(history.gradients[:, members[0]]).mean(axis=(0, 1))
        if masses[0] > searched + margin:
            hints = history.points[-1, :: -(-len(history.points[-1]) // _MOST_HINTS)]
            found, disagreement = _conditional_modes(target, typical[0], hints, rng, seconds)
            starts, searched = starts + found, masses[0]
        for k in fresh[: _MOST_EXPLORED if len(members) <= MOST_MODES else 0]:
            explored.update(members[k].tolist())
            if len(members) > 1 or not target.prior.only_scales:
                seen = images(target, typical[k], sds, typical, seconds / 20, rng)[:_MOST_IMAGES]
                starts.extend(seen[target.height(seen) > target.height(typical[k]) - margin])
        if len(new := _apart(target, starts, typical, sds)):
            warmup = warm_up(gradient, new.repeat(_WALKERS_PER_START, axis=0), rng, jitter=0)
            history = Walkers(*map(np.hstack, zip(history, warmup.history)))
        elif len(fresh) <= _MOST_EXPLORED or len(members) > MOST_MODES:
            break
        starts = []
    if len(members) > MOST_MODES:
        raise SamplerFailed(f"the density has more than {MOST_MODES} modes")
    return Clusters(history, members, disagreement)


def _sorted(target: Target, history: Walkers) -> tuple[list[Array], Array]:
    """Return the clusters that may have mass and their rough log masses, the heaviest first."""
    each = history.log_masses()
    heavy = np.flatnonzero(each > np.sort(each)[-2] - history.mass_margin())
    members = [heavy[own] for own in _connected(target, history.points.mean(axis=0)[heavy])]
    masses = np.array([np.quantile(each[own], 0.75) for own in members])
    return [members[k] for k in np.argsort(-masses)], -np.sort(-masses)


def _connected(target: Target, points: Array) -> list[Array]:
    """Return groups in which no valley parts a point from some higher one, the highest first.

    Links run only downhill, since a point on the floor of a valley would join both its sides.
    """
    heights = target.height(points)
    left, groups = np.argsort(-heights), []
    while len(left):
        group, left = left[:1], left[1:]
        for link in range(_MOST_LINKS):
            if link < len(group):
                near = heights[left] <= heights[group[link]]
                depths = target.valley_depths(points[group[link]], points[left[near]])
                near[near] = depths < _LEAST_VALLEY
                group, left = np.append(group, left[near]), left[~near]
        groups.append(group)
    return groups


def _apart(target: Target, starts: list[Array], typical: Array, sds: Array) -> Array:
    """Return one start for each mode that is not that of a typical point, or rises far above it."""
    points = np.reshape(starts, (-1, len(sds)))
    distances = np.array([(((points - own) / sds) ** 2).sum(axis=1) for own in typical])
    nearest = typical[distances.argmin(axis=0)]
    higher = target.height(points) > target.height(nearest) + _LEAST_RISE
    points = points[higher | (target.valley_depths(nearest, points) > _LEAST_VALLEY)]
    return points[[own[0] for own in _connected(target, points)]]


def _conditional_modes(
    target: Target, point: Array, hints: Array, rng: np.random.Generator, seconds: float
) -> tuple[list[Array], float]:
    """Return the smooth peaks in the smallest variables, and the searches' disagreement."""
    shapes = target.prior.shapes or (point.shape,)
    sizes = np.array([prod(shape) for shape in shapes])
    order = sizes.argsort(kind="stable")
    chosen = np.isin(np.arange(len(sizes)), order[sizes[order].cumsum() <= _MOST_SEARCHED])
    if not len(axes := np.flatnonzero(chosen.repeat(sizes))):
        return [], 0.0
    kept = tuple(shape for shape, own in zip(shapes, chosen) if own)
    with among(axes, len(point)):
        found = find_modes(
            target.restricted(point, axes, kept), rng, seconds / 4, [point[axes], *hints[:, axes]]
        )
    peaks = np.tile(point, (len(found.modes), 1))
    peaks[:, axes] = [mode.point for mode in found.modes]
    return list(peaks[[mode.regular for mode in found.modes]][: 2 * MOST_MODES]), found.disagreement
