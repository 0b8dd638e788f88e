"""What a state space system returns."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_lgs.factors.kalman.factor import KalmanFactor
from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public


@public
class Filtered:
    """The state at each step, given the observations up to that step.

    A state that is still diffuse has a mean of NaN and an infinite sd.

    Attributes
    ----------
    mean, sd : ndarray or xarray.DataArray
        Of shape ``(steps, states)``.
    step_cov : ndarray
        Of shape ``(steps, states, states)``.
    log_likelihood : float
        As `StateSpaceSystem.log_likelihood`.
    """

    def __init__(self, factor: KalmanFactor, layout: Layout) -> None:
        self._factor = factor
        means, variances = factor.filtered_means, factor.filtered_variances()
        means[factor.still_diffuse] = np.nan
        self.mean: Any = layout.show(means, copy=False)
        self.sd: Any = layout.show(np.sqrt(variances, out=variances), copy=False)

    @cached_property
    def step_cov(self) -> Array:
        """The covariance of the states at each step."""
        _require_step_cov(*self._factor.filtered_means.shape)
        return self._factor.filtered_covariances()

    @property
    def log_likelihood(self) -> float:
        """The log density of the observations."""
        return self._factor.log_normalizer

    def __repr__(self) -> str:
        return "Filtered(steps={:,}, states={:,})".format(*self._factor.filtered_means.shape)


@public
class Path(Gaussian):
    """The joint distribution of the states at all steps.

    Attributes
    ----------
    step_cov : ndarray
        The covariance of the states at each step, of shape ``(steps, states, states)``.
    log_likelihood : float
        As `StateSpaceSystem.log_likelihood`.
    """

    def __init__(self, factor: KalmanFactor, layout: Layout) -> None:
        super().__init__(factor.mean, layout)
        self._factor, self.log_likelihood = factor, factor.log_normalizer

    @cached_property
    def step_cov(self) -> Array:
        """The covariance of the states at each step."""
        roots = self._factor.step_roots()
        _require_step_cov(*roots.shape[:2])
        return roots @ roots.mT

    def _variances(self) -> Array:
        return self._factor.inverse_diagonal

    def _covariance(self) -> Array:
        root = _joint_root(self._factor)
        return root @ root.T

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return _draws(self._factor, count, rng).T


class Readings(Gaussian):
    """Future observations: a path seen through stacks of matrices, offsets and noise roots."""

    def __init__(
        self, factor: KalmanFactor, observation: Array, offset: Array, noise: Array, layout: Layout
    ) -> None:
        self._factor, self._observation = factor, observation
        mean = self._seen(factor.mean[:, None])[:, :, 0] + offset
        super().__init__(mean.ravel(), layout)
        self._noise = np.broadcast_to(noise, (len(mean), *noise.shape[1:]))

    def _seen(self, columns: Array) -> Array:
        """Return ``(steps, series, columns)`` for columns that each hold a path."""
        shape = self._factor.filtered_means.shape
        return self._observation @ columns.reshape(*shape, columns.shape[1])

    def _variances(self) -> Array:
        roots = self._observation @ self._factor.step_roots()
        return ((roots**2).sum(axis=2) + (self._noise**2).sum(axis=2)).ravel()

    def _covariance(self) -> Array:
        root = self._seen(_joint_root(self._factor)).reshape(self._mean.size, -1)
        cov, (steps, series) = root @ root.T, self._noise.shape[:2]
        same = np.arange(steps)
        cov.reshape(steps, series, steps, series)[same, :, same] += self._noise @ self._noise.mT
        return cov

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        draws = self._seen(_draws(self._factor, count, rng))
        draws += self._noise @ rng.standard_normal(draws.shape)
        return draws.reshape(self._mean.size, count).T


class Forecast(NamedTuple):
    """The steps after the data.

    Attributes
    ----------
    states, observations : Gaussian
        Each is joint over the steps. The observations include their noise.
    """

    states: Gaussian
    observations: Gaussian


def _require_step_cov(steps: int, size: int) -> None:
    require_memory(steps * size**2, f"A covariance for each of {steps:,} steps", "Use `.sd`.")


def _joint_root(factor: KalmanFactor) -> Array:
    require_memory(3 * factor.noise_size**2, "The covariance of the whole path", "Use `.step_cov`.")
    return factor.colour(np.eye(factor.noise_size))


def _draws(factor: KalmanFactor, count: int, rng: np.random.Generator) -> Array:
    return factor.colour(rng.standard_normal((factor.noise_size, count)))
