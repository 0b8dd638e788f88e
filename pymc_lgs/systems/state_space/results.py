"""What a state space system returns."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.state_space.passes import ForwardPass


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

    def __init__(self, forward: ForwardPass, layout: Layout) -> None:
        self._forward = forward
        means, variances = forward.means, np.empty_like(forward.means)
        for steps, roots in forward.roots():
            variances[steps] = np.einsum("tij,tij->ti", roots, roots)
        self._diffuse = forward.still_diffuse()
        means[self._diffuse], variances[self._diffuse] = np.nan, np.inf
        self.mean: Any = layout.show(means, copy=False)
        self.sd: Any = layout.show(np.sqrt(variances, out=variances), copy=False)

    @cached_property
    def step_cov(self) -> Array:
        """The covariance of the states at each step."""
        steps, size = self._forward.means.shape
        _require_step_cov(steps, size)
        cov = np.empty((steps, size, size))
        for run, roots in self._forward.roots():
            cov[run] = roots @ roots.mT
        step, state = self._diffuse
        cov[step, state, :] = cov[step, :, state] = np.nan
        cov[step, state, state] = np.inf
        return cov

    @property
    def log_likelihood(self) -> float:
        """The log density of the observations."""
        return self._forward.log_likelihood

    def __repr__(self) -> str:
        return "Filtered(steps={:,}, states={:,})".format(*self._forward.means.shape)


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

    def __init__(self, forward: ForwardPass, layout: Layout) -> None:
        means, self._diagonal, _ = forward.backwards()
        super().__init__(means.ravel(), layout)
        self._forward = forward
        self.log_likelihood = forward.log_likelihood

    @cached_property
    def step_cov(self) -> Array:
        """The covariance of the states at each step."""
        roots = self._forward.backwards(roots=True)[2]
        _require_step_cov(*roots.shape[:2])
        return roots @ roots.mT

    def _variances(self) -> Array:
        return self._diagonal.ravel()

    def _covariance(self) -> Array:
        root = _joint_root(self._forward).reshape(self._mean.size, -1)
        return root @ root.T

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return _draws(self._forward, count, rng).reshape(self._mean.size, count).T


class Readings(Gaussian):
    """Future observations: a path seen through stacks of matrices, offsets and noise roots."""

    def __init__(
        self, forward: ForwardPass, observation: Array, offset: Array, noise: Array, layout: Layout
    ) -> None:
        means, _, roots = forward.backwards(roots=True)
        mean = (observation @ means[:, :, None])[:, :, 0] + offset
        super().__init__(mean.ravel(), layout)
        self._forward, self._observation = forward, observation
        self._noise = np.broadcast_to(noise, (len(mean), *noise.shape[1:]))
        self._diagonal = ((observation @ roots) ** 2).sum(axis=2) + (noise**2).sum(axis=2)

    def _variances(self) -> Array:
        return self._diagonal.ravel()

    def _covariance(self) -> Array:
        root = (self._observation @ _joint_root(self._forward)).reshape(self._mean.size, -1)
        cov, (steps, series) = root @ root.T, self._diagonal.shape
        same = np.arange(steps)
        cov.reshape(steps, series, steps, series)[same, :, same] += self._noise @ self._noise.mT
        return cov

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        draws = self._observation @ _draws(self._forward, count, rng)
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


def _joint_root(forward: ForwardPass) -> Array:
    require_memory(3 * forward.releases**2, "The covariance of the whole path", "Use `.step_cov`.")
    return forward.backwards(np.eye(forward.releases))[2]


def _draws(forward: ForwardPass, count: int, rng: np.random.Generator) -> Array:
    return forward.backwards(rng.standard_normal((forward.releases, count)))[2]
