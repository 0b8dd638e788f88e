"""The search for every mode that carries mass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.newton import climb
from pymc_lgs.samplers.profiles import profile
from pymc_lgs.samplers.starts import first_starts, other_starts
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target

_NEGLIGIBLE_LOG_MASS = 15.0
_FIRST_CEILING = 1e9
_MOST_MODES = 16
_MOST_SWEEPS = 8


def find_mode(
    target: Target, rng: np.random.Generator, hints: Sequence[Array] = ()
) -> tuple[Mode, ...]:
    """Return the modes that carry mass, the heaviest first.

    Ascents begin at `hints` and the separate peaks of a wide scan, and then at any other peak on
    the axes through each mode and its mirror images. Beyond two dimensions the scan is sparse, so
    a mode can be missed, as it can by any local sampler.

    Raises
    ------
    SamplerFailed
        If no point has positive density, or there are too many modes.
    """
    wary = target.verified_above(_FIRST_CEILING)
    starts, heights = first_starts(wary, rng)
    if len(hints):
        starts, heights = (
            np.vstack([starts, hints]),
            np.append(heights, wary.height(np.array(hints))),
        )
    modes = _ascend(wary, starts[heights > -np.inf], heights[heights > -np.inf], known=[])
    explored: set[bytes] = set()
    for _ in range(_MOST_SWEEPS):
        fresh = [mode for mode in modes if mode.point.tobytes() not in explored]
        if not fresh:
            break
        explored.update(mode.point.tobytes() for mode in fresh)
        wary = target.verified_above(max(mode.ceiling for mode in modes))
        starts = np.vstack([other_starts(wary, mode) for mode in fresh])
        modes = _ascend(wary, starts, wary.height(starts), known=modes)
        if len(modes) > _MOST_MODES and not target.discrete.any():
            raise SamplerFailed(f"the density has more than {_MOST_MODES} modes")
        modes = modes[:_MOST_MODES]
    return tuple(modes)


def _ascend(target: Target, starts: Array, heights: Array, known: list[Mode]) -> list[Mode]:
    """Climb in the continuous and the discrete coordinates by turns, and keep what has mass."""
    profiled = {mode.point.tobytes(): mode for mode in known}
    modes = known
    for _ in range(_MOST_SWEEPS):
        if not len(starts):
            break
        modes, moved = [], []
        for mode in climb(target, starts, heights, known):
            if mode.point.tobytes() not in profiled:
                profiled[mode.point.tobytes()] = _best_integers(target, mode)
            modes.append(profiled[mode.point.tobytes()])
            moved.append(modes[-1].log_density > mode.log_density + 1e-6)
        known = [mode for mode, again in zip(modes, moved) if not again]
        starts = np.array([mode.point for mode in modes])[moved]
        heights = np.array([mode.log_density for mode in modes])[moved]
    modes = sorted(modes, key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass >= modes[0].log_mass - _NEGLIGIBLE_LOG_MASS]


def _best_integers(target: Target, mode: Mode) -> Mode:
    """Move each discrete coordinate in turn to the top of its profile."""
    point, height, profiles = mode.point.copy(), mode.log_density, []
    for axis in np.flatnonzero(target.discrete).tolist():
        profiles.append(found := profile(target, point, axis))
        best = found.log_density.argmax()
        point[axis], height = found.positions[best], float(found.log_density[best])
    return replace(mode, point=point, log_density=height, profiles=tuple(profiles))
