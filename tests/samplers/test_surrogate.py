import numpy as np
import pytest

from pymc_lgs.samplers.independence.sampler import integrate, sample
from tests.samplers.checks import assert_right, run, run_counted
from tests.samplers.shapes import SHAPES, by_quadrature, normal

COSTLY = 1e-3
SMOOTH = [
    "schools",
    "tiny_sharp_scale",
    "distant_intercept",
    "banana",
    "ridge",
    "three_modes",
    "modes_off_the_axes",
    "variance_components",
    "smooth_scales",
]
AWKWARD = {
    "wall in the tail": lambda x: np.where(x[:, 0] < 2.3, normal(x).sum(axis=1), -np.inf),
    "ripples": lambda x: normal(x).sum(axis=1) + 0.2 * np.sin(40 * x[:, 0]),
    "step": lambda x: normal(x).sum(axis=1) + (x[:, 0] > 2),
    "shoulder": lambda x: (
        normal(x[:, 1]) + np.logaddexp(normal(x[:, 0]), normal(x[:, 0], 3, 1.5) - 2.5)
    ),
}


def true_error(shape, chains):
    exact = shape.log_density(chains.theta.reshape(chains.log_density.size, -1))
    return np.sqrt(np.mean((chains.log_density.ravel() - exact) ** 2))


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_density_is_interpolated_from_few_points(name):
    shape = SHAPES[name]()
    chains, batches = run_counted(sample, shape.target(COSTLY), draws=1000, chains=4)
    assert_right(shape, chains)
    assert sum(batches) < 600
    assert chains.interpolation_error < 0.004
    assert true_error(shape, chains) < 0.005


@pytest.mark.parametrize("name", ["schools", "variance_components"])
def test_an_interpolated_integral(name):
    shape = SHAPES[name]()
    found, batches = run_counted(integrate, shape.target(COSTLY))
    assert abs(found.log_integral - shape.log_integral) < 4 * found.error < 0.05
    assert sum(batches) < 600


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_density_is_not_smoothed_over(name, seed):
    axes = [np.arange(-6, 10, 0.005) + 0.0025, np.linspace(-6, 6, 200)]
    shape = by_quadrature(AWKWARD[name], axes, np.random.default_rng(0))
    chains = run(shape.target(COSTLY), seed)
    assert_right(shape, chains)
    assert true_error(shape, chains) < 0.005


@pytest.mark.parametrize("name", ["changepoint", "six_scales"])
def test_discrete_or_many_coordinates_are_not_interpolated(name):
    shape = SHAPES[name]()
    chains = run(shape.target(COSTLY))
    assert_right(shape, chains)
    assert chains.interpolation_error is None
