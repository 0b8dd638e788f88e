"""New data for which no answer would be right."""

import dask.array as da
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_lgs as lgs

T = np.arange(12.0)


def trend(hold):
    with pm.Model(coords={"month": range(12)}) as model:
        mean = pm.Normal("a") + pm.Normal("b") * hold(T) + pm.Data("x", 0 * T, dims="month")
        pm.Normal("y", mean, 0.5, observed=1 + T / 2, dims="month")
    return model


@pytest.mark.parametrize(
    ("hold", "message"),
    [(np.asarray, r"pm\.Data"), (lambda t: pm.Data("t", t, dims="month"), "value of 't'")],
)
def test_an_old_covariate_under_new_labels(hold, message):
    model, later = trend(hold), range(12, 24)
    for arguments in ({"x": 0 * T}, {"month": later}), ({"x": pd.Series(0.0, later)},):
        with pytest.raises(ValueError, match=message):
            lgs.predictive(model, *arguments)
    fitted = lgs.predictive(model)["y"].mean.values
    for known in [7, 2], list(range(11, -1, -1)):
        found = lgs.predictive(model, {"x": pd.Series(1.0, known)})["y"].mean
        assert found.values == pytest.approx(fitted[known] + 1)


@pytest.mark.parametrize("var_names", [None, ["line"]])
def test_new_labels_that_nothing_follows(var_names):
    with pm.Model(coords={"month": range(12)}), pytest.raises(ValueError, match=r"pm\.Data"):
        pm.Normal("y", pm.Deterministic("line", pm.Normal("b") * T, dims="month"), observed=T)
        lgs.predictive(coords={"month": range(12, 24)}, var_names=var_names)


def hsgp(columns=1, linearized=False, **settings):
    x = np.c_[np.linspace(0, 5, 25), np.cos(np.arange(25))][:, :columns]
    with pm.Model() as model:
        gp = pm.gp.HSGP([12] * columns, cov_func=pm.gp.cov.ExpQuad(columns, 1.0), **settings)
        if linearized:
            basis, scales = gp.prior_linearized(pm.Data("x", x))
            f = basis @ (scales * pm.Normal("weights", shape=12))
        else:
            f = gp.prior("f", pm.Data("x", x))
        pm.Normal("y", f, 0.2, observed=pm.Data("seen", np.sin(x[:, 0])))
    return model


@pytest.mark.parametrize(
    ("settings", "inside", "outside"),
    [
        ({"c": 1.5}, [6.2], [8.0]),
        ({"L": [4.0], "parametrization": "centered"}, [-1.4], [-1.6]),
        ({"L": [4.0], "linearized": True}, [6.4], [6.6]),
        ({"L": [9.0, 2.0], "columns": 2}, [8.0, 1.5], [1.0, 2.5]),
    ],
)
def test_an_hsgp_beyond_its_boundary(settings, inside, outside):
    post = lgs.posterior(hsgp(**settings))
    assert lgs.predictive(post, {"x": [inside]})["y"].sd.item() > 0.2
    assert post.update({"x": [inside], "seen": [0]}).log_evidence != post.log_evidence
    with pytest.raises(ValueError, match="boundary"):
        lgs.predictive(post, {"x": [inside, outside]})
    with pytest.raises(ValueError, match="boundary"):
        post.update({"x": [outside], "seen": [0]})


def pointwise(model):
    return lgs.sample(model=model, idata_kwargs={"log_likelihood": True})


@pytest.mark.parametrize("call", [lgs.loo, lgs.predict, lgs.predictive, pointwise])
def test_rows_that_were_reduced_are_no_observations(call):
    X = da.random.default_rng(0).normal(size=(400, 3), chunks=(100, 3))
    with pm.Model() as model, pm.Model("part"):
        lgs.LinearRegression(X, noise_sd=1, prior_sd=10).to_pymc(X.sum(axis=1))
    with pytest.raises(ValueError, match="no observations"):
        call(model)
