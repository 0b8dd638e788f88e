"""The exact solver gets only so much work, after which the next route runs."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_lgs as lgs
from pymc_lgs.inference import marginal
from pymc_lgs.integration.pointwise import Pointwise
from tests.inference.test_sample import QUIET


@pytest.fixture
def solutions(monkeypatch):
    """Receives an entry for each point that the exact solver is given."""
    calls, solution = [], Pointwise.solution
    monkeypatch.setattr(Pointwise, "solution", lambda *given: calls.append(1) or solution(*given))
    monkeypatch.setattr(pm, "sample", lambda **settings: None)
    return calls


def test_a_funnel_of_centred_effects_goes_to_pymc(solutions):
    rng = np.random.default_rng(73)
    y = rng.binomial(12, special.expit(0.3 + rng.normal(0, 0.3, 16)))
    with pm.Model():
        u = pm.Normal("u", pm.Normal("a", 0, 3), pm.HalfNormal("tau"), shape=16)
        pm.Binomial("y", 12, logit_p=u, observed=y)
        assert lgs.sample(**QUIET) is None
    assert len(solutions) < 15_000


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
def test_two_walks_seen_with_almost_no_noise(solutions, seed):
    steps = np.random.default_rng(seed).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 1150)
    walks = steps.cumsum(axis=0)
    x, y = ((walks - walks.mean(0)) / walks.std(0)).T
    with pm.Model():
        shared = {"init_dist": pm.Normal.dist(0, 10), "shape": 1150}
        a, b = (
            pm.GaussianRandomWalk(k, sigma=pm.Exponential(f"sd_{k}", 50), **shared) for k in "ab"
        )
        pm.Normal("y", a + b * x, pm.HalfNormal("sigma", 0.1), observed=y)
        assert lgs.sample(**QUIET).posterior.attrs["route"] == "independence"
    assert len(solutions) < 100


def test_a_spent_budget_changes_the_route(solutions, monkeypatch, caplog):
    x = np.linspace(0, 1, 30)
    with pm.Model(), caplog.at_level("INFO", "pymc_lgs"):
        y = np.random.default_rng(0).normal(x, 1e-11)
        pm.Normal("y", pm.Normal("b") * x, pm.HalfNormal("s"), observed=y)
        assert lgs.sample(**QUIET).posterior.attrs["route"] == "independence"
        monkeypatch.setattr(marginal, "_LEAST_PATIENCE", 0.01)
        monkeypatch.setattr(marginal, "_PATIENCE", 0)
        assert lgs.sample(**QUIET) is None
    assert "exact solver" in caplog.text
