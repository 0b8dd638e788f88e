"""An array that is held by reference and then overwritten gives the old result or an error."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest

import pymc_lgs as lgs


def scale(X):
    X *= 2


def edit_one(X):
    X[123, 2] += 1e-3


def swap_rows(X):
    X[[0, 1]] = X[[1, 0]]


def design(rows=300_000, columns=5):
    return np.random.default_rng(0).normal(size=(rows, columns))


def fitted(X, hold=lambda X: X):
    with pm.Model():
        mean = pm.Deterministic("mean", hold(X) @ pm.Normal("b", 0, 5, shape=X.shape[1]))
        pm.Normal("y", mean, 1, observed=X.sum(1))
        return lgs.posterior()


@pytest.mark.parametrize("overwrite", [scale, edit_one, swap_rows])
@pytest.mark.parametrize("form", ["C", "F", "view", "borrowed"])
def test_a_posterior(form, overwrite):
    X = np.asfortranarray(design()) if form == "F" else design()
    X = X[:200] if form == "view" else X
    post = fitted(X, lambda X: pytensor.shared(X, borrow=True) if form == "borrowed" else X)
    read, b = post.joint("mean"), post["b"].mean
    overwrite(X)
    for use in (lambda p: p["mean"], lambda _: read.sd, lgs.predictive, pickle.dumps):
        with pytest.raises(ValueError, match="overwritten"):
            use(post)
    with pytest.raises(ValueError, match="overwritten"):
        post.sample(1)
    assert b.values == pytest.approx(np.ones(5), abs=1e-3)


def test_what_reads_no_rows_is_still_there():
    X = design()
    post, sd = fitted(X), np.sqrt(np.diag(np.linalg.inv(X.T @ X + np.eye(5) / 25)))
    X *= 2
    assert post["b"].sd.values == pytest.approx(sd)


def test_a_wide_design_is_read_for_the_coefficients_too():
    X = design(300, 4000)
    b = fitted(X)["b"]
    X *= 2
    with pytest.raises(ValueError, match="overwritten"):
        b.sd  # noqa: B018


@pytest.mark.parametrize("frame", [False, True])
def test_a_builder(frame):
    X, new = design(), design()
    y = X.sum(1)
    builder = lgs.LinearRegression(pd.DataFrame(X, copy=False) if frame else X, noise_sd=1)
    line, later = builder.predict(y, new), builder.update(y)
    edit_one(new)
    with pytest.raises(ValueError, match="`X` has been overwritten"):
        line.sd  # noqa: B018
    edit_one(X)
    for use in (builder.posterior, builder.to_pymc, builder.update):
        with pytest.raises(ValueError, match="`X` has been overwritten"):
            use(y)
    # A buffer may be filled again and given as the next batch.
    assert np.array(later.update(X.sum(1), X=X).prior.mean) == pytest.approx(np.ones(5))


def test_a_large_design_with_a_gap_is_refused():
    X = design()
    X[77, 1] = np.nan
    with pytest.raises(ValueError, match="missing or infinite"):
        lgs.LinearRegression(X, noise_sd=1)


@pytest.mark.parametrize(("used", "refused"), [(5, True), (3, True), (2, False)])
def test_columns_of_one_array(used, refused):
    X = design()
    with pm.Model():
        terms = (pm.Normal(f"b{k}") * X[:, k] for k in range(used))
        pm.Normal("y", pm.Deterministic("mean", sum(terms)), 1, observed=X.sum(1))
        post = lgs.posterior()
    expected = X[:, :used] @ [post[f"b{k}"].mean for k in range(used)]
    edit_one(X)
    if refused:
        with pytest.raises(ValueError, match="overwritten"):
            post["mean"]
    else:
        np.testing.assert_allclose(post["mean"].mean, expected, atol=1e-12)
