"""After its data changes, a model gives what a model built afresh on that data gives."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytest

import pymc_lgs as lgs


def data(rows=40, groups=4, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.normal(size=(rows, 2)),
        "g": rng.permutation(rows) % groups,
        "response": rng.normal(size=rows),
        "spread": np.array(1.0),
    }, {"group": [f"g{k}" for k in range(groups)], "row": range(rows)}


def build(values, coords, known, hold=pm.Data):
    with pm.Model(coords=coords) as model:
        x, g, response, spread = (hold(name, value) for name, value in values.items())
        # PyMC derives the density of a walk for the number of steps, which the data sets.
        u = pm.GaussianRandomWalk("u", 0, spread, init_dist=pm.Normal.dist(), dims="group")
        mu = pm.Deterministic("mu", u[g] + x @ pm.Normal("beta", shape=2), dims="row")
        pm.Normal("y", mu, 1 if known else pm.HalfNormal("sigma"), observed=response, dims="row")
    return model


def results(model, known):
    idata = lgs.sample(60, model=model, random_seed=1)
    found = {
        "draws": idata.posterior["mu"],
        "labels": [hash(label) for label in idata.posterior["group"].values],
        "observed": idata.observed_data["y"],
        "loo": lgs.loo(model, idata).elpd_i,
        "predict": lgs.predict(model, idata=idata, random_seed=1).predictions["y"],
        "evidence": lgs.evidence(model).log_evidence,
    }
    if known:
        post = lgs.posterior(model)
        found |= {"mean": post["mu"].mean, "sd": post["u"].sd, "prior": lgs.prior(model)["u"].sd}
    return found


def assert_same(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-9, atol=1e-9, err_msg=name)


VALUES, COORDS = data()
CHANGES = {
    "response": (VALUES | {"response": VALUES["response"][::-1] + 1}, COORDS),
    "covariates": (VALUES | {"x": 2 * VALUES["x"]}, COORDS),
    "indices": (VALUES | {"g": VALUES["g"][::-1]}, COORDS),
    "prior scale": (VALUES | {"spread": np.array(0.1)}, COORDS),
    "labels": (VALUES, COORDS | {"group": list("dcba")}),
    "rows": data(rows=55, seed=1),
    "groups": data(groups=7, seed=2),
}

pytestmark = pytest.mark.filterwarnings("ignore:Pareto k")


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_set_data(change, known):
    model, (values, coords) = build(VALUES, COORDS, known), CHANGES[change]
    results(model, known)
    for dim, labels in coords.items():
        model.set_dim(dim, len(labels), labels)
    pm.set_data(values, model=model)
    assert_same(results(model, known), results(build(values, coords, known), known))


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("hold", ["pm.Data", "shared", "borrowed"])
def test_arrays_that_are_overwritten(hold, known):
    held = {}

    def holder(name, value):
        shared = hold != "pm.Data" and name != "response"
        held[name] = pytensor.shared(value.copy()) if shared else pm.Data(name, value.copy())
        return held[name]

    model, values = build(VALUES, COORDS, known, holder), data(seed=3)[0]
    results(model, known)
    for name, variable in held.items():
        if hold == "shared":
            variable.set_value(values[name].astype(variable.dtype))
        else:
            variable.get_value(borrow=True)[...] = values[name]
    assert_same(results(model, known), results(build(values, COORDS, known), known))


@pytest.mark.parametrize("name", ["x", "response"])
@pytest.mark.parametrize("call", [lgs.posterior, lgs.loo, lgs.evidence, lgs.predict])
def test_a_gap_that_appears_is_refused(call, name):
    model, values = build(VALUES, COORDS, known=True), VALUES[name].copy()
    call(model)
    values[3] = np.nan
    model[name].set_value(values)
    with pytest.raises(ValueError, match="'y'"):
        call(model)


@pytest.mark.parametrize("change", ["response", "covariates", "indices", "prior scale"])
@pytest.mark.parametrize("call", [lgs.loo, lgs.predict])
def test_draws_from_before_the_change_are_refused(call, change):
    model = build(VALUES, COORDS, known=False)
    idata = lgs.sample(60, model=model, random_seed=1)
    pm.set_data(CHANGES[change][0], model=model)
    with pytest.raises(ValueError, match="`idata` was fitted to other"):
        call(model, idata=idata)


def test_a_posterior_does_not_follow_the_change():
    model, batch = build(VALUES, COORDS, known=True), data(rows=9, seed=4)[0]
    post, expected = lgs.posterior(model), lgs.posterior(build(VALUES, COORDS, known=True))
    pm.set_data(data(seed=5)[0], model=model)
    np.testing.assert_allclose(post["mu"].mean, expected["mu"].mean)
    np.testing.assert_allclose(post.update(batch)["u"].mean, expected.update(batch)["u"].mean)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "observed", [[[0.5, 1, 3]], [[0.5], [1.5]], np.where(np.eye(2, 3), np.nan, [1.0, 0, 2])]
)
def test_draws_of_the_same_data_are_accepted_however_pymc_records_it(observed):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma"), shape=(2, 3), observed=observed)
    idata = lgs.sample(60, model=model, random_seed=1)
    idata["observed_data"] = pm.sample_prior_predictive(
        1, model, compile_kwargs={"mode": "FAST_COMPILE"}
    )["observed_data"].to_dataset()
    assert np.isfinite(lgs.loo(model, idata).elpd)


def test_overwriting_a_plain_array_leaves_a_posterior_as_it_was():
    X, W = np.ones((5, 1)), np.ones((3, 1))
    with pm.Model():
        beta = pm.Normal("beta", shape=1)
        pm.Normal("y", pm.Deterministic("fitted", X @ beta), observed=np.ones(5))
        pm.Deterministic("other", W @ beta)
        post = lgs.posterior()
    X *= 2
    W *= 2
    for each in (post, pickle.loads(pickle.dumps(post))):
        for name in ("beta", "fitted", "other"):
            np.testing.assert_allclose(each[name].mean, 5 / 6)


def test_recover_refuses_draws_from_before_new_data():
    with pm.Model() as model:
        x = pm.Data("x", np.arange(4.0))
        pm.Normal("y", pm.Normal("b") * x, pm.HalfNormal("s"), observed=[0.3, 1.0, 2.5, 2.8])
        trace = lgs.sample(20, var_names=["s"])
        pm.set_data({"x": np.ones(4)})
    with pytest.raises(ValueError, match="other values of 'x'"):
        lgs.recover(trace, model)
