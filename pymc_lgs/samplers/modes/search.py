"""Independent searches from the prior, repeated until new ones stop finding mass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_lgs.errors import Funnel
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes.ascent import climb, reached
from pymc_lgs.samplers.modes.catalogue import NEGLIGIBLE_LOG_MASS, Catalogue
from pymc_lgs.samplers.modes.propriety import require_proper
from pymc_lgs.samplers.modes.scans import images, profile, scan
from pymc_lgs.samplers.modes.starts import (
    MOVES,
    USUAL_STAGES,
    PriorMargins,
    distant_start,
    inside_support,
    prior_starts,
    temper,
)
from pymc_lgs.samplers.target import Mode, Target, along

MOST_MODES = 32

_EXPLORED_LOG_MASS = 7.0
_NEW_MASS = 0.01
_FIRST_CEILING = 1e9
_MOST_SWEEPS = 8
_FIRST_WAVE, _FEWEST_IN_A_ROUND = 5, 12
_TEMPERING_ERROR = 4.0  # by Markov's inequality, exceeded in under 2% of runs at the very worst
_MOST_ROUNDS = 20
_SHARE_FOR_SCALES = 0.3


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
    usual = max(seconds, costs.SEARCH_ROUND)
    search = _Search(target, rng)
    search.first(_SHARE_FOR_SCALES * seconds if target.prior.only_scales else usual, hints)
    found, tempered = search.found, -np.inf
    if search.is_rough():
        budget, quiet = search.spent + max(costs.SEARCH_BUDGET, 10 * seconds), 0
        for number in range(_MOST_ROUNDS):
            known = found.log_mass()
            if number == 1:
                tempered = search.temper(3 * usual)
            search.again(2 * usual)
            found_more = found.log_mass() - known > _NEW_MASS
            quiet = 0 if found_more or found.disagreement() > _NEW_MASS else quiet + 1
            # The more searches end where no other has, the more peaks are still unseen.
            enough = number > 0 and quiet >= 2 + 2 * found.novelty()
            if enough or search.spent > budget or len(found.heavy(3.0)) > 4 * MOST_MODES:
                break
        search.require_proper()
    modes = tuple(found.modes[k] for k in found.heavy())
    return Modes(modes, found.disagreement(), tempered)


class _Search:
    """The steps of the searches.

    Attributes
    ----------
    found : Catalogue
        What they have found.
    spent : float
        The predicted time of all evaluations.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        def counted(points: Array) -> Array:
            self.spent += costs.BATCH + len(points) * target.cost
            return target.log_density(points)

        self._counted, self._rng, self.spent = replace(target, log_density=counted), rng, 0.0
        self._target = self._counted.verified_above(_FIRST_CEILING)
        self._margins = PriorMargins(target)
        self.found = Catalogue(self._counted, self._margins.widths)
        self._explored: set[int] = set()
        self._rough = False

    def first(self, seconds: float, hints: Sequence[Array]) -> None:
        """Make the first searches, from the centre and the `hints` too."""
        target, count = self._target, self._ascents(seconds / 2)
        starts = [target.start[None], *hints, prior_starts(target, self._margins, count, self._rng)]
        if not target.prior.only_scales:
            starts.append(distant_start(target))
        points = np.vstack(starts)
        # Where points are costly, it pays to know one mode, at which the other ascents can stop.
        ends = [1] * (target.cost > costs.COSTLY_POINT)
        ends += [_FIRST_WAVE] * (not target.prior.only_scales)
        for wave in np.split(points, ends):
            self.found.firsts += self._ascend(wave)
            if len(self.found.firsts) >= _FIRST_WAVE and self.found.has_only_spikes():
                break
        if not self.found.modes:
            self.found.firsts += self._ascend(inside_support(target, self._rng)[None])
        self.require_proper()
        if self.found.has_only_spikes():
            raise Funnel
        self._explore_heavy(seconds)

    def again(self, seconds: float) -> None:
        """Make more searches, and follow the best of those that found something new."""
        count = max(self._ascents(seconds / 2), _FEWEST_IN_A_ROUND)
        ends = self._ascend(prior_starts(self._target, self._margins, count, self._rng))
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
        count = self._target.affordable(seconds / MOVES / USUAL_STAGES, 0, 400)
        if count < 40:
            return -np.inf
        points, log_integral = temper(self._target, self._margins, count, self._rng)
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
        peaks, rough = scan(target, self._margins, mode, seconds / 4, seconds / 2, rng)
        self._rough |= rough
        sources = [peaks, _other_values(target, mode)]
        if self.is_rough() or not target.prior.only_scales:
            heavy = self.found.heavy(_EXPLORED_LOG_MASS)
            others = np.array([self.found.modes[k].point for k in heavy])
            sources.append(images(target, mode.point, mode.sds, others, seconds / 4, rng))
        most, ends, starts = self._ascents(seconds / 4) // 2 + 1, [], []
        for points in sources:
            points = points[: 4 * MOST_MODES]
            heights = target.height(points)
            known = reached(self.found.modes, points, heights, target.discrete)
            ends += known[known >= 0].tolist()
            # What is as high as the mode itself is surely worth an ascent.
            chosen = (np.cumsum(known < 0) <= most) | (heights > mode.log_density - 3)
            starts.append(points[(known < 0) & chosen][: max(most, 12)])
        ends += self._ascend(np.vstack(starts))
        self.found.links[number].update(ends)
        return ends

    def _ascend(self, starts: Array) -> list[int]:
        """Climb in the continuous and the discrete coordinates by turns, and return the ends."""
        if not len(starts):
            return []
        found, first = self.found, len(self.found.modes)
        ends = climb(self._target, starts, found.modes)
        if self._target.discrete.any():
            self._alternate(first)
        found.merge()
        if found.modes:
            ceiling = max(found.modes[k].ceiling for k in found.heavy())
            self._target = self._counted.verified_above(ceiling + NEGLIGIBLE_LOG_MASS)
        return [found.successor(end) for end in ends if end >= 0]

    def _alternate(self, first: int) -> None:
        """From the modes numbered `first` and up, move the integers and climb again, by turns."""
        found, target = self.found, self._target
        for _ in range(_MOST_SWEEPS):
            moved = {}
            for number in range(first, len(found.modes)):
                mode = _best_integers(target, found.modes[number])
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
