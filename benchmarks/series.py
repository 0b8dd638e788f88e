"""Smoothing of long series, against the Kalman and semiseparable tools."""

from functools import partial

import numpy as np
from scipy import linalg

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import moments, solved
from benchmarks.harness import Race, add


def statsmodels_model(y, transition, observation, variances, initial):
    from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

    size, observation = len(transition), np.atleast_2d(observation)
    model = SimulationSmoother(len(observation), size, np.count_nonzero(variances))
    model.bind(y.reshape(len(y), -1).copy())
    model["transition"], model["design"] = transition, observation
    model["selection"] = np.eye(size)[:, np.flatnonzero(variances)]
    model["state_cov"] = np.diag([variance for variance in variances if variance])
    model["obs_cov"] = np.eye(len(observation))
    model.filter_univariate = len(observation) > size
    model.initialize_known(np.zeros(size), initial * np.eye(size))
    return model


def by_step(means, covariances):
    return means.T.ravel(), np.sqrt(np.diagonal(covariances)).ravel()


def statsmodels_smoother(y, *parameters):
    from statsmodels.tsa.statespace import kalman_smoother as kalman

    model = statsmodels_model(y, *parameters)

    def smooth():
        result = model.smooth(kalman.SMOOTHER_STATE | kalman.SMOOTHER_STATE_COV)
        return by_step(result.smoothed_state, result.smoothed_state_cov)

    return {"statsmodels, states only": smooth}


LEVEL = np.eye(1), [1.0], [0.01], 100.0
TREND = np.array([[1.0, 1], [0, 1]]), [1.0, 0], [1e-2, 1e-4], 100.0


def seasonal():
    season = np.vstack([-np.ones(11), np.eye(10, 11)])
    transition = linalg.block_diag([[1, 1], [0, 1]], season)
    return transition, np.eye(13)[[0, 2]].sum(axis=0), np.pad([1e-2, 1e-4, 1e-3], (0, 10)), 100.0


def dense(states, series):
    rng = np.random.default_rng(models.SEED)
    transition = 0.95 * linalg.qr(rng.normal(size=(states, states)))[0]
    return transition, rng.normal(size=(series, states)), np.full(states, 0.1), 1.0


def walk(spelling="distribution", steps=1_000_000):
    model = models.local_level(steps, known=True, spelling=spelling)
    return Race(
        lambda: solved(model, "level"), statsmodels_smoother(models.walk_data(steps), *LEVEL)
    )


def readings(steps, observation, gaps):
    rng = np.random.default_rng(models.SEED)
    y = models.walk_data(steps * len(np.atleast_2d(observation))).reshape(steps, -1)
    return np.where(rng.random(y.shape) < gaps, np.nan, y)


def system(transition, observation, variances, initial):
    return lgs.StateSpaceSystem(
        transition=transition,
        transition_cov=variances,
        observation=observation,
        observation_cov=1,
        initial_cov=initial,
    )


def smoothing(steps, parameters, gaps=0.0):
    y = readings(steps, parameters[1], gaps)
    return Race(
        lambda: moments(system(*parameters).smooth(y)), statsmodels_smoother(y, *parameters)
    )


def filtering(steps, parameters):
    y = readings(steps, parameters[1], 0.0)
    model = statsmodels_model(y, *parameters)

    def theirs():
        result = model.filter()
        return by_step(result.filtered_state, result.filtered_state_cov)

    return Race(lambda: moments(system(*parameters).filter(y)), {"statsmodels": theirs})


def likelihood(steps, parameters, gaps=0.0):
    y = readings(steps, parameters[1], gaps)
    model = statsmodels_model(y, *parameters)
    peer = {"statsmodels": lambda: [model.loglike()]}
    return Race(lambda: [system(*parameters).log_likelihood(y)], peer)


def forecast(steps, parameters, ahead=24):
    y = readings(steps, parameters[1], 0.0)
    model = statsmodels_model(np.pad(y, ((0, ahead), (0, 0)), constant_values=np.nan), *parameters)

    def theirs():
        result = model.filter()
        return by_step(result.forecasts[:, steps:], result.forecasts_error_cov[..., steps:])

    def ours():
        return moments(system(*parameters).forecast(y, ahead).observations)

    return Race(ours, {"statsmodels": theirs})


def paths(steps, parameters, draws):
    from statsmodels.tsa.statespace.simulation_smoother import SIMULATION_STATE

    y = readings(steps, parameters[1], 0.0)
    simulator = statsmodels_model(y, *parameters).simulation_smoother(SIMULATION_STATE)
    peer = {
        "statsmodels' simulation smoother": lambda: [simulator.simulate() for _ in range(draws)]
    }
    return Race(lambda: system(*parameters).smooth(y).sample(draws), peer, agree=None)


def exponential_kernel(points, even=True, sds=False):
    import celerite2

    y, rng = models.walk_data(points), np.random.default_rng(models.SEED)
    times = np.arange(points, dtype=float) if even else rng.exponential(size=points).cumsum()

    def ours():
        decay = np.exp(-1 / 50) if even else np.exp(np.diff(times) / -50)[:, None, None]
        return moments(system(decay, 1, 1 - decay**2, 1).smooth(y))

    def theirs():
        process = celerite2.GaussianProcess(celerite2.terms.RealTerm(a=1, c=1 / 50), times, diag=1)
        if not sds:
            return [process.predict(y)]
        mean, variance = process.predict(y, return_var=True)
        return mean, np.sqrt(variance)

    return Race(ours, {"celerite2" if sds else "celerite2, mean only": theirs})


for name, setup in {
    "local level, 1e6 steps": walk,
    "local level, 1e6 steps, builder": partial(smoothing, 1_000_000, LEVEL),
    "the same with a tenth missing": partial(smoothing, 1_000_000, LEVEL, 0.1),
    "trend and 12 seasons, 1e5 steps": partial(smoothing, 100_000, seasonal()),
    "trend and 12 seasons, a tenth missing": partial(smoothing, 100_000, seasonal(), 0.1),
    "exponential kernel, 1e6 points": partial(exponential_kernel, 1_000_000),
    "exponential kernel, 1e6 uneven points": partial(exponential_kernel, 1_000_000, False),
    "exponential kernel, 3,000 uneven points": partial(exponential_kernel, 3000, False, True),
}.items():
    add("series", name, setup)

for name, setup in {
    "`smooth`, trend, 100 steps": partial(smoothing, 100, TREND),
    "`smooth`, 4 states, 10 series, a tenth missing": partial(smoothing, 50_000, dense(4, 10), 0.1),
    "`smooth`, 30 dense states, 1e4 steps": partial(smoothing, 10_000, dense(30, 5)),
    "`smooth`, 30 dense states, a tenth missing": partial(smoothing, 10_000, dense(30, 5), 0.1),
    "`filter`, trend, 1e6 steps": partial(filtering, 1_000_000, TREND),
    "`log_likelihood`, 12 seasons, 1e5 steps": partial(likelihood, 100_000, seasonal()),
    "`log_likelihood`, a tenth missing": partial(likelihood, 100_000, seasonal(), 0.1),
    "`forecast`, 12 seasons, after 1e5 steps": partial(forecast, 100_000, seasonal()),
    "100 paths, 12 seasons, 1,000 steps": partial(paths, 1000, seasonal(), 100),
}.items():
    add("kalman", name, setup)
