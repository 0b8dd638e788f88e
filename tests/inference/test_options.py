"""Each option of `pm.sample` is honoured, has no meaning on the route, or sends the call there."""

import inspect
import io
import logging
import sys

import numpy as np
import pymc as pm
import pytensor
import pytest
import rich
import xarray as xr
from rich.console import Console
from rich.progress import Progress
from rich.theme import Theme
from scipy import stats
from threadpoolctl import threadpool_limits

import pymc_lgs as lgs
from pymc_lgs.inference import hyperparameters as progress
from pymc_lgs.inference.draws import Recorder
from tests.test_docs import ROOT
from tests.test_process import needs_blas_control, threads

Y = np.array([1.0, 2.0])
ROUTES = ["exact", "independence", pytest.param("pm.sample", marks=pytest.mark.slow)]


def build(route="independence"):
    with pm.Model() as model:
        prior = pm.Laplace if route == "pm.sample" else pm.Normal
        a = prior("a", 0, pm.Data("prior_sd", 2.0), shape=2)
        pm.Deterministic("total", a.sum())
        pm.Normal("y", a, 1.0 if route == "exact" else pm.HalfNormal("s"), observed=Y)
    return model


def fit(model, draws=50, **options):
    return lgs.sample(draws, model=model, **{"random_seed": 1, "progressbar": False} | options)


def outline(idata):
    """The dims, type and labels of each variable, in the groups that all samplers share."""
    return {
        (group, name): (v.dims, v.dtype, {dim: list(v[dim].values) for dim in v.dims})
        for group in idata.children.keys() - {"sample_stats"}
        for name, v in idata[group].data_vars.items()
    }


def by_pymc(model, **options):
    step = pm.Metropolis(model=model, compile_kwargs={"mode": "FAST_COMPILE"})
    return pm.sample(5, tune=0, chains=4, cores=1, step=step, model=model, quiet=True, **options)


def test_the_manual_covers_every_option():
    page = (ROOT / "docs" / "options.md").read_text("utf-8")
    functions = pm.sample, pm.to_inference_data, pytest.importorskip("bambi").Model.fit
    names = {name for f in functions for name in inspect.signature(f).parameters}
    assert [name for name in names - {"self", "kwargs"} if f"`{name}" not in page] == []


def test_a_model_in_place_of_the_draws():
    with pytest.raises(TypeError, match="model=model"):
        lgs.sample(build())


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_groups_dims_and_types_are_pymcs(precision):
    with (
        pytensor.config.change_flags(floatX=precision),
        pm.Model(coords={"k": ["u", "v"]}) as model,
    ):
        seen, raw = pm.Data("seen", Y, dims="k"), pm.Data("raw", Y)
        a = pm.Normal("a", seen.mean(), pm.Data("prior_sd", 2.0), shape=(3, 2))
        pm.Deterministic("positive", a > 0)
        pm.Normal("y", a[0], pm.HalfNormal("s"), observed=seen, dims="k")
        pm.Normal("logged", a[1], observed=pm.math.log(raw))
        pm.Normal("plain", a[2], observed=pm.Data("only_observed", Y), shape=2)
        pm.Normal("one", a.sum(), observed=1)
        pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=[3.0])
        assert outline(fit(model, 5)) == outline(by_pymc(model))


@pytest.mark.filterwarnings("error::UserWarning")
def test_pymc_predicts_from_the_draws_of_a_model_with_scalar_data():
    model = build()
    idata = fit(model, 500)
    assert idata["constant_data"]["prior_sd"].shape == ()
    y = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    white = (y.posterior_predictive.y.values - idata.posterior.a) / idata.posterior.s
    assert white.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("route", ROUTES)
def test_log_densities_with_few_variables_stored(route):
    groups = {"log_likelihood": True, "log_prior": ["a"]}
    few = fit(build(route), var_names=["total"], idata_kwargs=groups)
    draws = fit(build(route)).posterior
    assert few.posterior.attrs["route"] == route
    assert list(few.posterior) == ["total"] and list(few.log_prior) == ["a"]
    sd = 1 if route == "exact" else draws.s.values[..., None]
    np.testing.assert_allclose(few.log_likelihood.y, stats.norm.logpdf(Y, draws.a, sd))
    prior = stats.laplace if route == "pm.sample" else stats.norm
    np.testing.assert_allclose(few.log_prior.a, prior.logpdf(draws.a, 0, 2))


def test_log_densities_of_a_model_with_initial_values():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), pm.HalfNormal("s", initval=2.0), observed=Y)
    idata = fit(model, idata_kwargs={"log_prior": True})
    np.testing.assert_allclose(idata.log_prior.s, stats.halfnorm.logpdf(idata.posterior.s))


@pytest.mark.parametrize("route", ROUTES)
def test_dims_and_coords_for_the_result(route):
    labels = {"dims": {"a": ["side"], "y": ["side"]}, "coords": {"side": ["left", "right"]}}
    idata = fit(build(route), 5, idata_kwargs=labels)
    assert idata.posterior.attrs["route"] == route
    assert outline(idata) == outline(by_pymc(build(route), idata_kwargs=labels))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_options_that_tune_other_samplers_change_nothing(route):
    defaults = {p.name: p.default for p in inspect.signature(pm.sample).parameters.values()}
    for name in ("draws", "model", "random_seed", "kwargs"):
        del defaults[name]
    others = {
        "tune": 7,
        "n_init": 9,
        "nuts_sampler": "pymc",
        "jitter_max_retries": 1,
        "keep_warning_stat": True,
        "mp_ctx": "spawn",
        "backend": "c",
        "compile_kwargs": {"on_unused_input": "ignore"},
        "idata_kwargs": {"save_warmup": True, "include_transformed": False},
        "max_treedepth": 12,
        "nuts": {"step_scale": 0.1},
        "binary_gibbs_metropolis": {"transit_p": 0.7},
        "DEMetropolisZ": {"scaling": 0.1},
    }
    expected = fit(build(route))
    for options in (defaults, others):
        xr.testing.assert_equal(fit(build(route), **options), expected)


@pytest.fixture
def sent(monkeypatch):
    """The arguments that reach `pm.sample`, which is not run."""
    arguments = {}
    monkeypatch.setattr(pm, "sample", arguments.update)
    return arguments


@pytest.mark.parametrize(
    "options",
    [
        {"step": object()},
        {"trace": object()},
        {"callback": print},
        {"return_inferencedata": False},
        {"discard_tuned_samples": False},
        {"idata_kwargs": {"include_transformed": True}},
        {"idata_kwargs": {"prior": {"a": np.zeros((3, 2))}}},
    ],
)
def test_options_that_only_pymc_can_honour(sent, options):
    fit(build("exact"), tune=7, **options)
    assert sent["tune"] == 7 and all(sent[name] == value for name, value in options.items())


def test_the_options_of_nuts_reach_a_sampler_that_takes_them(sent):
    fit(build("pm.sample"), target_accept=0.9, max_treedepth=12)
    assert sent["nuts"] == {"target_accept": 0.9, "max_treedepth": 12}
    assert sent.keys().isdisjoint({"nuts_sampler", "target_accept", "max_treedepth"})
    fit(build("pm.sample"), step_scale=0.1)
    assert sent["nuts_sampler"] == "pymc"


@pytest.mark.slow
@pytest.mark.parametrize("draws", [0, 10])
def test_warm_up_draws(draws):
    idata = fit(build(), draws, tune=20, chains=1, discard_tuned_samples=False, nuts_sampler="pymc")
    assert idata.warmup_posterior.a.shape == (1, 20, 2)


@pytest.mark.parametrize("route", ["exact", "pm.sample"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"idata_kwargs": {"log_priors": True}}, TypeError, "log_priors"),
        ({"idata_kwargs": {"log_likelihood": ["a"]}}, ValueError, "only 'y'"),
        ({"nuts_sampler": "nutpy"}, ValueError, "nutpy"),
        ({"blas_cores": "all"}, ValueError, "blas_cores"),
        ({"target_accept": 90}, ValueError, "between 0 and 1"),
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, ValueError, "both"),
        ({"init": None}, TypeError, "`init`"),
        ({"initvals": [None, {"b": 1.0}]}, ValueError, "`initvals` has 'b'"),
        ({"random_seed": -1}, ValueError, "random_seed"),
    ],
)
def test_invalid_options_fail_on_every_route(route, options, error, message):
    with pytest.raises(error, match=message):
        fit(build(route), **options)


def test_a_seed_for_each_chain():
    first, second = (fit(build(), random_seed=seeds) for seeds in ([1, 2, 3, 4], np.arange(1, 5)))
    xr.testing.assert_equal(first, second)


def test_convergence_checks_on_request(caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        fit(build(), compute_convergence_checks=True, quiet=True)
        assert not caplog.text
        fit(build(), compute_convergence_checks=True)
        assert "too small to check convergence" in caplog.text


@needs_blas_control
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 3), ({"cores": 2}, 2), ({"cores": 2, "blas_cores": 1}, 1), ({"blas_cores": None}, 3)],
)
def test_cores_limit_the_threads(monkeypatch, options, expected):
    record, seen = Recorder.record, set()

    def watched(*arguments):
        seen.update(threads())
        record(*arguments)

    monkeypatch.setattr(Recorder, "record", watched)
    with threadpool_limits(3, "blas"):
        fit(build("exact"), **options)
    assert seen == {expected}


class TestProgress:
    @pytest.fixture(autouse=True)
    def screen(self, monkeypatch):
        console = Console(file=io.StringIO(), force_terminal=True)
        monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
        monkeypatch.setattr(rich, "_console", console)
        return console.file

    @pytest.mark.parametrize("options", [{"progressbar": False}, {"quiet": True}])
    def test_silence(self, screen, options):
        fit(build(), **{"progressbar": True} | options)
        assert not screen.getvalue()

    def test_inside_the_users_own_bar(self, screen):
        with Progress() as outer:
            outer.add_task("Models")
            fit(build(), progressbar="combined")
        assert "Latents" in screen.getvalue()

    def test_theme(self, monkeypatch, capsys):
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
        theme = Theme({"progress.description": "blink"})
        fit(build(), progressbar=True, progressbar_theme=theme)
        assert "\x1b[5mLatents" in capsys.readouterr().out

    def test_the_streams_are_left_alone(self):
        streams = sys.stdout, sys.stderr
        with progress.progress_bar(True) as show:
            show("Stage", 0.5)
            assert (sys.stdout, sys.stderr) == streams
