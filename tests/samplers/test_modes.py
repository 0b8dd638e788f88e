from dataclasses import replace

import numpy as np
import pytest

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.samplers.modes.search import Modes
from pymc_lgs.samplers.modes.starts import PriorMargins, temper
from pymc_lgs.samplers.target import Hyperprior, Target
from tests.samplers import checks
from tests.samplers.shapes import SHAPES, continuous, counted, normal

costs = pytest.mark.parametrize("cost", [1e-6, 3e-2])


def modes_of(target):
    return checks.modes_of(target, np.random.default_rng(0))


@costs
@pytest.mark.parametrize("name", ["huge_scale", "tiny_sharp_scale", "distant_intercept", "ridge"])
def test_a_distant_mode_and_its_covariance(name, cost):
    shape = SHAPES[name]()
    (mode,) = modes_of(shape.target(cost))
    scores = np.linalg.solve(mode.root, (shape.reference - mode.point).T)
    np.testing.assert_allclose(scores.mean(axis=1), 0, atol=0.5)
    np.testing.assert_allclose(np.cov(scores), np.eye(len(scores)), atol=0.15)


@costs
def test_separate_modes_come_heaviest_first(cost):
    modes = modes_of(SHAPES["three_modes"]().target(cost))
    np.testing.assert_allclose([mode.point[0] for mode in modes], [-6, 1, 9], atol=0.15)
    masses = np.exp([mode.log_mass for mode in modes])
    np.testing.assert_allclose(masses / masses.sum(), [0.6, 0.37, 0.03], rtol=0.06)


@costs
def test_a_mirror_image_is_found_beyond_the_scan(cost):
    assert len(modes_of(SHAPES["mirrored_modes"]().target(cost))) == 2


@pytest.mark.parametrize("outside", [np.nan, -np.inf, np.inf])
def test_a_start_far_outside_the_support(outside):
    target = continuous(lambda x: np.where(x[:, 0] > 500, normal(x, 600).sum(axis=1), outside), 3)
    np.testing.assert_allclose(modes_of(target)[0].point, 600, atol=0.4)


def test_a_count_too_large_to_enumerate():
    target = Target(lambda x: normal(x[:, 0], 123_456_789, 3), np.zeros(1), np.ones(1, bool), 1e-3)
    assert modes_of(target)[0].point == 123_456_789


def test_a_costly_search_among_scales_is_frugal():
    target, batches = counted(SHAPES["smooth_scales"]().target(cost=3e-2))
    modes_of(replace(target, prior=Hyperprior(only_scales=True)))
    assert sum(batches) < 350


def test_an_empty_support_fails():
    with pytest.raises(SamplerFailed, match="no point of positive density"):
        modes_of(continuous(lambda x: np.full(len(x), np.nan), 2))


def test_too_many_modes_fail():
    with pytest.raises(SamplerFailed, match="modes"):
        checks.run(continuous(lambda x: (20 * np.cos(3 * x) + normal(x, 0, 10)).sum(axis=1), 2))


def test_tempering_reveals_mass_that_the_modes_lack():
    assert Modes((), tempered=3.0).doubt(log_integral=-20.0) == 23.0
    assert Modes((), tempered=-19.0).doubt(log_integral=-20.0) == 0.0


@pytest.mark.parametrize("name", ["three_modes", "modes_off_the_axes", "schools"])
def test_tempering_estimates_the_integral(name):
    shape = SHAPES[name]()
    target = shape.target()
    _, found = temper(target, PriorMargins(target), 400, np.random.default_rng(0))
    assert found == pytest.approx(shape.log_integral, abs=1)
