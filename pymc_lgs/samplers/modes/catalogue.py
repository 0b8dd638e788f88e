"""The local maxima that searches have found, and how far the searches agree on them."""

from collections import defaultdict

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.modes.ascent import reached
from pymc_lgs.samplers.modes.propriety import RUNAWAY
from pymc_lgs.samplers.target import Mode, Target, log_sum

NEGLIGIBLE_LOG_MASS = 12.0

_SINGULAR_WIDTH = 1e-4  # of the prior's
_LEAST_VALLEY = 0.7
_MOST_MERGED = 256


class Catalogue:
    """Every local maximum so far, which leads to which, and where each search began.

    Parameters
    ----------
    target : Target
        The density.
    widths : ndarray
        The prior's, in each coordinate.

    Attributes
    ----------
    modes : list of Mode
        They are known by their positions in this list.
    firsts : list of int
        The mode at which the first ascent of each independent search ended.
    links : dict of int to set of int
        The modes that were reached from each.
    superseded : set of int
        Those that have turned out to be part of another.
    """

    def __init__(self, target: Target, widths: Array) -> None:
        self._target, self._widths = target, widths[~target.discrete]
        self.modes: list[Mode] = []
        self.firsts: list[int] = []
        self.links: dict[int, set[int]] = defaultdict(set)
        self.superseded: set[int] = set()
        self._parted: set[tuple[int, int]] = set()

    def heavy(self, drop: float = NEGLIGIBLE_LOG_MASS) -> list[int]:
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
