"""What a state space system matches to the dates of its series."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_lgs as lgs
from tests.systems.oracles import assert_close

RNG = np.random.default_rng(0)
DAYS = pd.date_range("2020", periods=16, name="day")
EVERY = pd.Series(RNG.normal(size=16), DAYS)
GAPPY = pd.Series(RNG.normal(size=12), DAYS[:12]).mask(np.isin(np.arange(12), [2, 3, 4, 5, 6, 9]))
Y = GAPPY.dropna()


def level(**changes):
    return lgs.StateSpaceSystem(**{"transition_cov": 0.3, "observation_cov": 1} | changes)


def assert_same(found, expected):
    assert_close(np.asarray(found.mean), np.asarray(expected.mean))
    assert_close(found.cov, expected.cov)


@pytest.mark.parametrize(
    "name", ["observation_offset", "observation_cov", "transition_offset", "transition_cov"]
)
def test_a_labelled_parameter_is_matched_by_date(name):
    values = EVERY**2
    earlier = pd.concat([pd.Series(9.0, DAYS - pd.Timedelta(days=16)), values])
    plain, labelled = level(**{name: values.to_numpy()}), level(**{name: earlier})
    expected = plain.forecast(GAPPY.to_numpy(), 4).observations
    assert_same(labelled.smooth(Y), plain.smooth(GAPPY.to_numpy()))
    assert_same(labelled.update(Y[:2]).forecast(Y[2:], 4).observations, expected)
    assert_same(lgs.predictive(labelled.to_pymc(Y), coords={"day": DAYS[12:]})["y"], expected)
    with pytest.raises(ValueError, match=f"`{name}` lacks the 'day' labels"):
        level(**{name: values[1:] if "observation" in name else values[2:]}).smooth(GAPPY)
    with pytest.raises(ValueError, match="has no labels to say"):
        plain.smooth(Y)


def test_an_offset_for_each_row_stays_with_its_row():
    offsets = EVERY[Y.index].to_numpy()
    assert_same(level(observation_offset=offsets).smooth(Y), level().smooth(Y - offsets))


def test_controls_are_needed_across_a_gap():
    system = level(control=2)
    assert_same(system.smooth(Y, EVERY[::-1]), system.smooth(GAPPY, EVERY[:12].to_numpy()))
    with pytest.raises(ValueError, match="`controls` lacks"):
        system.smooth(Y, EVERY[Y.index])
    with pytest.raises(ValueError, match="a row for each step"):
        system.smooth(Y, np.ones(len(Y)))


@pytest.mark.parametrize("times", [Y.index, np.sqrt([0, 1, 5, 6, 17, 40]), [1, 2, 2, 3, 4, 5]])
def test_a_transition_may_give_the_time_between_rows(times):
    y, lengths = Y.set_axis(times), np.arange(1.0, 6)
    expected = level(transition_cov=lengths).smooth(Y.to_numpy())
    assert_same(level(transition_cov=lengths).smooth(y), expected)
    with pm.Model():
        level().to_pymc(y, transition_cov=pm.Data("scale", 1.0) * lengths)
        assert_same(lgs.posterior()["x"], expected)


FRIDAYS_BUT_ONE = DAYS[2] + pd.to_timedelta([0, 7, 13, 21, 28, 35], "D")


@pytest.mark.parametrize(
    "times", [np.sqrt([0, 1, 5, 6, 17, 40]), DAYS[[1, 2, 2, 3, 4, 5]], FRIDAYS_BUT_ONE]
)
def test_steps_that_cannot_be_counted(times):
    with pytest.raises(ValueError, match="cannot be counted"):
        level().smooth(Y.set_axis(times))


def test_one_reading_at_a_time():
    tracker = level()
    for day in range(len(Y) - 1):
        tracker = tracker.update(Y[day : day + 1])
    assert_close(tracker.filter(Y[-1:]).sd[-1].item(), level().filter(GAPPY.to_numpy()).sd[-1])
    with pytest.raises(ValueError, match="has been updated up to"):
        tracker.filter(Y)
    with pytest.raises(ValueError, match="another calendar"):
        level().update(Y[1:3]).update(Y[3:])


def test_time_need_not_be_the_first_dimension():
    y = xr.DataArray(RNG.normal(size=(2, 2)), {"day": DAYS[:2]}, ("day", "site"))
    system = level(transition=np.eye(2), transition_cov=[1, 2])
    assert_same(system.smooth(y.T), system.smooth(y.values))
