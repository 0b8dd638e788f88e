"""Hamiltonian Monte Carlo for targets with too many coordinates for independent proposals.

Tens of walkers share what they learn, so they are tuned in about sixty iterations.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.regions import Clusters, Regions
from pymc_lgs.samplers.hmc.walkers import Gradient, Walkers, Warmup
from pymc_lgs.samplers.target import NEGLIGIBLE_MASS, SUSPECTS

_FEWEST_WALKERS, _WALKERS_PER_MODE = 16, 10
_FIRST_JUMPS, _JUMPS = 12, 2  # after tuning, and before each trajectory
_EFFICIENT_BATCHES = 32, 64
_USUAL_TUNING, _USUAL_STEPS = 60, 4.5
_FIRST_WINDOW, _LAST_WINDOW = 12, 96
_MOST_STEPS = 48
_MOST_FAILURES = 500
_MOST_THINNING = 6
_SHORTEST_WALK = 40
_TURN = 1.8  # radians: a little over the quarter turn that makes a Gaussian forget its start


@dataclass(frozen=True)
class Run:
    """Chains, each of which is several walkers' draws end to end."""

    theta: Array
    """The draws, ``(chains, draws, d)``."""
    stats: dict[str, Array]
    """What PyMC records of each draw, by its names."""
    tuning_steps: int
    autocorrelation_times: Array
    """For each coordinate, the draws that count as one, from the spread of the walkers' means."""
    walkers: int
    length: int
    """The draws of each walker."""
    modes: int
    failed_points: Array
    """Some points among the draws at which the density was NaN, if that happened often."""


def walker_count(cost: float, draws: int, chains: int) -> int:
    """Return the multiple of `chains` that balances Python's overhead against tuning each one.

    `cost` is the seconds that one gradient takes within a batch.
    """
    balanced = np.sqrt(draws * chains * costs.BATCH / (_USUAL_TUNING * cost))
    best = np.clip(balanced, *_EFFICIENT_BATCHES)
    count = max(min(best, draws * chains / _SHORTEST_WALK), _FEWEST_WALKERS)
    return chains * int(np.ceil(count / chains))


def seconds(cost: float, draws: int, chains: int) -> float:
    """Predict the time that a density without special difficulties takes."""
    count = walker_count(cost, draws, chains)
    iterations = _USUAL_TUNING + max(draws * chains / count, _SHORTEST_WALK)
    return _USUAL_STEPS * iterations * (costs.BATCH + count * cost)


class Sampler:
    """Tunes walkers that have found the bulk of a density, and draws with them.

    `target_accept` is the least mean acceptance rate to tune for.
    """

    def __init__(
        self,
        gradient: Gradient,
        warmup: Warmup,
        clusters: Clusters,
        rng: np.random.Generator,
        target_accept: float,
    ) -> None:
        self._density, self._rng, self._target_accept = gradient, rng, target_accept
        self._failed: deque[Array] = deque(maxlen=_MOST_FAILURES)
        history, members = clusters.history, clusters.members
        self._regions = Regions.around(history, members, warmup.metric)
        count = len(warmup.states[-1].points)
        count *= -(-_WALKERS_PER_MODE * len(members) // count)
        # Each mode gets an equal share of the walkers, until it has been fitted.
        shares = np.array_split(np.arange(count), len(members))
        places = [m[np.arange(len(s)) * len(m) // len(s)] for m, s in zip(members, shares)]
        self._walkers = history.take(-1).take(np.concatenate(places))
        self._size, self._time, self._steps = warmup.step_size, _TURN, 1
        if len(members) > 1:
            self._size = 0.5 * history.points.shape[-1] ** -0.25
        self._iterations, self._jumping = len(warmup.states), False

    @np.errstate(all="ignore")
    def sample(self, draws: int, chains: int, progress: Callable[[float], None]) -> Run:
        """Tune, and then draw. The number of walkers must be a multiple of `chains`."""
        needed = -(-draws * chains // len(self._walkers.points))
        length = max(needed, _SHORTEST_WALK)
        thinning = self._tune(lambda done: progress(0.4 * done))
        # Walkers that keep to their modes then fill different chains, which R-hat can see.
        order = self._regions.labels(self._walkers.points).argsort(kind="stable")
        self._walkers = self._walkers.take(order)
        tuning_steps, states = self._iterations, []
        self._failed.clear()
        for k in range(length):
            diverging = np.any([self._step().diverging for _ in range(thinning)], axis=0)
            states.append(self._walkers._replace(diverging=diverging, gradients=np.empty(0)))
            progress(0.4 + 0.6 * (k + 1) / length)
        walks = Walkers.stacked(states)

        def chained(values: Array) -> Array:
            # A short run takes the last few draws of every walker, and not all of one.
            kept = values[-needed:].swapaxes(0, 1)
            return kept.reshape(chains, -1, *values.shape[2:])[:, :draws]

        stats = {
            "lp": chained(walks.log_density),
            "acceptance_rate": chained(walks.acceptance_rate),
            "diverging": chained(walks.diverging),
            "energy": chained(walks.energy),
            "step_size": np.full((chains, draws), self._size),
            "n_steps": np.full((chains, draws), self._steps * thinning),
        }
        compressed = _compressed(walks.points)
        times = length * compressed.mean(axis=0).var(axis=0) / compressed.var(axis=(0, 1))
        counts = len(order), length, len(self._regions)
        failed = self._failures_among(np.concatenate(walks.points))
        return Run(chained(walks.points), stats, tuning_steps, times, *counts, failed)

    def _gradient(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self._density(points)
        self._failed.extend(points[np.isnan(values)])
        return values, gradients

    def _failures_among(self, draws: Array) -> Array:
        """Return some of the failed points that lie by the draws, if there are many."""
        points = np.reshape(list(self._failed), (-1, draws.shape[1]))
        low, high, sds = draws.min(axis=0), draws.max(axis=0), draws.std(axis=0)
        near = points[((points > low - sds) & (points < high + sds)).all(axis=1)]
        return near[: SUSPECTS * (len(near) > NEGLIGIBLE_MASS * len(draws))]

    def _step(self) -> Walkers:
        regions, rng = self._regions, self._rng
        self._jump(_JUMPS * self._jumping)
        before, labels = self._walkers, regions.labels(self._walkers.points)
        # Varied lengths keep any coordinate from resonating, and small steps free a stuck walker.
        sizes = self._size * (1.2 - rng.exponential(0.2, len(labels)).clip(max=1.1))
        after = before.moved(self._gradient, regions.metric(labels), sizes, self._steps, rng)
        if self._jumping:
            # The way back from another region would be taken under another metric.
            crossed = regions.labels(after.points) != labels
            after = after.where(crossed, before.points, before.log_density, before.gradients)
        self._walkers, self._iterations = after, self._iterations + 1
        return after

    def _jump(self, times: int) -> None:
        for _ in range(times):
            self._walkers = self._regions.jump(self._walkers, self._gradient, self._rng)

    def _window(self, length: int) -> Walkers:
        """Adapt the step size over some iterations, and return their history."""
        states, sizes = [], []
        for k in range(length):
            # Each number of steps has its own best size, so the number settles first.
            if k <= length // 3:
                self._steps = int(np.clip(np.ceil(self._time / self._size - 0.3), 1, _MOST_STEPS))
            states.append(state := self._step())
            # A few hopeless trajectories, which the mean hides, mark a stiff tail.
            hopeless = np.mean(state.acceptance_rate < 0.01)
            miss = state.acceptance_rate.mean() - self._target_accept - 4 * hopeless
            self._size *= np.exp(1.5 * max(miss, -0.5) / np.sqrt(1 + k))
            if k >= length // 3:
                # Nearer to half a turn, a draw mirrors the last one and the tails mix slowly.
                self._size = min(self._size, 1.05 * self._time / self._steps)
            sizes.append(self._size)
        self._size = float(np.exp(np.log(sizes[length // 2 :]).mean()))
        return Walkers.stacked(states)

    def _tune(self, progress: Callable[[float], None]) -> int:
        """Refit over ever longer windows, until the walkers forget their start well within one.

        Returns the number of iterations to make for each draw.
        """
        length = _FIRST_WINDOW
        while True:
            history = self._window(length)
            self._refit(history.take(np.arange(length // 4, length)))
            progress(length / (length + 50))
            centres = self._regions.centres[self._regions.labels(history.points)]
            compressed = _compressed(history.points - centres)
            lags = length // 4 + np.arange(3)
            mixed = length > _FIRST_WINDOW and _autocorrelation(compressed, lags) < 0.3
            if mixed or length == _LAST_WINDOW:
                break
            length *= 2
        self._jumping = len(self._regions) > 1
        self._jump(_FIRST_JUMPS * self._jumping)
        self._window(length // 2)
        enough = (k for k in range(1, _MOST_THINNING) if _autocorrelation(compressed, [k]) < 0.5)
        return next(enough, _MOST_THINNING)

    def _refit(self, history: Walkers) -> None:
        """Refit the regions and the length of a trajectory."""
        regions = self._regions = self._regions.refit(history, self._rng)
        points = np.concatenate(history.points)
        labels = regions.labels(points)
        white = regions.metric(labels).whiten(points - regions.centres[labels])
        widest = [white[labels == k] @ metric.axes for k, metric in enumerate(regions.metrics)]
        deviations = [np.abs(part).mean(axis=0) for part in (white, *widest) if len(part)]
        self._time = _TURN * np.sqrt(np.pi / 2) * np.concatenate(deviations).max()
        self._restart_strays(history)

    def _restart_strays(self, history: Walkers) -> None:
        """Move the walkers in a local mode without mass to where others of their region are."""
        labels, masses = self._regions.labels(self._walkers.points), history.log_masses()
        places = np.arange(len(masses))
        for label in np.unique(labels):
            own = np.flatnonzero(labels == label)
            stray = masses[own] < np.quantile(masses[own], 0.75) - history.mass_margin()
            places[own[stray]] = self._rng.choice(own[~stray], stray.sum())
        self._walkers = self._walkers.take(places)


def _compressed(walks: Array) -> Array:
    """Compress the tails of each coordinate, so that one long excursion does not dominate."""
    sample = walks[:: -(-len(walks) // 4)].reshape(-1, walks.shape[-1])
    low, middle, high = np.quantile(sample, [0.16, 0.5, 0.84], axis=0)
    return np.arcsinh((walks - middle) / (high - low) * 2)


def _autocorrelation(walks: Array, lags: Iterable[int]) -> float:
    """Return the slowest coordinate's mean autocorrelation at `lags`, about all walkers' mean."""
    jumps = np.mean([((walks[k:] - walks[:-k]) ** 2).mean(axis=(0, 1)) for k in lags], axis=0)
    return float(1 - (jumps / (2 * walks.var(axis=(0, 1)))).min())
