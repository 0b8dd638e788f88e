"""A cheap interpolant of a costly density, which refines itself where it is asked."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy.linalg.lapack import dtrtri

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.independence.pool import Pool
from pymc_lgs.samplers.target import Mode, Target

_MOST_NODES = 500
_DEEPEST_NODE = 40.0  # nats below the mode; lower values would only distort the fit
_CHECKS = 20
_SHORTEST_LENGTH = 0.5  # sds. A step drives the lengthscale down without end

_BLOCK = 512  # points at a time, so that the work stays in cache


class Kriging:
    """An interpolant of a log density, in coordinates where its bulk is about standard normal.

    It meets each value only as closely as its relative `slack` asks. The kernel's lengthscales,
    `lengths`, are compared by `misfit`, which is minus twice the restricted log likelihood.
    """

    def __init__(self, nodes: Array, values: Array, slack: Array, lengths: Array) -> None:
        self.nodes, self.lengths = nodes, lengths
        root = np.linalg.cholesky(_kernel(nodes, nodes, lengths) + np.diag(1e-11 * slack**2))
        self._whitener = dtrtri(root, lower=True)[0]
        self._trend_basis, triangle = np.linalg.qr(self._whitener @ _trend(nodes))
        self._trend_whitener, whitened = np.linalg.inv(triangle), self._whitener @ values
        projected = whitened @ self._trend_basis
        residual = whitened - self._trend_basis @ projected
        self._kernel_weights = residual @ self._whitener
        self._trend_weights = self._trend_whitener @ projected
        spare = len(nodes) - len(triangle)
        self._variance = residual @ residual / spare + 1e-12
        log_det = np.log(root.diagonal()).sum() + np.log(np.abs(triangle.diagonal())).sum()
        self.misfit = spare * np.log(self._variance) + 2 * log_det

    @classmethod
    def tuned(cls, nodes: Array, values: Array, slack: Array, lengths: Array) -> Self:
        """Fit, after one step of a search for each lengthscale."""
        best = cls(nodes, values, slack, lengths)
        for axis in np.eye(len(lengths)):
            for factor in (1.5, 1 / 1.5):
                trial = cls(nodes, values, slack, (best.lengths * factor**axis).clip(0.3, 15))
                if trial.misfit < best.misfit:
                    best = trial
                    break
        return best

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the interpolated values and their standard errors."""
        means, variances = [], []
        for block in np.split(points, range(_BLOCK, len(points), _BLOCK)):
            mean, explained, unknown = self._conditional(block)
            means.append(mean)
            variances.append(1 - _row_squares(explained) + _row_squares(unknown))
        return np.concatenate(means), np.sqrt(self._variance * np.abs(np.concatenate(variances)))

    def most_informative(self, points: Array, allowed: Array, most: int) -> Array:
        """Return the indices of points whose values would bring all errors within `allowed`."""
        _, explained, unknown = self._conditional(points)
        prior = _kernel(points, points, self.lengths)
        covariance = self._variance * (prior - explained @ explained.T + unknown @ unknown.T)
        chosen: list[int] = []
        while len(chosen) < most and (excess := covariance.diagonal() / allowed**2).max() > 1:
            chosen.append(worst := int(excess.argmax()))
            covariance -= np.outer(covariance[worst], covariance[worst] / covariance[worst, worst])
        return np.array(chosen, dtype=int)

    def _conditional(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the mean, and roots of the covariance that the nodes remove and the trend adds."""
        kernel, trend = _kernel(points, self.nodes, self.lengths), _trend(points)
        mean = kernel @ self._kernel_weights + trend @ self._trend_weights
        explained = kernel @ self._whitener.T
        return mean, explained, trend @ self._trend_whitener - explained @ self._trend_basis


def worth_interpolating(target: Target) -> bool:
    """Return whether the density is costly, and smooth in few enough coordinates."""
    break_even = costs.INTERPOLATION_BREAK_EVEN.get(len(target.start), np.inf)
    return not target.discrete.any() and target.cost > break_even


class Surrogate:
    """Interpolates the log density where the error bound allows, and evaluates it elsewhere.

    Each mode gets an interpolant of its own. `tolerance` is the root mean square error in the log
    density, over the posterior, to aim below. Any call may raise `SamplerFailed`, if the density
    turns out not to be smooth.
    """

    def __init__(
        self, exact: Target, modes: Sequence[Mode], tolerance: float, rng: np.random.Generator
    ) -> None:
        self._modes, self._tolerance = modes, tolerance
        self._locals = [_Local(exact, mode, rng) for mode in modes]
        self.target = replace(exact, log_density=self._log_density, cost=costs.INTERPOLATED_POINT)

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
        exact = self._by_mode(_Local.evaluate, pool.points[checked])
        self._tolerance /= 3
        return float(np.sqrt(np.average((exact - pool.log_density[checked]) ** 2, weights=shares)))

    def _log_density(self, points: Array) -> Array:
        return self._by_mode(partial(_Local.interpolate, tolerance=self._tolerance), points)

    def _by_mode(self, method: Callable[["_Local", Array], Array], points: Array) -> Array:
        """Apply the method to each point, with the interpolant of the nearest mode."""
        scores = [(points - mode.point) @ mode.whitener.T for mode in self._modes]
        owners = np.square(scores).sum(axis=2).argmin(axis=0)
        values = np.empty(len(points))
        for owner in np.unique(owners):
            values[owners == owner] = method(self._locals[owner], points[owners == owner])
        return values


class _Local:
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


def _kernel(left: Array, right: Array, lengths: Array) -> Array:
    """Return a rational quadratic kernel, with distances compressed in the tails."""
    left, right = (3 * np.arcsinh(points / 3) / lengths for points in (left, right))
    values = left @ (-2 * right.T)
    values += 1 + _row_squares(left)[:, None]
    values += _row_squares(right)
    return np.reciprocal(values, out=values)


def _trend(points: Array) -> Array:
    padded = np.column_stack([np.ones(len(points)), points])
    row, column = np.nonzero(np.tri(padded.shape[1]))
    return padded[:, row] * padded[:, column]


def _row_squares(matrix: Array) -> Array:
    return np.einsum("ij,ij->i", matrix, matrix)
