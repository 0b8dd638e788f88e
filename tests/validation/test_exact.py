"""An exact posterior against synthetic chains."""

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import pymc_lgs as lgs
from pymc_lgs.gaussian import Layout
from tests.validation.synthetic import DenseGaussian, chains_of, normal_chains, tree

MEAN = np.array([1e9, -2.0, 0.0, 3e-6])
SD = np.array([2.0, 0.5, 1.0, 1e-6])
CORRELATION = np.array([[1, 0.3, 0, 0], [0.3, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def gaussian(mean=MEAN, sd=SD, correlation=CORRELATION):
    return DenseGaussian(mean, correlation * np.outer(sd, sd))


def check(claim, draws):
    return lgs.validate(posterior=claim, idata=tree(z=draws), random_seed=0)


def differing(result):
    assert result.verdict == "disagree"
    return set(result.table.index[result.table["differs"]])


@pytest.fixture(scope="module")
def draws():
    return chains_of(gaussian(), seed=1)


def test_the_true_posterior_agrees(draws):
    result = check(gaussian(), draws)
    assert result.verdict == "agree"
    assert result
    row = result.table.loc["z[1]", "5% quantile"]
    assert row["posterior"] == pytest.approx(stats.norm.ppf(0.05, -2, 0.5))
    assert row["mcmc"] == pytest.approx(np.quantile(draws[..., 1], 0.05))


def test_z_is_in_units_of_arviz_monte_carlo_error(draws):
    shifted = draws[..., 2] * 1.05 + 0.1
    result = check(DenseGaussian([0], [[1]]), shifted[..., None])
    expected = shifted.mean() / az.mcse(shifted, chain_axis=0, draw_axis=1)
    assert result.table.loc["z[0]", "mean"]["z"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("element", range(4))
def test_a_mean_off_by_a_fifth_of_an_sd_is_found(draws, element):
    result = check(gaussian(mean=MEAN + 0.2 * SD * np.eye(4)[element]), draws)
    assert (f"z[{element}]", "mean") in differing(result)
    assert {label for label, _ in differing(result)} == {f"z[{element}]"}
    assert (result.table.loc[f"z[{element}]"]["z"].drop("sd") < 0).all()
    assert not result


@pytest.mark.parametrize("factor", [0.85, 1.15])
def test_an_sd_off_by_15_percent_is_found(draws, factor):
    assert ("z[3]", "sd") in differing(check(gaussian(sd=SD * [1, 1, 1, factor]), draws))


def test_a_dropped_correlation_is_found(draws):
    result = check(gaussian(correlation=np.eye(4)), draws)
    assert ("z[0], z[1]", "correlation") in differing(result)
    assert result.table.loc["z[0], z[1]", "correlation"]["mcmc"] == pytest.approx(0.3, abs=0.05)


def test_a_correlation_near_one_is_judged_on_its_own_scale():
    close, closer = (DenseGaussian([0, 0], [[1, r], [r, 1]]) for r in (0.998, 0.999))
    draws = chains_of(closer, seed=2)
    assert check(closer, draws).verdict == "agree"
    assert ("z[0], z[1]", "correlation") in differing(check(close, draws))


def test_skew_is_found_in_the_tails_when_mean_and_sd_are_right():
    skewed = (stats.gamma.ppf(special.ndtr(normal_chains(1, seed=3)), 4) - 4) / 2
    found = differing(check(DenseGaussian([0], [[1]]), skewed))
    assert ("z[0]", "5% quantile") in found
    assert all("quantile" in statistic for _, statistic in found)


def test_one_dropped_correlation_is_found_among_many_elements():
    size = 600
    draws = normal_chains(size, seed=4, draws=500, memory=0)
    draws[..., 570] = 0.5 * draws[..., 17] + 0.75**0.5 * draws[..., 570]
    result = check(DenseGaussian(np.zeros(size), np.eye(size)), draws)
    assert differing(result) == {("z[17], z[570]", "correlation")}
    assert len(result.table) < 4 * size + 40


def test_a_factor_too_weak_to_show_in_any_pair_is_found():
    size = 100
    loadings = 0.2 * (-1) ** np.arange(size)
    truth = DenseGaussian(np.zeros(size), 0.96 * np.eye(size) + np.outer(loadings, loadings))
    result = check(DenseGaussian(np.zeros(size), np.eye(size)), chains_of(truth, 5, draws=1000))
    assert ("most different direction", "joint sd") in differing(result)


@pytest.mark.parametrize("size", [2, 3, 60])
def test_a_zero_sum_constraint_agrees_and_its_loss_is_found(size):
    truth = DenseGaussian(np.zeros(size), np.eye(size) - 1 / size)
    draws = chains_of(truth, seed=6, draws=1000)
    assert check(truth, draws).verdict == "agree"
    unconstrained = DenseGaussian(np.zeros(size), np.diag(np.diag(truth.cov)))
    assert check(unconstrained, draws).verdict == "disagree"


@pytest.mark.parametrize(
    ("mean", "variance", "verdict"),
    [(5, 0, "agree"), (5.001, 0, "disagree"), (5, 1e-6, "disagree")],
)
def test_a_constant_element_must_be_the_same_constant(mean, variance, verdict):
    draws = chains_of(DenseGaussian([0, 5], np.diag([1, 0])), seed=7)
    draws[:, ::2, 1] += 1e-15
    assert check(DenseGaussian([0, mean], np.diag([1, variance])), draws).verdict == verdict


def test_an_element_wrongly_claimed_to_be_constant_is_found():
    claim = DenseGaussian([0, 0], np.diag([1, 0]))
    assert ("z[1]", "sd") in differing(check(claim, normal_chains(2, seed=8)))


def test_elements_are_matched_by_label_and_by_dimension():
    coords = {"row": ["a", "b"], "column": [10, 20]}
    claim = DenseGaussian(np.arange(4), np.eye(4), Layout((2, 2), tuple(coords), coords, "w"))
    draws = xr.DataArray(chains_of(claim, 9), dims=("chain", "draw", *coords), coords=coords)
    rearranged = draws.sel(row=["b", "a"]).transpose("column", "draw", "row", "chain")
    idata = xr.DataTree.from_dict({"posterior": rearranged.to_dataset(name="w")})
    result = lgs.validate(posterior=claim, idata=idata, random_seed=0)
    assert result.verdict == "agree"
    assert result.table.loc["w[b, 10]", "mean"]["posterior"] == 2


def test_the_same_seed_gives_the_same_table(draws):
    assert check(gaussian(), draws).table.equals(check(gaussian(), draws).table)


def test_errors_the_size_of_the_resolution_are_found_and_a_third_of_that_is_not():
    standard = DenseGaussian([0], [[1]])
    found = np.zeros((2, 2))
    for seed in range(20):
        draws = normal_chains(1, seed, draws=600)
        mean, sd = check(standard, draws).resolution
        for row, part in enumerate([1, 1 / 3]):
            wrong = (
                DenseGaussian([part * mean], [[1]]),
                DenseGaussian([0], [[(1 + part * sd) ** 2]]),
            )
            found[row] += [check(claim, draws).verdict == "disagree" for claim in wrong]
    assert (found[0] >= 17).all()
    assert (found[1] <= 8).all()


@pytest.mark.slow
@pytest.mark.parametrize("memory", [-0.5, 0.0, 0.7])
def test_false_alarms_stay_below_one_percent(memory):
    verdicts = [
        check(gaussian(), chains_of(gaussian(), seed, draws=1000, memory=memory)).verdict
        for seed in range(400)
    ]
    assert verdicts.count("disagree") <= 4
    assert verdicts.count("agree") >= 380
