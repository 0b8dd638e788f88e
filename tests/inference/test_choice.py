"""`analyze` names the route that `sample` takes, and a result says why PyMC drew it."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_lgs as lgs
from pymc_lgs.errors import Funnel, SamplerFailed
from pymc_lgs.inference import hyperparameters
from pymc_lgs.integration.integrator import Integrator
from tests.inference.test_sample import QUIET, assert_mean

Y = np.random.default_rng(0).normal(size=(60, 6))


def scales(size, scale=lambda s: s):
    with pm.Model() as model:
        s = scale(pm.HalfNormal("s", shape=size)) if size else np.ones(1)
        pm.Normal("y", pm.Normal("z", shape=(size or 60, 1)), s[:, None], observed=Y[: size or 60])
    return model


def smoothed(s):
    return pytensor.scan(lambda x, last: x + last / 2, s, np.float64(0), return_updates=False)


def doubled(s):
    return s * (1 + pm.Bernoulli("k", 0.5))


def gp():
    with pm.Model() as model:
        process = pm.gp.Marginal(cov_func=pm.gp.cov.Matern32(1, pm.Gamma("ls", 4, 2)))
        process.marginal_likelihood("y", np.arange(6.0)[:, None], Y[0], 1.0)
    return model


def counts():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("<b>")), observed=3)
    return model


def unreadable():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z"), observed=pm.Minibatch(Y[0], batch_size=2), total_size=6)
    return model


@pytest.fixture
def pymc(monkeypatch):
    """Stands in for `pm.sample`."""
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset()})
    monkeypatch.setattr(pm, "sample", lambda **settings: tree)


@pytest.mark.parametrize(
    ("build", "route", "reason"),
    [
        (lambda: scales(0), "exact", ""),
        (lambda: scales(2), "independence", "not Gaussian in 's'"),
        (gp, "independence", "not Gaussian in 'ls'"),
        (lambda: scales(25), "marginal HMC", "not Gaussian in 's'"),
        (lambda: scales(21, doubled), "independence", "discrete 'k'"),
        (lambda: scales(60, doubled), "pm.sample", "61 coordinates remain"),
        (lambda: scales(60, smoothed), "pm.sample", "scan"),
        (counts, "pm.sample", "no variable can be integrated"),
        (unreadable, "pm.sample", "Minibatch"),
    ],
)
def test_the_route_that_is_printed_is_taken(build, route, reason, pymc, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Integrator, "__init__")
        analysis = lgs.analyze(model := build())
        if route == "pm.sample":
            attrs = lgs.sample(model=model, **QUIET).posterior.attrs
            assert attrs["route_reason"] == analysis.route_reason
    assert analysis.route == route and reason in analysis.route_reason
    assert f"route: {route}." in str(analysis) and f"</b>: {route}." in analysis._repr_html_()
    assert "'<b>'" not in analysis._repr_html_()
    assert lgs.sample(100, model=model, **QUIET).posterior.attrs["route"] == route


def test_a_model_that_is_refused_has_no_route():
    with pm.Model():
        pm.Normal("y", pm.Censored("x", pm.Normal.dist(), 0, None), observed=1.0)
        analysis = lgs.analyze()
    assert analysis.route is None and "point mass" in analysis.route_reason


def test_an_option_is_named(pymc):
    attrs = lgs.sample(model=scales(0), callback=print).posterior.attrs
    assert attrs["route"] == "pm.sample" and "'callback'" in attrs["route_reason"]


@pytest.mark.parametrize(
    ("error", "route"), [(SamplerFailed("too rough"), "marginal HMC"), (Funnel(), "pm.sample")]
)
def test_a_failure_is_named(error, route, pymc, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(hyperparameters.independence, "sample", fail)
    attrs = lgs.sample(100, model=scales(2), **QUIET).posterior.attrs
    assert attrs["route"] == route and str(error) in attrs["route_reason"]


def test_the_cost_is_named(pymc, monkeypatch):
    monkeypatch.setattr(hyperparameters.Samplers, "nuts_is_faster", lambda *arguments: True)
    reason = lgs.sample(model=scales(2), **QUIET).posterior.attrs["route_reason"]
    assert "Not independence or marginal HMC: NUTS" in reason


@pytest.mark.parametrize("size", [0, 3])
def test_only_the_latents_that_are_read_are_drawn(size, monkeypatch):
    with scales(size) as model:
        pm.Deterministic("last", 2 * model["z"][-1, 0])
        pm.Deterministic("unused", (model["z"][model["z"] > 0]).sum())
    draw, asked = Integrator.draw, []
    monkeypatch.setattr(Integrator, "draw", lambda *given: asked.append(given[-1]) or draw(*given))
    if size:
        assert list(lgs.sample(model=model, var_names=["s"], **QUIET).posterior) == ["s"]
        assert not asked
    draws = lgs.sample(model=model, var_names=["last", "s"][: 1 + bool(size)], **QUIET).posterior
    assert [list(wanted) for wanted in asked] == [[2]] * bool(size)
    precision = 1 + 6 / (draws["s"][..., -1] ** 2 if size else 1)
    white = (draws["last"] / 2 - Y[size - 1].mean() * (1 - 1 / precision)) * np.sqrt(precision)
    assert_mean(white, 0)
    assert_mean(white**2, 1)


@pytest.mark.slow
def test_the_reason_survives_bambi_and_netcdf(tmp_path):
    bambi, pd = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    model = bambi.Model("y ~ 1", pd.DataFrame({"y": [0, 1, 1]}), family="bernoulli")
    lgs.sample(20, tune=20, chains=1, model=model, **QUIET).to_netcdf(tmp_path / "fit.nc")
    attrs = xr.load_datatree(tmp_path / "fit.nc")["posterior"].attrs
    assert attrs["route_reason"] == lgs.analyze(model).route_reason != ""


@pytest.mark.slow
def test_an_exact_model_does_not_import_the_samplers():
    script = """
import sys, pymc as pm, pymc_lgs as lgs
with pm.Model():
    pm.Normal("y", pm.Normal("z"), observed=1.0)
    lgs.analyze(), lgs.sample()
sys.exit("pymc_lgs.samplers" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
