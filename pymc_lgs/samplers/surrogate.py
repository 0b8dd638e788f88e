"""A cheap stand-in for a costly density, which refines itself where it is asked."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.kriging import Kriging
from pymc_lgs.samplers.pool import Pool
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target

_BREAK_EVEN = {1: 3e-6, 2: 3e-6, 3: 4e-6, 4: 4e-5}  # seconds a point, by dimension
_MOST_NODES = 500
_DEEPEST_NODE = 40.0  # nats below the mode; lower values would only distort the fit
_CHECKS = 20
_SHORTEST_LENGTH = 0.5  # sds. A step drives the lengthscale down without end


def worth_interpolating(target: Target) -> bool:
    """Return whether the density is costly, and smooth in few enough coordinates."""
    return not target.discrete.any() and target.cost > _BREAK_EVEN.get(len(target.start), np.inf)


class Surrogate:
    """Interpolates the log density where the error bound allows, and evaluates it elsewhere.

    Parameters
    ----------
    exact, modes
        The costly target and its modes, each of which gets an interpolant of its own.
    tolerance
        The root mean square error in the log density, over the posterior, to aim below.

    Raises
    ------
    SamplerFailed
        At any time, if the density turns out not to be smooth.
    """

    def __init__(
        self, exact: Target, modes: Sequence[Mode], tolerance: float, rng: np.random.Generator
    ) -> None:
        self._modes, self._tolerance = modes, tolerance
        self._patches = [_Patch(exact, mode, rng) for mode in modes]
        self.target = replace(exact, log_density=self._log_density, cost=2e-6)

    def measure_error(self, pool: Pool, rng: np.random.Generator) -> float:
        """Return the root mean square error of the pool's values, from fresh evaluations.

        The points are stratified by density, finely in the tails, and include both extremes of
        every coordinate. They become nodes, and later values are held to a tighter bound.
        """
        draws = rng.choice(len(pool), 4000, p=pool.weights)
        draws = draws[np.argsort(pool.log_density[draws])]
        edges = np.linspace(0, 1, _CHECKS + 1) ** 2.5 * len(draws)
        points = pool.points[draws]
        ranks = [rng.uniform(edges[:-1], edges[1:]).astype(int), points.argmin(0), points.argmax(0)]
        checked = draws[np.concatenate(ranks)]
        shares = np.append(np.diff(edges), np.ones(len(checked) - _CHECKS))
        exact = self._by_patch(_Patch.evaluate, pool.points[checked])
        self._tolerance /= 3
        return float(np.sqrt(np.average((exact - pool.log_density[checked]) ** 2, weights=shares)))

    def _log_density(self, points: Array) -> Array:
        return self._by_patch(partial(_Patch.interpolate, tolerance=self._tolerance), points)

    def _by_patch(self, method: Callable[["_Patch", Array], Array], points: Array) -> Array:
        """Apply the method to each point, on the patch of the nearest mode."""
        scores = [(points - mode.point) @ np.linalg.inv(mode.root).T for mode in self._modes]
        owners = np.square(scores).sum(axis=2).argmin(axis=0)
        values = np.empty(len(points))
        for owner in np.unique(owners):
            values[owners == owner] = method(self._patches[owner], points[owners == owner])
        return values


class _Patch:
    """The interpolant around one mode."""

    def __init__(self, exact: Target, mode: Mode, rng: np.random.Generator) -> None:
        self._exact, self._mode, self._frame = exact, mode, mode.frame()
        size = len(mode.point)
        self._points, self._values = np.empty((0, size)), np.empty(0)
        self._lengths = np.full(size, 5.0)
        # The outer nodes keep a Gaussian core from vouching for tails that were never seen.
        inner, outer = rng.standard_normal((4 + (size + 1) * (size + 2), size)), np.eye(size)
        self.evaluate(mode.point + np.vstack([1.5 * inner, 5 * outer, -5 * outer]) @ mode.root.T)

    def interpolate(self, points: Array, tolerance: float) -> Array:
        """Return the log density, after adding nodes until few points are left in doubt."""
        values = np.empty(len(points))
        pending = np.arange(len(points))
        while len(pending):
            scores = self._scores(points[pending])
            mean, error = self._fit.predict(scores)
            values[pending] = self._mode.log_density + mean
            # The bound is that for the highest value that the point could plausibly have.
            doubtful = error > tolerance * self._slack(mean + 3 * error)
            pending = pending[doubtful]
            chosen = self._next_nodes(scores[doubtful], mean[doubtful], tolerance)
            if not len(chosen):
                break
            values[pending[chosen]] = self.evaluate(points[pending[chosen]])
            pending = np.delete(pending, chosen)
        values[pending] = self._exact.evaluate(points[pending])
        return values

    def evaluate(self, points: Array) -> Array:
        """Return the true log density, and keep the points as nodes."""
        values = self._exact.evaluate(points)
        self._points = np.vstack([self._points, points])
        self._values = np.append(self._values, values)
        self.__dict__.pop("_fit", None)
        return values

    def _next_nodes(self, scores: Array, mean: Array, tolerance: float) -> Array:
        """Return the indices of the doubtful points that would settle the others."""
        eligible = np.flatnonzero(mean > -_DEEPEST_NODE)
        if len(eligible) < 4 or len(self._points) > _MOST_NODES:
            return eligible[:0]
        eligible = eligible[:: 1 + len(eligible) // 200]
        allowed = tolerance * self._slack(mean[eligible]) / 2
        most = 4 + len(self._points) // 2
        return eligible[self._fit.most_informative(scores[eligible], allowed, most)]

    @cached_property
    def _fit(self) -> Kriging:
        scores, values = self._scores(self._points), self._values - self._mode.log_density
        usable = values > -_DEEPEST_NODE
        size = scores.shape[1]
        if usable.sum() < 3 + (size + 1) * (size + 2) / 2:
            raise SamplerFailed("the density is too far from quadratic to interpolate")
        slack = self._slack(values[usable])
        fit = Kriging.tuned(scores[usable], values[usable], slack, self._lengths)
        mean, error = fit.predict(scores[~usable])
        if (mean - 3 * error > -_DEEPEST_NODE / 4).any():
            raise SamplerFailed("the density has a cliff, which cannot be interpolated")
        if fit.lengths.min() < _SHORTEST_LENGTH:
            raise SamplerFailed("the density is too rough to interpolate")
        self._lengths = fit.lengths
        return fit

    def _scores(self, points: Array) -> Array:
        return (points - self._mode.point) @ self._frame.T

    def _slack(self, values: Array) -> Array:
        """Return the factor by which an error matters less at these heights than in the bulk."""
        return np.exp(np.clip(-values - len(self._frame), 0, 300) / 3)
