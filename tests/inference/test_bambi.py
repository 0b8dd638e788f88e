"""The contract with Bambi's private names, and what a user of Bambi sees."""

import inspect
import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from pymc_lgs.inference.bambi import as_reported, as_sampled, fit, pymc_model

bmb = pytest.importorskip("bambi")

SIGMA = 0.5


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, group = rng.normal(30, 2, 80), rng.integers(6, size=80)
    y = 1 + 2 * x + rng.normal(size=6)[group] + SIGMA * rng.normal(size=80)
    return pd.DataFrame({"y": y, "x": x, "g": ["abcdef"[k] for k in group]})


@pytest.fixture
def exact(data):
    vague = bmb.Prior("Normal", mu=0, sigma=1e4)
    return bmb.Model("y ~ x", data, priors={"Intercept": vague, "x": vague, "sigma": SIGMA})


@pytest.fixture(scope="module")
def multilevel(data):
    model = bmb.Model("y ~ x + (1|g)", data)
    return model, lgs.sample(300, model=model, random_seed=1)


def test_an_unbuilt_model_is_analyzed(data, exact):
    assert lgs.analyze(exact).kind == "exact"
    analysis = lgs.analyze(bmb.Model("y ~ x + (1|g)", data))
    assert set(analysis.remaining) == {"sigma", "1|g_sigma"}


@pytest.mark.parametrize("var_names", [None, ["Intercept"]])
def test_the_intercept_is_that_of_the_raw_predictors(data, exact, var_names):
    posterior = lgs.sample(model=exact, random_seed=1, var_names=var_names).posterior
    assert set(posterior.data_vars) == set(var_names or ["Intercept", "x"])
    design = np.column_stack([np.ones(len(data)), data.x])
    cov = SIGMA**2 * np.linalg.inv(design.T @ design)
    mean, sd = np.linalg.lstsq(design, data.y)[0][0], np.sqrt(cov[0, 0])
    assert abs(posterior["Intercept"].mean() - mean) < 4 * sd / np.sqrt(4000)
    assert abs(posterior["Intercept"].std() / sd - 1) < 4 / np.sqrt(8000)


def test_bambi_predicts_from_the_result(data, multilevel):
    model, idata = multilevel
    assert set(idata.posterior.data_vars) == {"Intercept", "x", "1|g", "1|g_sigma", "sigma"}
    assert "1|g[a]" in az.summary(idata).index

    mean = model.predict(idata, inplace=False).posterior["mu"]
    in_graph = lgs.sample(300, model=pymc_model(model), random_seed=1).posterior["mu"]
    np.testing.assert_allclose(mean, in_graph, rtol=1e-10)
    expected = stats.norm.logpdf(data.y, in_graph, idata.posterior["sigma"].values[..., None])
    found = model.compute_log_likelihood(idata, inplace=False).log_likelihood["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


def test_the_conversions_undo_each_other(multilevel):
    model, idata = multilevel
    raw = lgs.sample(300, model=pymc_model(model), random_seed=1)
    for name in ("Intercept", "1|g_offset"):
        xr.testing.assert_allclose(as_sampled(model, idata).posterior[name], raw.posterior[name])
    converted = as_reported(model, raw)
    xr.testing.assert_allclose(converted.posterior["Intercept"], idata.posterior["Intercept"])
    assert abs(raw.posterior["Intercept"].mean() - idata.posterior["Intercept"].mean()) > 50


def test_the_options_of_fit_apply(multilevel):
    options = {"omit_offsets": False, "include_response_params": True}
    idata = lgs.sample(20, model=multilevel[0], random_seed=1, **options)
    assert {"mu", "1|g_offset"} <= set(idata.posterior.data_vars)


def test_the_defaults_and_deprecated_names_of_fit(multilevel):
    model, expected = multilevel
    parameters = inspect.signature(model.fit).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    options = defaults | {"draws": 300, "random_seed": 1}
    xr.testing.assert_equal(lgs.sample(model=model, **options), expected)
    older = {"method": "NUTPIE", "include_mean": True, "nuts_sampler_kwargs": {"maxdepth": 9}}
    assert "mu" in lgs.sample(20, model=model, nuts={"target_accept": 0.9}, **older).posterior


def test_the_log_likelihood_is_that_of_the_reported_terms(multilevel):
    model = multilevel[0]
    idata = lgs.sample(20, model=model, random_seed=1, idata_kwargs={"log_likelihood": True})
    found = idata.log_likelihood["y"]
    xr.testing.assert_allclose(
        found, model.compute_log_likelihood(idata, inplace=False).log_likelihood["y"]
    )


def test_response_parameters_beyond_memory(exact):
    with pytest.raises(lgs.TooLargeError, match="include_response_params"):
        lgs.sample(10**11, model=exact, include_response_params=True)


def test_effects_that_are_not_asked_for_are_not_drawn(data):
    def sampler(var_names, **settings):
        asked.extend(var_names)
        return lgs.sample(var_names=var_names, **settings)

    asked, model = [], bmb.Model("y ~ x + (1|g)", data)
    model.set_alias({"x": "slope"})
    assert list(fit(sampler, model, ["sigma"], draws=50, chains=1).posterior) == ["sigma"]
    assert set(asked) == {"sigma", "Intercept", "slope"}


def test_other_inference_methods_go_to_fit(exact, monkeypatch):
    with pytest.raises(ValueError, match="'gibbs' is not a supported"):
        lgs.sample(model=exact, inference_method="gibbs")
    monkeypatch.setattr(exact, "fit", dict)
    sent = lgs.sample(model=exact, inference_method="vi", method="fullrank_advi", n=5)
    assert (sent["inference_method"], sent["method"], sent["n"]) == ("vi", "fullrank_advi", 5)
    assert lgs.sample(9, model=exact, method="laplace")["inference_method"] == "laplace"


@pytest.mark.parametrize("call", ["posterior", "prior", "marginalize"])
def test_calls_that_would_show_the_centred_intercept_refuse(exact, call):
    with pytest.raises(TypeError, match="Bambi model"):
        getattr(lgs, call)(exact)


def test_validate_refuses_a_posterior_of_the_centred_model(exact):
    with pytest.raises(TypeError, match="Bambi model"):
        lgs.validate(exact, posterior=lgs.posterior(pymc_model(exact)))


@pytest.mark.slow
def test_bambi_is_not_imported_for_other_models():
    code = "import sys, pymc_lgs as lgs; lgs.sample, lgs.validate; sys.exit('bambi' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_result_matches_fit(multilevel):
    model, idata = multilevel
    fitted = model.fit(chains=4, random_seed=1, target_accept=0.99, progressbar=False)
    assert set(idata.children) == set(fitted.children)
    ours, theirs = (
        {k: v.dims for k, v in tree.posterior.data_vars.items()} for tree in (idata, fitted)
    )
    assert ours == theirs
    assert lgs.validate(model, idata=fitted, random_seed=1).verdict == "agree"


@pytest.mark.slow
def test_validate_runs_nuts_on_the_same_terms(exact):
    assert lgs.validate(exact, random_seed=1, progressbar=False).verdict == "agree"
