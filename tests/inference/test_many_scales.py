"""Sampling with tens of hyperparameters, and the choice to leave a model to PyMC."""

import itertools

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from benchmarks import awkward, models
from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.inference.hyperparameters import Samplers
from pymc_lgs.inference.marginal import Marginal, MarginalGradient
from pymc_lgs.samplers.hmc.regions import Regions
from tests.inference.test_sample import QUIET, assert_mean, quadrature

Y = np.random.default_rng(0).normal(size=(60, 12))


def scales(groups=60, unit=1.0):
    with pm.Model() as model:
        s = pm.HalfNormal("s", unit, shape=(groups, 1))
        pm.Normal("y", pm.Normal("z", 0, unit, shape=(groups, 1)), s, observed=unit * Y[:groups])
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("groups", "unit", "route"),
    [(16, 1, "independence"), *((60, unit, "marginal HMC") for unit in (1e-6, 1, 1e5))],
)
def test_a_scale_for_each_group(groups, unit, route):
    draws = lgs.sample(model=scales(groups, unit), **QUIET).posterior
    assert draws.attrs["route"] == route
    s = np.arange(0.05, 5, 0.04)
    for k in range(0, groups, 8):
        _, *means = quadrature(
            s, -(s**2) / 2, lambda s: 1 + s**2 * np.eye(12), Y[k], lambda s: np.ones(12)
        )
        assert_mean(draws.s[..., k, 0] / unit, means[0])
        assert_mean(draws.z[..., k, 0] / unit, means[1])


def test_a_horseshoe_against_importance_sampling_from_its_prior():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 24)), np.array([2.5, -0.4, 1.1])
    with pm.Model() as model:
        sds = pm.HalfCauchy("tau", 0.05) * pm.HalfCauchy("local", 1, shape=24)
        pm.Normal("y", X @ (sds * pm.Normal("z", shape=24)), 0.7, observed=y)
    draws = lgs.sample(model=model, **QUIET).posterior
    assert draws.attrs["route"] == "marginal HMC"

    prior = stats.halfcauchy.rvs(size=(400_000, 25), random_state=rng) * [0.05, *[1] * 24]
    variances = (prior[:, :1] * prior[:, 1:]) ** 2
    cov = (variances @ (X[:, None] * X).reshape(9, 24).T).reshape(-1, 3, 3) + 0.49 * np.eye(3)
    weights = np.exp(-np.linalg.solve(cov, y) @ y / 2) / np.sqrt(np.linalg.det(cov))
    expected = np.average(np.log(prior), axis=0, weights=weights)
    assert_mean(np.log(draws.tau), expected[0])
    for k in range(24):
        assert_mean(np.log(draws.local[..., k]), expected[1 + k])


SMALL = {
    "horseshoe": lambda: models.horseshoe(20, 8),
    "wide": lambda: awkward.relevance(12, 120),
    "correlations": lambda: awkward.many_correlations(4, 6, 5),
    "noise by row": lambda: awkward.heteroscedastic(200, 4, 3),
    "volatility": lambda: awkward.volatile_level(30),
    "mixture": lambda: awkward.mixture_beside_a_line(50),
    "kernel": lambda: models.gaussian_process(30),
    "kernel by hand": lambda: models.gaussian_process(30, marginal=True),
}


@pytest.mark.parametrize("name", SMALL)
def test_the_gradient_is_the_slope_of_the_density(name):
    analysis, traced = examine(SMALL[name]())
    marginal, rng = Marginal(SplitModel(traced, analysis.gaussian)), np.random.default_rng(0)
    start = marginal.split.start
    theta, step = start + 0.3 * rng.normal(size=(3, len(start))), rng.normal(size=len(start)) / 1e4
    values, gradients = MarginalGradient(marginal)(theta)
    np.testing.assert_allclose(values, marginal.log_density(theta), rtol=1e-10)
    rise = (marginal.log_density(theta + step) - marginal.log_density(theta - step)) / 2
    np.testing.assert_allclose(gradients @ step, rise, rtol=1e-4)


def test_arguments_and_statistics():
    model = scales()
    first, second = (lgs.sample(30, chains=3, tune=5, model=model, **QUIET) for _ in "12")
    xr.testing.assert_equal(first, second)
    assert first.posterior.s.shape == (3, 30, 60, 1)
    assert first.sample_stats.energy.shape == (3, 30) and np.isfinite(az.bfmi(first).energy).all()
    for careful in ({"target_accept": 0.97}, {"nuts": {"target_accept": 0.97}}):
        found = lgs.sample(30, model=model, **careful, **QUIET).sample_stats
        assert found.acceptance_rate.mean() > 0.95 > first.sample_stats.acceptance_rate.mean()
    with pytest.raises(ValueError, match="initvals"):
        lgs.sample(model=model, initvals=[{}] * 3)


def with_two_modes():
    with scales() as model:
        pm.Normal("square", pm.Normal("root", 0, 5) ** 2, 0.5, observed=9.0)
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("initvals", [None, {"root": -3.0}])
def test_separate_modes_get_their_weights_from_any_start(initvals):
    draws = lgs.sample(model=with_two_modes(), initvals=initvals, **QUIET).posterior
    assert draws.attrs["route"] == "marginal HMC" and draws.attrs["modes"] == 2
    assert_mean(1.0 * (draws["root"] > 0), 0.5)


def test_walkers_that_do_not_mix_are_not_returned(monkeypatch, caplog):
    monkeypatch.setattr(Regions, "jump", lambda self, walkers, *_: walkers)
    monkeypatch.setattr(pm, "sample", lambda **settings: None)
    with caplog.at_level("INFO", "pymc_lgs"):
        assert lgs.sample(100, model=with_two_modes(), **QUIET) is None
    assert "do not mix in 'root'" in caplog.text


def test_walkers_that_mix_slowly_are_reported_by_name(monkeypatch):
    jump, turns = Regions.jump, itertools.cycle([True] + [False] * 29)
    monkeypatch.setattr(Regions, "jump", lambda *given: jump(*given) if next(turns) else given[1])
    with pytest.warns(UserWarning, match="slowly in 'root',") as caught:
        lgs.sample(2000, model=with_two_modes(), **QUIET)
    assert caught[0].filename == __file__


def behind_a_wall(limit):
    with scales() as model:
        pm.Potential("wall", pm.math.switch(model["s"][0, 0] < limit, 0, -np.inf))
    return model


def test_a_few_divergences_are_reported():
    with pytest.warns(UserWarning, match="divergences"):
        idata = lgs.sample(model=behind_a_wall(1.8), **QUIET)
    assert idata.sample_stats.diverging.any() and idata.posterior.s[..., 0, 0].max() < 1.8


def test_a_run_with_many_divergences_is_not_returned(monkeypatch, caplog):
    monkeypatch.setattr(pm, "sample", lambda **settings: None)
    with caplog.at_level("INFO", "pymc_lgs"):
        found = lgs.sample(100, model=behind_a_wall(1.0), initvals={"s": [[0.5]] * 60}, **QUIET)
    assert found is None and "diverged" in caplog.text


def scales_from_a_scan():
    with pm.Model() as model:
        s = pytensor.scan(
            lambda x, last: x + last / 2,
            pm.HalfNormal("x", shape=60),
            np.float64(0),
            return_updates=False,
        )
        pm.Normal("y", pm.Normal("z", shape=(60, 1)), s[:, None], observed=Y)
    return model


@pytest.mark.parametrize(
    ("build", "integrates"),
    [
        pytest.param(lambda: awkward.relevance(1000, 150), False, id="costly and easy for NUTS"),
        pytest.param(lambda: models.horseshoe(100, 150), True, id="costly and hard for NUTS"),
        pytest.param(lambda: awkward.heteroscedastic(3000, 40, 30), False, id="noise by row"),
        pytest.param(lambda: models.unknown_field(60), True, id="the scale of a field"),
        pytest.param(awkward.spike_and_slab, False, id="many indicators"),
        pytest.param(scales_from_a_scan, False, id="no gradient"),
    ],
)
def test_pymc_gets_the_models_that_it_samples_faster(build, integrates, monkeypatch):
    monkeypatch.setattr(Samplers, "_completed", lambda *arguments: "ours")
    monkeypatch.setattr(pm, "sample", lambda **settings: "PyMC's")
    assert lgs.sample(model=build(), **QUIET) == ("ours" if integrates else "PyMC's")


@pytest.mark.filterwarnings("error::UserWarning")
def test_initvals_reveal_a_mode_that_no_search_could_find():
    with scales(25):
        x = pm.NormalMixture("x", [0.9, 0.1], [2000, 0], [0.001, 1], initval=0)
        pm.Potential("fitted", 0 * x)
        draws = lgs.sample(initvals=[{"x": 2000.0}, *[{"x": 0.0}] * 3], **QUIET).posterior
    assert_mean(1.0 * (draws.x > 1000), 0.9)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_infinite_derivative_in_a_branch_that_is_not_taken():
    with scales(30):
        pm.Poisson("counts", np.array([0.0, 2.0]) * pm.Gamma("rate", 3, 1), observed=[0, 3])
        pm.TruncatedNormal("positive", pm.Normal("centre"), 1, lower=0, observed=[0.5])
        draws = lgs.sample(**QUIET).posterior
    assert draws.attrs["route"] == "marginal HMC"
    assert_mean(draws.rate, 2.0)


def test_data_far_from_the_scale_of_the_prior():
    with pm.Model():
        noise = pm.HalfCauchy("s", 1, shape=(25, 1))
        pm.Normal("y", pm.Normal("z", 0, 1e7, shape=(25, 1)), noise, observed=1e6 * Y[:25])
        draws = lgs.sample(**QUIET).posterior
    assert draws.attrs["route"] == "marginal HMC"
    # Both priors are at their limits, so the variance is inverse gamma.
    assert_mean(draws.s[..., 0, 0] ** -2 * 1e12, 1 / Y[0].var())


@pytest.mark.parametrize("size", [1, 20])
def test_walkers_that_sink_towards_a_zero_scale_show_an_improper_posterior(size):
    with scales(), pytest.raises(lgs.UnidentifiedError, match="'x' is improper"):
        same = np.ones((3, size))
        pm.Normal("same", pm.Normal("m", shape=size), pm.HalfNormal("x", shape=size), observed=same)
        lgs.sample(40, **QUIET)


def test_walkers_that_drift_without_bound_show_an_improper_posterior():
    with pm.Model(), pytest.raises(lgs.UnidentifiedError, match="'s' is improper"):
        pm.Normal("y", pm.Normal("z", shape=30), pm.HalfFlat("s", shape=30), observed=Y[:30, 0])
        lgs.sample(**QUIET)
