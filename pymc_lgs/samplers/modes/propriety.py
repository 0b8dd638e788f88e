"""Whether a density falls off in every direction, as it must to have an integral."""

from dataclasses import replace

import numpy as np

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes.ascent import climb
from pymc_lgs.samplers.target import Mode, Target, along

RUNAWAY = 8.0
"""A distance from the start that is far on the log scale."""

_DISTANCES = np.append(2.0 ** np.arange(1, 9), 10.0 ** np.arange(3, 16, 2))
_OFFSETS = np.outer([-1, 1], _DISTANCES)
_REACH = 2 * RUNAWAY
_NEAR = 2  # of the distances. Failures that begin within them show nothing
_MOST_PROFILED = 3
_COLLAPSED = 1e-6
_ROUGHNESS = 0.2  # nats, in Laplace's estimate of a mass


class Improper(SamplerFailed):
    """The density has no finite integral, or holds its mass beyond the range of float64."""

    def __init__(self, marked: Array) -> None:
        super().__init__("the density does not fall off")
        self.marked = marked


def require_proper(target: Target, mode: Mode, improper_prior: Array) -> None:
    """Raise `Improper` if the mass does not die out along some coordinate.

    Suspect are those with an improper prior, and those in which the search ran far without finding
    a smooth peak. A line along the axis decides most of them. Without a smooth peak, the other
    coordinates must follow, and their room counts too: the neck of a funnel is high but has none.
    """
    size, offsets = len(mode.point), np.abs(mode.point - target.start)
    sds = np.zeros(size)
    sds[~target.discrete] = mode.sds
    ran = (offsets > RUNAWAY) & (not mode.regular) | (sds > RUNAWAY)
    # In a transformed coordinate, such as a log scale, a line may approach a bound for ever.
    with np.errstate(all="ignore"):
        transformed = target.prior.values(mode.point[None])[0] != mode.point
    ran &= improper_prior | transformed
    # Data that are fitted exactly leave a noise scale to end its fall on a peak of rounding errors.
    vanished = (offsets > 3 * RUNAWAY) & transformed
    suspect = vanished.any() and mode.regular and mode.sds.min() > _COLLAPSED
    if suspect and not target.jitter(mode.point[None])[0] < _ROUGHNESS / 10:
        raise Improper(vanished)
    axes = np.flatnonzero((improper_prior | ran) & ~target.discrete)
    if not len(axes):
        return
    origin = np.where(ran, target.start, mode.point)[axes]
    reaches = np.where(ran, _REACH, 10 * sds)[axes]
    marked = _never_falls(target, mode.point, axes, origin, reaches)
    if not mode.regular or ran.any():
        marked &= improper_prior
        order = np.lexsort([-offsets[axes], ~improper_prior[axes]])[:_MOST_PROFILED]
        for k in order if not marked.any() else ():
            sides = origin[k] + _OFFSETS
            profiles = (_profile(target, mode.point, axes[k], side) for side in sides)
            marked[axes[k]] = any(map(_stays_up, profiles))
    if marked.any():
        raise Improper(marked)


def require_proper_beyond(target: Target, walkers: Array) -> None:
    """Raise `Improper` if walkers that have run far from the start would never turn back."""
    offsets = np.abs(walkers - target.start)
    point = np.median(walkers, axis=0)
    farthest = np.quantile(offsets, 0.9, axis=0)
    axes = np.argsort(-farthest)[: min(np.count_nonzero(farthest > RUNAWAY), _MOST_PROFILED)]
    if len(axes):
        point[axes] = walkers[offsets[:, axes].argmin(axis=0), axes]
        marked = _never_falls(target, point, axes, point[axes], np.full(len(axes), _REACH))
        if marked.any():
            raise Improper(marked)


def _never_falls(
    target: Target, point: Array, axes: Array, origins: Array, reaches: Array
) -> Array:
    """Mark the axes along which the mass stays up, on lines from these positions."""
    points = along(point, axes[:, None], origins[:, None] + _OFFSETS[:, None])
    with np.errstate(all="ignore"):
        values = target.prior.values(points.reshape(-1, len(point))).reshape(points.shape)
    # A scale that has underflowed to zero says nothing of the support.
    lost = (((values == 0) | np.isinf(values)) & (values != points)).any(axis=-1)
    heights = np.where(lost, np.nan, target.evaluate(points))
    marked = np.zeros(len(point), bool)
    marked[axes] = [
        any(_stays_up(side, reach) for side in sides)
        for sides, reach in zip(heights.swapaxes(0, 1), reaches)
    ]
    return marked


def _stays_up(log_densities: Array, reach: float = _REACH) -> bool:
    """Whether the mass in each doubling of the distance has stopped falling, as far as is known.

    It must be known as far as `reach`, since a wide peak may meet an edge before it falls.
    """
    known = np.logical_and.accumulate(~np.isnan(log_densities)).sum()
    if known <= _NEAR or _DISTANCES[known - 1] < reach or log_densities[known - 1] == -np.inf:
        return False
    masses = (log_densities + np.log(_DISTANCES))[known - 3 : known]
    return bool((masses[1:] > masses[:-1] - _ROUGHNESS).all())


def _profile(target: Target, point: Array, axis: int, positions: Array) -> Array:
    """Return Laplace's estimate of the marginal density of one coordinate, while it matters."""
    held = replace(target, discrete=target.discrete | (np.arange(len(point)) == axis))
    masses = np.full(len(positions), np.nan)
    for k, position in enumerate(np.rint(positions)):
        found: list[Mode] = []
        start = along(point, axis, position[None])
        climb(held, start, found)
        if not found:
            masses[k] = target.evaluate(start)[0]
            break
        if not found[0].regular and len(found[0].root):
            break
        point, masses[k] = found[0].point, found[0].log_mass
        if masses[k] < np.nanmax(masses) - 30:
            masses[k:] = -np.inf
            break
    return masses
