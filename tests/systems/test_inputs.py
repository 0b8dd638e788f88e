import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import sparse

import pymc_lgs as lgs
from tests.systems.oracles import assert_close

# Zeros and ones, so that every type can hold them.
X = np.array([[1.0, 0], [1, 1], [0, 1], [1, 1], [0, 0]])
Y = np.array([1.0, 0, 0, 1, 1])
ROWS, COLUMNS = ["é", "東京", "c", "d", "e"], ["größe", "β"]
KERNEL = pm.gp.cov.ExpQuad(2, [1, 2])

BUILDERS = {
    "system": lambda X: lgs.LinearGaussianSystem(prior_cov=[1, 2], weights=X, noise_cov=0.3),
    "regression": lambda X: lgs.LinearRegression(X, noise_sd=0.3, prior_sd=2, intercept=True),
    "gp": lambda X: lgs.GaussianProcessRegression(X, KERNEL, noise_sd=0.3),
    "state space": lambda X: lgs.StateSpaceSystem(
        transition=np.eye(2), transition_cov=1, observation=X, observation_cov=1, initial_cov=1
    ),
}


def solved(system, y):
    if isinstance(system, lgs.StateSpaceSystem):
        return system.smooth(y), system.log_likelihood(y)
    return system.posterior(y), system.log_evidence(y)


def assert_same(actual, expected):
    assert_close(np.asarray(actual[0].mean), np.asarray(expected[0].mean), 1e-12)
    assert_close(np.asarray(actual[0].sd), np.asarray(expected[0].sd), 1e-12)
    assert_close(actual[1], expected[1], 1e-12)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def in_pandas(dtype):
    return lambda a: (pd.DataFrame(a) if a.ndim == 2 else pd.Series(a)).astype(dtype)


FORMS = {
    "list": np.ndarray.tolist,
    "int": lambda a: a.astype(int),
    "unsigned": lambda a: a.astype(np.uint8),
    "bool": lambda a: a.astype(bool),
    "float32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "object": lambda a: a.astype(object),
    "Int64": in_pandas("Int64"),
    "Float32": in_pandas("Float32"),
    "boolean": in_pandas("boolean"),
    "xarray": xr.DataArray,
    "masked": np.ma.array,
    "Fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "read-only": read_only,
    "column": lambda a: a.reshape(5, -1),
    "one-column frame": pd.DataFrame,
    "sparse": lambda a: sparse.coo_matrix(a.astype(int)) if a.ndim == 2 else a,
}
GAPS = {
    "None": [1, None, 0, 1, 1],
    "NA in a list": [1, pd.NA, 0, 1, 1],
    "nullable": pd.Series([1, None, 0, 1, 1], dtype="Int64"),
    "nullable boolean": pd.Series([1, None, 0, 1, 1], dtype="boolean"),
    "masked": np.ma.masked_equal([1, 9, 0, 1, 1], 9),
    "masked infinity": np.ma.masked_invalid([1, np.inf, 0, 1, 1]),
    "masked rows in a list": [np.ma.masked_equal([1, 9, 0, 1, 1], 9)],
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result_and_is_left_alone(build, form):
    inputs = FORMS[form](X.copy()), FORMS[form](Y.copy())
    before = deepcopy(inputs)
    assert_same(solved(build(inputs[0]), inputs[1]), solved(build(X), Y))
    for now, then in zip(inputs, before):
        assert repr(now) == repr(then)


@pytest.mark.parametrize("gaps", GAPS)
def test_every_kind_of_gap_drops_the_row(build, gaps):
    assert_same(solved(build(X), GAPS[gaps]), solved(build(X), [1, np.nan, 0, 1, 1]))


@pytest.mark.parametrize("convert", [lambda labelled: labelled, xr.DataArray])
def test_a_shuffled_index_is_matched_by_label(build, convert):
    frame, shuffled = pd.DataFrame(X, ROWS, COLUMNS), pd.Series(Y, ROWS).iloc[[3, 1, 4, 2, 0]]
    assert_same(solved(build(convert(frame)), convert(shuffled)), solved(build(X), Y))


def test_labels_that_do_not_match_are_refused(build):
    system = build(pd.DataFrame(X, ROWS, COLUMNS))
    with pytest.raises(ValueError, match=r"`y` lacks the .* labels 'é', '東京'"):
        solved(system, pd.Series(Y))
    with pytest.raises(ValueError, match="some repeat"):
        solved(system, pd.Series(Y, list("ccdde")))


@pytest.mark.parametrize("column", [list("abcde"), pd.date_range("2020", periods=5)])
def test_a_column_that_is_not_numeric_is_named(build, column):
    with pytest.raises(ValueError, match="Column 'when'"):
        build(pd.DataFrame({"x": Y, "when": column}))


def test_every_labelled_argument_is_aligned():
    rng = np.random.default_rng(0)
    mean, offset, root = rng.normal(size=2), rng.normal(size=5), rng.normal(size=(5, 9))
    prior, noise, readings = np.array([[1, 0.5], [0.5, 3]]), root @ root.T, rng.normal(size=(5, 5))
    plain = lgs.LinearGaussianSystem(
        prior_mean=mean, prior_cov=prior, weights=X, offset=offset, noise_cov=noise
    )
    labelled = lgs.LinearGaussianSystem(
        prior_mean=pd.Series(mean, COLUMNS)[::-1],
        prior_cov=pd.DataFrame(prior, COLUMNS, COLUMNS)[::-1],
        weights=pd.DataFrame(X, pd.Index(ROWS, name="site"), COLUMNS),
        offset=pd.Series(offset, ROWS)[::-1],
        noise_cov=pd.DataFrame(noise, ROWS, ROWS).iloc[::-1, [1, 0, 2, 4, 3]],
    )
    transposed = xr.DataArray(readings.T, {"site": ROWS}, ("site", "day"))
    for y in pd.DataFrame(readings, columns=ROWS).iloc[:, ::-1], transposed[::-1]:
        assert_same(solved(labelled, y), solved(plain, readings))
    assert list(labelled.posterior(Y).sd.latent) == COLUMNS
    assert list(labelled.marginal().mean.site) == ROWS
    assert_close(labelled.gain.loc["β", "東京"], plain.gain[1, 1])


def test_time_must_run_forwards_and_controls_follow_it():
    system = lgs.StateSpaceSystem(transition_cov=1, observation_cov=1, control=2)
    y, controls = pd.Series(Y), pd.Series(np.arange(5.0))
    assert_close(system.smooth(y, controls[::-1]).mean, system.smooth(Y, np.arange(5)).mean)
    with pytest.raises(ValueError, match="index of `y` is not increasing"):
        system.smooth(y[::-1], controls)


def test_no_data_leave_the_prior(build):
    system = build(X)
    assert solved(system, np.full(5, np.nan))[1] == pytest.approx(0, abs=1e-12)
    if hasattr(system, "update"):
        for nothing in [], np.empty((0, 5)):
            assert_same(solved(system.update(nothing), Y), solved(system, Y))


def test_an_empty_batch_changes_nothing():
    system, regression = BUILDERS["system"](X).update(Y), BUILDERS["regression"](X).update(Y)
    for empty in [], np.empty((0, 2)), pd.DataFrame(X)[:0]:
        assert_close(system.update([], weights=empty).prior.cov, system.prior.cov)
        assert_close(regression.update([], X=empty).prior.cov, regression.prior.cov)
        assert regression.predict(Y, empty).sd.size == 0


def test_a_reused_buffer_does_not_change_a_system(build):
    buffer = X.copy()
    system = build(buffer)
    buffer[:] = 7
    assert_same(solved(system, Y), solved(build(X), Y))


def test_systems_and_results_pickle(build):
    system = build(pd.DataFrame(X, ROWS, COLUMNS))
    result = solved(system, Y)
    system_copy, result_copy = pickle.loads(pickle.dumps((system, result)))
    assert_same(solved(system_copy, Y), result)
    assert_same(result_copy, result)
    assert_close(result_copy[0].sample(3, 0), result[0].sample(3, 0))


def test_dimensions_without_labels_are_matched_by_name():
    readings = np.arange(25.0).reshape(5, 5) ** 2
    build, expected = BUILDERS["system"], solved(BUILDERS["system"](X), readings)
    named = build(xr.DataArray(X, dims=("site", "axis")))
    assert_same(solved(named, xr.DataArray(readings.T, dims=("site", "day"))), expected)
    assert_same(solved(build(xr.DataArray(pd.DataFrame(X))), xr.DataArray(readings)), expected)
