"""Independent searches from the prior, repeated until new ones stop finding mass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_lgs.errors import Funnel
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes import scans, starts
from pymc_lgs.samplers.modes.ascent import climb, reached
from pymc_lgs.samplers.modes.propriety import RUNAWAY, require_proper
from pymc_lgs.samplers.target import Mode, Target, log_sum

MOST_MODES = 32

_EXPLORED_LOG_MASS = 7.0
_NEW_MASS = 0.01
_FIRST_CEILING = 1e9
_MOST_SWEEPS = 8
_FIRST_BATCH, _FEWEST_IN_A_ROUND = 5, 12
_TEMPERING_ERROR = 4.0  # by Markov's inequality, exceeded in under 2% of runs at the very worst
_MOST_ROUNDS = 20
_SHARE_FOR_SCALES = 0.3

_NEGLIGIBLE_LOG_MASS = 12.0
_SINGULAR_WIDTH = 1e-4  # of the prior's
_LEAST_VALLEY = 0.7
_MOST_MERGED = 256


@dataclass(frozen=True)
class Modes:
    """What the searches found."""

    modes: tuple[Mode, ...]
    """Those that carry mass, the heaviest first."""
    disagreement: float = 0.0
    """The log mass that rests on a single search. Unless small, more searches might find more."""
    tempered: float = -np.inf
    """The log integral that tempering from the prior estimated, if it ran."""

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

    `seconds` is the predicted time of the work that the modes are for, which sets the effort.
    `hints` are more points to climb from. Raises `SamplerFailed` if no point has positive density;
    `Improper` and `Funnel` are kinds of it.
    """
    usual = max(seconds, costs.SEARCH_ROUND)
    search = _Search(target, rng)
    search.first(_SHARE_FOR_SCALES * seconds if target.prior.only_scales else usual, hints)
    found, tempered = search.found, -np.inf
    if search.is_rough():
        budget, fruitless = search.spent + max(costs.SEARCH_BUDGET, 10 * seconds), 0
        for number in range(_MOST_ROUNDS):
            known = found.log_mass()
            if number == 1:
                tempered = search.temper(3 * usual)
            search.again(2 * usual)
            found_more = found.log_mass() - known > _NEW_MASS
            fruitless = 0 if found_more or found.disagreement() > _NEW_MASS else fruitless + 1
            # The more searches end where no other has, the more peaks are still unseen.
            enough = number > 0 and fruitless >= 2 + 2 * found.novelty()
            if enough or search.spent > budget or len(found.heavy(3.0)) > 4 * MOST_MODES:
                break
        search.require_proper()
    modes = tuple(found.modes[k] for k in found.heavy())
    return Modes(modes, found.disagreement(), tempered)


class _Search:
    """The steps of the searches, with what they have `found` and the predicted time `spent`."""

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        def counted(points: Array) -> Array:
            self.spent += costs.BATCH + len(points) * target.cost
            return target.log_density(points)

        self._counted, self._rng, self.spent = replace(target, log_density=counted), rng, 0.0
        self._target = self._counted.verified_above(_FIRST_CEILING)
        self._margins = starts.PriorMargins(target)
        self.found = _Catalogue(self._counted, self._margins.widths)
        self._explored: set[int] = set()
        self._rough = False

    def first(self, seconds: float, hints: Sequence[Array]) -> None:
        """Make the first searches, from the centre and the `hints` too."""
        target, count = self._target, self._ascents(seconds / 2)
        drawn = starts.from_prior(target, self._margins, count, self._rng)
        points = np.vstack([target.start, *hints, drawn])
        if not target.prior.only_scales:
            points = np.vstack([points, starts.distant(target)])
        # Where points are costly, it pays to know one mode, at which the other ascents can stop.
        ends = [1] * (target.cost > costs.COSTLY_POINT)
        ends += [_FIRST_BATCH] * (not target.prior.only_scales)
        for batch in np.split(points, ends):
            self.found.firsts += self._ascend(batch)
            if len(self.found.firsts) >= _FIRST_BATCH and self.found.has_only_spikes():
                break
        if not self.found.modes:
            self.found.firsts += self._ascend(starts.inside_support(target, self._rng)[None])
        self.require_proper()
        if self.found.has_only_spikes():
            raise Funnel
        self._explore_heavy(seconds)

    def again(self, seconds: float) -> None:
        """Make more searches, and follow the best of those that found something new."""
        count = max(self._ascents(seconds / 2), _FEWEST_IN_A_ROUND)
        ends = self._ascend(starts.from_prior(self._target, self._margins, count, self._rng))
        modes = self.found.modes
        self.found.firsts += ends
        for _ in range(3):
            if not (fresh := set(ends) - self._explored - self.found.superseded):
                break
            best = max(fresh, key=lambda k: modes[k].log_mass)
            height = modes[best].log_density
            ends = [k for k in self._explore(best, seconds) if modes[k].log_density > height]
        self._explore_heavy(seconds)

    def temper(self, seconds: float) -> float:
        """Climb from where tempering ends, if that is affordable, and return its log integral."""
        count = self._target.affordable(seconds / starts.MOVES / starts.USUAL_STAGES, 0, 400)
        if count < 40:
            return -np.inf
        points, log_integral = starts.temper(self._target, self._margins, count, self._rng)
        spread = points[:: -(-count // self._ascents(seconds / 4))]
        self.found.firsts += set(self._ascend(spread))
        return log_integral

    def require_proper(self) -> None:
        """Raise `Improper` if the density does not fall off from the heaviest mode."""
        heaviest = self.found.modes[self.found.heavy()[0]]
        require_proper(self._counted, heaviest, self._margins.improper)

    def is_rough(self) -> bool:
        """Whether there has been any sign of a second peak."""
        return self._rough or len(self.found.heavy(np.inf)) > 1

    def _ascents(self, seconds: float) -> int:
        """Return the number of ascents that take about this long."""
        size = len(self._margins.centre)
        evaluations = (2 * size + 4) * (6 + 1.5 * size)
        fewest, most = (2, 12) if self._target.prior.only_scales else (6, 48)
        return self._target.affordable(seconds / evaluations, fewest, most)

    def _explore_heavy(self, seconds: float) -> None:
        """Explore from each mode with mass, and from those that this uncovers."""
        for _ in range(2 * MOST_MODES):
            heavy = self.found.heavy(_EXPLORED_LOG_MASS)[:MOST_MODES]
            if not (fresh := [k for k in heavy if k not in self._explored]):
                break
            # The later of many modes are mostly images of the earlier ones.
            self._explore(fresh[0], seconds / (1 + heavy.index(fresh[0])))

    def _explore(self, number: int, seconds: float) -> list[int]:
        """Climb from what is in sight of a mode, and return where that leads."""
        target, mode, rng = self._target, self.found.modes[number], self._rng
        self._explored.add(number)
        peaks, rough = scans.scan(target, self._margins, mode, seconds / 4, seconds / 2, rng)
        self._rough |= rough
        sources = [peaks, scans.other_values(target, mode)]
        if self.is_rough() or not target.prior.only_scales:
            heavy = self.found.heavy(_EXPLORED_LOG_MASS)
            others = np.array([self.found.modes[k].point for k in heavy])
            sources.append(scans.images(target, mode.point, mode.sds, others, seconds / 4, rng))
        most, ends, new = self._ascents(seconds / 4) // 2 + 1, [], []
        for points in sources:
            points = points[: 4 * MOST_MODES]
            heights = target.height(points)
            known = reached(self.found.modes, points, heights, target.discrete)
            ends += known[known >= 0].tolist()
            # What is as high as the mode itself is surely worth an ascent.
            chosen = (np.cumsum(known < 0) <= most) | (heights > mode.log_density - 3)
            new.append(points[(known < 0) & chosen][: max(most, 12)])
        ends += self._ascend(np.vstack(new))
        self.found.links[number].update(ends)
        return ends

    def _ascend(self, points: Array) -> list[int]:
        """Climb in the continuous and the discrete coordinates by turns, and return the ends."""
        if not len(points):
            return []
        found, first = self.found, len(self.found.modes)
        ends = climb(self._target, points, found.modes)
        if self._target.discrete.any():
            self._alternate(first)
        found.merge()
        if found.modes:
            ceiling = max(found.modes[k].ceiling for k in found.heavy())
            self._target = self._counted.verified_above(ceiling + _NEGLIGIBLE_LOG_MASS)
        return [found.successor(end) for end in ends if end >= 0]

    def _alternate(self, first: int) -> None:
        """From the modes numbered `first` and up, move the integers and climb again, by turns."""
        found, target = self.found, self._target
        for _ in range(_MOST_SWEEPS):
            moved = {}
            for number in range(first, len(found.modes)):
                mode = scans.best_integers(target, found.modes[number])
                if mode.log_density > found.modes[number].log_density + 1e-6:
                    moved[number] = mode.point
                else:
                    found.modes[number] = mode
            if not moved:
                return
            first = len(found.modes)
            found.superseded.update(moved)
            for number, end in zip(moved, climb(target, np.array([*moved.values()]), found.modes)):
                found.links[number].update([end] if end >= 0 else [])
        found.superseded.update(range(first, len(found.modes)))


class _Catalogue:
    """Every local maximum so far, which leads to which, and where each search began.

    Modes are known by their positions in `modes`. `widths` are the prior's, in each coordinate.
    """

    def __init__(self, target: Target, widths: Array) -> None:
        self._target, self._widths = target, widths[~target.discrete]
        self.modes: list[Mode] = []
        self.firsts: list[int] = []  # where the first ascent of each independent search ended
        self.links: dict[int, set[int]] = defaultdict(set)  # the modes reached from each
        self.superseded: set[int] = set()  # those that have turned out to be part of another
        self._parted: set[tuple[int, int]] = set()

    def heavy(self, drop: float = _NEGLIGIBLE_LOG_MASS) -> list[int]:
        """Return the modes whose log mass is within `drop` of the best, the heaviest first."""
        live = [k for k in range(len(self.modes)) if k not in self.superseded]
        # A component that collapses onto one observation makes a spike that no sampler visits.
        live = [k for k in live if not self._is_spike(self.modes[k])] or live
        live.sort(key=lambda k: -self.modes[k].log_mass)
        return [k for k in live if self.modes[k].log_mass >= self.modes[live[0]].log_mass - drop]

    def has_only_spikes(self) -> bool:
        """Whether every ascent has ended in the neck of a funnel."""
        return all(map(self._is_spike, self.modes))

    def log_mass(self) -> float:
        """Return Laplace's estimate of the mass found so far."""
        return float(log_sum(self._log_masses(self.heavy())))

    def disagreement(self) -> float:
        """Return by how much the log mass would fall without what only one search has reached."""
        if len(live := self.heavy(np.inf)) == 1:
            return 0.0
        counts = np.zeros(len(self.modes))
        for first, repeats in zip(*np.unique(self.firsts, return_counts=True)):
            counts[list(self._reach(first))] += repeats
        masses = self._log_masses(live)
        confirmed = masses[counts[live] > 1] if (counts[live] > 1).any() else masses[1:]
        return float(log_sum(masses) - log_sum(confirmed))

    def novelty(self) -> float:
        """Return the share of the searches whose first peak no other one has found."""
        return float(np.count_nonzero(np.bincount(self.firsts) == 1) / len(self.firsts))

    def successor(self, number: int) -> int:
        """Return the mode that has taken this one's place, or else this one."""
        for _ in range(len(self.modes)):
            if number not in self.superseded or not self.links[number]:
                break
            number = max(self.links[number], key=lambda k: self.modes[k].log_density)
        return number

    def merge(self) -> None:
        """Supersede each mode with mass that lies on the flank of a higher one, or on its ridge."""
        numbers = sorted(self.heavy(), key=lambda k: -self.modes[k].log_density)
        kept = numbers[:1]
        for number in numbers[1:_MOST_MERGED]:
            mode, higher = self.modes[number], [self.modes[k] for k in kept]
            height = np.array([mode.log_density])
            [own] = reached(higher, mode.point[None], height, self._target.discrete)
            owner = kept[own] if own >= 0 else self._ridge_of(number, kept)
            if owner is None:
                kept.append(number)
            else:
                self.superseded.add(number)
                self.links[number].add(owner)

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

    def _is_spike(self, mode: Mode) -> bool:
        """Whether a scale has collapsed, and taken the room of other coordinates with it."""
        if mode.regular or (mode.point - self._target.start).min() > -RUNAWAY:
            return False
        return bool((mode.sds < _SINGULAR_WIDTH * self._widths).any())

    def _log_masses(self, numbers: list[int]) -> Array:
        return np.array([self.modes[k].log_mass for k in numbers])

    def _reach(self, first: int) -> set[int]:
        found, fresh = set[int](), {first}
        while fresh:
            found |= fresh
            fresh = set().union(*(self.links[k] for k in fresh)) - found
        return found
