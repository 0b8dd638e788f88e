"""Prediction for future time steps and new inputs of a Gaussian process."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_lgs as lgs
from tests.textbook import (
    assert_draws,
    assert_moments,
    assert_standard,
    conditional,
    squared_exponential,
)

T, SD = 40, 0.5
Y = np.sin(np.arange(T) / 3) + np.random.default_rng(0).normal(0, SD, T)
INPUTS = np.linspace(0, 10, T)


def scanned(rho):
    shocks = pm.Normal("e", dims="time")
    return pytensor.scan(lambda e, x: rho * x + e, shocks, pt.zeros(()), return_updates=False)


def walk(**settings):
    return pm.GaussianRandomWalk("x", dims="time", **{"init_dist": pm.Normal.dist()} | settings)


SERIES = {
    "walk": (1, walk),
    "AR": (0.8, lambda: pm.AR("x", [0.8], init_dist=pm.Normal.dist(), dims="time")),
    "cumsum": (1, lambda: pm.Normal("e", dims="time").cumsum()),
    "scan": (0.8, lambda: scanned(0.8)),
}


def series(latent):
    with pm.Model(coords={"time": range(T)}) as model:
        pm.Normal("y", latent(), SD, observed=Y, dims="time")
    return model


def autoregression(rho, times):
    lags = np.subtract.outer(times, np.arange(max(times) + 1))
    root = np.where(lags >= 0, float(rho) ** abs(lags), 0)
    return root @ root.T


def with_noise(signal):
    return conditional(signal + SD**2 * np.eye(len(signal)), Y)


@pytest.mark.parametrize(
    "times", [range(T, T + 3), range(T + 3), [T - 1, T, 2], [T + 9], [T + 5, 3, T + 1]]
)
@pytest.mark.parametrize("kind", SERIES)
def test_future_steps(kind, times):
    rho, latent = SERIES[kind]
    model, moments = series(latent), with_noise(autoregression(rho, [*range(T), *times]))
    assert_moments(lgs.predictive(model, coords={"time": times})["y"], *moments)
    if len(times) == 3:
        tree = lgs.predict(model, coords={"time": times}, random_seed=1)
        assert_draws(tree["predictions"]["y"], *moments)


def test_an_index_into_future_steps():
    model = series(walk)
    with model:
        pm.Deterministic("picked", model["x"][pm.Data("t", [0, 1])])
    found = lgs.predictive(model, {"t": [1, 0, 1]}, {"time": [T, T + 1]})["picked"]
    mean, cov = with_noise(autoregression(1, [*range(T), T + 1, T, T + 1]))
    assert_moments(found, mean, cov - SD**2 * np.eye(3))


def test_a_covariate_may_differ_at_known_times():
    model = series(lambda: walk() + pm.Normal("b") * pm.Data("w", INPUTS, dims="time"))
    found = lgs.predictive(model, {"w": [-1.0, 2]}, {"time": [5, T]})
    w = np.append(INPUTS, [-1, 2])
    assert_moments(found["y"], *with_noise(autoregression(1, [*range(T), 5, T]) + np.outer(w, w)))


def test_an_observed_series_continues():
    with pm.Model(coords={"time": range(T)}) as model:
        rho, sigma = pm.Normal("rho"), pm.HalfNormal("sigma")
        pm.AR("y", rho[None], sigma, init_dist=pm.Normal.dist(), observed=Y, dims="time")
    idata = lgs.sample(model=model, random_seed=1)
    tree = lgs.predict(model, coords={"time": [T - 1, T, T + 1]}, idata=idata, random_seed=2)
    y = tree["predictions"]["y"].values
    rho, sigma = (idata["posterior"][name].values[..., None] for name in ("rho", "sigma"))
    assert (y[..., 0] == Y[-1]).all()
    assert_standard((y[..., 1:] - rho * y[..., :-1]) / sigma)


def test_a_walk_with_an_unknown_scale_starts_from_each_draw():
    model = series(lambda: walk(mu=0.3, sigma=pm.HalfNormal("step")))
    idata = lgs.sample(model=model, random_seed=1)
    tree = lgs.predict(model, None, {"time": [T, T + 1]}, idata, noise=False, random_seed=2)
    path = np.dstack([idata["posterior"]["x"][..., -1], tree["predictions"]["y"]])
    assert_standard((np.diff(path) - 0.3) / idata["posterior"]["step"].values[..., None])


@pytest.mark.parametrize(
    ("latent", "reason"),
    [
        (lambda: pm.Normal("e", dims="time")[::-1].cumsum(), "depend on each other"),
        (lambda: pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(), steps=T - 1), "new data"),
        (lambda: walk(init_dist=pm.Normal.dist(pm.Normal("e", dims="time").mean())), "each other"),
    ],
)
def test_a_series_that_cannot_continue(latent, reason):
    with pytest.raises(ValueError, match=reason):
        lgs.predictive(series(latent), coords={"time": [T]})


@pytest.mark.parametrize("times", [[-1], [T + 0.5]])
@pytest.mark.parametrize("kind", SERIES)
def test_times_that_are_no_later_steps(kind, times):
    with pytest.raises(ValueError, match=f"not a step that follows {T - 1}"):
        lgs.predictive(series(SERIES[kind][1]), coords={"time": times})


def test_a_series_with_gaps():
    gaps = np.arange(T) % 7 == 4
    with (
        pm.Model(coords={"time": range(T)}) as model,
        pytest.warns(pm.exceptions.ImputationWarning),
    ):
        pm.Normal("y", walk(), SD, observed=np.where(gaps, np.nan, Y), dims="time")
    cov = autoregression(1, [*np.flatnonzero(~gaps), 4, T])
    moments = conditional(cov + SD**2 * np.eye(len(cov)), Y[~gaps])
    assert_moments(lgs.predictive(model, coords={"time": [4, T]})["y"], *moments)
    tree = lgs.predict(model, coords={"time": [4, T]}, random_seed=1)
    assert_draws(tree["predictions"]["y"], *moments)


def test_a_series_without_labels_is_refused():
    with pm.Model() as model:
        t = pm.Data("t", INPUTS)
        pm.Normal("y", pm.Normal("e", shape=t.shape).cumsum(), SD, observed=Y)
    for t in (np.arange(T + 3), INPUTS + 10):
        with pytest.raises(ValueError, match="cannot be told apart"):
            lgs.predictive(model, {"t": t})


def process(form, labelled=False, scale=lambda: 1.0):
    with pm.Model(coords={"point": range(T)} if labelled else None) as model:
        dims = {"dims": "point"} if labelled else {}
        x = pm.Data("x", INPUTS[:, None], dims=("point", None) if labelled else None)
        kernel = pm.gp.cov.ExpQuad(1, scale())
        if form == "marginal":
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, Y, SD, **dims)
            return model
        if form == "HSGP":
            f = pm.gp.HSGP([60], L=[15.0], cov_func=kernel).prior("f", x, **dims)
        else:
            f = pm.gp.Latent(cov_func=kernel).prior(
                "f", x, reparameterize=form == "rotated", **dims
            )
        pm.Normal("y", f, SD, observed=Y, **dims)
    return model


@pytest.mark.parametrize(
    ("new", "labels"),
    [([1.1, 11], None), (INPUTS + 0.1, None), ([1.1, 11], [T, T + 1]), ([1.1, 11], [0, 1])],
)
@pytest.mark.parametrize("form", ["rotated", "direct", "marginal", "HSGP"])
def test_new_inputs(form, new, labels):
    model = process(form, labelled=bool(labels))
    arguments = model, {"x": np.c_[new]}, labels and {"point": labels}
    jitter = 0 if form == "HSGP" else 1e-6
    mean, cov = with_noise(squared_exponential(np.r_[INPUTS, new]) + jitter * np.eye(T + len(new)))
    assert_moments(lgs.predictive(*arguments)["y"], mean, cov)
    white = SD**2 + jitter * (form == "marginal")
    assert_moments(
        lgs.predictive(*arguments, noise=False)["y"], mean, cov - white * np.eye(len(new))
    )
    if labels == [0, 1]:
        assert_draws(lgs.predict(*arguments, random_seed=1)["predictions"]["y"], mean, cov)


@pytest.mark.parametrize("form", ["rotated", "direct", "marginal"])
def test_new_inputs_with_an_unknown_length_scale(form):
    model = process(form, scale=lambda: pm.LogNormal("scale", 0, 0.3))
    if form == "marginal":
        scales = np.random.default_rng(1).lognormal(0, 0.3, (4, 100))
        idata = az.from_dict({"posterior": {"scale": scales}})
    else:
        idata = lgs.sample(100, model=model, random_seed=1)
    tree = lgs.predict(model, {"x": [[10.5]]}, idata=idata, random_seed=2)
    fit, residuals = idata["posterior"].to_dataset().stack(i=("chain", "draw")), []
    for i, y in enumerate(tree["predictions"]["y"].values.ravel()):
        cov = squared_exponential(np.r_[INPUTS, 10.5], fit["scale"].values[i]) + 1e-6 * np.eye(
            T + 1
        )
        if form == "marginal":
            mean, variance = with_noise(cov)
        else:
            mean, variance = conditional(cov, fit["f"].values[:, i])
            variance += SD**2
        residuals.append((y - mean) / np.sqrt(variance[0]))
    assert_standard(residuals)


@pytest.mark.parametrize("form", ["rotated", "direct"])
def test_another_kernel_is_refused(form):
    with pytest.raises(ValueError, match="replace ones that the fit has used"):
        lgs.predictive(process(form, scale=lambda: pm.Data("scale", 1.0)), {"scale": 2})


def test_the_past_of_an_observed_process_cannot_be_rewritten():
    with pm.Model(coords={"time": range(T)}) as model:
        t, w = (pm.Data(name, INPUTS, dims="time") for name in "tw")
        cov = pm.gp.cov.ExpQuad(1, 1.0)(t[:, None]) + SD**2 * pt.eye(t.size)
        pm.MvNormal("y", w, cov, observed=Y, dims="time")
    data, coords = {"t": [0, 11], "w": [0, 2]}, {"time": [0, T]}
    cov = squared_exponential(np.r_[INPUTS, 0, 11]) + SD**2 * np.eye(T + 2)
    assert_moments(
        lgs.predictive(model, data, coords)["y"], *conditional(cov, Y, np.r_[INPUTS, 0, 2])
    )
    with pytest.raises(ValueError, match="other values of 'w'"):
        lgs.predictive(model, data | {"w": [1, 2]}, coords)
