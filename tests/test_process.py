"""Calls depend on no setting of the process, and leave none changed, from any thread."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_lgs as lgs
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.process import public


def overlap(first, second):
    """Enter two contexts in two threads, and leave them in the same order, not the reverse."""
    entered, both, left = (threading.Event() for _ in range(3))

    @public
    def early():
        with first():
            entered.set()
            assert both.wait(60)

    @public
    def late():
        with second():
            both.set()
            assert left.wait(60)

    with ThreadPoolExecutor(2) as pool:
        one = pool.submit(early)
        assert entered.wait(60)
        two = pool.submit(late)
        one.result()
        left.set()
        two.result()


def threads():
    return {i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"}


def threads_under(limit):
    with threadpool_limits(limit, "blas"):
        return threads()


def regression(scale=None):
    x = np.linspace(0, 40, 12)
    with pm.Model() as model:
        # The kernel underflows, and so do the densities in the tails.
        gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 1.0))
        f = gp.prior("f", x[:, None])
        mean = f + pm.Normal("b") * pm.Data("x", x / 40)
        pm.Normal("y", mean, scale or pm.HalfNormal("s"), observed=pm.Data("seen", 9 * np.sin(x)))
    return model


needs_blas_control = pytest.mark.skipif(not threads(), reason="this BLAS has no thread count")


@needs_blas_control
class TestBlas:
    def test_a_limit_is_restored_by_another_thread_than_set_it(self):
        with threadpool_limits(3, "blas"):
            overlap(blas.single_threaded, blas.single_threaded)
            assert threads() == {3}

    def test_a_limit_applies_in_a_thread_that_does_not_control_blas(self):
        def held():
            with blas.single_threaded() as before:
                return before, threads()

        with threadpool_limits(3, "blas"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(held).result() == (3, {1})

    def test_other_threads_can_set_limits_after_a_fit(self):
        model = regression()
        with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda draws: lgs.sample(draws, model=model), [200, 600]))
            assert threads() == {2}
            lgs.sample(20, model=model)
            assert pool.submit(threads_under, 3).result() == {3}

    def test_a_count_that_the_user_sets_meanwhile_is_kept(self):
        with threadpool_limits(2, "blas"):
            with blas.single_threaded():
                threadpool_limits(3, "blas")
            assert threads() == {3}


def state():
    flags = ("cxx", "mode", "optdb__max_use_ratio", "traceback__limit")
    return [getattr(pytensor.config, name) for name in flags], list(warnings.filters)


def test_flags_that_overlapping_calls_would_leave_behind():
    def compiling():
        mode = pytensor.compile.get_mode("FAST_COMPILE")
        flags = {"cxx": "", "optdb__max_use_ratio": 10, "traceback__limit": 0}
        return pytensor.config.change_flags(mode=mode, **flags)

    before = state()
    overlap(compiling, compiling)
    assert state() == before


def test_warning_filters_that_overlapping_calls_would_leave_behind():
    def silence():
        return warnings.catch_warnings(record=True, action="ignore")

    with warnings.catch_warnings(record=True, action="always") as caught:
        before = state()
        overlap(silence, silence)
        assert state() == before
        warnings.warn("heard", stacklevel=1)
    assert len(caught) == 1


@pytest.mark.slow
def test_overlapping_runs_of_nuts():
    def counts(shape):
        with pm.Model() as model:
            pm.Poisson("y", pm.Gamma("rate", shape, 1), observed=[1, 2])
        return model

    def fit(model):
        return lgs.sample(50, model=model, progressbar=False).posterior.attrs["route"]

    first, *others = map(counts, range(1, 5))
    fit(first)
    before = state()
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(fit, others)) == {"pm.sample"}
    assert state() == before


def test_warnings_point_at_the_caller():
    model = regression(1.0)
    with pytest.warns(UserWarning) as caught:
        plt.close(lgs.plot_prior_posterior(lgs.prior(model), lgs.posterior(model), max_panels=1))
    assert [warning.filename for warning in caught] == [__file__]


def test_every_public_function_and_method_is_marked():
    def unmarked(target):
        if not isinstance(target, type):
            return [] if hasattr(target, "__wrapped__") else [target.__qualname__]
        members = [m for name, m in vars(target).items() if not name.startswith("_")]
        functions = [getattr(m, "func", getattr(m, "fget", m)) for m in members]
        return [
            name
            for member in (*filter(callable, functions), *target.__subclasses__())
            for name in unmarked(member)
        ]

    records = {"Analysis", "Evidence"}
    assert [n for name in set(lgs.__all__) - records for n in unmarked(getattr(lgs, name))] == []


def everything(exact, scaled):
    """Return a number from each part of the public API."""
    x, seed = np.linspace(0, 40, 12), {"random_seed": 1}
    post, idata = lgs.posterior(exact), lgs.sample(100, model=scaled, **seed)
    gp = lgs.GaussianProcessRegression(x, pm.gp.cov.ExpQuad(1, 1.0), noise_sd=0.1)
    series = lgs.StateSpaceSystem(transition=1e-3, transition_cov=1, observation_cov=1)
    line = lgs.LinearRegression(np.exp(-(x[:, None] ** 2) / 4), noise_sd=1, prior_sd=1)
    plt.close(lgs.plot_prior_posterior(lgs.prior(exact), post, var_names=["b"]))
    plt.close(lgs.plot_band(post, "f").figure)
    return [
        idata.posterior.s.values,
        post.summary(),
        post.joint("f", "b").precision,
        post["f"].logpdf(x),
        post.sample(5, **seed).posterior.f,
        lgs.evidence(scaled),
        lgs.compare({"exact": exact, "scaled": scaled}),
        lgs.loo(exact).pit,
        lgs.loo(scaled, idata, **seed).elpd,
        lgs.predict(scaled, {"x": x}, idata=idata, **seed).predictions.y,
        lgs.predictive(exact, {"x": x})["y"].cov,
        lgs.recover(idata, scaled, **seed).posterior.b,
        lgs.validate(scaled, idata=idata, **seed).verdict == "agree",
        gp.predict(x, x + 1).sample(3, **seed),
        series.smooth(np.ones(150)).cov,
        series.filter(x).step_cov,
        line.update(x).predict(x, np.full((1, 1), 1e-200)).sd,
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_numpy_set_to_raise():
    with np.errstate(all="raise"):
        found = everything(regression(1.0), regression())
        assert set(np.geterr().values()) == {"raise"}
    for value, expected in zip(found, everything(regression(1.0), regression())):
        np.testing.assert_allclose(value, expected)
