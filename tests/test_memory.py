"""Each route and call refuses what would not fit, before it takes the memory."""

import tracemalloc
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_lgs as lgs
from pymc_lgs.runtime import memory as limits
from pymc_lgs.runtime.process import public

ROOM = 10**8


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """Leave 100 MB for the test, and let no run of NUTS start."""
    monkeypatch.setattr(
        limits, "available_bytes", lambda: ROOM - tracemalloc.get_traced_memory()[0]
    )
    monkeypatch.setattr(pm, "sample", dict)
    yield
    tracemalloc.stop()


def assert_refused(request, match="GB are available"):
    tracemalloc.start()
    with pytest.raises(lgs.TooLargeError, match=match):
        request()
    assert tracemalloc.get_traced_memory()[1] < 1.2 * ROOM


def gp(size, form, known=False):
    x, y = np.linspace(0, 10, size)[:, None], np.zeros(size)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, 2.0 if known else pm.Gamma("ls", 4, 2))
        if form == "marginal":
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", pm.Data("x", x), y, 1.0)
        else:
            f = pm.gp.Latent(cov_func=kernel).prior("f", pm.Data("x", x))
            pm.Normal("y", f, observed=y) if form == "latent" else pm.Poisson("y", f, observed=y)
    return model


def regression(route, rows=10_000):
    with pm.Model() as model:
        slope = pm.Laplace("b", 0, 1) if route == "pm.sample" else pm.Normal("b")
        mean = pm.Deterministic("mean", slope * pm.Data("x", np.linspace(0, 1, rows)))
        scale = 1 if route == "exact" else pm.HalfNormal("s")
        pm.Normal("y", mean, scale, observed=np.sin(np.arange(rows)), shape=mean.shape)
    return model


@pytest.mark.parametrize("size", [2500, 5000])
@pytest.mark.parametrize("form", ["marginal", "latent", "counts"])
def test_sampling_a_gp(size, form):
    assert_refused(partial(lgs.sample, 10, model=gp(size, form)))


@pytest.mark.parametrize("call", ["posterior", "evidence", "loo", "validate"])
def test_other_calls_on_a_gp(call):
    assert_refused(partial(getattr(lgs, call), gp(2500, "latent", known=True)))


def test_predicting_a_gp_at_many_inputs():
    model = gp(10, "latent", known=True)
    assert_refused(lambda: lgs.predictive(model, {"x": np.linspace(0, 9, 5000)[:, None]}))


@pytest.mark.parametrize("route", ["exact", "independence", "pm.sample"])
class TestDraws:
    def test_a_large_deterministic(self, route):
        model = regression(route)
        assert_refused(partial(lgs.sample, model=model), "var_names")
        lgs.sample(model=model, var_names=["b"], random_seed=1, progressbar=False)

    def test_too_many_of_one_variable(self, route):
        assert_refused(partial(lgs.sample, 10**7, model=regression(route, 3), var_names=["b"]))

    def test_with_the_warm_up(self, route):
        options = {"tune": 10**6, "discard_tuned_samples": False}
        assert_refused(partial(lgs.sample, 10, model=regression(route, 3), **options))


def test_draws_that_a_backend_keeps_elsewhere():
    assert lgs.sample(model=regression("exact"), trace="on disk")["trace"] == "on disk"


def test_many_variables_that_are_not_stored_go_to_pymc():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z"), pm.HalfNormal("s", shape=5000), observed=np.ones(5000))
    assert lgs.sample(model=model, var_names=["z"])["var_names"] == ["z"]


def test_the_log_likelihood():
    options = {"var_names": ["b"], "idata_kwargs": {"log_likelihood": True}}
    assert_refused(partial(lgs.sample, model=regression("exact"), **options), "lgs.loo")


@pytest.mark.parametrize("role", [pm.Deterministic, pm.Potential])
def test_all_pairs_of_latents(role):
    with pm.Model() as model:
        z = pm.Normal("z", shape=5000)
        role("pairs", -pt.sqr(z[:, None] - z).sum())
    assert_refused(partial(lgs.sample, 2, model=model))


def test_a_view_of_large_data_takes_no_memory():
    X = np.ones((10, 1_500_000))
    with pm.Model():
        pm.Normal("y", pm.Data("X", X).T @ pm.Normal("b", shape=10), observed=X[0])
        assert lgs.posterior()["b"].mean.sum() == pytest.approx(1)


def test_builders():
    series = lgs.StateSpaceSystem(transition_cov=1, observation_cov=1)
    curve = lgs.GaussianProcessRegression([0.0, 1], pm.gp.cov.Matern52(1, 2.0), noise_sd=1)
    for request in (
        partial(series.forecast, [1.0], steps=10**8),
        lambda: series.smooth(np.zeros(2400)).cov,
        lambda: curve.predict([0.0, 1], np.arange(1800.0)).sample(2),
    ):
        assert_refused(request)


def test_an_allocation_that_no_check_foresaw():
    with pytest.raises(lgs.TooLargeError, match="Unable to allocate"):
        public(np.empty)(2**59)
