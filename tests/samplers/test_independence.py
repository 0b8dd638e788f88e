from dataclasses import replace

import numpy as np
import pytest

from pymc_lgs.samplers.target import Hyperprior
from tests.samplers.checks import assert_mixed, assert_right, quantile_errors, run, run_integral
from tests.samplers.shapes import SHAPES, counted, forty_scales


@pytest.mark.parametrize("name", SHAPES)
def test_draws_match_the_reference(name):
    shape = SHAPES[name]()
    chains = run(shape.target())
    assert_right(shape, chains)
    assert chains.interpolation_error is None


@pytest.mark.parametrize("name", SHAPES)
def test_integral_matches_the_reference(name):
    shape = SHAPES[name]()
    estimate, error = run_integral(shape.target())
    assert error <= 0.01
    assert abs(estimate - shape.log_integral) < 4 * error


def test_integral_in_forty_dimensions():
    estimate, error = run_integral(forty_scales().target(), tolerance=0.02)
    assert abs(estimate) < 4 * error <= 0.08


def test_integral_meets_a_tight_tolerance():
    shape = SHAPES["schools"]()
    estimate, error = run_integral(shape.target(), tolerance=0.001)
    assert abs(estimate - shape.log_integral) < 4 * error <= 0.004


def test_long_chains_show_no_bias():
    shape = SHAPES["six_scales"]()
    assert_right(shape, run(shape.target(), draws=15_000))


def test_records_describe_the_draws():
    shape = SHAPES["changepoint"]()
    chains = run(shape.target())
    flat = chains.theta.reshape(-1, 2)
    np.testing.assert_array_equal(flat[:, 0], np.rint(flat[:, 0]))
    np.testing.assert_allclose(chains.log_density.ravel(), shape.log_density(flat))
    moved = (np.diff(chains.theta, axis=1) != 0).any(axis=2)
    np.testing.assert_array_equal(chains.accepted[:, 1:], moved)


@pytest.mark.parametrize(("draws", "chains"), [(1, 1), (7, 3), (10, 300)])
def test_any_length_and_number_of_chains(draws, chains):
    result = run(SHAPES["schools"]().target(), draws=draws, chains=chains)
    assert result.theta.shape == (chains, draws, 1)
    assert result.log_density.shape == result.accepted.shape == (chains, draws)


@pytest.mark.parametrize("cost", [1e-6, 1e-3])
def test_the_seed_decides_the_draws(cost):
    target = SHAPES["intercept_funnel"]().target(cost)
    np.testing.assert_array_equal(run(target, seed=1).theta, run(target, seed=1).theta)
    assert not np.array_equal(run(target, seed=1).theta, run(target, seed=2).theta)


def test_progress_rises_to_one_in_steps_when_points_are_costly():
    fractions = []
    run(SHAPES["six_scales"]().target(cost=1e-3), progress=fractions.append)
    assert len(fractions) > 5
    assert fractions == sorted(fractions)
    assert fractions[0] > 0
    assert fractions[-1] == 1


@pytest.mark.parametrize("name", ["schools", "smooth_scales"])
def test_ordinary_scales_take_few_batches(name):
    target, batches = counted(replace(SHAPES[name]().target(), prior=Hyperprior(only_scales=True)))
    run(target)
    assert len(batches) <= 25
    assert sum(batches) <= 9000


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_many_seeds_mix_and_show_no_bias(name):
    shape, seeds = SHAPES[name](), 30
    errors = []
    for seed in range(seeds):
        chains = run(shape.target(), seed)
        assert_mixed(chains)
        errors.append(quantile_errors(shape, chains))
    # The reference's own error is common to all seeds, so it does not average out.
    error_of_mean = np.sqrt(1 / seeds + 4000 / len(shape.reference))
    assert np.abs(np.mean(errors, axis=0)).max() < 4 * error_of_mean


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_many_seeds_show_that_the_integral_error_is_honest(name):
    shape = SHAPES[name]()
    estimates, errors = np.array([run_integral(shape.target(), seed) for seed in range(30)]).T
    assert np.abs(estimates - shape.log_integral).max() < 0.05
    assert np.mean(((estimates - shape.log_integral) / errors) ** 2) < 2.2  # chi-square, p = 2e-4
