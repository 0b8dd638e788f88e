"""With hyperparameters, cross-validation equals quadrature within Monte Carlo error."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_lgs as lgs
from pymc_lgs.comparison.averaging import averaged
from tests.comparison import refits

RNG = np.random.default_rng(0)
STEPS, EYE = np.arange(30), np.eye(30)
GROUP = STEPS // 3
SAME = GROUP[:, None] == GROUP
Y = RNG.normal(size=10)[GROUP] + 0.7 * RNG.normal(size=30)


def assert_within_error(result, expected):
    errors = np.sqrt(1 / result.n_eff_i - 1 / result.n_samples)
    assert (abs(result.elpd_i - expected) < 5 * errors + 1e-3).all()
    assert abs(result.elpd - expected.sum()) < 4 * result.mcse < 0.5


@pytest.fixture(scope="module")
def multilevel():
    with pm.Model() as model:
        effects = pm.HalfNormal("tau", 1) * pm.Normal("z", shape=10)
        pm.Normal("y", effects[GROUP], pm.HalfNormal("sigma", 1), observed=Y)
    return model, lgs.sample(model=model, random_seed=1)


@pytest.fixture(scope="module")
def grid():
    scales, log_mass = refits.half_normal_grid(1, 60)
    covariances = scales[:, None, None, None] ** 2 * SAME + scales[:, None, None] ** 2 * EYE
    return covariances.reshape(-1, 30, 30), np.add.outer(log_mass, log_mass).ravel()


@pytest.mark.parametrize("labels", [None, GROUP])
def test_unknown_scales(multilevel, grid, labels):
    expected = refits.held_out_by_quadrature(Y, *grid, STEPS if labels is None else labels)
    assert_within_error(lgs.loo(*multilevel, labels, draws=2000), expected)


def test_pit_values(multilevel, grid):
    pit, (covariances, log_mass) = lgs.loo(*multilevel).pit, grid
    rest = covariances[:, 1:, 1:]
    gain = np.linalg.solve(rest, covariances[:, 1:, :1])[..., 0]
    sd = np.sqrt(covariances[:, 0, 0] - (gain * covariances[:, 1:, 0]).sum(axis=1))
    fit = np.linalg.solve(rest, Y[1:]) @ Y[1:] + np.linalg.slogdet(rest)[1]
    weights, values = special.softmax(log_mass - fit / 2), stats.norm.cdf(Y[0], gain @ Y[1:], sd)
    mean = weights @ values
    assert abs(pit[0] - mean) < 5 * np.sqrt(weights @ (values - mean) ** 2 / 1000)


def test_a_coefficient_that_multiplies_the_data_is_weighted():
    with pm.Model() as model:
        pm.AR("y", pm.Normal("rho", 0, 0.3, shape=1), 1, init_dist=pm.Normal.dist(), observed=Y)
    rhos = np.linspace(-0.5, 1.2, 200)
    filters = np.linalg.inv(EYE - rhos[:, None, None] * np.eye(30, k=-1))
    grid = filters @ filters.mT, stats.norm.logpdf(rhos, 0, 0.3)
    assert lgs.analyze(model).kind == "exact"
    assert_within_error(lgs.loo(model), refits.held_out_by_quadrature(Y, *grid, STEPS))


def test_a_model_without_latents():
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(30), SAME + pm.HalfNormal("sigma", 1) ** 2 * EYE, observed=Y)
    scales, log_mass = refits.half_normal_grid(1)
    idata = xr.DataTree.from_dict({"posterior": draws_from_grid(scales, log_mass)})
    grid = SAME + scales[:, None, None] ** 2 * EYE, log_mass
    assert_within_error(lgs.loo(model, idata), refits.held_out_by_quadrature(Y, *grid, STEPS))


def draws_from_grid(scales, log_mass):
    fits = [stats.multivariate_normal.logpdf(Y, cov=SAME + s**2 * EYE) for s in scales]
    draws = np.random.default_rng(1).choice(scales, (2, 500), p=special.softmax(log_mass + fits))
    return xr.Dataset({"sigma": (("chain", "draw"), draws)})


def test_a_discrete_changepoint():
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", 5, 24)
        pm.Normal("y", pm.math.switch(change > STEPS, pm.Normal("level"), 0), 1.5, observed=Y)
    before = np.arange(5, 25)[:, None] > STEPS
    grid = before[:, :, None] * before[:, None] + 2.25 * EYE, np.zeros(20)
    assert_within_error(lgs.loo(model), refits.held_out_by_quadrature(Y, *grid, STEPS))


def test_it_stands_beside_arviz_in_compare(multilevel):
    model, idata = multilevel
    draws = idata.posterior
    mean = (draws["tau"] * draws["z"]).values[..., GROUP]
    log_likelihood = stats.norm.logpdf(Y, mean, draws["sigma"].values[..., None])
    tree = az.from_dict({"posterior": {"z": mean}, "log_likelihood": {"y": log_likelihood}})
    with pm.Model() as pooled:
        pm.Normal("y", pm.Normal("mu"), 1, observed=Y)
    results = {"ours": lgs.loo(model, idata), "theirs": az.loo(tree, pointwise=True)}
    table = az.compare(results | {"pooled": lgs.loo(pooled)}, round_to="none")
    assert table.index[-1] == "pooled"
    assert abs(table.elpd["ours"] - table.elpd["theirs"]) < 0.5


@pytest.mark.filterwarnings("ignore:Estimated shape")
@pytest.mark.parametrize("smooth", [False, True])
def test_the_weights_are_those_of_arviz(smooth):
    draws = np.random.default_rng(1).normal(size=(1000, 1))
    held_out = -np.array([0.1, 0.3, 0.45]) * (draws + 0.2) ** 2
    averages, _ = averaged(lambda k: np.stack([held_out[k]] * 2), draws, smooth)
    tree = az.from_dict({"posterior": {"x": draws.T}, "log_likelihood": {"y": held_out[None]}})
    expected = az.loo(tree, pointwise=True, reff=1.0)
    np.testing.assert_allclose(averages.held_out, expected.elpd_i, atol=2e-3)
    np.testing.assert_allclose(averages.pareto_k, expected.pareto_k, atol=0.02)


def test_scores_that_jump_are_not_interpolated():
    draws = np.random.default_rng(1).normal(size=(500, 2))
    scores = np.where(draws[:, :1, None] > 0.3, -1.0, -2.0) * np.ones((2, 1))
    tried, plain = (averaged(lambda k: scores[k].copy(), draws, s)[0] for s in (True, False))
    np.testing.assert_array_equal(tried, plain)


def test_an_influential_point_is_refitted():
    y = np.exp(np.append(Y, 40) / 10)
    with pm.Model():
        pm.LogNormal("y", pm.Normal("mu"), pm.HalfNormal("sigma", 1), observed=y)
        result = lgs.loo()
    scales = np.linspace(0.01, 2, 2000)
    grid = 1 + scales[:, None, None] ** 2 * np.eye(31), stats.halfnorm.logpdf(scales)
    outlier = refits.held_out_by_quadrature(np.log(y), *grid, np.arange(31) == 30)[1] - np.log(
        y[30]
    )
    assert not result.warning
    assert result.elpd_i[30] == pytest.approx(outlier, abs=0.1)


def test_a_fold_that_cannot_be_refitted_leaves_the_error_unknown(monkeypatch):
    monkeypatch.setattr("pymc_lgs.comparison.loo._MOST_REFITS", 0)
    with pm.Model(), pytest.warns(UserWarning, match="Pareto k"):
        pm.Normal("y", pm.Normal("mu"), pm.HalfCauchy("sigma", 1), observed=np.append(Y, 40))
        result = lgs.loo()
    assert result.warning and list(np.flatnonzero(result.pareto_k > result.good_k)) == [30]
    assert result.mcse == np.inf


@pytest.mark.parametrize("seeds", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_the_error_of_six_groups_is_honest(seeds):
    labels, scores = STEPS // 5, []
    scales, log_mass = refits.half_normal_grid(2, 2000)
    grid = 4 + scales[:, None, None] ** 2 * (labels[:, None] == labels) + EYE / 4, log_mass
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        y = rng.standard_t(3, 6)[labels] + rng.normal(0, 0.5, 30)
        with pm.Model():
            effects = pm.Normal("u", pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 2), shape=6)
            pm.Normal("y", effects[labels], 0.5, observed=y)
            result = lgs.loo(groups=labels, random_seed=seed)
        assert result.mcse < 0.15
        scores.append(
            (result.elpd - refits.held_out_by_quadrature(y, *grid, labels).sum()) / result.mcse
        )
    assert stats.chi2.sf(np.sum(np.square(scores)), seeds) > 1e-3


def _walk(scale):
    pm.Normal("y", (scale * pm.Normal("e", shape=30)).cumsum(), 1, observed=Y)


def _process(scale):
    pm.MvNormal(
        "y", np.zeros(30), scale**2 * (1 + np.minimum.outer(STEPS, STEPS)) + EYE, observed=Y
    )


def _two_likelihoods(scale):
    walk = scale * pm.Normal("e", shape=30).cumsum()
    pm.Normal("y", walk[:24], 1, observed=Y[:24])
    pm.Normal("kept", walk[24:], 1, observed=Y[24:])


@pytest.mark.parametrize("write", [_walk, _process, _two_likelihoods])
def test_refits_of_blocks_of_a_series(write):
    count = 24 if write is _two_likelihoods else 30
    with pm.Model():
        write(pm.HalfNormal("scale", 1))
        result = lgs.loo(groups=STEPS[:count] // 6, var_names="y")
    scales, log_mass = refits.half_normal_grid(1, 2000)
    grid = scales[:, None, None] ** 2 * (1 + np.minimum.outer(STEPS, STEPS)) + EYE, log_mass
    assert not result.pareto_k.any()
    assert_within_error(result, refits.held_out_by_quadrature(Y, *grid, STEPS // 6)[: count // 6])


def test_draws_that_do_not_belong_are_refused(multilevel):
    model, idata = multilevel
    other = idata.copy()
    other["observed_data"] = idata["observed_data"].to_dataset() + 1
    with pytest.raises(ValueError, match="other values of 'y'"):
        lgs.loo(model, other)
    with pytest.raises(ValueError, match="no draws of 'tau'"):
        lgs.loo(model, lgs.sample(50, model=model, var_names=["sigma"], random_seed=1))
    with pytest.raises(ValueError, match="at least 100"):
        lgs.loo(model, idata, draws=20)


def test_bambi_draws_are_centred_again():
    bmb = pytest.importorskip("bambi")
    priors = {"Intercept": bmb.Prior("StudentT", nu=3, mu=0, sigma=2)}
    model = bmb.Model("y ~ x", pd.DataFrame({"y": Y, "x": 50.0 + STEPS}), priors=priors)
    reported = lgs.sample(250, model=model, random_seed=1)
    raw = lgs.sample(250, model=model.backend.model, random_seed=1)
    assert lgs.loo(model, reported).elpd == pytest.approx(lgs.loo(model.backend.model, raw).elpd)
    with pytest.raises(TypeError, match="Bambi's own intercept"):
        lgs.loo(model.backend.model, reported)
