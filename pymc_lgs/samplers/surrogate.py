"""A cheap stand-in for a costly density, which refines itself where it is asked."""

from dataclasses import replace

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.kriging import Kriging
from pymc_lgs.samplers.pool import Pool
from pymc_lgs.samplers.target import Mode, SamplerFailed, Target

_MOST_NODES = 500
_DEEPEST_NODE = 40.0  # nats below the mode; lower values would only distort the fit
_CHECKS = 20


def worth_interpolating(target: Target) -> bool:
    """Return whether the density is costly, and smooth in few enough coordinates."""
    size = len(target.start)
    return size <= 4 and not target.discrete.any() and target.cost > 2e-6 * 2**size


class Surrogate:
    """Interpolates the log density where the error bound allows, and evaluates it elsewhere.

    Parameters
    ----------
    exact, mode
        The costly target and its heaviest mode.
    tolerance
        The root mean square error in the log density, over the posterior, to aim below.
    """

    def __init__(
        self, exact: Target, mode: Mode, tolerance: float, rng: np.random.Generator
    ) -> None:
        self._exact, self._mode, self._tolerance = exact, mode, tolerance
        self._frame = mode.frame()
        size = len(mode.point)
        self._points, self._values = np.empty((0, size)), np.empty(0)
        self._lengths = np.full(size, 5.0)
        normal = rng.standard_normal((6 + (size + 1) * (size + 2), size))
        self._evaluate(mode.point + 1.5 * normal @ mode.root.T)
        self._fit = self._refit()

    @property
    def target(self) -> Target:
        """The stand-in."""
        return replace(self._exact, log_density=self._log_density, cost=2e-6)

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
        errors = self._evaluate(pool.points[checked]) - pool.log_density[checked]
        self._tolerance /= 3
        self._fit = self._refit()
        return float(np.sqrt(np.average(errors**2, weights=shares)))

    def _log_density(self, points: Array) -> Array:
        values = np.empty(len(points))
        pending = np.arange(len(points))
        while True:
            scores = self._scores(points[pending])
            mean, error = self._fit.predict(scores)
            values[pending] = self._mode.log_density + mean
            # The bound is that of the highest value the point could plausibly have.
            doubtful = error > self._tolerance * self._slack(mean + 3 * error)
            pending, scores, mean = pending[doubtful], scores[doubtful], mean[doubtful]
            likeliest = np.argsort(-mean)[np.sort(-mean) < _DEEPEST_NODE]
            if len(likeliest) < 4 or len(self._points) > _MOST_NODES:
                break
            likeliest = likeliest[:: 1 + len(likeliest) // 200]
            allowed = self._tolerance * self._slack(mean[likeliest]) / 2
            most = 4 + len(self._fit.nodes) // 2
            chosen = likeliest[self._fit.most_informative(scores[likeliest], allowed, most)]
            if not len(chosen):
                break
            values[pending[chosen]] = self._evaluate(points[pending[chosen]])
            self._fit = self._refit()
            pending = np.delete(pending, chosen)
            if not len(pending):
                break
        values[pending] = self._exact.evaluate(points[pending])
        return values

    def _evaluate(self, points: Array) -> Array:
        values = self._exact.evaluate(points)
        self._points = np.vstack([self._points, points])
        self._values = np.append(self._values, values)
        return values

    def _refit(self) -> Kriging:
        scores, values = self._scores(self._points), self._values - self._mode.log_density
        usable = values > -_DEEPEST_NODE
        size = scores.shape[1]
        if usable.sum() < 3 + (size + 1) * (size + 2) / 2:
            raise SamplerFailed("the density is too far from quadratic to interpolate")
        slack = self._slack(values[usable])
        fit = Kriging.tuned(scores[usable], values[usable], slack, self._lengths)
        mean, error = fit.predict(scores[~usable])
        if (mean - 3 * error > -_DEEPEST_NODE / 3).any():
            raise SamplerFailed("the density has a cliff, which cannot be interpolated")
        self._lengths = fit.lengths
        return fit

    def _scores(self, points: Array) -> Array:
        return (points - self._mode.point) @ self._frame.T

    def _slack(self, values: Array) -> Array:
        """Return the factor by which an error matters less at these heights than in the bulk."""
        return np.exp(np.clip(-values - len(self._frame), 0, 300) / 3)
