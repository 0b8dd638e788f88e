import json
import subprocess
import sys

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from statsmodels.tsa.statespace.structural import UnobservedComponents

import pymc_lgs as lgs
from tests.systems.oracles import (
    Answer,
    assert_close,
    assert_draws_match,
    assert_matches,
    condition,
    condition_precisely,
    precise,
    random_cov,
)

STEPS = 12


@pytest.fixture(autouse=True, params=["interpreted", "compiled"])
def execution(request, monkeypatch):
    def run(kernel, work, *arguments):
        with np.errstate(all="ignore"):
            interpret = request.param == "interpreted" and work < 1e6
            return (kernel._function if interpret else kernel)(*arguments)

    for module in ("steps", "steady"):
        monkeypatch.setattr(f"pymc_lgs.factors.kalman.{module}.run_kernel", run)


def random_system(seed, varying):
    """Return parameters, the same with a time axis, data with gaps, and controls."""
    rng = np.random.default_rng(seed)
    m, p = 1 + seed % 4, 1 + seed % 3
    makers = {
        "transition": lambda: rng.normal(size=(m, m)) * (rng.random((m, m)) < 0.8) / m**0.5,
        "transition_cov": lambda: random_cov(rng, m, rank=1 + seed % m),
        "transition_offset": lambda: rng.normal(size=m),
        "control": lambda: rng.normal(size=(m, 2)),
        "observation": lambda: rng.normal(size=(p, m)),
        "observation_cov": lambda: random_cov(rng, p) * (np.eye(p) if seed % 2 else 1),
        "observation_offset": lambda: rng.normal(size=p),
    }
    stacks = {
        name: np.array([make() for _ in range(STEPS)] if varying else [make()] * STEPS)
        for name, make in makers.items()
    }
    initial = {"initial_mean": rng.normal(size=m), "initial_cov": random_cov(rng, m, 1 + seed % 5)}
    y = np.where(rng.random((STEPS, p)) < 0.25, np.nan, rng.normal(size=(STEPS, p)))
    given = stacks if varying else {name: stack[0] for name, stack in stacks.items()}
    return given | initial, stacks | initial, y, rng.normal(size=(STEPS, 2))


def dense_model(stacks, controls):
    """The path and its observations as one static Gaussian."""
    m = len(stacks["initial_mean"])
    lag = np.eye(STEPS * m)
    lag[m:, :-m] -= linalg.block_diag(*stacks["transition"][:-1])
    drift = stacks["transition_offset"] + np.einsum("tij,tj->ti", stacks["control"], controls)
    spread = np.linalg.inv(lag)
    shocks = linalg.block_diag(stacks["initial_cov"], *stacks["transition_cov"][:-1])
    return (
        spread @ np.r_[stacks["initial_mean"], drift[:-1].ravel()],
        spread @ shocks @ spread.T,
        linalg.block_diag(*stacks["observation"]),
        stacks["observation_offset"].ravel(),
        linalg.block_diag(*stacks["observation_cov"]),
    )


def with_statsmodels(stacks, y, controls):
    m = len(stacks["initial_mean"])
    peer = KalmanSmoother(y.shape[1], m, m, tolerance=0)
    peer.bind(y.copy())
    drift = stacks["transition_offset"] + np.einsum("tij,tj->ti", stacks["control"], controls)
    peer["state_intercept"], peer["selection"] = drift.T, np.eye(m)
    for theirs, ours in [
        ("transition", "transition"),
        ("state_cov", "transition_cov"),
        ("design", "observation"),
        ("obs_cov", "observation_cov"),
        ("obs_intercept", "observation_offset"),
    ]:
        peer[theirs] = np.moveaxis(stacks[ours], 0, -1).copy()
    peer.initialize_known(stacks["initial_mean"], stacks["initial_cov"])
    return peer.smooth()


@pytest.fixture(params=[(s, v) for s in range(6) for v in (False, True)], ids=str)
def case(request):
    return random_system(*request.param)


def test_filter_and_smoother_match_statsmodels(case):
    given, stacks, y, controls = case
    system, peer = lgs.StateSpaceSystem(**given), with_statsmodels(stacks, y, controls)
    filtered, smoothed = system.filter(y, controls), system.smooth(y, controls)
    assert_close(filtered.mean, peer.filtered_state.T)
    assert_close(filtered.step_cov, peer.filtered_state_cov.T)
    assert_close(filtered.sd**2, peer.filtered_state_cov.diagonal())
    assert_close(smoothed.mean, peer.smoothed_state.T)
    assert_close(smoothed.step_cov, peer.smoothed_state_cov.T)
    for value in (
        filtered.log_likelihood,
        smoothed.log_likelihood,
        system.log_likelihood(y, controls),
    ):
        assert_close(value, peer.llf)


def test_the_path_is_a_joint_gaussian(case):
    given, stacks, y, controls = case
    path = lgs.StateSpaceSystem(**given).smooth(y, controls)
    assert_matches(path, condition(*dense_model(stacks, controls), y.ravel()))
    assert_draws_match(path, 4000)


def test_forecast(case):
    given, stacks, y, controls = case
    y[-3:] = np.nan
    model = _, _, weights, offset, noise = dense_model(stacks, controls)
    mean, cov, _ = condition(*model, y.ravel())
    states, observations = lgs.StateSpaceSystem(**given).forecast(y[:-3], 3, controls)
    last = slice(-states.mean.size, None)
    assert_matches(states, Answer(mean[last], cov[last, last], 0))
    last, seen = slice(-observations.mean.size, None), weights @ cov @ weights.T + noise
    assert_matches(observations, Answer((weights @ mean + offset)[last], seen[last, last], 0))
    assert_draws_match(observations, 4000)


def test_one_observation_at_a_time(case):
    given, _, y, controls = case
    system = lgs.StateSpaceSystem(**given)
    whole, total = system.filter(y, controls), 0.0
    for step, (reading, inputs) in enumerate(zip(y, controls)):
        now = system.filter(reading)
        assert_close(now.mean[0], whole.mean[step])
        assert_close(now.step_cov[0], whole.step_cov[step])
        total += now.log_likelihood
        system = system.update(reading, inputs)
    assert_close(total, whole.log_likelihood)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("variance", [np.inf, 1e16])
def test_diffuse_and_vague_starts_match_high_precision(seed, variance):
    given, stacks, y, controls = random_system(seed, varying=True)
    m = len(given["initial_mean"])
    flat = np.arange(m) != 1
    stacks["initial_cov"], given["initial_cov"] = np.diag(~flat * 2.0), np.where(flat, variance, 2)
    mean, cov, weights, offset, noise = dense_model(stacks, controls)
    start = dense_model(stacks | {"initial_mean": np.zeros(m)}, controls)[0]
    directions = np.column_stack(
        [dense_model(stacks | {"initial_mean": e}, controls)[0] - start for e in np.eye(m)[flat]]
    )
    seen, huge = ~np.isnan(y.ravel()), min(variance, 1e30)
    with mpmath.workdps(80):
        answer = condition_precisely(
            precise(cov) + precise(directions) * precise(directions).T * huge,
            precise(weights[seen]),
            precise(noise[np.ix_(seen, seen)]),
            precise((y.ravel() - offset - weights @ mean)[seen]),
        )
    path = lgs.StateSpaceSystem(**given).smooth(y, controls)
    assert_matches(path, answer._replace(mean=answer.mean + mean))
    dropped = flat.sum() * np.log(2 * np.pi * huge) / 2 if np.isinf(variance) else 0
    assert_close(path.log_likelihood, answer.log_evidence + dropped)


def test_trend_and_season_with_a_diffuse_start_match_statsmodels():
    rng = np.random.default_rng(0)
    y = rng.normal(size=150).cumsum() + np.tile(rng.normal(size=12), 13)[:150]
    y[[0, 5, 17, 40, 41, 42]] = np.nan
    model = UnobservedComponents(y, "lltrend", seasonal=12, use_exact_diffuse=True)
    model.ssm.tolerance = 0
    peer = model.smooth([1, 0.5, 0.01, 0.1], return_ssm=True)
    system = lgs.StateSpaceSystem(
        transition=model["transition"],
        selection=model["selection"],
        transition_cov=model["state_cov"],
        observation=model["design"],
        observation_cov=1,
    )
    path, filtered, first = system.smooth(y), system.filter(y), peer.nobs_diffuse - 1
    assert_close(path.mean, peer.smoothed_state.T)
    assert_close(path.step_cov, peer.smoothed_state_cov.T)
    # statsmodels counts a normal's constant for each diffuse state, and a flat density has none.
    assert_close(path.log_likelihood, peer.llf_obs.sum() + 13 * np.log(2 * np.pi) / 2)
    assert_close(filtered.mean[first:], peer.filtered_state.T[first:])
    assert np.isinf(filtered.sd[first - 1]).any()
    assert np.isnan(filtered.mean[0]).all()
    assert_close(system.update(y[:4]).smooth(y[4:]).mean, path.mean[4:])


def test_observations_without_noise_match_statsmodels():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(STEPS) < 0.3, np.nan, rng.normal(size=STEPS))
    arma = {
        "transition": np.array([[0.6, 1], [0, 0]]),
        "transition_cov": np.outer([1, 0.4], [1, 0.4]),
        "observation": np.array([[1.0, 0]]),
        "observation_cov": np.zeros((1, 1)),
        "transition_offset": np.zeros(2),
        "observation_offset": np.zeros(1),
    }
    initial = {"initial_mean": np.zeros(2), "initial_cov": np.eye(2)}
    stacks = {k: np.array([v] * STEPS) for k, v in (arma | {"control": np.zeros((2, 1))}).items()}
    peer = with_statsmodels(stacks | initial, y[:, None], np.zeros((STEPS, 1)))
    path = lgs.StateSpaceSystem(**arma, **initial).smooth(y)
    assert_close(path.mean, peer.smoothed_state.T)
    assert_close(path.step_cov, peer.smoothed_state_cov.T)
    assert_close(path.log_likelihood, peer.llf)


@pytest.mark.parametrize(("step", "noise"), [(1.0, 1e-12), (1e-20, 1.0)])
def test_extreme_scales_keep_every_sd(step, noise):
    y = np.random.default_rng(0).normal(size=STEPS)
    y[3:8] = np.nan
    system = lgs.StateSpaceSystem(
        transition=[[1, 1], [0, 1]],
        transition_cov=[0, step],
        observation=[1, 0],
        observation_cov=noise,
        initial_cov=1e16,
    )
    lag = np.eye(2 * STEPS) - np.kron(np.eye(STEPS, k=-1), [[1, 1], [0, 1]])
    seen = ~np.isnan(y)
    with mpmath.workdps(90):
        spread, shocks = precise(lag) ** -1, mpmath.diag([1e16] * 2 + [0, step] * (STEPS - 1))
        answer = condition_precisely(
            spread * shocks * spread.T,
            precise(np.kron(np.eye(STEPS), [1, 0])[seen]),
            mpmath.eye(int(seen.sum())) * noise,
            precise(y[seen]),
        )
    path = system.smooth(y)
    assert_close(path.mean.ravel(), answer.mean)
    np.testing.assert_allclose(path.sd.ravel(), np.sqrt(np.diag(answer.cov)), rtol=1e-9)
    assert_close(path.log_likelihood, answer.log_evidence)


def test_nile_log_likelihoods(reference):
    published = json.loads((reference / "published/published.json").read_text())["nile_local_level"]
    flow = pd.read_csv(reference / "published/nile.csv", index_col="year")["volume"]
    for variance, key in [
        (np.inf, "loglik_flat_first_level"),
        (1e7, "loglik_first_level_normal_mean_0_variance_1e7"),
    ]:
        system = lgs.StateSpaceSystem(
            transition_cov=published["level_variance"],
            observation_cov=published["observation_variance"],
            initial_cov=variance,
        )
        assert round(system.log_likelihood(flow), 4) == published[key]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(range(1900, 1935, 5), name="year"),
        pd.date_range("2020-01-01", periods=7, freq="MS", name="month"),
        pd.period_range("2020Q1", periods=7, freq="Q", name="quarter"),
    ],
)
def test_times_label_the_results_and_continue_in_a_forecast(index):
    system = lgs.StateSpaceSystem(transition_cov=1, observation_cov=1)
    y = pd.Series(np.arange(5.0), index[:5])
    assert system.smooth(y).sd.indexes[index.name].equals(index[:5])
    assert system.forecast(y, 2).observations.mean.indexes[index.name].equals(index[5:])


def test_states_that_the_data_cannot_separate_are_refused():
    cos, sin = np.cos(0.3), np.sin(0.3)
    cycle = [[cos, sin], [-sin, cos]]
    twins = lgs.StateSpaceSystem(
        transition=linalg.block_diag(cycle, cycle),
        transition_cov=1,
        observation=[0.3, 0, 0.7, 0.1],
        observation_cov=1,
    )
    y = np.random.default_rng(0).normal(size=20_000)
    assert np.isinf(twins.filter(y).sd[-1]).all()
    for method in twins.smooth, twins.log_likelihood:
        with pytest.raises(lgs.UnidentifiedError, match="2 of the diffuse"):
            method(y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": np.ones((3, 2))}, "`transition` has shape"),
        ({"transition": np.ones((2, 2, 2))}, "`transition` varies over 2 steps, and 4"),
        ({"transition": 1e200 * np.eye(2), "observation": np.zeros((2, 2))}, "overflows"),
        ({"transition_cov": [[1, 2], [2, 1]]}, "`transition_cov` is not positive"),
        ({"transition_cov": [[1, 0.5], [0, 1]]}, "`transition_cov` is not symmetric"),
        ({"observation": np.ones((2, 3))}, "`observation` has shape"),
        ({"observation_cov": -1}, "`observation_cov` holds a negative"),
        ({"observation_cov": np.ones((2, 2))}, "`observation_cov` is singular"),
        ({"observation": [[0.3, 0.7], [0.9, 2.1]], "observation_cov": 0}, "At step 0"),
        ({"initial_cov": [1, np.nan]}, "`initial_cov` holds"),
        ({"initial_mean": [1, 2, 3]}, "`initial_mean` has shape"),
        ({"control": [1, 0]}, "`controls` must be given"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"transition": np.eye(2), "transition_cov": 1, "observation_cov": 1, "initial_cov": 1}
    with pytest.raises(ValueError, match=message):
        lgs.StateSpaceSystem(**good | change).smooth(np.ones((5, 2)))


def test_a_short_series_is_not_compiled():
    code = (
        "import pymc_lgs as lgs; from pymc_lgs.runtime import jit; jit._compile = None;"
        "lgs.StateSpaceSystem(transition_cov=1, observation_cov=1).smooth([*range(100)])"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("decay", "step", "noise"),
    [(0.0, 0.0, 1.0), (-0.8, 0.0, 1.0), (1.0, 1.0, 1e-12), (1.0, 1e-20, 1.0), (-1.1, 1e9, 1e-9)],
)
def test_a_single_state_at_extreme_scales(decay, step, noise):
    y = np.random.default_rng(0).normal(size=STEPS)
    y[[0, 4, 5, -1]] = np.nan
    seen, spread = ~np.isnan(y), np.eye(STEPS) - decay * np.eye(STEPS, k=-1)
    with mpmath.workdps(90):
        spread = precise(spread) ** -1
        answer = condition_precisely(
            spread * mpmath.diag([1e16] + [step] * (STEPS - 1)) * spread.T,
            precise(np.eye(STEPS)[seen]),
            mpmath.eye(int(seen.sum())) * noise,
            precise(y[seen]),
        )
    path = lgs.StateSpaceSystem(
        transition=decay, transition_cov=step, observation_cov=noise, initial_cov=1e16
    ).smooth(y)
    assert_close(path.mean, answer.mean)
    assert_close(path.cov, answer.cov)
    np.testing.assert_allclose(path.sd, np.sqrt(np.diag(answer.cov)), rtol=1e-9)
    assert_close(path.log_likelihood, answer.log_evidence)


def test_a_single_diffuse_state_that_is_first_seen_late():
    y = np.r_[np.full(20, np.nan), 2.0, np.full(90, np.nan)]
    path = lgs.StateSpaceSystem(transition_cov=3, observation_cov=1).smooth(y)
    assert_close(path.mean, np.full(111, 2.0))
    assert_close(path.sd**2, 1 + 3 * abs(np.arange(111) - 20))
