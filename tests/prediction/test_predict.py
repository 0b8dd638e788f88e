"""Prediction for new rows and groups."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.sparse as pts
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import sparse, stats

import pymc_lgs as lgs
from tests.textbook import (
    assert_draws,
    assert_moments,
    assert_standard,
    conditional,
    same_label,
)

RNG = np.random.default_rng(0)
N, SD = 40, 0.5
X, Y = RNG.normal(size=(N, 3)), RNG.normal(size=N)
LEVELS = np.array(["a", "b", "c", "d"])
CODES = np.arange(N) % 4


def expected(signal, noise=True):
    """Return the moments of the last rows, given the covariance of all rows without noise."""
    mean, cov = conditional(signal + SD**2 * np.eye(len(signal)), Y)
    return mean, cov - (not noise) * SD**2 * np.eye(len(mean))


def linear(rows):
    both = np.vstack([X, rows])
    return both @ both.T


def regression(sizing="array", design=lambda x: x):
    with pm.Model(coords={"obs": range(N)} if sizing == "labels" else None) as model:
        dims = "obs" if sizing in ("dims", "labels") else None
        x = pm.Data("x", X, dims=dims and (dims, "feature"))
        mu = pm.Deterministic("mu", design(x) @ pm.Normal("beta", shape=3), dims=dims)
        y = pm.Data("y_data", Y, dims=dims) if sizing in ("data", "dims") else Y
        shape = x.shape[0] if sizing == "shape" else None
        pm.Normal("y", mu, SD, observed=y, dims=dims, shape=shape)
    return model


def grouped(prior=lambda: pm.Normal("u", 0, 2, dims="group"), effect=lambda u, g: u[g]):
    with pm.Model(coords={"group": LEVELS, "pair": [0, 1]}) as model:
        mu = pm.Normal("a") + effect(prior(), pm.Data("g", CODES))
        pm.Normal("y", mu, SD, observed=Y)
    return model


@pytest.mark.parametrize("rows", [1, 3, 24, N])
@pytest.mark.parametrize("sizing", ["array", "data", "shape", "dims", "labels"])
def test_new_rows_however_the_likelihood_is_sized(sizing, rows):
    new = np.cos(np.arange(3.0 * rows)).reshape(rows, 3)
    found = lgs.predictive(regression(sizing), {"x": new})
    assert_moments(found["y"], *expected(linear(new)))
    assert_moments(found["mu"], *expected(linear(new), noise=False))


@pytest.mark.parametrize("noise", [True, False])
def test_draws_and_their_tree(noise):
    model, new = regression("labels"), X[:3] + 1
    tree = lgs.predict(model, {"x": new}, {"obs": list("pqr")}, noise=noise, random_seed=1)
    assert dict(tree["predictions"]["y"].sizes) == {"chain": 4, "draw": 1000, "obs": 3}
    assert list(tree["predictions"]["obs"]) == list("pqr")
    np.testing.assert_array_equal(tree["predictions_constant_data"]["x"], new)
    assert_draws(tree["predictions"]["y"], *expected(linear(new), noise))
    again = lgs.predict(model, {"x": new}, {"obs": list("pqr")}, noise=noise, random_seed=1)
    assert again["predictions"].equals(tree["predictions"])
    np.testing.assert_array_equal(model["x"].get_value(), X)
    assert model.dim_lengths["obs"].eval(mode="FAST_COMPILE") == len(model.coords["obs"]) == N


def test_without_data_and_by_row_label():
    assert_moments(lgs.predictive(regression())["y"], *expected(linear(X)))
    found = lgs.predictive(regression("labels"), coords={"obs": [7, 2]})
    assert_moments(found["y"], *expected(linear(X[[7, 2]])))


def test_a_stand_in_response_is_ignored():
    found = lgs.predictive(regression("dims"), {"x": X[:2], "y_data": [np.nan, 0]})
    assert_moments(found["y"], *expected(linear(X[:2])))


def test_centring_keeps_the_mean_and_sd_of_the_fit():
    new = X[:5] + 3
    model = regression(design=lambda x: (x - x.mean(axis=0)) / x.std(axis=0))
    scaled = (np.vstack([X, new]) - X.mean(axis=0)) / X.std(axis=0)
    assert_moments(lgs.predictive(model, {"x": new})["y"], *expected(scaled @ scaled.T))


@pytest.mark.parametrize(
    "design",
    [lambda x: x.cumsum(axis=0), lambda x: x * pt.arange(x.shape[0])[:, None], lambda x: x[::-1]],
)
def test_rows_that_depend_on_each_other_are_refused(design):
    with pytest.raises(ValueError, match="depend on each other"):
        lgs.predict(regression(design=design), {"x": X[:5]}, draws=2)


def test_rows_that_depend_on_each_other_follow_labels():
    model = regression("labels", lambda x: x.cumsum(axis=0) / 5)
    found = lgs.predictive(model, {"x": X[:2]}, {"obs": [N, N + 1]})
    summed = np.vstack([X, X[:2]]).cumsum(axis=0) / 5
    assert_moments(found["y"], *expected(summed @ summed.T))


def test_a_constant_covariate_allows_only_as_many_rows():
    model = regression(design=lambda x: x * X)
    both = np.vstack([X * X, X[::-1] * X])
    assert_moments(lgs.predictive(model, {"x": X[::-1]})["y"], *expected(both @ both.T))
    with pytest.raises(ValueError, match="cannot be computed from the new data"):
        lgs.predictive(model, {"x": X[:5]})


def test_a_covariate_that_is_left_out_is_asked_for():
    model = regression(design=lambda x: x * pm.Data("w", np.ones(N))[:, None])
    assert_moments(lgs.predictive(model, {"x": -X})["y"], *expected(linear(-X)))
    with pytest.raises(ValueError, match="needs a finite value of 'w'"):
        lgs.predictive(model, {"x": X[:5]})


def test_sparse_design():
    with pm.Model() as model:
        x = pm.Data("x", sparse.csr_matrix(X))
        pm.Normal("y", pts.structured_dot(x, pm.Normal("b", shape=(3, 1)))[:, 0], SD, observed=Y)
    found = lgs.predictive(model, {"x": sparse.csr_matrix(X[:2])})
    assert_moments(found["y"], *expected(linear(X[:2])))


def test_a_summary_of_rows_is_left_out_or_refused():
    with regression() as model:
        pm.Deterministic("average", model["mu"].mean())
        pm.Deterministic("positive", model["mu"] > 0)
    assert set(lgs.predict(model, {"x": X[:2]}, draws=2)["predictions"]) == {"y", "mu", "positive"}
    assert set(lgs.predictive(model, {"x": X[:2]})) == {"y", "mu"}
    with pytest.raises(ValueError, match="'average'"):
        lgs.predict(model, {"x": X[:2]}, var_names=["average"])
    with pytest.raises(lgs.NotConjugateError, match="'positive'"):
        lgs.predictive(model, {"x": X[:2]}, var_names=["positive"])


def test_other_data_may_scale_the_noise_but_not_a_prior():
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.Data("tau", 1.0), shape=3)
        pm.Normal("y", pm.Data("x", X) @ beta, pm.Data("sd", SD), observed=Y)
    mean, cov = expected(linear(X[:2]), noise=False)
    assert_moments(lgs.predictive(model, {"x": X[:2], "sd": 2})["y"], mean, cov + 4 * np.eye(2))
    with pytest.raises(ValueError, match="the prior of 'beta'"):
        lgs.predictive(model, {"x": X[:2], "tau": 2})


PRIORS = {
    "centred": lambda: pm.Normal("u", 0, 2, dims="group"),
    "fixed size": lambda: pm.Normal("u", 0, 2, shape=4, dims="group"),
    "non-centred": lambda: 2 * pm.Normal("z", dims="group"),
    "vectors": lambda: (
        pm.MvNormal("v", 0, [[2, 1], [1, 3]], dims=("group", "pair")) @ [1.0, 0] * 2**0.5
    ),
}


@pytest.mark.parametrize("labels", ["abcdef", "dcba", "ca", "ab", "fbe", "wxyz", "e"])
@pytest.mark.parametrize("prior", PRIORS)
def test_labels_in_any_order(prior, labels):
    codes = np.arange(7) % len(labels)
    found = lgs.predictive(grouped(PRIORS[prior]), {"g": codes}, {"group": list(labels)})
    rows = np.concatenate([LEVELS[CODES], np.array(list(labels))[codes]])
    assert_moments(found["y"], *expected(1 + 4 * same_label(rows)))


def test_a_free_variable_is_reported_under_the_new_labels():
    model = grouped()
    u = lgs.predictive(model, coords={"group": ["c", "new"]}, var_names=["u"])["u"]
    fitted = lgs.posterior(model)["u"]
    assert list(u.mean["group"]) == ["c", "new"]
    assert_moments(u, [fitted.mean[2], 0], np.diag([fitted.cov[2, 2], 4]))


def test_indicator_columns_follow_their_labels():
    with pm.Model(coords={"group": LEVELS}) as model:
        z = pm.Data("z", np.eye(4)[CODES], dims=("obs", "group"))
        pm.Normal("y", z @ pm.Normal("u", dims="group"), SD, observed=Y, dims="obs")
    found = lgs.predictive(model, {"z": np.eye(2)}, {"group": ["new", "c"]})
    assert_moments(found["y"], *expected(same_label([*LEVELS[CODES], "new", "c"])))


def test_nested_groups_with_a_covariate():
    with pm.Model(coords={"group": LEVELS, "region": ["N", "S"]}) as model:
        region = pm.Normal("r", dims="region")[pm.Data("of", [0, 0, 1, 1], dims="group")]
        slope = pm.Normal("slope") * pm.Data("w", [1.0, 2, 3, 4], dims="group")
        pm.Normal(
            "y", pm.Normal("u", region + slope, dims="group")[pm.Data("g", CODES)], SD, observed=Y
        )
    data = {"g": [0, 1, 2, 0], "of": [0, 1, 0], "w": [5.0, 6, 3]}
    coords = {"group": ["e", "f", "c"], "region": ["S", "W"]}
    levels = np.append(CODES, [4, 5, 2, 4])
    w = levels + 1.0
    signal = same_label(levels) + same_label(np.array(list("NNSSSW"))[levels]) + np.outer(w, w)
    assert_moments(lgs.predictive(model, data, coords)["y"], *expected(signal))
    with pytest.raises(ValueError, match=r"'of'.*the prior of 'u'"):
        lgs.predictive(model, data | {"of": [0, 1, 1]}, coords)
    with pytest.raises(ValueError, match="needs a finite value of 'w'"):
        lgs.predictive(model, {"g": data["g"], "of": data["of"]}, coords)


def test_named_dimensions():
    with pm.Model(coords={"group": LEVELS, "obs": range(N)}) as model:
        u = pmd.Normal("u", 0, 2, dims="group").isel(group=pmd.Data("g", CODES, dims="obs"))
        pmd.Normal("y", u, SD, observed=pmd.Data("y_data", Y, dims="obs"), dims="obs")
    found = lgs.predictive(model, {"g": [0, 1, 0]}, {"group": ["new", "c"]})
    assert_moments(found["y"], *expected(4 * same_label([*LEVELS[CODES], "new", "c", "new"])))


def test_a_zero_sum_keeps_its_levels_but_gains_none():
    model = grouped(lambda: pm.ZeroSumNormal("u", dims="group"))
    found = lgs.predictive(model, {"g": [0, 1]}, {"group": ["d", "a"]})
    assert_moments(found["y"], *expected(0.75 + same_label([*CODES, 3, 0])))
    with pytest.raises(ValueError, match="zerosum constraint"):
        lgs.predictive(model, {"g": [0, 1]}, {"group": ["d", "new"]})


def softly_summed():
    u = pm.Normal("u", dims="group")
    pm.Potential("sum", -(u.sum() ** 2))
    return u


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: grouped(effect=lambda u, g: (u - u.mean())[g]), "depend on each other"),
        (lambda: grouped(lambda: pm.Flat("u", dims="group")), "improper"),
        (lambda: grouped(softly_summed), "Potential 'sum'"),
        (lambda: grouped(effect=lambda u, g: u[g - 1]), "plain index"),
        (lambda: grouped(effect=lambda u, g: pt.eq(g[:, None], pt.arange(u.size)) @ u), "plain"),
    ],
)
def test_a_new_group_is_refused_with_the_reason(model, reason):
    with pytest.raises(ValueError, match=reason):
        lgs.predictive(model(), {"g": [0, 1]}, {"group": ["new", "b"]})


def test_a_latent_for_each_row_needs_labels():
    model = regression(design=lambda x: x)
    with model:
        pm.Normal("z", pm.Normal("e", shape=model["x"].shape[0]), observed=Y)
    with pytest.raises(ValueError, match="'e' changes its size"):
        lgs.predictive(model, {"x": X[:5]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"h": [0]}}, "no `pm.Data`"),
        ({"data": {"g": [[0]]}}, "must have 1 axes"),
        ({"data": {"g": [0.5]}}, "holds int"),
        ({"data": {"g": [4]}}, "out of bounds"),
        ({"data": {"g": [2]}, "coords": {"group": ["a", "e"]}}, "points beyond"),
        ({"coords": {"grp": ["a"]}}, "`coords` has 'grp'"),
        ({"coords": {"group": ["a", "a"]}}, "repeat"),
        ({"var_names": ["q"]}, "`var_names` has 'q'"),
        ({"draws": 0}, "positive integer"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        lgs.predict(grouped(), **{"draws": 2} | arguments)


@pytest.fixture(scope="module")
def hierarchy():
    with pm.Model(coords={"group": LEVELS}) as model:
        u = pm.Normal("u", pm.Normal("a", 0, 5), pm.HalfNormal("tau"), dims="group")
        pm.Normal("y", u[pm.Data("g", CODES)], pm.HalfNormal("sigma"), observed=Y + 1.5)
    return model, lgs.sample(model=model, random_seed=1, progressbar=False)


def test_a_new_group_is_drawn_once_given_each_draw_of_its_parents(hierarchy):
    model, idata = hierarchy
    arguments = {"g": [0, 0, 1]}, {"group": ["new", "b"]}, idata
    found = lgs.predict(model, *arguments, var_names=["y", "u"], random_seed=2)["predictions"]
    fit = idata["posterior"]
    np.testing.assert_array_equal(found["u"].sel(group="b"), fit["u"].sel(group="b"))
    new = (found["u"].sel(group="new") - fit["a"]) / fit["tau"]
    noise = (found["y"].values - found["u"].values[..., [0, 0, 1]]) / fit["sigma"].values[..., None]
    assert_standard(np.dstack([new, noise]))


def test_draws_of_the_scales_are_enough(hierarchy):
    model, idata = hierarchy
    scales = idata.copy()
    scales["posterior"] = idata["posterior"].to_dataset()[["tau", "sigma"]]
    for source in (scales, None):
        tree = lgs.predict(model, {"g": [0]}, {"group": ["new"]}, source, random_seed=3)
        assert tree["predictions"]["y"].values.mean() == pytest.approx(
            idata["posterior"]["a"].values.mean(), abs=0.1
        )
    assert lgs.predict(model, idata=idata, draws=5, chains=1)["predictions"]["y"].shape == (1, 5, N)


def test_draws_as_other_samplers_record_them():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * pm.Data("x", X[:, 0]) + pm.Data("c", 1.0), observed=Y)
    groups = {"posterior": {"b": (["chain", "draw"], [[2.0]])}, "constant_data": {"c": 1.0}}
    idata = xr.DataTree.from_dict({name: xr.Dataset(group) for name, group in groups.items()})
    assert lgs.predict(model, {"x": [3]}, idata=idata, noise=False)["predictions"]["y"].item() == 7


def test_draws_from_other_data_are_refused(hierarchy):
    other = hierarchy[0].copy()
    other.set_data("g", CODES[::-1])
    with pytest.raises(ValueError, match="fitted to other values of 'g'"):
        lgs.predict(other, idata=hierarchy[1])
    other.set_data("g", CODES)
    other.set_dim("group", 4, list("wxyz"))
    with pytest.raises(ValueError, match="other labels for 'group'"):
        lgs.predict(other, idata=hierarchy[1])


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (lambda **k: pm.HalfNormal(sigma=2, **k), stats.halfnorm(scale=2)),
        (lambda **k: pm.Gamma(alpha=3, beta=2, **k), stats.gamma(3, scale=0.5)),
        (lambda **k: pm.HalfCauchy(beta=2, **k), stats.halfcauchy(scale=2)),
    ],
)
def test_a_scale_for_each_group(prior, law):
    with pm.Model(coords={"group": LEVELS[:2]}) as model:
        g, scale = pm.Data("g", CODES % 2), prior(name="scale", dims="group")
        pm.Normal("y", pm.Normal("u", dims="group")[g], scale[g], observed=Y)
    tree = lgs.predict(
        model,
        {"g": [0]},
        {"group": ["new"]},
        var_names=["y", "u", "scale"],
        draws=250,
        random_seed=4,
    )
    y, u, scale = (tree["predictions"][name].values for name in ("y", "u", "scale"))
    assert stats.kstest(scale.ravel(), law.cdf).pvalue > 1e-3
    assert_standard(np.dstack([u, (y - u) / scale]))


def test_an_observed_parent_is_drawn_and_other_likelihoods_have_means():
    with pm.Model() as model:
        x = pm.Data("x", X[:, 0])
        first = pm.Normal("first", pm.Normal("a") * x, SD, observed=X[:, 1])
        pm.Normal("second", 2 * first, 0.1, observed=Y)
        pm.Poisson("count", pm.Exponential("rate") * x**2, observed=CODES)
    settings = {"idata": lgs.sample(200, model=model, random_seed=1), "random_seed": 2}
    found = lgs.predict(model, {"x": [1.0, 2]}, **settings)["predictions"]
    assert_standard((found["second"].values - 2 * found["first"].values) / 0.1)
    means = lgs.predict(model, {"x": [2.0]}, noise=False, **settings)["predictions"]
    np.testing.assert_allclose(means["count"][..., 0], 4 * settings["idata"]["posterior"]["rate"])


def test_the_noise_of_many_rows_stays_out_of_the_solver():
    rng = np.random.default_rng(5)
    codes, y = rng.integers(4, size=3000), rng.normal(size=3000)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", shape=4)[codes], 0.5, observed=y)
    found = lgs.predictive(model)["y"]
    variances = 1 / (1 + 4 * np.bincount(codes))
    assert len(found._signal._solution.mean) == 4
    np.testing.assert_allclose(found.mean, (4 * variances * np.bincount(codes, y))[codes])
    np.testing.assert_allclose(found.sd**2, 0.25 + variances[codes])
    draws = found.sample(400, random_seed=1)
    assert np.array_equal(draws, found.sample(400, random_seed=1))
    assert draws.var(axis=0).mean() == pytest.approx(0.25 + variances[codes].mean(), rel=0.01)
