"""The way from a starting point to the bulk of a density, by its gradient."""

from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.metric import Metric
from pymc_lgs.samplers.walkers import Gradient, Walkers

_LEVEL_ITERATIONS = 4
_STEPS = 3
_LEAST_JITTER = 1e-6  # the metric is learnt from the differences between walkers


class Arrival(NamedTuple):
    """The walkers' states after each iteration, and a rough tuning at the end."""

    states: list[Walkers]
    metric: Metric
    step_size: float

    @property
    def history(self) -> Walkers:
        """The states once the walkers had stopped climbing."""
        return Walkers.stacked(self.states[-_LEVEL_ITERATIONS:])


@np.errstate(all="ignore")
def approach(
    gradient: Gradient,
    starts: Array,
    rng: np.random.Generator,
    jitter: float = 1.0,
    iterations: int = 200,
) -> Arrival:
    """Move a walker from around each row of `starts` until nearly all have stopped climbing.

    `jitter` is how far around, and `iterations` is the most to make.

    Raises
    ------
    SamplerFailed
        If there is no density around the starts.
    """
    count, size = starts.shape
    jitter = max(jitter, _LEAST_JITTER)
    walkers = Walkers.around(gradient, starts, rng.uniform(-jitter, jitter, starts.shape))
    metric = Metric.diagonal(np.ones(size))
    # Far from the bulk the curvature differs from place to place, so each has its own step size.
    sizes, states, heights = np.full(count, 0.7 * size**-0.25), [], []
    for iteration in range(iterations):
        metric = metric.rescaled(walkers.points, walkers.gradients)
        states.append(walkers := walkers.moved(gradient, metric, sizes, _STEPS, rng))
        rate = walkers.acceptance_rate
        sizes = np.minimum(sizes * np.where(rate > 0.01, 2 ** (1.5 * rate - 1), 0.3), 1.0)
        heights.append(np.quantile(walkers.log_density, 0.15))
        if iteration >= 2 * _LEVEL_ITERATIONS:
            gain = heights[-1] - heights[-1 - _LEVEL_ITERATIONS]
            if gain < 0.5 * np.sqrt(size) and np.median(rate) > 0.01:
                break
    return Arrival(states, metric, float(np.median(sizes)))
