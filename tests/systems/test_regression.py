import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import pymc_lgs as lgs
from tests.systems.oracles import Answer, assert_close, assert_matches, condition

rng = np.random.default_rng(0)
X, y, new = rng.normal(size=(20, 3)), rng.normal(size=20), rng.normal(size=(4, 3))
SD = rng.uniform(0.5, 2, 20)


def with_ones(rows):
    return np.column_stack([np.ones(len(rows)), rows])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_posterior_prediction_and_update(convert):
    prior = {"prior_mean": 1, "prior_sd": [10, 1, 2, 3], "intercept": True}
    regression = lgs.LinearRegression(convert(X), noise_sd=SD, **prior)
    answer = condition(np.ones(4), np.diag([100.0, 1, 4, 9]), with_ones(X), 0, np.diag(SD**2), y)
    assert_matches(regression.posterior(y), answer)
    assert_close(regression.log_evidence(y), answer.log_evidence)

    line = Answer(with_ones(new) @ answer.mean, with_ones(new) @ answer.cov @ with_ones(new).T, 0)
    assert_matches(regression.predict(y, convert(new)), line)
    noisy = line._replace(cov=line.cov + 4 * np.eye(4))
    assert_matches(regression.predict(y, convert(new), noise_sd=2), noisy)
    with pytest.raises(ValueError, match="noise was given row by row"):
        regression.predict(y, convert(new), noise=True)

    first = lgs.LinearRegression(convert(X[:5]), noise_sd=SD[:5], **prior).update(y[:5])
    assert_matches(first.update(y[5:], X=convert(X[5:]), noise_sd=SD[5:]).prior, answer)


def test_the_default_prior_gives_least_squares():
    posterior = lgs.LinearRegression(X, noise_sd=2).posterior(y)
    assert_matches(posterior, Answer(np.linalg.lstsq(X, y)[0], 4 * np.linalg.inv(X.T @ X), 0))


def test_columns_are_matched_by_label():
    frame = pd.DataFrame(X, columns=list("abc"))
    regression = lgs.LinearRegression(frame, noise_sd=1, intercept=True)
    assert list(regression.posterior(y).mean.coefficient) == ["Intercept", "a", "b", "c"]
    assert_close(regression.predict(y, frame[list("cab")]).mean, regression.predict(y, X).mean)
    with pytest.raises(ValueError, match="`X` lacks the 'coefficient' labels 'c'"):
        regression.predict(y, frame.rename(columns={"c": "d"}))


def test_collinear_columns_are_named():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "twice a": 2 * X[:, 0]})
    regression = lgs.LinearRegression(frame, noise_sd=1)
    for solve in lambda: regression.posterior(y), lambda: regression.update(y).prior:
        with pytest.raises(lgs.UnidentifiedError, match="'a', 'twice a'"):
            solve()


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize(("name", "digits"), [("longley", 8), ("pontius", 8), ("filip", 6)])
def test_nist_certified_values(reference, name, digits, in_batches):
    folder = reference / "published/nist"
    certified = json.loads((folder / "certified.json").read_text())[name]
    covariates = pd.read_csv(folder / f"{name}.csv")
    response, design = covariates.pop("y").to_numpy(), covariates.to_numpy(float)
    if name != "longley":
        design = design ** np.arange(1, len(certified["estimate"]))
    regression = lgs.LinearRegression(design, noise_sd=certified["residual_sd"], intercept=True)
    posterior = regression.posterior(response)
    if in_batches:
        for rows in np.array_split(np.arange(len(response)), 5):
            regression = regression.update(response[rows], X=design[rows])
        posterior = regression.prior
    np.testing.assert_allclose(posterior.mean, certified["estimate"], rtol=10.0**-digits)
    np.testing.assert_allclose(posterior.sd, certified["sd_of_estimate"], rtol=10.0**-digits)


@pytest.mark.parametrize("centre", [0.0, 1e6])
def test_an_update_by_a_tall_batch_keeps_its_digits(centre):
    rng = np.random.default_rng(0)
    spread, y = rng.normal(size=(30_000, 20)), rng.normal(size=30_000)
    X = centre + spread
    prior = lgs.LinearRegression(X, noise_sd=1, intercept=True).update(y).prior
    centred = X - X.mean(axis=0)
    cov = np.linalg.inv(centred.T @ centred)
    np.testing.assert_allclose(prior.mean[1:], cov @ centred.T @ (y - y.mean()), atol=1e-10)
    np.testing.assert_allclose(prior.sd[1:], np.sqrt(cov.diagonal()), rtol=1e-8)
