"""Ordinary models on which one local search goes wrong, and posteriors that have no integral."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytest import approx

import pymc_lgs as lgs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def seeds(count):
    return pytest.mark.parametrize(
        "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, count))]
    )


def draws(seed=0):
    return lgs.sample(random_seed=seed, progressbar=False).posterior


@seeds(20)
def test_a_fast_wave_is_not_taken_for_noise(seed):
    x = np.linspace(0, 10, 100)
    y = 2 * np.sin(x / 2) + 0.4 * np.sin(8 * x) + np.random.default_rng(1).normal(0, 0.1, 100)
    with pm.Model():
        kernel = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("ls", 2, 1))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, pm.HalfNormal("s"))
        assert float(draws(seed)["ls"].mean()) == approx(0.34, abs=0.02)
        assert lgs.evidence(random_seed=seed).log_evidence == approx(-8.17, abs=0.06)


@seeds(10)
def test_a_period_is_not_taken_for_its_multiple(seed):
    rng = np.random.default_rng(1)
    x = np.sort(rng.uniform(0, 20, 50))
    y = np.sin(2 * np.pi * x / 1.1) + 0.5 * np.cos(4 * np.pi * x / 1.1) + rng.normal(0, 0.2, 50)
    with pm.Model():
        shape = pm.gp.cov.Periodic(1, period=pm.LogNormal("p", 1, 0.75), ls=pm.Gamma("ls", 4, 4))
        gp = pm.gp.Marginal(cov_func=pm.HalfNormal("eta", 2) ** 2 * shape)
        gp.marginal_likelihood("y", x[:, None], y, pm.HalfNormal("s"))
        assert float(draws(seed)["p"].median()) == approx(1.1, abs=0.01)


@seeds(12)
def test_loadings_take_the_sign_of_the_pinned_one(seed):
    rng = np.random.default_rng(0)
    traits = rng.multivariate_normal([0, 0], [[0.4, 0.25], [0.25, 0.55]], 283).repeat(3, axis=1)
    noise = [0.35, 0.3, 0.45, 0.65, 0.5, 0.65]
    y = rng.normal(5.3 + traits * [1, 0.97, 0.95, 1, 0.8, 0.86], noise)
    with pm.Model():
        loading = pm.Deterministic("loading", pm.Normal("free", 1, 10, shape=6)[::3].set(1))
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, size=2))
        score = pm.MvNormal("score", 0, chol=chol, shape=(283, 2))[:, np.arange(6) // 3]
        mean = pm.Normal("level", 3, 10, shape=6) + score * loading
        pm.Normal("y", mean, pm.InverseGamma("sigma", 5, 10, shape=6), observed=y)
        found = draws(seed)["loading"].median(("chain", "draw")).values
    assert found == approx([1, 0.93, 0.86, 1, 0.79, 0.87], abs=0.05)


@seeds(8)
@pytest.mark.parametrize("repeats", [1, 5])
def test_loadings_take_both_signs_equally(repeats, seed):
    rng, truth = np.random.default_rng(0), [1, 0.8, -0.6, 0.9] * repeats
    y = rng.normal(np.outer(rng.normal(size=100), truth), 0.5)
    with pm.Model():
        mean = pm.Normal("f", shape=(100, 1)) * pm.Normal("l", shape=len(truth))
        pm.Normal("y", mean, pm.HalfNormal("s", shape=len(truth)), observed=y)
        assert (draws(seed)["l"].values[..., 0] > 0).mean() == approx(0.5, abs=0.06)


@seeds(8)
def test_a_period_beside_many_scales(seed):
    rng = np.random.default_rng(0)
    t, group = rng.uniform(0, 60, 300), np.arange(300) % 30
    y = rng.normal(np.sin(5.3 * t + 1), rng.uniform(0.3, 1, 30)[group])
    with pm.Model():
        angle, b = pm.Uniform("w", 0.1, 10) * t, pm.Normal("b", shape=2)
        mean = b[0] * pt.sin(angle) + b[1] * pt.cos(angle) + pm.Normal("level", shape=30)[group]
        pm.Normal("y", mean, pm.HalfNormal("s", shape=30)[group], observed=y)
        found = draws(seed)
    assert found.attrs["route"] == "marginal HMC" and found["w"].values == approx(5.3, abs=0.03)


def groups(count, scale):
    rng, group = np.random.default_rng(0), np.arange(5 * count) % count
    u = pm.Normal("u", pm.Flat("mu"), scale, shape=count)
    y = rng.normal(size=count)[group] + rng.normal(size=len(group))
    pm.Normal("y", u[group], pm.HalfNormal("s"), observed=y)


def line(y):
    mean = pm.Normal("a") + pm.Normal("b") * np.linspace(0, 1, len(y))
    pm.Normal("y", mean, pm.HalfNormal("tau"), observed=y)


IMPROPER = {
    "one group": lambda: groups(1, pm.HalfFlat("tau")),
    "two groups": lambda: groups(2, pm.HalfFlat("tau")),
    "a flat prior on the log scale": lambda: groups(8, pt.exp(pm.Flat("tau"))),
    "constant data": lambda: line(np.full(9, 0.37)),
    "data without noise": lambda: line(np.linspace(0.3, 2, 30)),
}


@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_posterior_is_named(name):
    with pm.Model(), pytest.raises(lgs.UnidentifiedError, match="of 'tau' is improper"):
        IMPROPER[name]()
        draws()


def test_three_groups_bound_a_flat_scale():
    with pm.Model():
        groups(3, pm.HalfFlat("tau"))
        assert 0.1 < draws()["tau"].median() < 10


def test_tiny_noise_is_not_taken_for_none():
    with pm.Model():
        line(np.linspace(0.3, 2, 30) + np.random.default_rng(0).normal(0, 1e-12, 30))
        assert float(draws()["tau"].median()) == approx(1e-12, rel=0.3, abs=0)


def test_mass_that_only_one_search_reaches_is_reported():
    with pm.Model():
        pm.Normal("y", pm.Normal("a"), pm.HalfNormal("s"), observed=[1.0, 2.0])
        x = pm.Normal("x", 0, 1e4, initval=4.5)
        needle = pm.NormalMixture.dist([0.5, 0.5], [0, 4.5], [1, 1e-5])
        pm.Potential("needle", pm.logp(needle, x))
        with pytest.warns(UserWarning, match="searches disagree about the modes of 's', 'x'"):
            found = draws()
        assert found.attrs["mode_disagreement"] == approx(np.log(2), abs=0.05)
        assert lgs.evidence().error == approx(np.log(2), abs=0.05)
