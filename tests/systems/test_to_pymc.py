"""Each emitted model, read back by the analyzer, must give the builder's own answer."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse, stats

import pymc_lgs as lgs
from tests.systems.oracles import assert_close
from tests.systems.test_linear import NOISES, PRIORS, R, S, W, b, m, y
from tests.systems.test_state_space import random_system

READINGS = np.array([y, y[::-1], y**2])
GAPPY = np.where(np.eye(3, 4) > 0, np.nan, READINGS)
x = np.linspace(0, 3, 4)


def assert_same(model, name, expected, log_evidence=None):
    posterior = lgs.posterior(model)
    assert_close(np.asarray(posterior[name].mean), np.asarray(expected.mean))
    assert_close(posterior[name].cov, expected.cov)
    if log_evidence is not None:
        assert_close(posterior.log_normalizer, log_evidence)


def system_with(**changes):
    arguments = {"prior_mean": m, "weights": W, "offset": b}
    return lgs.LinearGaussianSystem(**arguments | changes)


def variable(value):
    """A PyMC variable whose value the analyzer knows."""
    return pm.Data(f"data{len(pm.modelcontext(None).named_vars)}", np.asarray(value, float))


@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize("prior", PRIORS)
def test_every_prior(prior, updated):
    system = system_with(**PRIORS[prior][0], noise_cov=0.5)
    system = system.update(READINGS) if updated else system
    assert_same(system.to_pymc(y), "z", system.posterior(y), system.log_evidence(y))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("data", [y, READINGS, GAPPY, GAPPY[0], y * np.nan, None])
@pytest.mark.parametrize("noise", NOISES)
def test_every_noise_and_shape_of_data(noise, data):
    system = system_with(prior_cov=S, **NOISES[noise][0])
    if data is None:
        assert_same(system.to_pymc(), "y", system.marginal())
    elif np.isnan(data).all():
        assert_same(system.to_pymc(data), "z", system.prior)
    else:
        assert_same(system.to_pymc(data), "z", system.posterior(data), system.log_evidence(data))


@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize(
    "prior",
    [
        {"prior_cov": np.inf},
        {"prior_cov": [np.inf, 2, np.inf]},
        {"prior_cov": [np.inf, 2, 0]},
        {"prior_precision": np.ones((3, 3))},
    ],
)
def test_improper_priors(prior, updated):
    system = system_with(**prior, weights=sparse.csr_array(W), noise_cov=1)
    system = system.update([1, None, None, None]) if updated else system
    assert_same(system.to_pymc(y), "z", system.posterior(y))


@pytest.mark.parametrize("data", [2.0, [1, 2, 4], [1, None, 4]])
def test_a_scalar_system_has_scalar_variables(data):
    system = lgs.LinearGaussianSystem(prior_mean=1, prior_cov=4, weights=3, offset=1, noise_cov=2)
    for each in system, system.update(1):
        assert_same(each.to_pymc(data), "z", each.posterior(data), each.log_evidence(data))


def test_the_model_is_what_a_user_would_write():
    frame = pd.DataFrame(W, columns=list("abc"))
    with pm.Model() as enclosing:
        model = system_with(prior_cov=1, weights=frame, noise_cov=1).to_pymc(y)
        with pm.Model("other"):
            lgs.LinearRegression(W[:2], noise_sd=1, prior_sd=1).to_pymc(y[:2])
    assert model is enclosing
    assert [type(rv.owner.op).__name__ for rv in model.basic_RVs] == ["NormalRV"] * 4
    assert model.coords[model.named_vars_to_dims["z"][0]] == ("a", "b", "c")
    assert {"weights", "other::X"} <= {data.name for data in model.data_vars}


@pytest.mark.parametrize("wrap", [variable, np.asarray])
@pytest.mark.parametrize(
    "changes",
    [
        {"prior_mean": -m, "prior_cov": S, "weights": 2 * W, "offset": -b, "noise_cov": R},
        {"prior_mean": 3, "prior_precision": [1, 2, 3], "noise_precision": 4},
        {"prior_precision": S, "noise_cov": [1, 2, 3, 4]},
    ],
)
def test_every_parameter_can_be_replaced(changes, wrap):
    with pm.Model() as model:
        replacements = {name: wrap(value) for name, value in changes.items()}
        system_with(prior_cov=1, noise_cov=1).to_pymc(y, **replacements)
    expected = system_with(**changes)
    assert_same(model, "z", expected.posterior(y), expected.log_evidence(y))


def test_bad_replacements_are_named():
    system = system_with(prior_cov=1, noise_cov=1)
    with pytest.raises(TypeError, match="not 'sigma'"):
        system.to_pymc(y, sigma=1)
    with pytest.raises(ValueError, match="cannot be replaced"):
        system.update(y).to_pymc(y, prior_cov=2)
    with pytest.raises(ValueError, match="`noise_cov` is a PyMC variable"):
        system_with(prior_cov=1, noise_cov=pt.scalar())


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("replaced", [False, True])
def test_regression(chunked, replaced, tmp_path):
    rng = np.random.default_rng(0)
    X, response, sd = rng.normal(size=(50, 3)), rng.normal(size=50), rng.uniform(1, 2, 50)
    response[3] = np.nan
    np.save(tmp_path / "X.npy", X)
    design = np.load(tmp_path / "X.npy", mmap_mode="r" if chunked else None)
    with pm.Model() as model:
        changes = {"noise_sd": variable(0.3)} if replaced else {}
        regression = lgs.LinearRegression(design, noise_sd=sd, prior_sd=2, intercept=True)
        regression.to_pymc(response, **changes)
    exact = lgs.LinearRegression(X, noise_sd=0.3 if replaced else sd, prior_sd=2, intercept=True)
    assert_same(model, "beta", exact.posterior(response), exact.log_evidence(response))
    assert lgs.sample(1, model=model).observed_data["y"].size == (5 if chunked else 49)


@pytest.mark.parametrize("data", [y, GAPPY[0]])
def test_gaussian_process(data):
    kernel = pm.gp.cov.ExpQuad(1, 2)
    gp = lgs.GaussianProcessRegression(x, kernel, noise_sd=0.3, mean_func=1)
    assert_same(gp.to_pymc(data), "f", gp.posterior(data), gp.log_evidence(data))
    other = lgs.GaussianProcessRegression(x, 3 * kernel, noise_sd=1)
    with pm.Model() as model:
        changes = {"cov_func": kernel, "noise_sd": variable(0.3), "mean_func": pm.Normal("mean")}
        other.to_pymc(data, **changes, marginal=True)
    posterior = lgs.posterior(model)
    at_one = posterior.log_evidence + posterior["mean"].logpdf(1.0) - stats.norm.logpdf(1.0)
    assert_close(at_one, gp.log_evidence(data))


def test_gaussian_process_with_an_unknown_length():
    gp = lgs.GaussianProcessRegression(x, pm.gp.cov.ExpQuad(1, 2), noise_sd=0.3)
    with pm.Model() as model:
        gp.to_pymc(y, cov_func=pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1)), jitter=0)
    assert_same(pm.do(model, {"length": 2.0}), "f", gp.posterior(y), gp.log_evidence(y))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_state_space(seed, varying):
    given, _, data, controls = random_system(seed, varying)
    system = lgs.StateSpaceSystem(**given | ({"initial_cov": np.inf} if seed == 5 else {}))
    for each, start in (system, 0), (system.update(data[:2], controls[:2]), 2):
        path = each.smooth(data[start:], controls[start:])
        assert_same(each.to_pymc(data[start:], controls[start:]), "x", path, path.log_likelihood)


@pytest.mark.parametrize("varying", [False, True])
def test_every_state_space_parameter_can_be_a_variable(varying):
    given, _, data, controls = random_system(1, varying)
    data = np.nan_to_num(data)
    given |= {"initial_cov": [1, 2], "selection": [[1, 0], [2, 1]]}
    placeholder = lgs.StateSpaceSystem(
        transition=np.eye(2), transition_cov=1, observation_cov=1, control=np.eye(2)
    )
    with pm.Model() as model:
        placeholder.to_pymc(data, controls, **{k: variable(v) for k, v in given.items()})
    path = lgs.StateSpaceSystem(**given).smooth(data, controls)
    assert_same(model, "x", path, path.log_likelihood)


@pytest.mark.parametrize("data", [y, GAPPY[1], y[:1]])
def test_a_local_level(data):
    with pm.Model() as model:
        system = lgs.StateSpaceSystem(transition_cov=9, observation_cov=9)
        system.to_pymc(data, transition_cov=variable(0.5), observation_cov=variable(2))
    path = lgs.StateSpaceSystem(transition_cov=0.5, observation_cov=2).smooth(data)
    assert_same(model, "x", path, path.log_likelihood)


@pytest.mark.parametrize("slope", [0, 0.3])
def test_shocks_that_are_known_to_be_zero_get_no_variables(slope):
    trend = {"transition": [[1, 1], [0, 1]], "observation": [1, 0], "observation_cov": 1}
    system = lgs.StateSpaceSystem(**trend, transition_cov=[0, slope])
    with pm.Model() as model:
        system.to_pymc(y, transition_cov=[0, slope and variable(slope)])
    assert_same(model, "x", system.smooth(y), system.log_likelihood(y))
    assert ("x_shocks" in model) == bool(slope)
    assert not slope or lgs.posterior(model)["x_shocks"].mean.shape == (3, 1)


def test_an_index_may_be_named_like_a_variable():
    series = pd.Series(y, pd.date_range("2020", periods=4, name="x"))
    system = lgs.StateSpaceSystem(transition_cov=1, observation_cov=1)
    assert_same(system.to_pymc(series), "x", system.smooth(series))


def unknown_trend():
    system = lgs.StateSpaceSystem(
        transition=[[1, 1], [0, 0.9]], transition_cov=1, observation=[1, 0], observation_cov=0.5
    )
    step = pm.HalfNormal("scale", 0.3)
    system.to_pymc(np.sin(np.arange(15) / 3), transition_cov=[0, step**2])


def unknown_kernel():
    gp = lgs.GaussianProcessRegression(x, pm.gp.cov.Matern32(1, 1), noise_sd=1)
    gp.to_pymc(y, cov_func=pm.gp.cov.Matern32(1, pm.Gamma("scale", 4, 4)))


def unknown_noise():
    lgs.LinearRegression(W, noise_sd=1, prior_sd=1).to_pymc(y, noise_sd=pm.Gamma("scale", 9, 9))


@pytest.mark.slow
@pytest.mark.parametrize("write", [unknown_trend, unknown_kernel, unknown_noise])
def test_nuts_agrees_with_the_collapsed_sampler(write):
    with pm.Model():
        write()
        nuts = pm.sample(chains=2, cores=1, target_accept=0.95, random_seed=0, progressbar=False)
        ours = lgs.sample(random_seed=0)
    theirs, scale = nuts.posterior["scale"], ours.posterior["scale"]
    assert abs(theirs.mean() - scale.mean()) < 0.25 * scale.std()


YEARS = pd.Index(range(1990, 2030), name="year")


@pytest.mark.parametrize("gap", [False, True])
def test_a_local_level_forecasts_and_keeps_its_dates(gap):
    series = pd.Series(np.arange(30.0), YEARS[:30])
    series[2000] = np.nan if gap else 10
    model = lgs.StateSpaceSystem(transition_cov=1, observation_cov=0.25).to_pymc(series)
    ahead = lgs.predictive(model, coords={"year": range(2020, 2025)})["y"].mean
    assert ahead.values == pytest.approx([28.793] * 5, abs=1e-3)
    assert lgs.predict(model, draws=2)["predictions"]["y"].indexes["year"].equals(series.index)
    for labelled in lgs.loo(model).elpd_i, lgs.sample(2, model=model).observed_data["y"]:
        assert list(labelled[labelled.dims[0]]) == list(series.dropna().index)
    assert_close(model["y_data"].get_value(), series.dropna().to_numpy())


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("noise", [[1, 2], [[1, 0.5], [0.5, 2]]])
@pytest.mark.parametrize("missing", [np.s_[:0], np.s_[3], np.s_[3, 1]])
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_system_forecasts_with_controls(noise, missing, steps):
    rng = np.random.default_rng(0)
    data, controls = rng.normal(size=(9, 2)), pd.Series(rng.normal(size=40), YEARS)
    data[missing] = np.nan
    data = pd.DataFrame(data, YEARS[:9])[:steps]
    system = lgs.StateSpaceSystem(
        transition=[[1, 1], [0, 0.9]], transition_cov=[0, 1], observation_cov=noise, control=[1, 2]
    )
    expected = system.forecast(data, 3, controls)
    found = lgs.predictive(system.to_pymc(data, controls), {"controls": controls[steps:][:3]})
    for name, gaussian in zip("xy", expected):
        assert_close(found[name].mean.values, gaussian.mean.values)
        assert_close(found[name].cov, gaussian.cov)


def test_a_state_space_model_is_updated():
    series = pd.Series(np.sin(np.arange(40)), YEARS)
    system = lgs.StateSpaceSystem(transition=0.9, transition_cov=1, observation_cov=0.25)
    post = lgs.posterior(system.to_pymc(series[:30])).update({"y_data": series[32:]})
    assert_close(post["x"].cov, system.smooth(series.drop([2020, 2021])).cov)
    with pytest.raises(ValueError, match="'y' has gaps"):
        lgs.posterior(system.to_pymc(series[:30].drop(2000))).update({"y_data": series[30:]})


def test_a_gaussian_process_refuses_inputs_that_it_was_not_factored_for():
    model = lgs.GaussianProcessRegression(x, pm.gp.cov.ExpQuad(1, 2), noise_sd=0.3).to_pymc(y)
    pm.set_data({"X": x[::-1, None]}, model=model)
    with pytest.raises(ValueError, match="factored for other inputs"):
        lgs.posterior(model)


def test_a_parameter_that_ends_with_the_data_is_data():
    offset = np.cos(np.arange(6))
    level = {"transition_cov": 1, "observation_cov": 1}
    model = lgs.StateSpaceSystem(**level, observation_offset=offset[:4]).to_pymc(y)
    found = lgs.predictive(model, {"observation_offset": offset[5:]}, {"time": [5]})["y"]
    expected = lgs.StateSpaceSystem(**level, observation_offset=offset).forecast(y, 2).observations
    assert_close([found.mean.item(), found.sd.item()], [expected.mean[1], expected.sd[1]])
    with pytest.raises(ValueError, match="cannot be computed"):
        longer = lgs.StateSpaceSystem(**level, observation_offset=offset)
        lgs.predictive(longer.to_pymc(y), coords={"time": [6]})


@pytest.mark.parametrize("data", [y, GAPPY[0]])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_a_regression_predicts(hold, data):
    builder = lgs.LinearRegression(hold(W), noise_sd=[1, 2, 3, 4], prior_sd=2, intercept=True)
    found = lgs.predictive(builder.to_pymc(data), {"X": hold(-W[:2]), "noise_sd": [5, 6]})["y"]
    expected = builder.predict(data, -W[:2], noise_sd=[5, 6])
    assert_close(found.mean.values, expected.mean)
    assert_close(found.cov, expected.cov)


@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("marginal", [False, True])
@pytest.mark.parametrize("kernel", [pm.gp.cov.ExpQuad(1, 2), 50 * pm.gp.cov.Matern32(1, 1)])
def test_a_gaussian_process_predicts(kernel, marginal, gap):
    inputs, new = np.linspace(0, 10, 200), [0.0, 3.33, 10.5, 14]
    data = np.where(gap & (inputs % 3 < 1), np.nan, np.sin(inputs))
    gp = lgs.GaussianProcessRegression(inputs, kernel, noise_sd=0.3, mean_func=1)
    found = lgs.predictive(gp.to_pymc(data, marginal=marginal), {"X": new})["y"]
    expected = gp.predict(data, new, noise=True)
    assert_close(found.mean.values, expected.mean, 1e-7)
    assert_close(found.cov, expected.cov, 1e-7)
