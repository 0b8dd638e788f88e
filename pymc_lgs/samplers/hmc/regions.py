"""The modes of a density with many coordinates, as clusters of walkers, and jumps between them.

Each walker is an independent search, and far cheaper than an ascent by finite differences. Where
it ends is typical of the mass, which the peak of a funnel is not.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient, LocalMetrics, Metric, Walkers, warm_up
from pymc_lgs.samplers.modes.propriety import Improper
from pymc_lgs.samplers.modes.scans import images
from pymc_lgs.samplers.modes.search import MOST_MODES, find_modes
from pymc_lgs.samplers.target import Mode, Target, normalized

_MOST_ROUNDS = 6
_MOST_SEARCHED = 16  # coordinates
_MOST_EXPLORED = 6  # clusters in one round
_MOST_IMAGES, _MOST_HINTS = 64, 12
_WALKERS_PER_START = 4
_LEAST_VALLEY, _LEAST_RISE = 3.0, 16.0
_MOST_LINKS = 6

_FEWEST_STATES = 8
_FREE_CROSSING = 0.04  # the share of a region's steps that cross into another


class Clusters(NamedTuple):
    """Walkers in the modes that may have mass."""

    history: Walkers
    members: list[Array]
    """The numbers of the walkers in each mode, the heaviest first."""
    disagreement: float
    """As in `Modes`."""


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

    `history` is of walkers that have stopped climbing, and `seconds` is as in `find_modes`. Modes
    that are `known` from a search in all coordinates make that in a few needless. Raises
    `SamplerFailed` if there are too many modes to weigh.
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
    variables = target.variables()
    sizes = np.array([own.size for own in variables])
    order = sizes.argsort(kind="stable")
    kept = [variables[k] for k in sorted(order[sizes[order].cumsum() <= _MOST_SEARCHED])]
    if not len(axes := np.array([axis for own in kept for axis in own.flat])):
        return [], 0.0
    restricted = target.restricted(point, axes, tuple(own.shape for own in kept))
    try:
        found = find_modes(restricted, rng, seconds / 4, [point[axes], *hints[:, axes]])
    except Improper as error:
        raise Improper(np.isin(np.arange(len(point)), axes[error.marked])) from None
    peaks = np.tile(point, (len(found.modes), 1))
    peaks[:, axes] = [mode.point for mode in found.modes]
    return list(peaks[[mode.regular for mode in found.modes]][: 2 * MOST_MODES]), found.disagreement


class Regions:
    """A Gaussian fit to each mode. A point belongs to the fit under which it is likeliest.

    `groups` are the states in each mode, and `metrics` the roots of their covariances.
    """

    def __init__(self, groups: list[Walkers], metrics: list[Metric]) -> None:
        self.centres = np.array([own.points.mean(axis=0) for own in groups])
        self.metrics = tuple(metrics)
        self._heights = np.array([own.log_density.mean() for own in groups])
        self._log_volumes = np.array([metric.log_volume for metric in metrics])

    @classmethod
    def around(cls, history: Walkers, members: list[Array], metric: Metric) -> Self:
        """Return a rough first fit to each cluster. `metric` serves where that tells nothing."""
        groups = [Walkers(*(np.concatenate(field[:, own]) for field in history)) for own in members]
        return cls(groups, [metric.rescaled(own.points, own.gradients) for own in groups])

    def __len__(self) -> int:
        return len(self.metrics)

    def labels(self, points: Array) -> Array:
        """Return the region of each point, for any leading axes."""
        if len(self) == 1:
            return np.zeros(points.shape[:-1], int)
        squares = [(m.whiten(points - c) ** 2).sum(-1) for c, m in zip(self.centres, self.metrics)]
        return (np.stack(squares, axis=-1) / 2 + self._log_volumes).argmin(axis=-1)

    def metric(self, labels: Array) -> LocalMetrics:
        """Return the metric for points with these labels."""
        return LocalMetrics(self.metrics, labels)

    def refit(self, history: Walkers, rng: np.random.Generator) -> Self:
        """Fit to the walkers' states. Regions between which they walk freely become one."""
        labels = self.labels(history.points)
        steps = np.zeros((len(self), len(self)))
        np.add.at(steps, (labels[:-1], labels[1:]), 1)
        joined = np.minimum(steps, steps.T) > _FREE_CROSSING * steps.sum(axis=1)
        merged = connected_components(joined, directed=False)[1]
        groups, metrics = [], []
        for label in np.flatnonzero(np.bincount(merged[labels].ravel()) >= _FEWEST_STATES):
            groups.append(own := history.take(merged[labels] == label))
            metric = self.metrics[np.argmax(merged == label)]
            metrics.append(metric.refit(own.points, own.gradients, rng))
        return type(self)(groups, metrics)

    def jump(self, walkers: Walkers, gradient: Gradient, rng: np.random.Generator) -> Walkers:
        """Offer each walker the point that is placed in another region as it is in its own."""
        chances = 0.8 * normalized(self._heights + self._log_volumes) + 0.2 / len(self)
        old = self.labels(walkers.points)
        new = rng.choice(len(self), len(old), p=chances)
        # Mirror images are skewed in opposite directions.
        signs = np.where(self.centres < -np.array([m.scales for m in self.metrics]), -1, 1)
        white = self.metric(old).whiten(walkers.points - self.centres[old]) * signs[old]
        points = self.centres[new] + self.metric(new).push(white * signs[new])
        values, gradients = gradient(points)
        log_factors = self._log_volumes - np.log(chances)
        gains = values + log_factors[new] - walkers.log_density - log_factors[old]
        taken = np.isfinite(values + gradients.sum(axis=1)) & (self.labels(points) == new)
        taken &= gains > -rng.standard_exponential(len(old))
        return walkers.where(taken, points, values, gradients)
