"""Labelled input of every library is read by label, in prediction, updating and the builders."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr

import pymc_lgs as lgs
from tests.textbook import assert_moments, regression

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(40, 3)), columns=["dose", "age", "mass"])
Y = X @ [2.0, -1, 0.5] + RNG.normal(size=40)
NEW, SD = X[:3] + 1, 0.5
MEAN, COV, _ = regression(X.to_numpy(), Y.to_numpy(), np.eye(3), SD)
AT_NEW = NEW.to_numpy() @ MEAN, NEW.to_numpy() @ COV @ NEW.to_numpy().T

TABLES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.astype("Float64"),
    "Dask": lambda frame: dd.from_pandas(frame, 2),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "Arrow": lambda frame: pl.from_pandas(frame).to_arrow(),
    "xarray": lambda frame: xr.DataArray(frame, dims=("row", "column")),
    "transposed": lambda frame: xr.DataArray(frame, dims=("row", "column")).T,
}


def linear(rows=slice(None), dims=("row", "column")):
    with pm.Model(coords={"column": X.columns, "row": X.index[rows]}) as model:
        mean = pm.Data("X", X[rows], dims=dims) @ pm.Normal("b", dims="column")
        row = dims and "row"
        pm.Normal("y", mean, SD, observed=pm.Data("seen", Y[rows], dims=row), dims=row)
    return model


@pytest.mark.parametrize("table", TABLES)
def test_columns_in_another_order(table):
    new = TABLES[table](NEW[["mass", "dose", "age"]])
    assert_moments(lgs.predictive(linear(), {"X": new}, noise=False)["y"], *AT_NEW)
    builder = lgs.LinearRegression(X.rename_axis(columns="column"), noise_sd=SD, prior_sd=1)
    assert_moments(builder.predict(Y, new), *AT_NEW)
    assert_moments(lgs.predictive(builder.to_pymc(Y), {"X": new}, noise=False)["y"], *AT_NEW)
    batch = {"X": TABLES[table](X[30:].iloc[:, ::-1]), "seen": Y[30:]}
    assert_moments(lgs.posterior(linear(slice(30))).update(batch)["b"], MEAN, COV)


@pytest.mark.parametrize("table", ["Dask", "polars"])
def test_a_builder_takes_its_labels_from_any_table(table):
    builder = lgs.LinearRegression(TABLES[table](X), noise_sd=SD, prior_sd=1)
    y = pl.Series(Y.to_numpy()) if table == "polars" else dd.from_pandas(Y[::-1], 2, sort=False)
    assert_moments(builder.predict(y, NEW.iloc[:, ::-1]), *AT_NEW)


def test_data_without_dims_follows_the_dimension_that_has_its_labels():
    found = lgs.predictive(linear(dims=None), {"X": NEW.iloc[:, ::-1]}, noise=False)
    assert_moments(found["y"], *AT_NEW)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (NEW.rename(columns={"age": "Age"}), "lacks the labels 'age'"),
        (NEW.assign(extra=1.0), "has the labels 'extra'"),
        (NEW.assign(age="old"), "must be numbers"),
    ],
)
def test_other_columns_are_refused(new, message):
    with pytest.raises(ValueError, match=message):
        lgs.predictive(linear(), {"X": new})


@pytest.mark.parametrize("dims", [("row", "column"), None])
@pytest.mark.parametrize("index", [X.index, pd.date_range("2020", periods=40)])
def test_the_rows_of_a_batch_are_matched_to_each_other(dims, index):
    post, x, y = lgs.posterior(linear(slice(30), dims)), X.set_axis(index), Y.set_axis(index)
    assert_moments(post.update({"X": x[30:], "seen": y[30:][::-1]})["b"], MEAN, COV)
    with pytest.raises(ValueError, match="'seen' lacks the labels"):
        post.update({"X": x[30:], "seen": y[29:39]})


def test_rows_follow_coords_or_bring_their_own_labels():
    new = NEW.set_axis([70, 50, 60])
    found = lgs.predictive(linear(), {"X": new}, noise=False)["y"]
    assert list(found.mean["row"]) == [70, 50, 60]
    assert_moments(found, *AT_NEW)
    found = lgs.predictive(linear(), {"X": new.sort_index()}, {"row": new.index}, noise=False)
    assert_moments(found["y"], *AT_NEW)
    found = lgs.predictive(linear(), {"X": new}, {"row": list("pqr")}, noise=False)
    assert_moments(found["y"], *AT_NEW)


def sites(labels=tuple("abcd"), codes=np.arange(40) % 4, effect=lambda u, g: u[g.astype(int)]):  # noqa: B008
    with pm.Model(coords={"site": labels}) as model:
        u = pm.Normal("u", 0, 5, dims="site") + pm.Data("w", np.zeros(4), dims="site")
        y = pm.Data("seen", np.array([-2.0, 0, 1, 3])[np.arange(40) % 4])
        pm.Normal("y", effect(u, pm.Data("g", codes)), SD, observed=y)
    return model


def at_sites(model, labels, codes=(0, 1), w=(0.0, 0.0)):
    return lgs.predictive(model, {"g": codes, "w": w}, {"site": labels})["y"].mean.values


def test_a_covariate_of_groups_follows_their_labels():
    w = pd.Series({"d": 100.0, "new": 7.0})
    assert at_sites(sites(), ["new", "d"], w=w) == pytest.approx([7, 103], abs=0.01)
    table = pd.DataFrame({"site": [1, 0], "w": [10.0, 20]})
    assert at_sites(sites(range(4)), table.site, w=table.w) == pytest.approx([10, 18], abs=0.01)
    with pytest.raises(ValueError, match="only number its rows"):
        at_sites(sites(range(4)), [1, 0], w=table.w)


MONTHS = pd.date_range("2020", periods=4, freq="MS")
ENDS, TENTHS = MONTHS + pd.offsets.MonthEnd(), np.arange(1, 5) / 10


@pytest.mark.parametrize(
    ("known", "same"),
    [
        (MONTHS, MONTHS.to_period("M")),
        (ENDS, MONTHS.to_period("M")),
        (MONTHS.to_period("M"), MONTHS),
        (MONTHS.to_period("M"), MONTHS.strftime("%Y-%m")),
        (MONTHS, MONTHS.date),
        (MONTHS.date, MONTHS.to_numpy().astype("datetime64[D]")),
        (MONTHS.to_numpy(), MONTHS.strftime("%Y-%m-%d")),
        (MONTHS, pl.Series([datetime.date(2020, month, 1) for month in range(1, 5)])),
        (MONTHS.tz_localize("UTC"), MONTHS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        (MONTHS.tz_localize("CET"), xr.DataArray(MONTHS.tz_localize("CET"))),
        (TENTHS, TENTHS.astype("float32")),
        (pd.Index(TENTHS, dtype="float32"), TENTHS),
        (TENTHS, np.full(4, 0.1).cumsum()),
        (range(4), np.arange(4.0)),
        (list("abcd"), pd.Categorical(list("abcd"))),
        (list("abcd"), np.array(list("abcd"), "S")),
        (list(zip("aabb", MONTHS)), pd.MultiIndex.from_arrays([list("aabb"), MONTHS.to_period()])),
    ],
)
def test_labels_that_differ_in_type_match(known, same):
    assert at_sites(sites(known), same[2:]) == pytest.approx([1, 3], abs=0.01)
    post = lgs.posterior(sites(known))
    post = post.update({"g": [0, 1], "seen": [1.0, 3], "w": [0, 0]}, {"site": same[2:]})
    assert post["u"].mean.size == 4


@pytest.mark.parametrize(
    ("known", "other"),
    [
        (range(4), ["1", "new"]),
        (["1", "2", "3", "4"], [1, 9]),
        (["01", "02", "03", "04"], [1.0, 2.0]),
        (range(4), [0, "1"]),
        (MONTHS, MONTHS[:2].tz_localize("UTC")),
        (MONTHS.tz_localize("UTC"), MONTHS[:2]),
        (MONTHS.to_period("M"), MONTHS[:2] + pd.Timedelta(days=3)),
        (MONTHS.to_period("M"), MONTHS[:2].to_period("D")),
        (MONTHS.strftime("%d.%m.%Y"), MONTHS[:2]),
        (MONTHS, [2020, 2021]),
    ],
)
def test_labels_that_may_be_the_same_are_refused(known, other):
    with pytest.raises(ValueError, match="another type"):
        at_sites(sites(known), other)


def test_one_label_and_labels_of_mixed_types():
    model = sites([1, "north", 2.5, "d"])
    assert at_sites(model, "north", [0], [0.0]) == pytest.approx([0], abs=0.01)
    assert (
        lgs.predict(model, {"g": [0]}, idata=lgs.sample(5, model=model)).predictions["y"].size == 20
    )


def test_a_missing_label_is_no_group():
    with pytest.raises(ValueError, match="missing"):
        at_sites(sites(), ["a", None])


def test_codes_that_are_held_as_floats():
    model = sites(codes=np.arange(40) % 4 * 1.0)
    assert at_sites(model, ["d", "new"]) == pytest.approx([3, 0], abs=0.01)
    batch = {"g": [0] * 10, "seen": [10.0] * 10, "w": [0]}
    post = lgs.posterior(model).update(batch, {"site": ["new"]})
    assert post["u"].mean.values == pytest.approx([-2, 0, 1, 3, 10], abs=0.02)
    with pytest.raises(ValueError, match="between"):
        at_sites(model, ["d", "new"], [0.5, 1])


@pytest.mark.parametrize(
    ("model", "code"),
    [
        (sites, -1),
        (lambda: sites(codes=np.arange(40) % 4 * 1.0), -1),
        (lambda: sites(codes=np.arange(40) % 4 + 1, effect=lambda u, g: u[g - 1]), 0),
        (lambda: sites(effect=lambda u, g: pm.math.eq(g[:, None], np.arange(4)) @ u), -1),
    ],
)
def test_the_code_of_an_unseen_level_is_refused(model, code):
    with pytest.raises(ValueError, match="'g' gives the code -1"):
        lgs.predictive(model(), {"g": [1, code]})
    with pytest.raises(ValueError, match="'g' gives the code -1"):
        lgs.posterior(model()).update({"g": [1, code], "seen": [0, 0]})


def test_the_code_of_an_unseen_level_among_new_labels():
    with pytest.raises(ValueError, match="'g' gives the code -1"):
        at_sites(sites(), ["d", "new"], [0, -1])


def test_a_table_may_have_an_entry_for_unseen_levels():
    model = sites(effect=lambda u, g: pm.math.concatenate([u, [9.0]])[g])
    assert lgs.predictive(model, {"g": [-1]})["y"].mean.item() == 9


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("gap", [False, True])
def test_the_groups_of_loo_follow_the_labels_of_the_response(gap):
    days = pd.date_range("2020", periods=40)
    y, groups = Y.set_axis(days).mask(gap & (X.index == 3)), pd.Series(X.index // 7, days)
    with pm.Model(coords={"day": days}):
        pm.Normal("y", pm.Normal("mu"), 2, observed=y, dims="day")
        expected = lgs.loo(groups=groups.to_numpy()).elpd_i
        shuffled = groups.sample(frac=1, random_state=0)
        forms = [shuffled, xr.DataArray(shuffled), dd.from_pandas(shuffled, 2, sort=False)]
        for form in (
            *forms,
            shuffled[y.notna()],
            shuffled.to_period("D"),
            pl.Series(groups.values),
        ):
            xr.testing.assert_allclose(lgs.loo(groups=form).elpd_i, expected)
        assert list(lgs.loo().elpd_i["day"].values) == list(y.dropna().index)
        with pytest.raises(ValueError, match="'groups' lacks the labels"):
            lgs.loo(groups=groups.shift(1, freq="D"))


def test_the_groups_of_several_likelihoods_are_matched():
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Normal("a", mu, observed=Y[:4])
        pm.Normal("b", mu, observed=Y[4:8])
        assert lgs.loo(groups={"a": MONTHS, "b": MONTHS.to_period()}).n_data_points == 4
        with pytest.raises(ValueError, match="another type"):
            lgs.loo(groups={"a": [1, 1, 2, 2], "b": list("1122")})
