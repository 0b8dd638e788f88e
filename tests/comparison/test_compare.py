"""Bayes factors against textbook densities and quadrature."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_lgs as lgs
from tests.comparison import refits

RNG = np.random.default_rng(0)
X, EYE = RNG.normal(size=20), np.eye(20)
Y = 0.5 * X + RNG.normal(size=20)


def level(data=Y, prior=pm.Normal, likelihood=pm.Normal):
    with pm.Model() as model:
        likelihood("y", prior("mu"), 1, observed=data)
    return model


def slope():
    """The same data under other names, in another order and in two parts."""
    with pm.Model() as model:
        beta = pm.Normal("beta")
        pm.Normal("late", beta * X[:7:-1], 1, observed=Y[:7:-1])
        pm.Normal("early", beta * X[:8], 1, observed=Y[:8])
    return model


def test_exact_models():
    expected = np.array(
        [stats.multivariate_normal.logpdf(Y, cov=c + EYE) for c in (np.outer(X, X), 1)]
    )
    table = lgs.compare({"level": level(), "slope": slope()}, prior={"level": 3, "slope": 1})
    assert list(table.index) == ["slope", "level"]
    np.testing.assert_allclose(table.log_evidence, expected, rtol=1e-8)
    np.testing.assert_allclose(table.bayes_factor, np.exp(expected - expected[0]), rtol=1e-8)
    odds = expected + np.log([1, 3])
    np.testing.assert_allclose(table.probability, special.softmax(odds), rtol=1e-8)
    assert not table.filter(like="error").any(axis=None)


def test_errors_cover_quadrature():
    with pm.Model() as scaled:
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma", 1), observed=Y)
    scales, log_mass = refits.half_normal_grid(1)
    evidence = refits.log_evidence(Y, 1 + scales[:, None, None] ** 2 * EYE, log_mass)
    log_factor = evidence - stats.multivariate_normal.logpdf(Y, cov=1 + EYE)
    row = lgs.compare({"fixed": level(), "scaled": scaled}).loc["scaled"]
    assert abs(row.log_evidence - evidence) < 4 * row.log_evidence_error < 0.05
    assert abs(row.probability - special.expit(log_factor)) < 4 * row.probability_error
    spread = row.probability * (1 - row.probability) * row.log_evidence_error
    assert row.probability_error == pytest.approx(spread)


def counted_five_times():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), shape=(5, 20), observed=Y[None])
    return model


def counts():
    with pm.Model() as model:
        pm.Poisson("y", pm.Exponential("rate", 1), observed=[1, 2, 3])
    return model


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (level(), level(Y[1:])),
        lambda: (level(), level(Y + 1e-6 * EYE[3])),
        lambda: (level(), level(np.exp(Y), likelihood=pm.LogNormal)),
        lambda: (level(), counted_five_times()),
        lambda: (level([1, 2, 3]), counts()),
    ],
)
def test_different_data_is_refused(pair):
    with pytest.raises(ValueError, match="different data"):
        lgs.compare(dict(zip("ab", pair())))


def test_an_improper_prior_is_refused():
    with pytest.raises(ValueError, match=r"model 'flat'.*'mu' is improper"):
        lgs.compare({"proper": level(), "flat": level(prior=pm.Flat)})


def test_a_potential_is_flagged():
    with level() as model:
        pm.Potential("penalty", -(model["mu"] ** 2))
    with pytest.warns(UserWarning, match="Potentials of 'penalised'"):
        lgs.compare({"plain": level(), "penalised": model})


@pytest.mark.parametrize("prior", [{"a": 1}, {"a": 1, "b": 0}, {"a": 1, "b": np.nan}])
def test_a_bad_prior_is_refused(prior):
    with pytest.raises(ValueError, match="positive weight"):
        lgs.compare({"a": level(), "b": slope()}, prior)
