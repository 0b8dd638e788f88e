"""Variables that no data depend on stay out of the fit, and are drawn from their conditional."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from tests.inference.test_sample import QUIET, assert_mean

Y = np.array([0.3, 1.1, 0.8, -0.2, 0.5])
MEAN, VARIANCE = Y.sum() / 6, 1 / 6
X, NEW = np.arange(12.0)[:, None], np.linspace(0.5, 14, 11)[:, None]
CURVE = np.sin(X[:, 0] / 2) + np.cos(7 * X[:, 0]) / 4


def known():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        pm.Normal("y", pm.Normal("m"), 1, observed=Y)
    return model


def unknown():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        pm.Normal("y", pm.Normal("m"), pm.HalfNormal("s"), observed=Y)
    return model


def fit(model, **options):
    return lgs.sample(model=model, **QUIET | options).posterior


def test_counts_on_a_gaussian_latent():
    with known() as model:
        count = pm.Poisson("count", pt.exp(model["m"]), dims="site")
        pm.Deterministic("total", count.sum())
        pm.Binomial("kept", count, 0.25, dims="site")
        pm.Normal("leaf", 2 * model["m"], 1)
    analysis, draws = lgs.analyze(model), fit(model)
    assert (analysis.kind, analysis.route, draws.attrs["route"]) == ("exact",) * 3
    assert (analysis.gaussian, analysis.predictive) == (["m", "leaf"], ["count", "kept"])
    assert list(draws) == ["m", "count", "kept", "leaf", "total"]
    assert draws["kept"].dims == ("chain", "draw", "site") and draws["kept"].dtype == np.int64
    assert_mean(draws["kept"].sel(site="south"), np.exp(MEAN + VARIANCE / 2) / 4)
    assert (draws["kept"] <= draws["count"]).all()
    assert (draws["total"] == draws["count"].sum("site")).all()
    xr.testing.assert_equal(draws, fit(model))

    post = pickle.loads(pickle.dumps(lgs.posterior(model)))
    assert post.names == ["m", "leaf"] and "total" not in post
    assert post["leaf"].sd == pytest.approx(np.sqrt(4 * VARIANCE + 1))
    expected = stats.multivariate_normal(np.zeros(5), 1 + np.eye(5)).logpdf(Y)
    assert lgs.evidence(model) == pytest.approx((expected, 0))
    assert lgs.loo(model).elpd == pytest.approx(lgs.loo(known()).elpd)


LEAVES = {
    "StudentT": (lambda m, s: pm.StudentT("z", nu=9, mu=m, sigma=s), lambda m, s: m),
    "Gamma": (lambda m, s: pm.Gamma("z", 2, 1 / s), lambda m, s: 2 * s),
    "Uniform": (lambda m, s: pm.Uniform("z", m, m + s), lambda m, s: m + s / 2),
    "Censored": (
        lambda m, s: pm.Censored("z", pm.Normal.dist(0, s), lower=0, upper=None),
        lambda m, s: s / np.sqrt(2 * np.pi),
    ),
    "Categorical": (
        lambda m, s: pm.Categorical("z", logit_p=pt.stack([0, m])),
        lambda m, s: 1 / (1 + np.exp(-m)),
    ),
    "Dirichlet": (
        lambda m, s: pm.Dirichlet("z", pt.stack([1, 1 + s])),
        lambda m, s: (1 + s) / (2 + s),
    ),
    "StickBreakingWeights": (
        lambda m, s: pm.StickBreakingWeights("z", s, 1),
        lambda m, s: s / (1 + s),
    ),
    "Mixture": (
        lambda m, s: pm.NormalMixture("z", [0.2, 0.8], pt.stack([m, 3]), s),
        lambda m, s: 0.2 * m + 2.4,
    ),
    "MvNormal": (
        lambda m, s: pm.MvNormal("z", m * np.ones(12), s**2 * (0.5 + np.eye(12))),
        lambda m, s: m,
    ),
    "ZeroSumNormal": (lambda m, s: pm.ZeroSumNormal("z", s, shape=3), lambda m, s: 0 * m),
    "AR": (
        lambda m, s: pm.AR("z", [0.9], sigma=s, init_dist=pm.Normal.dist(m, 0.1), shape=6),
        lambda m, s: 0.9**5 * m,
    ),
    "walk of StudentT": (
        lambda m, s: pm.RandomWalk(
            "z", init_dist=pm.Normal.dist(m), innovation_dist=pm.StudentT.dist(9, mu=s), steps=2
        ),
        lambda m, s: m + 2 * s,
    ),
}


@pytest.mark.parametrize("family", LEAVES)
def test_a_leaf_of_any_family(family):
    leaf, mean = LEAVES[family]
    with unknown() as model:
        leaf(model["m"], model["s"])
    analysis, draws = lgs.analyze(model), fit(model)
    assert (analysis.gaussian, analysis.remaining, analysis.predictive) == (["m"], ["s"], ["z"])
    xr.testing.assert_equal(draws["s"], fit(unknown())["s"])
    expected = mean(draws["m"], draws["s"])
    error = draws["z"].isel(dict.fromkeys(draws["z"].dims[2:], -1)) - expected
    assert_mean(error, 0)
    assert_mean(error * (draws["m"] - draws["m"].mean()), 0)


def above(bound):
    return pm.distributions.transforms.Interval(bounds_fn=lambda *inputs: (bound, None))


NOT_FORWARD = {
    "a Potential reads it": lambda m: pm.Potential("p", -(pm.Laplace("z", m, 1) ** 2)),
    "ordered": lambda m: pm.Normal(
        "z", m, shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
    ),
    "interval": lambda m: pm.Normal("z", m, transform=pm.distributions.transforms.Interval(-1, 1)),
    "log": lambda m: pm.Normal("z", m, transform=pm.distributions.transforms.log, initval=1),
    "the bound of a transform": lambda m: pm.Normal(
        "w", transform=above(pm.Laplace("z", m, 1)), initval=9
    ),
    "improper": lambda m: pm.HalfFlat("z"),
    "own density": lambda m: pm.CustomDist("z", m, logp=lambda z, m: -abs(z) * pt.exp(m)),
    "a mean that may be negative": lambda m: pm.Poisson("z", m),
    "far from its bound": lambda m: pm.Poisson("z", 500 + m),
    "a narrow gap": lambda m: pm.Poisson("z", abs(m - 1.5) - 0.02),
    "no mass below a bound": lambda m: pm.Truncated("z", pm.Exponential.dist(1), upper=m + 50),
    "no mass above a bound": lambda m: pm.Truncated("z", pm.Uniform.dist(0, pt.exp(m)), lower=0.5),
    "a root": lambda m: pm.Laplace("z", pt.sqrt(m + 100), 1),
    "a correlation": lambda m: pm.MvStudentT(
        "z", nu=5, mu=[0, 0], scale=np.eye(2) + m * (1 - np.eye(2))
    ),
    "a child that is not forward": lambda m: pm.Poisson("w", pm.Normal("z", pt.exp(m))),
}


@pytest.mark.parametrize("case", NOT_FORWARD)
def test_variables_that_weigh_their_parents_stay_in(case):
    with known() as model:
        NOT_FORWARD[case](model["m"])
    analysis = lgs.analyze(model)
    assert analysis.predictive == [] and "z" in analysis.remaining


def test_a_bound_that_no_probe_shows_is_found_by_the_draws():
    with unknown() as model:
        distance = pm.Deterministic("distance", abs(model["s"] - 0.6) + abs(model["m"] - 0.4) / 5)
        pm.Laplace("z", 0, pt.switch(distance < 0.015, -1.0, 1.0))
    assert lgs.analyze(model).predictive == ["z"]
    assert fit(model)["distance"].min() >= 0.015


def test_a_discrete_parent_can_be_negative():
    with known() as model:
        pm.Poisson("z", pm.DiscreteUniform("k", -3, 3) + 0.5)
    draws = lgs.sample(model=model, var_names=["k"], **QUIET).posterior
    assert set(np.unique(draws["k"])) == {0, 1, 2, 3}


@pytest.mark.parametrize("form", ["marginal", "latent"])
def test_a_gp_conditional(form):
    with pm.Model() as model:
        kernel, noise = pm.gp.cov.Matern32(1, 3.0), pm.HalfNormal("s")
        if form == "marginal":
            gp = pm.gp.Marginal(cov_func=kernel)
            gp.marginal_likelihood("y", X, CURVE, noise)
        else:
            gp = pm.gp.Latent(cov_func=kernel)
            pm.Normal("y", gp.prior("f", X), noise, observed=CURVE)
        pm.Bernoulli("above", logit_p=gp.conditional("new", NEW))
    analysis, draws = lgs.analyze(model), fit(model)
    assert analysis.predictive == ["new", "above"] and analysis.remaining == ["s"]
    assert analysis.route == draws.attrs["route"] == "independence"

    def matern(a, b):
        return (1 + (r := abs(a - b.T) / np.sqrt(3))) * np.exp(-r)

    s = draws["s"].to_numpy()[..., None, None]
    gain = np.linalg.solve(matern(X, X) + s**2 * np.eye(12), matern(X, NEW))
    white = (draws["new"] - CURVE @ gain) / np.sqrt(1 - (gain * matern(X, NEW)).sum(axis=-2))
    for k in (0, 10):
        assert_mean(white[..., k], 0)
        assert_mean(white[..., k] ** 2, 1)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_imputed_values():
    with unknown() as model:
        pm.Normal("gaps", model["m"], model["s"], observed=[1.0, np.nan])
        pm.MvNormal("pair", model["m"] * np.ones(2), 0.9 + np.eye(2), observed=[1.0, np.nan])
    assert lgs.analyze(model).predictive == ["gaps_unobserved"]
    draws = fit(model)
    assert (draws["gaps"][..., 0] == 1).all()
    assert_mean(((draws["gaps"][..., 1] - draws["m"]) / draws["s"]) ** 2, 1)


def test_what_is_not_asked_for_is_not_drawn():
    def never(*arguments):
        raise AssertionError("drawn")

    with unknown() as model:
        pm.Deterministic("twice", 2 * pm.Weibull("a", 2, model["s"]))
        pm.Gumbel("b", model["m"], 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model["b"].owner.op), "rng_fn", never)
        assert list(fit(model, var_names=["twice"], initvals={"a": 1.0})) == ["twice"]
        with pytest.raises(AssertionError, match="drawn"):
            fit(model)


def test_the_other_calls_see_the_fit():
    with unknown() as model:
        pm.Poisson("count", pt.exp(model["m"]))
    assert [rv.name for rv in lgs.marginalize(model).free_RVs] == ["s"]
    assert lgs.evidence(model) == pytest.approx(lgs.evidence(unknown()))
    idata = lgs.recover(lgs.sample(model=model, var_names=["s"], **QUIET), model, 1)
    assert_mean(idata.posterior["count"] - np.exp(idata.posterior["m"]), 0)
    assert lgs.loo(model, idata).elpd == pytest.approx(lgs.loo(unknown(), idata).elpd)
    predicted = lgs.predict(model, idata=idata, var_names=["y", "count"], random_seed=1).predictions
    xr.testing.assert_equal(predicted["count"], idata.posterior["count"])


def test_a_model_without_data_is_drawn_forward():
    with pm.Model() as model:
        pm.Laplace("x", 0, pt.exp(pm.Normal("v", 0, 3)))
    draws = fit(model)
    assert lgs.analyze(model).route == draws.attrs["route"] == "exact"
    assert_mean(draws["v"] ** 2, 9)
    assert_mean(abs(draws["x"]) / np.exp(draws["v"]), 1)


@pytest.mark.slow
def test_pymc_fits_the_rest():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        rate = pm.Gamma("rate", 2, 1)
        pm.Deterministic("total", pm.Poisson("new", rate, dims="site").sum())
        pm.Deterministic("wait", 1 / rate)
        pm.Poisson("y", rate, observed=3)
    idata = lgs.sample(model=model, initvals={"new": [1, 1], "rate": 1.0}, **QUIET)
    draws = idata.posterior
    assert draws.attrs["route"] == "pm.sample" and list(draws) == ["rate", "new", "total", "wait"]
    assert "accept" not in idata.sample_stats
    assert_mean(draws["new"].sel(site="north"), 2.5)
    assert list(fit(model, var_names=["total"])) == ["total"]


@pytest.mark.slow
def test_a_trace_of_the_whole_model_is_accepted():
    with unknown() as model:
        pm.Laplace("z", model["m"], model["s"], shape=4)
    trace = pm.sample(model=model, **QUIET)
    assert lgs.loo(model, trace).elpd == pytest.approx(lgs.loo(model).elpd, abs=0.3)


def test_a_posterior_without_its_counts_updates_and_predicts():
    with pm.Model() as model:
        x, m = pm.Data("x", np.ones(3)), pm.Normal("m")
        pm.Normal("y", m * x, 1, observed=pm.Data("seen", Y[:3]), shape=x.shape)
        pm.Poisson("count", pt.exp(m) * pm.Data("exposure", [1.0, 2.0, 3.0]))
    post = lgs.posterior(model).update({"x": np.ones(2), "seen": Y[3:]})
    assert post["m"].mean == pytest.approx(MEAN)
    assert lgs.predictive(model, {"x": [1.0]})["y"].mean == pytest.approx(Y[:3].sum() / 4)
    assert [rv.name for rv in model.free_RVs] == ["m", "count"]


def test_evidence_and_loo_ignore_them():
    with unknown() as model:
        pm.Poisson("count", pt.exp(model["m"]))
    plain = unknown()
    assert lgs.evidence(model) == lgs.evidence(plain)
    assert lgs.loo(model=model, random_seed=0).elpd == lgs.loo(model=plain, random_seed=0).elpd


@pytest.mark.slow
def test_a_marginal_gp_with_unknown_hyperparameters_is_validated():
    with pm.Model():
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.Matern32(1, pm.Gamma("length", 6, 2)))
        gp.marginal_likelihood("y", X, CURVE, pm.LogNormal("s", -1, 0.5))
        assert lgs.validate(random_seed=0, draws=1000, progressbar=False).verdict == "agree"
