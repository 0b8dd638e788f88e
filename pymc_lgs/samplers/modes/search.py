"""Independent searches from the prior, repeated until new ones stop finding mass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.modes import tempering
from pymc_lgs.samplers.modes.ascent import climb, reached
from pymc_lgs.samplers.modes.images import images
from pymc_lgs.samplers.modes.profiles import profile
from pymc_lgs.samplers.modes.propriety import RUNAWAY, require_proper
from pymc_lgs.samplers.modes.scans import scan
from pymc_lgs.samplers.modes.starts import (
    PriorMargins,
    distant_start,
    inside_support,
    prior_starts,
)
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target, along
from pymc_lgs.samplers.weights import log_sum

MOST_MODES = 32

_NEGLIGIBLE_LOG_MASS = 12.0
_EXPLORED_LOG_MASS = 7.0
_NEW_MASS = 0.01
_FIRST_CEILING = 1e9
_MOST_SWEEPS = 8
_FIRST_WAVE, _FEWEST_IN_A_ROUND = 5, 12
_SINGULAR_WIDTH = 1e-4  # of the prior's
_LEAST_VALLEY = 0.7
_TEMPERING_ERROR = 4.0  # by Markov's inequality, exceeded in under 2% of runs at the very worst

# Work is counted in predicted seconds, so that a seed fixes the result.
_SECONDS_PER_BATCH = 2.5e-4
_LEAST_ROUND, _LEAST_TOTAL, _MOST_ROUNDS = 0.5, 10.0, 20
_SHARE_FOR_SCALES = 0.3


class Funnel(SamplerFailed):
    """The density rises without bound as a scale shrinks, and has no other peak."""

    def __init__(self) -> None:
        super().__init__("the density peaks only in the neck of a funnel")


@dataclass(frozen=True)
class Modes:
    """What the searches found.

    Attributes
    ----------
    modes
        Those that carry mass, the heaviest first.
    disagreement
        How much of the log of their mass rests on a single search. Where it is not small, more
        searches might have found more.
    tempered
        The log integral that tempering from the prior estimated, or minus infinity.
    """

    modes: tuple[Mode, ...]
    disagreement: float = 0.0
    tempered: float = -np.inf

    def doubt(self, log_integral: float) -> float:
        """Return the error that missed modes may cause in the log integral over these."""
        excess = self.tempered - log_integral
        return max(self.disagreement, excess if excess > _TEMPERING_ERROR else 0.0)


def find_modes(
    target: Target, rng: np.random.Generator, seconds: float, hints: Sequence[Array] = ()
) -> Modes:
    """Return the modes that carry mass.

    Each search climbs from a draw from the prior, and then on from other peaks on the axes through
    its mode and from that mode's images. If the first ones all meet on one smooth peak, that is
    the answer. Otherwise more follow, and tempering checks them.

    Parameters
    ----------
    seconds
        The predicted time of the work that the modes are for, which sets the effort.
    hints
        More points to climb from.

    Raises
    ------
    SamplerFailed
        If no point has positive density; `Improper` and `Funnel` are kinds of it.
    """
    usual = max(seconds, _LEAST_ROUND)
    search = _Search(target, rng)
    search.first(_SHARE_FOR_SCALES * seconds if target.prior.only_scales else usual, hints)
    tempered = -np.inf
    if search.is_rough():
        budget, quiet = search.spent + max(_LEAST_TOTAL, 10 * seconds), 0
        for number in range(_MOST_ROUNDS):
            known = search.log_mass()
            if number == 1:
                tempered = search.temper(3 * usual)
            search.again(2 * usual)
            found_more = search.log_mass() - known > _NEW_MASS
            quiet = 0 if found_more or search.disagreement() > _NEW_MASS else quiet + 1
            # The more searches end where no other has, the more peaks are still unseen.
            enough = number > 0 and quiet >= 2 + 2 * search.novelty()
            if enough or search.spent > budget or len(search.heavy(3.0)) > 4 * MOST_MODES:
                break
        search.require_proper()
    modes = tuple(search.modes[k] for k in search.heavy(_NEGLIGIBLE_LOG_MASS))
    return Modes(modes, search.disagreement(), tempered)


class _Search:
    """Every local maximum found so far, which leads to which, and where each search began.

    Attributes
    ----------
    modes : list of Mode
        They are known by their positions in this list.
    spent : float
        The predicted time of all evaluations.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        def counted(points: Array) -> Array:
            self.spent += _SECONDS_PER_BATCH + len(points) * target.cost
            return target.log_density(points)

        self._counted, self._rng, self.spent = replace(target, log_density=counted), rng, 0.0
        self._target = self._counted.verified_above(_FIRST_CEILING)
        self._margins = PriorMargins(target)
        self.modes: list[Mode] = []
        self._links: dict[int, set[int]] = defaultdict(set)
        self._firsts: list[int] = []
        self._superseded: set[int] = set()
        self._explored: set[int] = set()
        self._parted: set[tuple[int, int]] = set()
        self._rough = False

    def first(self, seconds: float, hints: Sequence[Array]) -> None:
        """Make the first searches, from the centre and the `hints` too."""
        target, count = self._target, self._ascents(seconds / 2)
        starts = [target.start[None], *hints, prior_starts(target, self._margins, count, self._rng)]
        if not target.prior.only_scales:
            starts.append(distant_start(target))
        points = np.vstack(starts)
        # Where points are costly, it pays to know one mode, at which the other ascents can stop.
        ends = [1] * (target.cost > 3e-5) + [_FIRST_WAVE] * (not target.prior.only_scales)
        for wave in np.split(points, ends):
            self._firsts += self._ascend(wave)
            if len(self._firsts) >= _FIRST_WAVE and all(map(self._is_spike, self.modes)):
                break
        if not self.modes:
            self._firsts += self._ascend(inside_support(target, self._rng)[None])
        self.require_proper()
        if all(map(self._is_spike, self.modes)):
            raise Funnel
        self._explore_heavy(seconds)

    def again(self, seconds: float) -> None:
        """Make more searches, and follow the best of those that found something new."""
        count = max(self._ascents(seconds / 2), _FEWEST_IN_A_ROUND)
        ends = self._ascend(prior_starts(self._target, self._margins, count, self._rng))
        self._firsts += ends
        for _ in range(3):
            if not (fresh := set(ends) - self._explored - self._superseded):
                break
            best = max(fresh, key=lambda k: self.modes[k].log_mass)
            height = self.modes[best].log_density
            ends = [k for k in self._explore(best, seconds) if self.modes[k].log_density > height]
        self._explore_heavy(seconds)

    def temper(self, seconds: float) -> float:
        """Climb from where tempering ends, if that is affordable, and return its log integral."""
        count = self._target.affordable(seconds / tempering.MOVES / tempering.USUAL_STAGES, 0, 400)
        if count < 40:
            return -np.inf
        points, log_integral = tempering.temper(self._target, self._margins, count, self._rng)
        spread = points[:: -(-count // self._ascents(seconds / 4))]
        self._firsts += set(self._ascend(spread))
        return log_integral

    def require_proper(self) -> None:
        """Raise `Improper` if the density does not fall off from the heaviest mode."""
        require_proper(self._counted, self.modes[self.heavy(0)[0]], self._margins.improper)

    def is_rough(self) -> bool:
        """Whether there has been any sign of a second peak."""
        return self._rough or len(self.modes) - len(self._superseded) > 1

    def heavy(self, drop: float) -> list[int]:
        """Return the modes whose log mass is within `drop` of the best, the heaviest first."""
        live = [k for k in range(len(self.modes)) if k not in self._superseded]
        # A component that collapses onto one observation makes a spike that no sampler visits.
        live = [k for k in live if not self._is_spike(self.modes[k])] or live
        live.sort(key=lambda k: -self.modes[k].log_mass)
        return [k for k in live if self.modes[k].log_mass >= self.modes[live[0]].log_mass - drop]

    def log_mass(self) -> float:
        """Return Laplace's estimate of the mass found so far."""
        return float(log_sum(self._log_masses(self.heavy(_NEGLIGIBLE_LOG_MASS))))

    def disagreement(self) -> float:
        """Return by how much the log mass would fall without what only one search has reached."""
        if len(live := self.heavy(np.inf)) == 1:
            return 0.0
        counts = np.zeros(len(self.modes))
        for first, repeats in zip(*np.unique(self._firsts, return_counts=True)):
            counts[list(self._reach(first))] += repeats
        masses = self._log_masses(live)
        confirmed = masses[counts[live] > 1] if (counts[live] > 1).any() else masses[1:]
        return float(log_sum(masses) - log_sum(confirmed))

    def novelty(self) -> float:
        """Return the share of the searches whose first peak no other one has found."""
        return float(np.count_nonzero(np.bincount(self._firsts) == 1) / len(self._firsts))

    def _is_spike(self, mode: Mode) -> bool:
        """Whether a scale has collapsed, and taken the room of other coordinates with it."""
        if mode.regular or (mode.point - self._target.start).min() > -RUNAWAY:
            return False
        widths = self._margins.widths[~self._target.discrete]
        return bool((mode.sds < _SINGULAR_WIDTH * widths).any())

    def _log_masses(self, numbers: list[int]) -> Array:
        return np.array([self.modes[k].log_mass for k in numbers])

    def _reach(self, first: int) -> set[int]:
        found, fresh = set[int](), {first}
        while fresh:
            found |= fresh
            fresh = set().union(*(self._links[k] for k in fresh)) - found
        return found

    def _ascents(self, seconds: float) -> int:
        """Return the number of ascents that take about this long."""
        size = len(self._margins.centre)
        evaluations = (2 * size + 4) * (6 + 1.5 * size)
        fewest, most = (2, 12) if self._target.prior.only_scales else (6, 48)
        return self._target.affordable(seconds / evaluations, fewest, most)

    def _explore_heavy(self, seconds: float) -> None:
        """Explore from each mode with mass, and from those that this uncovers."""
        for _ in range(2 * MOST_MODES):
            heavy = self.heavy(_EXPLORED_LOG_MASS)[:MOST_MODES]
            if not (fresh := [k for k in heavy if k not in self._explored]):
                break
            # The later of many modes are mostly images of the earlier ones.
            self._explore(fresh[0], seconds / (1 + heavy.index(fresh[0])))

    def _explore(self, number: int, seconds: float) -> list[int]:
        """Climb from what is in sight of a mode, and return where that leads."""
        target, mode, rng = self._target, self.modes[number], self._rng
        self._explored.add(number)
        peaks, rough = scan(target, self._margins, mode, seconds / 4, seconds / 2, rng)
        self._rough |= rough
        sources = [peaks, _other_values(target, mode)]
        if self.is_rough() or not target.prior.only_scales:
            others = np.array([self.modes[k].point for k in self.heavy(_EXPLORED_LOG_MASS)])
            sources.append(images(target, mode.point, mode.sds, others, seconds / 4, rng))
        most, ends, starts = self._ascents(seconds / 4) // 2 + 1, [], []
        for points in sources:
            points = points[: 4 * MOST_MODES]
            heights = target.height(points)
            known = reached(self.modes, points, heights, target.discrete)
            ends += known[known >= 0].tolist()
            # What is as high as the mode itself is surely worth an ascent.
            chosen = (np.cumsum(known < 0) <= most) | (heights > mode.log_density - 3)
            starts.append(points[(known < 0) & chosen][: max(most, 12)])
        ends += self._ascend(np.vstack(starts))
        self._links[number].update(ends)
        return ends

    def _ascend(self, starts: Array) -> list[int]:
        """Climb in the continuous and the discrete coordinates by turns, and return the ends."""
        if not len(starts):
            return []
        target, first = self._target, len(self.modes)
        ends = climb(target, starts, self.modes)
        for _ in range(_MOST_SWEEPS * target.discrete.any()):
            moved = {}
            for number in range(first, first := len(self.modes)):
                mode = self.modes[number] = _best_integers(target, before := self.modes[number])
                if mode.log_density > before.log_density + 1e-6:
                    self.modes[number], moved[number] = before, mode.point
            if not moved:
                break
            self._superseded.update(moved)
            for number, end in zip(moved, climb(target, np.array([*moved.values()]), self.modes)):
                self._links[number].update([end] if end >= 0 else [])
        else:
            self._superseded.update(range(first, len(self.modes)) if target.discrete.any() else ())
        self._merge()
        if self.modes:
            ceiling = max(self.modes[k].ceiling for k in self.heavy(_NEGLIGIBLE_LOG_MASS))
            self._target = self._counted.verified_above(ceiling + _NEGLIGIBLE_LOG_MASS)
        return [self._last(end) for end in ends if end >= 0]

    def _last(self, number: int) -> int:
        """Return the mode that has taken this one's place."""
        for _ in range(len(self.modes)):
            if number not in self._superseded or not self._links[number]:
                break
            number = max(self._links[number], key=lambda k: self.modes[k].log_density)
        return number

    def _merge(self) -> None:
        """Supersede each mode with mass that lies on the flank of a higher one, or on its ridge."""
        if len(self.modes) < 2:
            return
        numbers = sorted(self.heavy(_NEGLIGIBLE_LOG_MASS), key=lambda k: -self.modes[k].log_density)
        kept = numbers[:1]
        for number in numbers[1 : 8 * MOST_MODES]:
            mode, higher = self.modes[number], [self.modes[k] for k in kept]
            height = np.array([mode.log_density])
            [own] = reached(higher, mode.point[None], height, self._target.discrete)
            owner = kept[own] if own >= 0 else self._ridge_of(number, kept)
            if owner is None:
                kept.append(number)
            else:
                self._superseded.add(number)
                self._links[number].add(owner)

    def _ridge_of(self, number: int, higher: list[int]) -> int | None:
        """Return a higher mode from which no valley parts this one, if it may be a false peak.

        Ascents stall anywhere on a cusp, and on a ridge that runs across a wide range of integers.
        """
        mode, discrete = self.modes[number], self._target.discrete
        smooth = np.array([found.is_smooth() for found in mode.profiles], bool)
        if mode.regular and not smooth.any():
            return None
        same = [
            k
            for k in higher
            if not (self.modes[k].point - mode.point)[discrete][~smooth].any()
            and (number, k) not in self._parted
        ]
        self._parted.update((number, k) for k in same)
        others = np.reshape([self.modes[k].point for k in same], (-1, len(discrete)))
        joined = np.flatnonzero(self._target.valley_depths(mode.point, others) < _LEAST_VALLEY)
        return same[joined[0]] if len(joined) else None


def _best_integers(target: Target, mode: Mode) -> Mode:
    """Move each discrete coordinate in turn to the top of its profile."""
    point, height, profiles = mode.point.copy(), mode.log_density, []
    for axis in np.flatnonzero(target.discrete).tolist():
        profiles.append(found := profile(target, point, axis))
        best = found.log_density.argmax()
        if found.log_density[best] > height + 1e-6:
            point[axis], height = found.positions[best], float(found.log_density[best])
    return replace(mode, point=point, log_density=height, profiles=tuple(profiles))


def _other_values(target: Target, mode: Mode) -> Array:
    """Return the mode with each indicator at its other values, which the rest may yet follow."""
    starts = [np.empty((0, len(mode.point)))]
    for axis, found in zip(np.flatnonzero(target.discrete).tolist(), mode.profiles):
        values = found.positions[found.log_density > -np.inf]
        if len(values) <= 8:
            starts.append(along(mode.point, axis, values[values != mode.point[axis]]))
    return np.vstack(starts)
