"""Pickles of a posterior: today's format, and that of version 0.2.0."""

import pickle
import pickletools

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.graph.traversal import ancestors
from scipy import sparse

import pymc_lgs as lgs
from tests.textbook import assert_moments

RNG = np.random.default_rng(0)
GROUPS, SD = 12, 0.5
CODES, Y = RNG.integers(GROUPS, size=60), RNG.normal(size=60)
DESIGN, STEPS = np.eye(GROUPS)[CODES], np.arange(GROUPS)
KERNEL = np.exp(-abs(STEPS - STEPS[:, None]) / 3)
DECAY = np.tril(0.8 ** (STEPS[:, None] - STEPS))
# Each column moves mass from a node of a binary tree to its child.
TREE = np.eye(GROUPS)[:, 1:] - np.eye(GROUPS)[:, STEPS[:-1] // 2]


def scanned():
    steps = [pm.Normal("e", dims="group")]
    x = pytensor.scan(lambda e, x: 0.8 * x + e, steps, [pt.zeros(())], return_updates=False)
    return pm.Deterministic("u", x, dims="group")


# The prior of `u`, its covariance, and `u` in the coordinates of 0.2.0's histories.
EFFECTS = {
    "plain": (lambda: pm.Normal("u", dims="group"), np.eye(GROUPS), np.eye(GROUPS)),
    "dims": (lambda: pmd.Normal("u", dims="group").values, np.eye(GROUPS), np.eye(GROUPS)),
    "zero sum": (lambda: pm.ZeroSumNormal("u", dims="group"), np.eye(GROUPS) - 1 / GROUPS, TREE),
    "kernel": (
        lambda: pm.MvNormal("u", 0, KERNEL, dims="group"),
        KERNEL,
        np.linalg.cholesky(KERNEL),
    ),
    "scan": (scanned, DECAY @ DECAY.T, DECAY),
}


def grouped(effect, groups=GROUPS, rows=slice(20)):
    with pm.Model(coords={"group": [f"g{k}" for k in range(groups)]}) as model:
        mu = pm.Deterministic("mu", EFFECTS[effect][0]()[pm.Data("g", CODES[rows])])
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", Y[rows]))
    return model


def batch(rows):
    return {"g": CODES[rows], "y_data": Y[rows]}


def assert_whole(post, effect, seen):
    """Check a posterior of the first rows, its draws, its predictions and its next update."""
    prior = EFFECTS[effect][1]
    for each in (post, pickle.loads(pickle.dumps(post))):
        for fit, count in ((each, seen), (each.update(batch(slice(seen, 60))), 60)):
            design, y = DESIGN[:count], Y[:count]
            joint = design @ prior @ design.T + SD**2 * np.eye(count)
            gain = np.linalg.solve(joint, design @ prior).T
            mean, cov = gain @ y, prior - gain @ design @ prior
            evidence = y @ np.linalg.solve(joint, y) + np.linalg.slogdet(2 * np.pi * joint)[1]
            assert_moments(fit["u"], mean, cov)
            assert fit.log_evidence == pytest.approx(-evidence / 2, abs=1e-8)
            assert_moments(lgs.predictive(fit, {"g": STEPS}, noise=False)["y"], mean, cov)
        assert each.sample(3)["posterior"]["u"].sel(group="g11").shape == (4, 3)


def body(value):
    # This protocol numbers its references, so that pieces can be put side by side.
    return cloudpickle.dumps(value, protocol=3)[2:-1]


def applied(module, name, *arguments, opcode=pickle.NEWOBJ):
    target = pickle.GLOBAL + f"pymc_lgs.inference.{module}\n{name}\n".encode()
    return target + pickle.MARK + b"".join(arguments) + pickle.TUPLE + opcode


def old_pickle(model, kept, history=pickle.NONE, data=None, coords=None):
    """Write the opcodes that 0.2.0 wrote, around a graph of whatever PyMC is installed."""
    values = {v: v.get_value() for v in (*model.data_vars, *model.dim_lengths.values())}
    lists = "free_RVs observed_RVs basic_RVs data_vars deterministics potentials"
    dicts = "named_vars coords named_vars_to_dims dim_lengths rvs_to_values rvs_to_transforms"
    state = {"graph": list(ancestors(model.named_vars.values()))[::-1]}
    state["data"] = values | (data or {})
    state |= {name: list(getattr(model, name)) for name in lists.split()}
    state |= {
        name: dict(getattr(model, name)) for name in [*dicts.split(), "rvs_to_initial_values"]
    }
    state["coords"] |= coords or {}
    snapshot = applied("snapshot", "Snapshot") + body(state) + pickle.BUILD + pickle.STOP
    arguments = body(snapshot), body(kept), history
    return applied("posterior", "_loaded", *arguments, opcode=pickle.REDUCE) + pickle.STOP


def old_history(effect, seen, matrix):
    root = np.column_stack([DESIGN[:seen] @ EFFECTS[effect][2], -Y[:seen]]) / SD
    width = root.shape[1]
    linear = np.append(np.zeros(width - 1), -seen * np.log(SD * np.sqrt(2 * np.pi)))
    parts = matrix(root), sparse.csr_array((width, width)), linear
    likelihood = applied("absorbed", "Absorbed", *map(body, parts))
    forgotten = frozenset({"g", "mu", "y", "y_data"})
    return applied("updating", "History", likelihood, body(forgotten), body(0.0))


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_old_posterior_opens(effect):
    post = pickle.loads(old_pickle(grouped(effect), [True, True]))
    assert_whole(post, effect, 20)
    np.testing.assert_allclose(post["mu"].mean, post["u"].mean.values[CODES[:20]])


def test_an_old_prior_opens():
    assert_whole(pickle.loads(old_pickle(grouped("plain"), [True, False])), "plain", 0)


@pytest.mark.parametrize("matrix", [np.array, sparse.csr_array])
@pytest.mark.parametrize("effect", EFFECTS)
def test_an_old_updated_posterior_opens(effect, matrix):
    history = old_history(effect, 40, matrix)
    post = pickle.loads(old_pickle(grouped(effect), [True, False], history))
    assert_whole(post, effect, 40)
    with pytest.raises(KeyError, match="does not keep"):
        post["mu"]


def test_an_old_posterior_keeps_the_groups_that_it_gained():
    model = grouped("plain", groups=5, rows=CODES < 5)
    data = {model.dim_lengths["group"]: np.array(GROUPS)}
    coords = {"group": tuple(f"g{k}" for k in STEPS)}
    history = old_history("plain", 40, np.array)
    assert_whole(pickle.loads(old_pickle(model, [True, False], history, data, coords)), "plain", 40)


def strings(stream):
    """Yield every string in a pickle, and in the pickles inside it."""
    for _, argument, _ in pickletools.genops(stream):
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, bytes) and b"free_RVs" in argument:
            yield from strings(argument)


def is_plain(value):
    if type(value) in (dict, list, tuple):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    if type(value) is np.ndarray:
        return value.dtype != object
    return type(value) in (str, int, float, bool, type(None))


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_pickle_names_nothing_of_the_library_but_its_loader(effect):
    first = lgs.posterior(grouped(effect))
    for post, seen in ((first, 20), (first.update(batch(slice(20, 40))), 40)):
        found = list(strings(stream := pickle.dumps(post)))
        assert "free_RVs" in found
        assert found[:2] == ["pymc_lgs", "posterior_from_record"]
        assert not [text for text in found[2:] if text.startswith("pymc_lgs")]
        assert is_plain(post.__reduce__()[1][1])
        assert_whole(pickle.loads(stream), effect, seen)


def test_a_variable_that_was_kept_out_of_the_fit_stays_out():
    with grouped("plain") as model:
        pm.Poisson("count", pt.exp(model["u"]))
    assert_whole(lgs.posterior(model), "plain", 20)


def test_a_newer_record_is_refused_before_its_model_is_read():
    with pytest.raises(ValueError, match=r"saved by pymc_lgs 9\.0 .* Upgrade"):
        lgs.posterior_from_record(b"unreadable", {"format": 2, "written_by": "9.0"})


def test_a_history_in_other_coordinates_is_refused(monkeypatch):
    stream = pickle.dumps(lgs.posterior(grouped("kernel")).update(batch(slice(20, 40))))
    monkeypatch.setattr("pymc_lgs.model.restatements.whitened", lambda *arguments: None)
    with pytest.raises(ValueError, match="other coordinates"):
        pickle.loads(stream)


def test_stored_draws_serve_prediction_and_loo(tmp_path):
    model = grouped("plain")
    idata = lgs.sample(200, model=model, random_seed=0)
    idata.to_netcdf(tmp_path / "draws.nc")
    with xr.open_datatree(tmp_path / "draws.nc") as stored:
        found = lgs.predict(model, {"g": STEPS}, idata=stored, noise=False)["predictions"]["y"]
        assert lgs.loo(model, stored).elpd == lgs.loo(model).elpd
    np.testing.assert_allclose(found, idata["posterior"]["u"])
