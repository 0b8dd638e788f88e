"""Chains that cannot support a verdict, and arguments that make no sense."""

import re

import numpy as np
import pytest
import xarray as xr

import pymc_lgs as lgs
from pymc_lgs.validation.validate import DRAWS, better_settings
from tests.validation.synthetic import DenseGaussian, normal_chains, tree

RIGHT, WRONG = DenseGaussian([0, 0], np.eye(2)), DenseGaussian([1, 0], np.eye(2))
GOOD = normal_chains(2, seed=0)


def changed(index, value):
    draws = GOOD.copy()
    draws[index] = value
    return tree(z=draws)


def diverging(count):
    idata = tree(z=GOOD)
    flags = np.arange(GOOD[..., 0].size).reshape(GOOD.shape[:2]) < count
    idata["sample_stats"] = xr.Dataset({"diverging": (("chain", "draw"), flags)})
    return idata


def check(claim, idata, **options):
    return lgs.validate(posterior=claim, idata=idata, random_seed=0, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("claim", [RIGHT, WRONG], ids=["right", "wrong"])
@pytest.mark.parametrize(
    ("idata", "cause"),
    [
        (tree(z=GOOD[:1]), "one chain"),
        (tree(z=GOOD[:, :3]), "too short: 3 draws"),
        (tree(z=GOOD[:, :200]), "ESS .* take more draws"),
        (changed((0, ..., 1), GOOD[0, :, 1] + 2), r"z\[1\] has R-hat 1.[23].* not mixed"),
        (changed((0, ..., 1), GOOD[0, :, 1] * 3), r"z\[1\] has R-hat .* not mixed"),
        (changed((0, ..., 1), 0.0), r"z\[1\] has R-hat .* not mixed"),
        (changed(..., 0.0), "never moved"),
        (changed((1, 5, 0), np.nan), "NaN or infinite draws of 'z'"),
        (changed((1, 5, 0), np.inf), "NaN or infinite draws of 'z'"),
        (tree(other=GOOD), "missing from the trace: 'z'"),
        (tree(z=GOOD[..., :1]), r"shape \(1,\) in the trace and \(2,\)"),
        (diverging(11), "divergences in 11 of the 10,000 draws"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_given(claim, idata, cause):
    result = check(claim, idata)
    assert result.verdict == "inconclusive"
    assert not result
    assert re.search(cause, result.cause)
    assert result.cause in repr(result)


def test_rare_divergences_allow_agreement_but_not_blame():
    assert check(RIGHT, diverging(2)).verdict == "agree"
    assert check(WRONG, diverging(2)).verdict == "inconclusive"
    assert check(WRONG, diverging(0)).verdict == "disagree"


def test_a_second_run_mends_what_was_wrong_with_the_first():
    assert better_settings(check(RIGHT, diverging(0))) == {}
    assert better_settings(check(WRONG, diverging(0))) == {}
    assert better_settings(check(RIGHT, diverging(50))) == {"target_accept": 0.99}
    slow = tree(z=normal_chains(2, seed=0, memory=0.85))
    assert 3 * DRAWS < better_settings(check(RIGHT, slow))["draws"] <= 5 * DRAWS


def test_our_own_draws_are_no_check():
    idata = tree(z=GOOD)
    idata["posterior"].attrs["inference_library"] = "pymc_lgs"
    with pytest.warns(UserWarning, match="no independent check"):
        check(RIGHT, idata)


@pytest.mark.parametrize(
    ("claim", "idata", "options", "error", "message"),
    [
        (RIGHT, GOOD, {}, TypeError, "`idata` must be a DataTree"),
        (RIGHT, xr.DataTree(), {}, ValueError, "no 'posterior' group"),
        (GOOD, tree(z=GOOD), {}, TypeError, "got a ndarray"),
        (RIGHT, tree(z=GOOD), {"draws": 5}, TypeError, "nothing is sampled"),
        (RIGHT, tree(z=GOOD), {"var_names": ["a", "b"]}, ValueError, "single Gaussian"),
        (RIGHT, tree(z=GOOD), {"var_names": []}, ValueError, "no variables"),
        (None, tree(z=GOOD), {}, TypeError, "No model"),
    ],
)
def test_bad_arguments_are_named(claim, idata, options, error, message):
    with pytest.raises(error, match=message):
        check(claim, idata, **options)
