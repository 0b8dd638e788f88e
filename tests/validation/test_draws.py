"""Draws against draws, with Monte Carlo error on both sides."""

import numpy as np
import pytest
from scipy import special, stats

import pymc_lgs as lgs
from tests.validation.synthetic import normal_chains, tree


def funnel(seed, **options):
    """A half-Cauchy scale, effects without moments, a discrete variable and a constant."""
    scores = normal_chains(5, seed, **options)
    tau = stats.halfcauchy.ppf(special.ndtr(scores[..., 0]))
    return {
        "tau": tau,
        "theta": tau[..., None] * scores[..., 1:3],
        "mu": 0.6 * scores[..., 0] + 0.8 * scores[..., 3],
        "switch": np.digitize(scores[..., 4], [0, 3.5]),
        "one": np.ones_like(tau),
    }


def check(claimed, sampled):
    return lgs.validate(posterior=tree(**claimed), idata=tree(**sampled), random_seed=0)


@pytest.fixture(scope="module")
def sampled():
    return funnel(seed=0)


@pytest.mark.parametrize("seed", range(1, 6))
def test_heavy_tails_agree(sampled, seed):
    assert check(funnel(seed, draws=2000, chains=3), sampled).verdict == "agree"


def test_the_error_of_the_shorter_side_is_allowed_for():
    precise = {"x": normal_chains(40, seed=0, draws=5000, memory=0)}
    rough = {"x": normal_chains(40, seed=1, draws=250, memory=0)}
    for result in (check(precise, rough), check(rough, precise)):
        assert result.verdict == "agree"
        assert result.table.xs("mean", level="statistic")["z"].std() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("name", "spoil", "row"),
    [
        ("tau", lambda tau: 1.3 * tau, ("tau", "mean")),
        ("tau", lambda tau: np.where(tau < 0.1, tau + 0.1, tau), ("tau", "5% quantile")),
        ("mu", lambda mu: mu + 0.2, ("mu", "mean")),
        ("mu", lambda mu: 1.15 * mu, ("mu", "sd")),
        ("mu", lambda mu: mu[::-1], ("tau, mu", "correlation")),
        ("switch", lambda switch: 2 * switch, ("switch", "sd")),
        ("one", lambda one: 1.01 * one, ("one", "mean")),
    ],
)
def test_a_spoilt_variable_is_found(sampled, name, spoil, row):
    claimed = funnel(seed=1, draws=5000)
    result = check(claimed | {name: spoil(claimed[name])}, sampled)
    assert result.verdict == "disagree"
    assert result.table["differs"][row]


def test_poor_chains_under_test_are_inconclusive(sampled):
    result = check(funnel(seed=1, memory=0.99), sampled)
    assert result.verdict == "inconclusive"
    assert result.cause.startswith("In the posterior under test")


@pytest.mark.slow
def test_false_alarms_stay_below_one_percent():
    verdicts = [
        check(funnel(2 * seed, draws=1000), funnel(2 * seed + 1, draws=1000)).verdict
        for seed in range(400)
    ]
    assert verdicts.count("disagree") <= 4
    assert verdicts.count("agree") >= 380
