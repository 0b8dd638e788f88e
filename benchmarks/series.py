"""Smoothing of long series, against the Kalman and semiseparable tools."""

from functools import partial

import numpy as np
from scipy import linalg

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import moments, solved
from benchmarks.harness import Race, add


def statsmodels_smoother(y, transition, observation, variances, initial, default=False):
    from statsmodels.tsa.statespace import kalman_smoother as kalman

    size = len(transition)
    smoother = kalman.KalmanSmoother(1, size, size)
    smoother.bind(y[:, None].copy())
    smoother["transition"], smoother["design"] = transition, np.atleast_2d(observation)
    smoother["selection"], smoother["state_cov"] = np.eye(size), np.diag(variances)
    smoother["obs_cov"] = np.eye(1)
    smoother.initialize_known(np.zeros(size), initial * np.eye(size))

    def smooth():
        result = smoother.smooth(
            None if default else kalman.SMOOTHER_STATE | kalman.SMOOTHER_STATE_COV
        )
        return result.smoothed_state.T.ravel(), np.sqrt(
            np.diagonal(result.smoothed_state_cov)
        ).ravel()

    return {f"statsmodels, {'default' if default else 'states only'}": smooth}


LEVEL = np.eye(1), [1.0], [0.01], 100.0


def seasonal():
    season = np.vstack([-np.ones(11), np.eye(10, 11)])
    transition = linalg.block_diag([[1, 1], [0, 1]], season)
    return transition, np.eye(13)[[0, 2]].sum(axis=0), np.pad([1e-2, 1e-4, 1e-3], (0, 10)), 100.0


def walk(spelling="distribution", steps=1_000_000):
    model = models.local_level(steps, known=True, spelling=spelling)
    return Race(
        lambda: solved(model, "level"), statsmodels_smoother(models.walk_data(steps), *LEVEL)
    )


def state_space(steps, transition, observation, variances, initial, default=False):
    y = models.walk_data(steps)

    def ours():
        system = lgs.StateSpaceSystem(
            transition=transition,
            transition_cov=variances,
            observation=observation,
            observation_cov=1,
            initial_cov=initial,
        )
        return moments(system.smooth(y))

    return Race(ours, statsmodels_smoother(y, transition, observation, variances, initial, default))


def exponential_kernel(points=1_000_000):
    import celerite2

    y, decay = models.walk_data(points), np.exp(-1 / 50)

    def ours():
        system = lgs.StateSpaceSystem(
            transition=decay,
            transition_cov=1 - decay**2,
            observation=1,
            observation_cov=1,
            initial_cov=1,
        )
        return moments(system.smooth(y))

    def theirs():
        term = celerite2.terms.RealTerm(a=1, c=1 / 50)
        return [
            celerite2.GaussianProcess(term, np.arange(points, dtype=float), diag=1.0).predict(y)
        ]

    return Race(ours, {"celerite2, mean only": theirs})


for name, setup in {
    "local level, 1e6 steps": walk,
    "local level, 1e6 steps, builder": partial(state_space, 1_000_000, *LEVEL),
    "the same level, peer's default output": partial(state_space, 1_000_000, *LEVEL, True),
    "trend and 12 seasons, 1e5 steps, builder": partial(state_space, 100_000, *seasonal()),
    "the same trend, peer's default output": partial(state_space, 100_000, *seasonal(), True),
    "exponential kernel, 1e6 points, builder": exponential_kernel,
}.items():
    add("series", name, setup)
