"""The exact posterior, as users meet it."""

import gc
import subprocess
import sys
import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from tests.oracle import PYTHON, assert_matches

X = np.random.default_rng(0).normal(size=(7, 2))
Y = X @ [1.0, -2.0] + np.cos(np.arange(7))


@pytest.fixture
def model():
    with pm.Model(coords={"feature": ["größe", "<b>"], "row": range(7)}) as model:
        x = pm.Data("x", X, dims=("row", "feature"))
        alpha, beta = pm.Normal("alpha", 0, 1.3), pm.Normal("beta", 0, 2.1, dims="feature")
        mean = pm.Deterministic("mean", alpha + x @ beta, dims="row")
        pm.Deterministic("odds", pt.exp(beta), dims="feature")
        pm.Deterministic("positive", beta[beta > 0].sum())
        pm.Normal("y", mean, 0.7, observed=pm.Data("response", Y, dims="row"), dims="row")
    return model


def evidence_of(x, y):
    cov = 1.3**2 + 2.1**2 * x @ x.T + 0.7**2 * np.eye(len(y))
    return stats.multivariate_normal(cov=cov).logpdf(y)


def test_labels_and_evidence(model):
    with model:
        post = lgs.posterior()
    assert post["beta"].mean.feature.values.tolist() == ["größe", "<b>"]
    assert list(post) == ["alpha", "beta", "mean"]
    assert post.log_evidence == pytest.approx(evidence_of(X, Y), rel=1e-12)
    assert lgs.evidence(model) == (post.log_evidence, 0.0)
    with pytest.raises(lgs.NotConjugateError, match="odds"):
        post["odds"]
    with pytest.raises(KeyError, match="gamma"):
        post["gamma"]


def test_summary_is_laid_out_like_arviz(model):
    post = lgs.posterior(model)
    summary = post.summary(["alpha", "beta"], ci_prob=0.9)
    sampled = az.summary(post.sample(50), var_names=["alpha", "beta"], ci_prob=0.9, ci_kind="eti")
    assert list(summary.index) == list(sampled.index)
    assert list(summary.columns) == list(sampled.columns[:4])
    limits = stats.norm(summary["mean"], summary["sd"]).interval(0.9)
    np.testing.assert_allclose(summary.iloc[:, 2:].T, limits)


def test_draws_follow_the_posterior_and_the_deterministics(model):
    post = lgs.posterior(model)
    draws = lgs.sample(5000, model=model, random_seed=1).posterior
    flat = np.column_stack([draws.alpha.values.ravel(), draws.beta.values.reshape(-1, 2)])
    joint = post.joint("alpha", "beta")
    white = np.linalg.solve(np.linalg.cholesky(joint.cov), (flat - joint.mean.values).T)
    assert abs(white.mean(axis=1)).max() < 4 / np.sqrt(len(flat))
    assert abs(np.cov(white) - np.eye(3)).max() < 4 * np.sqrt(2 / len(flat))
    np.testing.assert_allclose(draws.odds, np.exp(draws.beta))
    np.testing.assert_allclose(draws.positive, draws.beta.clip(0).sum("feature"))
    np.testing.assert_allclose(
        draws["mean"], draws.alpha.values[..., None] + draws.beta.values @ X.T
    )


def test_tree_is_the_one_that_pymc_returns(model, tmp_path):
    ours = lgs.sample(20, chains=2, model=model, random_seed=1)
    with pytensor.config.change_flags(cxx="", mode=PYTHON):
        quick = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}, "model": model}
        step = pm.Metropolis(model=model)
        theirs = pm.sample(
            20, tune=0, chains=2, cores=1, step=step, compute_convergence_checks=False, **quick
        )
        predictive = pm.sample_posterior_predictive(ours, **quick)
    assert set(ours.children) == set(theirs.children)
    for group in ("observed_data", "constant_data"):
        xr.testing.assert_equal(ours[group].to_dataset(), theirs[group].to_dataset())
    xr.testing.assert_equal(*(0 * tree.posterior.to_dataset() for tree in (ours, theirs)))
    assert predictive.posterior_predictive.y.shape == (2, 20, 7)
    ours.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "fit.nc"), ours)
    az.plot_dist(ours, var_names=["beta"])


def test_data_is_read_at_call_time_and_the_model_is_left_alone(model):
    def state():
        return pytensor.dprint(model.basic_RVs, file="str"), list(model.named_vars)

    before, first = state(), lgs.posterior(model)
    assert state() == before
    pm.set_data({"x": X[:4] + 1, "response": Y[:4]}, model=model, coords={"row": range(4)})
    assert lgs.posterior(model).log_evidence == pytest.approx(evidence_of(X[:4] + 1, Y[:4]))
    np.testing.assert_allclose(
        first["mean"].mean, first["alpha"].mean.item() + X @ first["beta"].mean.values
    )


def test_nested_models_do_and_observe():
    with pm.Model() as model:
        top = pm.Normal("top", 0, 1.3)
        with pm.Model("inner") as inner:
            low = pm.Normal("low", top, 0.7, shape=2)
        other = pm.Normal("other", low.sum(), 1.1)
        pm.Normal("y", other - top, 0.3, observed=1.0)
    assert lgs.analyze(inner).gaussian == ["top", "inner::low", "other"]
    for variant in (
        model,
        pm.do(model, {"top": 0.4}),
        pm.observe(model, {"inner::low": [1.0, 2.0]}),
    ):
        assert_matches(lgs.posterior(variant), variant)


def test_total_size_scales_the_likelihood_and_minibatches_are_refused():
    with pm.Model() as scaled:
        pm.Normal("y", pm.Normal("m", 0, 1.3), 0.7, observed=Y, total_size=70)
    assert_matches(lgs.posterior(scaled), scaled)
    with pm.Model() as batched:
        pm.Normal("y", pm.Normal("m"), observed=pm.Minibatch(Y, batch_size=2), total_size=7)
    assert "Minibatch" in lgs.analyze(batched).reasons["m"]


def test_a_factor_that_is_not_triangular_is_refused():
    with pm.Model() as model:
        pm.MvNormal("z", np.zeros(2), chol=np.array([[1.0, 0.5], [0.2, 1.0]]))
    assert "triangular" in lgs.analyze(model).reasons["z"]


def test_a_thousand_scalars_in_a_loop():
    with pm.Model() as model:
        total = 0
        for k in range(1000):
            total = total + pm.Normal(f"step{k}")
        pm.Normal("y", total, 1, observed=1001.0)
    assert lgs.posterior(model)["step500"].mean == pytest.approx(1)


@pytest.mark.parametrize("unknown_scale", [False, True])
def test_unidentified_variables_are_named(unknown_scale):
    with pm.Model() as model:
        mean = pm.Flat("a") + pm.Flat("b") + pm.Normal("c") * X[:, 0]
        pm.Normal("y", mean, pm.HalfNormal("s") if unknown_scale else 1, observed=Y)
    with pytest.raises(lgs.UnidentifiedError, match="'a', 'b'") as caught:
        lgs.sample(model=model)
    assert "'c'" not in str(caught.value)


def spoiled(array, value):
    copy = np.array(array)
    copy.flat[3] = value
    return copy


INVALID = {
    "negative sd": (
        lambda z, s: pm.Normal("y", X @ z * s, spoiled(np.ones(7), -1), observed=Y),
        "sigma > 0",
    ),
    "zero sd": (lambda z, s: pm.Normal("y", X @ z * s, 0, observed=Y), "sigma > 0"),
    "nan covariate": (lambda z, s: pm.Normal("y", spoiled(X, np.nan) @ z, s, observed=Y), "NaN"),
    "nan in a tall design": (
        lambda z, s: pm.Normal(
            "y", spoiled(np.tile(X, (99, 1)), np.nan) @ z, s, observed=np.tile(Y, 99)
        ),
        "NaN",
    ),
    "infinite data": (
        lambda z, s: pm.Normal("y", X @ z, s, observed=spoiled(Y, np.inf)),
        "infinite",
    ),
    "outside the support": (lambda z, s: pm.LogNormal("y", X @ z, s, observed=-abs(Y)), "support"),
    "wrong shape": (lambda z, s: pm.Normal("y", pm.Data("x", X[:5]) @ z, s, observed=Y), "shape"),
    "bad index": (
        lambda z, s: pm.Normal("y", z[pm.Data("i", np.arange(7))], s, observed=Y),
        "bounds",
    ),
    "asymmetric": (lambda z, s: pm.MvNormal("y", z * s, np.array([[1, 0.5], [0, 1]])), "symmetric"),
    "indefinite": (lambda z, s: pm.MvNormal("y", z * s, np.array([[1, 2.0], [2, 1]])), "definite"),
    "indefinite noise": (
        lambda z, s: pm.MvNormal("y", z * s, np.array([[1, 2.0], [2, 1]]), observed=Y[:2]),
        "posdef",
    ),
    "singular noise": (
        lambda z, s: pm.MvNormal("y", z * s, np.ones((2, 2)), observed=Y[:2]),
        "singular|posdef",
    ),
}


@pytest.mark.parametrize("unknown_scale", [False, True])
@pytest.mark.parametrize("name", INVALID)
def test_invalid_input_names_the_variable(name, unknown_scale):
    build, cause = INVALID[name]
    with pm.Model() as model:
        build(pm.Normal("z", shape=2), pm.HalfNormal("s") if unknown_scale else 1.0)
    with pytest.raises(ValueError, match=f"'y'.*({cause})"):
        lgs.sample(model=model)


def test_improper_priors_have_no_evidence():
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", init_dist=pm.Flat.dist(), shape=7)
        pm.Normal("y", level, observed=Y)
    with pytest.raises(ValueError, match="'level'"):
        _ = lgs.posterior(model).log_evidence


@pytest.mark.parametrize("kind", ["car", "icar"])
def test_evidence_restores_what_areal_priors_leave_out(kind):
    ring = np.roll(np.eye(7, dtype=int), 1, 0) + np.roll(np.eye(7, dtype=int), -1, 0)
    with pm.Model() as model:
        if kind == "car":
            field, precision = (
                pm.CAR("u", np.zeros(7), ring, 0.8, 1.3),
                1.3 * (2 * np.eye(7) - 0.8 * ring),
            )
        else:
            field = pm.ICAR("u", ring, sigma=1.3, zero_sum_stdev=0.013)
            precision = (2 * np.eye(7) - ring) / 1.3**2 + 1 / (7 * 0.013) ** 2
        pm.Normal("y", field, 0.7, observed=Y)
    expected = stats.multivariate_normal(cov=np.linalg.inv(precision) + 0.49 * np.eye(7)).logpdf(Y)
    assert lgs.posterior(model).log_evidence == pytest.approx(expected, rel=1e-10)


WHOLE = np.array([[1, 0], [1, 1], [0, 1], [1, 1]])
FORMS = {
    "list": lambda a: a.tolist(),
    "integers": lambda a: a,
    "booleans": lambda a: a.astype(bool),
    "float32": lambda a: a.astype("float32"),
    "pandas": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a * 1.0, index=[3, 0, 2, 1]),
    "xarray": lambda a: xr.DataArray(a * 1.0),
    "masked": lambda a: np.ma.masked_invalid(a * 1.0),
    "fortran": lambda a: np.asfortranarray(a * 1.0),
    "read-only": lambda a: np.broadcast_to(a * 1.0, a.shape),
}


@pytest.mark.parametrize("float_type", ["float64", "float32"])
@pytest.mark.parametrize("form", FORMS)
def test_input_as_people_bring_it(form, float_type):
    with pytensor.config.change_flags(floatX=float_type), pm.Model() as model:
        mean = pm.Data("x", FORMS[form](WHOLE)) @ pm.Normal("z", 0, 2, shape=2)
        pm.Normal("y", mean, 0.5, observed=FORMS[form](WHOLE[:, 0]))
        post = lgs.posterior(model)
    cov = np.linalg.inv(4 * WHOLE.T @ WHOLE + np.eye(2) / 4)
    np.testing.assert_allclose(post["z"].cov, cov, rtol=1e-12)
    np.testing.assert_allclose(post["z"].mean, cov @ WHOLE.T @ WHOLE[:, 0] * 4, rtol=1e-12)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("y", [np.empty(0), np.full(3, np.nan)])
def test_no_data_leaves_the_prior(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", 1, 2, shape=4)[np.arange(len(y))], 1, observed=y)
    post = lgs.posterior(model)
    np.testing.assert_allclose([post["z"].mean, post["z"].sd], [[1] * 4, [2] * 4])
    assert post.log_evidence == pytest.approx(0, abs=1e-12)
    assert lgs.sample(5, model=model).posterior.z.shape == (4, 5, 4)


def test_analysis_prints_names_as_text():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("<i>z"), pm.HalfNormal("σ"), observed=Y)
    analysis = lgs.analyze(model)
    assert "&lt;i&gt;z" in analysis._repr_html_()
    assert "<i>" not in analysis._repr_html_()
    assert [line.split()[0] for line in str(analysis).splitlines()[-4:] if line[0] != " "] == [
        "<i>z",
        "σ",
    ]


def test_requests_beyond_memory_are_refused():
    with pm.Model() as model:
        pm.Normal("z", shape=10**6)
    post = lgs.posterior(model)
    with pytest.raises(lgs.TooLargeError, match=r"GB.*\.sd"):
        _ = post["z"].cov
    with pytest.raises(lgs.TooLargeError, match=r"GB.*fewer draws"):
        post.sample(10**6)


def test_the_fast_path_compiles_nothing():
    script = """
import sys
sys.modules["sparse"] = None  # older xarray imports it if it can, and it imports Numba
import numpy as np, pymc as pm, pytensor
import pymc_lgs as lgs
from pytensor.link.c import cmodule
cmodule.GCC_compiler.compile_str = pytensor.function = None
x = np.random.default_rng(0).normal(size=(2000, 30))
y = np.sin(x[:, 0])
for known in (True, False):
    with pm.Model():
        sigma = 1.0 if known else pm.HalfNormal("s")
        pm.Normal("y", pm.Normal("a") + x @ pm.Normal("b", shape=30), sigma, observed=y)
        lgs.sample()
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_refit_is_never_stale():
    with pm.Model() as model:
        y, step = pm.Data("data", Y), pm.Data("step", 0.3)
        level = pm.GaussianRandomWalk(
            "level", 0, step, init_dist=pm.Normal.dist(0, 1.3), shape=y.shape
        )
        pm.Normal("y", level, 0.7, observed=y)
    for change in ({}, {"step": 1.1}, {"data": Y[:4]}):
        pm.set_data(change, model=model)
        assert_matches(lgs.posterior(model), model)


def test_tuples_as_labels():
    with pm.Model(coords={"cell": pd.MultiIndex.from_product([["a", "b"], [1, 2]])}):
        pm.Normal("z", np.arange(4), dims="cell")
        post = lgs.posterior()
    assert post.summary().loc["z[('b', 1)]", "mean"] == pytest.approx(2)
    assert post.sample(5).posterior.cell.values[2] == ("b", 1)


def test_a_dropped_posterior_frees_its_problem_without_a_garbage_collection():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", shape=50_000), observed=np.zeros(50_000))
    lgs.posterior(model)["z"].sd.max()
    gc.disable()
    tracemalloc.start()
    try:
        lgs.posterior(model)["z"].sd.max()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 8 * 50_000 < peak
