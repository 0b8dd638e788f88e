"""Forecasts and updates at any label of a regular calendar, and gaps in a builder's dates."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_lgs as lgs
from tests.textbook import assert_moments, assert_standard, conditional

T, STEP, SD = 24, 0.3, 0.5
Y = np.random.default_rng(0).normal(size=2 * T).cumsum()


def dates(frequency, start="2020-01-01", **settings):
    return pd.date_range(start, periods=2 * T, freq=frequency, **settings)


FREQUENCIES = [
    "MS",
    "ME",
    "QS",
    "YE",
    "B",
    "W",
    "2W",
    "D",
    "15min",
    "BMS",
    "BME",
    "SMS",
    "WOM-3FRI",
]
CALENDARS = {name: dates(name) for name in FREQUENCIES} | {
    "business hours": dates("bh", "2020-01-02"),
    "mid-month": dates("MS") + pd.Timedelta(days=14),
    "hours into summer": dates("h", "2021-03-26 20:00", tz="Europe/Berlin"),
    "hours into winter": dates("h", "2021-10-30 12:00", tz="Europe/Berlin"),
    "days into summer": dates("D", "2021-02-25", tz="Europe/Berlin"),
    "Sunday to Thursday": pd.bdate_range("2020", None, 2 * T, "C", weekmask="Sun Mon Tue Wed Thu"),
    "monthly periods": pd.period_range("2020-01", periods=2 * T, freq="M"),
    "weekly periods": pd.period_range("2020-01", periods=2 * T, freq="W"),
    "date objects": pd.Index(dates("MS").date),
    "text": dates("MS").strftime("%Y-%m"),
    "years": pd.Index(range(1990, 1990 + 2 * T)),
    "every five years": pd.Index(range(1800, 1800 + 10 * T, 5)),
    "decimal years": pd.Index(2000 + np.arange(2 * T) / 12),
    "float32": pd.Index(np.arange(2 * T, dtype="float32") / 10),
    "durations": pd.timedelta_range(0, periods=2 * T, freq="90s"),
}


def walk(labels, step=STEP, drift=lambda: 0.0, extra=lambda: 0.0):
    with pm.Model(coords={"t": labels}) as model:
        step = step() if callable(step) else step
        x = pm.GaussianRandomWalk("x", drift(), step, init_dist=pm.Normal.dist(), dims="t")
        y = pm.Data("seen", Y[: len(labels)], dims="t")
        pm.Normal("y", x + extra(), SD, observed=y, dims="t")
    return model


def expected(known, wanted, y=None, extra=0.0):
    steps = np.r_[known, wanted]
    cov = 1 + STEP**2 * np.minimum.outer(steps, steps) + SD**2 * np.eye(len(steps)) + extra
    return conditional(cov, Y[known] if y is None else y)


@pytest.mark.parametrize("name", CALENDARS)
def test_a_forecast_at_any_label(name):
    labels, wanted = CALENDARS[name], [47, 3, 30]
    found = lgs.predictive(walk(labels[:T]), coords={"t": labels[wanted]})["y"]
    assert_moments(found, *expected(np.arange(T), wanted))
    assert found.sd[0] == pytest.approx(1.588, abs=1e-3)


@pytest.mark.parametrize("name", CALENDARS)
def test_a_gap_in_the_dates_of_a_builder_is_a_gap_in_time(name):
    labels, known = CALENDARS[name], np.delete(np.arange(40), [1, 11, 12, 25])
    system = lgs.StateSpaceSystem(transition_cov=STEP**2, observation_cov=SD**2, initial_cov=1)
    y = pd.Series(Y[known], labels[known].rename("t"))
    ahead = system.forecast(y, 8).observations
    assert_moments(ahead, *expected(known, np.arange(40, 48)))
    assert len(system.smooth(y).mean) == 40
    assert_moments(system.update(y[:30]).forecast(y[30:], 8).observations, ahead.mean, ahead.cov)
    found = lgs.predictive(system.to_pymc(y), coords={"t": labels[[11, 47]]})["y"]
    assert_moments(found, *expected(known, [11, 47]))
    at_forecast = lgs.predictive(system.to_pymc(y), coords={"t": ahead.mean["t"]})["y"]
    assert_moments(at_forecast, ahead.mean, ahead.cov)


def test_time_may_run_backwards():
    found = lgs.predictive(walk(range(500, 500 - 10 * T, -10)), coords={"t": [200]})["y"]
    assert_moments(found, *expected(np.arange(T), [30]))


def test_skipped_steps_with_an_unknown_scale():
    months = CALENDARS["MS"]
    model = walk(months[:T], lambda: pm.HalfNormal("step"), lambda: 0.2)
    idata = lgs.sample(model=model, random_seed=1)
    tree = lgs.predict(model, None, {"t": months[[32, 47]]}, idata, noise=False, random_seed=2)
    path = np.dstack([idata["posterior"]["x"][..., -1], tree["predictions"]["y"]])
    steps, scale = np.array([9, 15]), idata["posterior"]["step"].values[..., None]
    assert_standard((np.diff(path) - 0.2 * steps) / scale / np.sqrt(steps))
    assert tree["predictions"].indexes["t"].equals(months[[32, 47]])


def test_a_covariate_is_needed_only_at_the_labels_that_are_asked_for():
    months, w = CALENDARS["MS"], np.cos(np.arange(2 * T))
    model = walk(months[:T], extra=lambda: pm.Normal("b") * pm.Data("w", w[:T], dims="t"))
    used = w[[*range(T), 40, 30]]
    moments = expected(np.arange(T), [40, 30], extra=np.outer(used, used))
    series = pd.Series(w, months)
    assert_moments(lgs.predictive(model, {"w": series.iloc[[40, 30]]})["y"], *moments)
    assert_moments(lgs.predictive(model, {"w": series}, {"t": months[[40, 30]]})["y"], *moments)


def summed(steps, labels=range(T)):
    with pm.Model(coords={"t": labels}) as model:
        pm.Normal("y", steps(pm.Normal("e", dims="t")), SD, observed=Y[:T], dims="t")
    return model


def test_data_that_drives_the_series_cannot_be_skipped():
    model = summed(lambda e: (e + pm.Data("push", np.ones(T), dims="t")).cumsum())
    with pytest.raises(ValueError, match="reads 'push' at every step"):
        lgs.predictive(model, {"push": [1.0]}, {"t": [30]})


@pytest.mark.parametrize("times", [np.arange(T + 0.0), np.arange(T) ** 1.5])
def test_data_may_give_each_step_its_length(times):
    lengths = np.diff(np.r_[-1, times, 200])
    model = summed(lambda e: (e * pm.Data("dt", lengths[:T], dims="t") ** 0.5).cumsum(), times)
    cov = np.minimum.outer(lengths.cumsum(), lengths.cumsum()) + SD**2 * np.eye(T + 1)
    found = lgs.predictive(model, {"dt": lengths[T:]}, {"t": [200.0]})["y"]
    assert_moments(found, *conditional(cov, Y[:T]))


@pytest.mark.parametrize(
    ("steps", "matrix"),
    [
        (lambda e: e + 0.8 * pt.concatenate([[0], e[:-1]]), np.eye(31) + 0.8 * np.eye(31, k=-1)),
        (lambda e: e * pt.arange(e.size) / 9, np.diag(np.arange(31) / 9)),
        (lambda e: pt.tri(e.size) @ e, np.tri(31)),
    ],
)
def test_other_spellings_of_time(steps, matrix):
    rows = matrix[[*range(T), 30]]
    moments = conditional(rows @ rows.T + SD**2 * np.eye(T + 1), Y[:T])
    assert_moments(lgs.predictive(summed(steps), coords={"t": [30]})["y"], *moments)


def test_numbered_groups_of_walks_are_no_steps():
    with pm.Model(coords={"store": [1, 2], "t": range(12)}) as model:
        x = pm.Normal("e", dims=("store", "t")).cumsum(axis=1)
        pm.Normal("y", x, SD, observed=Y[:T].reshape(2, 12), dims=("store", "t"))
    found = lgs.predictive(model, coords={"store": [-7], "t": [19]})["y"]
    assert_moments(found, [0], [[20 + SD**2]])


def test_trading_days_go_on_step_by_step_and_no_further():
    days = pd.bdate_range("2020", periods=40).delete([5, 17, 29])
    found = lgs.predictive(walk(days[:T]), coords={"t": days[T:]})["y"]
    assert_moments(found, *expected(np.arange(T), np.arange(T, len(days))))
    for wanted in (days[[T + 1]], days[[-1]]):
        with pytest.raises(ValueError, match="cannot be counted"):
            lgs.predictive(walk(days[:T]), coords={"t": wanted})


def test_one_working_week_does_not_say_whether_weekends_count():
    days = pd.bdate_range("2024-01-01", periods=6)
    with pytest.raises(ValueError, match="weekends"):
        lgs.predictive(walk(days[:5]), coords={"t": days[5:]})


@pytest.mark.parametrize("name", ["MS", "text", "years"])
def test_an_update_may_skip_steps(name):
    labels, known = CALENDARS[name], np.r_[:T, 27, 30, 31, 36]
    post = lgs.posterior(walk(labels[:T]))
    for rows in ([30, 27], [31], [36]):
        post = post.update({"seen": pd.Series(Y[rows], labels[rows])})
    assert post["x"].mean.shape == (37,)
    found = lgs.predictive(post, coords={"t": labels[[25, 47]]})["y"]
    assert_moments(found, *expected(known, [25, 47]))
    system = lgs.StateSpaceSystem(transition_cov=STEP**2, observation_cov=SD**2, initial_cov=1)
    gappy = np.where(np.isin(np.arange(37), known), Y[:37], np.nan)
    assert post.log_evidence == pytest.approx(system.log_likelihood(gappy), abs=1e-8)
    assert "observed_data" not in post.sample(2).children
    with pytest.raises(ValueError, match="changes values of 'seen'"):
        post.update({"seen": Y[[27]]}, {"t": labels[[25]]})
