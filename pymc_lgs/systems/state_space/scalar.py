"""A run of steps of a single state, which needs no rotations.

With one state and positive noise, every variance is a sum or a ratio of positive terms.
"""

from typing import Any

import numpy as np

from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.jit import Kernel
from pymc_lgs.systems.state_space import taped
from pymc_lgs.systems.state_space.kernels import TINY
from pymc_lgs.systems.state_space.parameters import KalmanState
from pymc_lgs.systems.state_space.taped import Cursor, Keep, Motion, Sensing


def is_scalar(start: KalmanState, sensing: Sensing) -> bool:
    """Whether `Scalar` can take the steps once the state is no longer diffuse."""
    return len(start.mean) == 1 and sensing.noise.min(initial=1.0) > TINY


class Scalar:
    """Steps with the parameters and attributes of `Taped`, each of which begins with a move."""

    degenerate = -1

    def __init__(
        self,
        start: KalmanState,
        sensing: Sensing,
        motion: Motion,
        means: Array,
        keep: Keep,
        work: int,
    ) -> None:
        self._means, self._work, self.releases = means, work // 8, len(sensing.y)
        taped.require_room(4 * len(means), self.releases, 1)
        self.roots, self.diffuse_roots = np.empty((len(means), 1, 1)), start.diffuse[None][:0]
        self._links = np.empty((len(means) if keep == "tape" else 0, 3))
        history = means, self.roots, self._links
        arguments = start.mean[0], start.root[0, 0], tuple(sensing), tuple(motion), history
        self.log_density = taped.run(_run_forwards, self._work, *arguments)
        self.end = start._replace(mean=means[-1].copy(), root=self.roots[-1].copy())

    def backwards(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Fill `results` as `run_smoother` does, and move `cursor` to the step before."""
        history, work = (self._means, self.roots, self._links), self._work * cursor.used // 2
        taped.run(_run_backwards, work, history, cursor.w[0], cursor.noise, results)
        cursor.noise = cursor.noise[self.releases :]
        cursor.used = max(cursor.used, 2)


@Kernel
def _run_forwards(mean: float, root: float, sensing: Any, motion: Any, history: Any) -> float:
    """Filter, and return the log likelihood.

    Each step's link gives the earlier ``w`` from a multiple of its own, a shift, and fresh noise.
    """
    (y, observation, noise_sd), (_, transition, drift, shocks) = sensing, motion
    means, roots, links = history
    variance, total, product = root * root, 0.0, 1.0
    for t in range(len(y)):
        decay, spread, shift = transition[min(t, len(transition) - 1), 0, 0], 0.0, 0.0
        for shock in range(shocks.shape[2]):
            spread += shocks[min(t, len(shocks) - 1), 0, shock] ** 2
        mean = decay * mean + drift[min(t, len(drift) - 1), 0]
        variance = predicted = decay * decay * variance + spread
        for series in range(y.shape[1]):
            if np.isnan(y[t, series]):
                continue
            weight = observation[min(t, len(observation) - 1), series, 0]
            noise = noise_sd[min(t, len(noise_sd) - 1), series] ** 2
            surprise, expected = y[t, series] - weight * mean, weight * weight * variance + noise
            share = variance / expected
            mean, shift = mean + share * weight * surprise, shift + share * weight * surprise
            variance = share * noise
            total += surprise * (surprise / expected) + 2 * LOG_ROOT_2PI
            # A logarithm for every step would take most of the time.
            if not TINY < product * expected < 1 / TINY:
                total, product = total + np.log(product), 1.0
            product *= expected
        reach, root = decay * root, np.sqrt(variance)
        means[min(t, len(means) - 1), 0], roots[min(t, len(roots) - 1), 0, 0] = mean, root
        if len(links) and predicted < TINY**2:
            links[t, 0], links[t, 1], links[t, 2] = 0.0, 0.0, 1.0
        elif len(links):
            reach /= predicted
            links[t, 0], links[t, 1], links[t, 2] = reach * root, reach * shift, spread / predicted
    return -(total + np.log(product)) / 2


@Kernel
def _run_backwards(history: Any, w: Array, noise: Array, results: Any) -> None:
    """Follow the links back from `w`, which holds a mean and then deviations."""
    (means, roots, links), (smoothed, variances, deviations) = history, results
    mean, variance = w[0], 0.0
    for k in range(1, len(w)):
        variance += w[k] ** 2
    for t in range(len(means) - 1, -1, -1):
        root, multiple = roots[t, 0, 0], links[t, 0]
        smoothed[t, 0], variances[t, 0] = means[t, 0] + root * mean, root * root * variance
        if len(noise):
            sd = np.sqrt(links[t, 2])
            for k in range(len(w) - 1):
                deviations[t, 0, k] = root * w[k + 1]
                w[k + 1] = multiple * w[k + 1] + sd * noise[len(means) - 1 - t, k]
        elif len(deviations):
            deviations[t, 0, 0] = root * np.sqrt(variance)
        mean, variance = multiple * mean + links[t, 1], multiple * multiple * variance + links[t, 2]
    for k in range(1, 0 if len(noise) else len(w)):
        w[k] = np.sqrt(variance) if k == 1 else 0.0
    w[0] = mean
