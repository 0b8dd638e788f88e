"""Long series, over which the covariance settles, against a filter that never assumes so."""

import numpy as np
import pytest
from scipy import linalg

import pymc_lgs as lgs
from pymc_lgs.factors.kalman import steady
from tests.systems.oracles import assert_close, assert_draws_match
from tests.systems.test_state_space import random_system, with_statsmodels

STEPS = 1500


@pytest.fixture(autouse=True)
def frequent_tests(monkeypatch):
    monkeypatch.setattr(steady, "_WORK_BETWEEN_TESTS", 0)


def steady_steps(result):
    stretches = result._factor._stretches
    return sum(run.stop - run.start for run, kind in stretches if isinstance(kind, steady.Steady))


def long_system(seed, steps=STEPS):
    """Return a system with a change of regime, and data with a gap and a sensor that fails."""
    given, stacks, y, _ = random_system(seed, varying=False)
    rng = np.random.default_rng(seed)
    given["transition"] *= 0.9 / max(1, *abs(np.linalg.eigvals(given["transition"])))
    given["transition_cov"] = given["transition_cov"] * (
        1 + (np.arange(steps) > 0.8 * steps)[:, None, None]
    )
    for name in (name for name in stacks if not name.startswith("initial")):
        stacks[name] = np.broadcast_to(given[name], (steps, *stacks[name].shape[1:]))
    y = rng.normal(size=(steps, y.shape[1]))
    y[steps // 4], y[steps // 2 :, 1:2] = np.nan, np.nan
    return given, stacks, y, rng.normal(size=(steps, 2))


@pytest.mark.parametrize("seed", range(8))
def test_every_result_matches_statsmodels(seed):
    given, stacks, y, controls = long_system(seed)
    system, peer = lgs.StateSpaceSystem(**given), with_statsmodels(stacks, y, controls)
    filtered, path = system.filter(y, controls), system.smooth(y, controls)
    assert steady_steps(path) > STEPS / 4
    assert_close(filtered.mean, peer.filtered_state.T)
    assert_close(filtered.step_cov, peer.filtered_state_cov.T)
    assert_close(filtered.sd**2, peer.filtered_state_cov.diagonal())
    assert_close(path.mean, peer.smoothed_state.T)
    assert_close(path.sd**2, peer.smoothed_state_cov.diagonal())
    assert_close(path.step_cov, peer.smoothed_state_cov.T)
    assert_close(path.log_likelihood, peer.llf)
    assert_close(system.log_likelihood(y, controls), peer.llf)
    later = system.update(y[:-9], controls[:-9]).filter(y[-9:], controls[-9:])
    assert_close(later.mean, peer.filtered_state.T[-9:])


def test_the_path_is_still_a_joint_gaussian():
    y = np.random.default_rng(0).normal(size=150)
    path = lgs.StateSpaceSystem(transition_cov=4, observation_cov=1).smooth(y)
    differences = np.diff(np.eye(150), axis=0)
    cov = linalg.inv(np.eye(150) + differences.T @ differences / 4)
    assert steady_steps(path) > 50
    assert_close(path.mean, cov @ y)
    assert_close(path.cov, cov)
    assert_draws_match(path, 4000)


def test_a_forecast_settles_at_the_stationary_distribution():
    system = lgs.StateSpaceSystem(transition=0.5, transition_cov=3, observation_cov=1)
    ahead = system.forecast([2.0], STEPS)
    decay = 0.5 ** np.arange(1, STEPS + 1)
    assert steady_steps(ahead.states) > STEPS / 2
    assert_close(ahead.observations.mean, 2 * decay)
    assert_close(ahead.observations.sd**2, 5 - 3 * decay**2)


def test_a_slow_drift_has_not_settled():
    system = lgs.StateSpaceSystem(transition_cov=1e-14, observation_cov=1, initial_cov=1)
    filtered = system.filter(np.full(200_000, np.nan))
    assert not steady_steps(filtered)
    assert (filtered.sd[-1] ** 2 - 1) == pytest.approx(2e-9, rel=0.1)


def test_a_cycle_has_not_settled():
    swap = [[0, 1], [1, 0]]
    system = lgs.StateSpaceSystem(
        transition=swap, transition_cov=0, observation_cov=1, initial_cov=[1, 4]
    )
    sd = system.filter(np.full((STEPS, 2), np.nan)).sd
    assert_close(sd, np.tile([[1, 2], [2, 1]], (STEPS // 2, 1)))


def test_a_rotation_that_keeps_its_covariance_still_turns_the_path():
    cos, sin = np.cos(0.3), np.sin(0.3)
    system = lgs.StateSpaceSystem(
        transition=[[cos, sin], [-sin, cos]], transition_cov=0, observation_cov=1, initial_cov=1
    )
    path = system.smooth(np.full((200, 2), np.nan))
    assert steady_steps(path)
    assert_close(path.cov[0, ::2], np.cos(0.3 * np.arange(200)))
