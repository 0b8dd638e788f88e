"""What the sampler cannot do, it must refuse."""

import numpy as np
import pytest

from pymc_lgs.errors import SamplerFailed
from tests.samplers.checks import assert_right, run, run_integral
from tests.samplers.shapes import Shape, continuous, counted, curved_ridge, normal

both_calls = pytest.mark.parametrize("call", [run, run_integral])

IMPROPER = {
    "flat": lambda x: normal(x[:, 1]),
    "flat tail": lambda x: normal(x[:, 1]) - np.exp(x[:, 0]),
    "low plateau": lambda x: normal(x[:, 1]) + np.logaddexp(normal(x[:, 0]), -6 - np.exp(x[:, 0])),
    "unbounded": lambda x: normal(x[:, 1]) - x[:, 0],
}


@both_calls
@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_density(name, call):
    with pytest.raises(SamplerFailed):
        call(continuous(IMPROPER[name], 2))


@both_calls
def test_a_deep_funnel_is_refused_early(call):
    def log_density(x):
        return normal(x[:, 0], 0, 1.5) + normal(x[:, 1:], 0, np.exp(x[:, :1])).sum(axis=1)

    target, batches = counted(continuous(log_density, 12))
    with pytest.raises(SamplerFailed, match="funnel"):
        call(target)
    assert sum(batches) < 80_000


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 12))]
)
def test_a_thin_curved_ridge_is_followed_to_its_tips_or_refused(seed):
    shape = curved_ridge(0.05, np.random.default_rng(0))
    try:
        chains = run(shape.target(), seed)
    except SamplerFailed as refusal:
        assert "tails" in str(refusal)
    else:
        assert_right(shape, chains)


def normal_failing_where(fails):
    draws = np.random.default_rng(0).normal(size=(200_000, 2))
    return Shape(lambda x: np.where(fails(x), np.nan, normal(x).sum(axis=1)), draws[~fails(draws)])


def test_failures_without_mass_are_counted():
    shape = normal_failing_where(lambda x: np.abs(x[:, 0]) > 6)
    chains = run(shape.target())
    assert_right(shape, chains)
    assert 0 < chains.failures.mass < 1e-3 and not len(chains.failures.points)


def test_failures_beyond_an_edge_are_reported():
    shape = normal_failing_where(lambda x: x[:, 0] > 1)
    chains = run(shape.target())
    assert_right(shape, chains)
    assert chains.failures.mass > 0.01 and chains.failures.points[:, 0].min() > 1


@both_calls
@pytest.mark.parametrize(
    "fails",
    [lambda x: np.sin(1e4 * x[:, 0]) > 0.99, lambda x: np.abs(x[:, 0] - 1) < 0.2],
    ids=["scattered", "band"],
)
def test_failures_inside_the_mass(fails, call):
    with pytest.raises(SamplerFailed, match="cannot be evaluated"):
        call(normal_failing_where(fails).target())


def test_rounding_at_absurd_points_is_not_taken_for_a_peak():
    def log_density(x):
        rounding = np.exp(-2 * x[:, 0] - 40) * np.sin(1e14 * x[:, 0])
        return normal(x).sum(axis=1) + np.where(x[:, 0] < -20, rounding, 0)

    shape = Shape(log_density, np.random.default_rng(0).normal(size=(200_000, 2)))
    assert_right(shape, run(shape.target()))
