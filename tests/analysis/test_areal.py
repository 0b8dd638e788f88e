"""Sparse precisions with unknown parameters, against dense arithmetic."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse, stats

import pymc_lgs as lgs
from pymc_lgs.graph import determinant
from pymc_lgs.graph.node import literal
from pymc_lgs.inference.marginal import MarginalGradient
from pymc_lgs.model import restatements
from tests.oracle import PYTHON
from tests.splitting import marginal_of

SIDE, SIZE = 8, 64
PATH = np.eye(SIDE, k=1) + np.eye(SIDE, k=-1)
W = np.kron(PATH, np.eye(SIDE)) + np.kron(np.eye(SIDE), 0.5 * PATH)
SIGNED = W + 0.3 * np.eye(SIZE) - 0.02 * (np.eye(SIZE, k=2) + np.eye(SIZE, k=-2))
D, EYE, MEAN = np.diag(W.sum(axis=0)), np.eye(SIZE), np.linspace(0, 1, SIZE)
Y = np.random.default_rng(0).normal(size=(2, SIZE))
POINTS = np.array([[0.7, 0.3], [-0.2, -0.5], [0.999, 1.0]])


def simultaneous(alpha, tau):
    lag = EYE - alpha * (W / W.sum(axis=1)[:, None])
    return tau * (lag.T @ lag)


PRECISIONS = {
    "conditional": lambda alpha, tau: tau * (D - alpha * W),
    "leroux": lambda alpha, tau: (alpha * (D - W) + (1 - alpha) * EYE) / tau,
    "simultaneous": simultaneous,
    "matern": lambda alpha, tau: tau**2 * EYE + 2 * tau * (D - W) + (D - W) @ (D - W),
    "multiple": lambda alpha, tau: -(0.9 * W - D) * tau,
    "constant": lambda alpha, tau: D - 0.9 * W,
    "shifted": lambda alpha, tau: tau * (D - alpha * W) + tau,
}
MAPS = {"dense": W, "sparse": sparse.csr_matrix(W), "signed": SIGNED}


@pytest.fixture(params=["eigenvalues", "sparse factor"])
def any_size(request, monkeypatch):
    if request.param == "sparse factor":
        monkeypatch.setattr(determinant, "_SMALL_MAP", 0)
        monkeypatch.setattr(determinant, "_FILLED", 1.0)


def check(field, precision, y, constant=0.0):
    def expected(alpha, log_tau):
        cov = np.linalg.inv(precision(alpha, np.exp(log_tau))) + 0.25 * EYE
        prior = stats.laplace.logpdf([alpha, log_tau]).sum()
        return prior + np.sum(stats.multivariate_normal(MEAN, cov).logpdf(y) + constant)

    with pm.Model() as model:
        pm.Normal(
            "y", field(pm.Laplace("alpha", 0, 1), pt.exp(pm.Laplace("t", 0, 1))), 0.5, observed=y
        )
    marginal = marginal_of(model)
    values, slopes = MarginalGradient(marginal)(POINTS)
    assert_allclose(values, [expected(*point) for point in POINTS], rtol=1e-10)
    steps = [(expected(*POINTS[0] + h) - expected(*POINTS[0] - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    assert_allclose(slopes[0], steps, rtol=1e-6)
    return model, marginal, values[0], slopes[0]


@pytest.mark.parametrize("y", [Y[0], Y], ids=["one", "two"])
@pytest.mark.parametrize("name", MAPS)
def test_car(name, y, any_size):
    links = sparse.csr_array(MAPS[name]).toarray()
    degrees = links.sum(axis=0)
    check(
        lambda alpha, tau: pm.CAR("u", MEAN, MAPS[name], alpha, tau, shape=y.shape),
        lambda alpha, tau: tau * (np.diag(degrees) - alpha * links),
        y,
        np.log(2 * np.pi / degrees).sum() / 2,  # what PyMC leaves out
    )


@pytest.mark.parametrize("name", PRECISIONS)
def test_precision_written_by_hand(name, any_size):
    precision = PRECISIONS[name]
    check(lambda *both: pm.MvNormal("u", MEAN, tau=precision(*both), shape=Y.shape), precision, Y)


def test_indefinite_precision_has_no_density_and_marginalize_agrees(any_size):
    precision = PRECISIONS["conditional"]
    model, marginal, value, slopes = check(
        lambda *both: pm.MvNormal("u", MEAN, tau=precision(*both)), precision, Y[0]
    )
    assert not np.isfinite(marginal.split.evaluate(np.array([[1.01, 0.0]]))[0])
    small, point = lgs.marginalize(model), dict(zip(["alpha", "t"], POINTS[0]))
    assert_allclose(small.compile_logp(mode=PYTHON)(point), value)
    assert_allclose(small.compile_dlogp(mode=PYTHON)(point), slopes)


@pytest.mark.parametrize("vague", [1e-4, 1e-12, 1e-16])
def test_a_few_vague_elements_cost_no_digits(vague):
    ridge = np.diag(np.where(np.arange(SIZE) % 20 == 7, vague, 1.0))

    def precision(alpha, tau):
        return ridge + tau * (D - W)

    check(lambda *both: pm.MvNormal("u", MEAN, tau=precision(*both)), precision, Y[0])


def test_a_large_map_is_never_dense():
    size = 100_000
    chain = sparse.diags([1.0, 1.0], [-1, 1], (size, size), "csr")
    with pm.Model():
        field = pm.CAR("u", np.zeros(size), chain, pm.Uniform("alpha"), 1.0)
        pm.Normal("y", field, observed=np.ones(size))
        assert list(lgs.analyze().gaussian) == ["u"]


def test_a_precision_without_a_sparse_factor_is_left_to_the_dense_one(monkeypatch):
    monkeypatch.setattr(restatements, "sparse_log_determinant", lambda terms: literal(np.nan))
    precision = PRECISIONS["multiple"]
    check(lambda *both: pm.MvNormal("u", MEAN, tau=precision(*both)), precision, Y[0])


def test_draws_of_the_field_need_no_determinant(monkeypatch):
    monkeypatch.setattr(determinant, "_SMALL_MAP", 0)
    monkeypatch.setattr(determinant, "_FILLED", 1.0)
    with pm.Model() as model:
        field = pm.CAR("u", MEAN, W, pm.Uniform("alpha"), 2.0)
        pm.Normal("y", field, 0.5, observed=Y[0])
    trace = xr.Dataset({"alpha": (("chain", "draw"), np.linspace(0.8, 0.8001, 4000)[None])})
    counts, evaluate = [], determinant.SparseLogDeterminant.evaluate

    def counted(pattern, weights, gradient):
        counts.append(len(weights))
        return evaluate(pattern, weights, gradient)

    monkeypatch.setattr(determinant.SparseLogDeterminant, "evaluate", counted)
    trace = xr.DataTree.from_dict({"posterior": trace.assign_coords(chain=[0], draw=range(4000))})
    draws = lgs.recover(trace, model, random_seed=0).posterior["u"][0]
    cov = np.linalg.inv(2 * (D - 0.8 * W) + 4 * EYE)
    assert sum(counts) < 100
    assert_allclose(draws.mean("draw"), MEAN + 4 * cov @ (Y[0] - MEAN), atol=0.03)
    assert_allclose(draws.var("draw"), cov.diagonal(), rtol=0.1)
