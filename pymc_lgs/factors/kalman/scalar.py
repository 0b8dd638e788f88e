"""A run of steps of a single state, which needs no rotations.

With one state and positive noise, every variance is a sum or a ratio of positive terms.

That makes "series: exponential kernel, 1e6 uneven points" 5.3 times as fast.
"""

from typing import Any

import numpy as np

from pymc_lgs.factors.kalman.kernels import TINY
from pymc_lgs.factors.kalman.steps import (
    Cursor,
    KalmanState,
    Measurements,
    Steps,
    require_room,
    run_kernel,
)
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.jit import Kernel


def is_scalar(start: KalmanState, observed: Measurements) -> bool:
    """Whether `Scalar` can take the steps once the state is no longer diffuse."""
    return len(start.mean) == 1 and observed.noise.min(initial=1.0) > TINY


class Scalar:
    """A run with the attributes of `Taped`, each of whose steps begins with a move."""

    degenerate = -1

    def __init__(self, start: KalmanState, run: Steps) -> None:
        observed, moving, means, keep, work = run
        self._means, self._work, self.noise_size = means, work // 8, len(observed.y)
        require_room(4 * len(means), self.noise_size, 1)
        self.roots, self.diffuse_roots = np.empty((len(means), 1, 1)), start.diffuse[None][:0]
        self._links = np.empty((len(means) if keep == "tape" else 0, 3))
        history = means, self.roots, self._links
        arguments = start.mean[0], start.root[0, 0], tuple(observed), tuple(moving), history
        self.log_density = run_kernel(_scalar_forwards, self._work, *arguments)
        self.end = start._replace(mean=means[-1].copy(), root=self.roots[-1].copy())

    def backwards(self, cursor: Cursor, results: tuple[Array, ...]) -> None:
        """Fill `results` as `run_smoother` does, and move `cursor` to the step before."""
        history, work = (self._means, self.roots, self._links), self._work * cursor.used // 2
        run_kernel(_scalar_backwards, work, history, cursor.w[0], cursor.noise, results)
        cursor.noise = cursor.noise[self.noise_size :]
        cursor.used = max(cursor.used, 2)


@Kernel
def _scalar_forwards(mean: float, root: float, observed: Any, moving: Any, history: Any) -> float:
    """Filter, and return the log likelihood.

    Each step's link gives the earlier ``w`` from a multiple of its own, a shift, and fresh noise.
    """
    (y, observation, noise_sd), (_, transition, drift, shocks) = observed, moving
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
            innovation, expected = y[t, series] - weight * mean, weight * weight * variance + noise
            share = variance / expected
            mean, shift = mean + share * weight * innovation, shift + share * weight * innovation
            variance = share * noise
            total += innovation * (innovation / expected) + 2 * LOG_ROOT_2PI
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
def _scalar_backwards(history: Any, w: Array, noise: Array, results: Any) -> None:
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
