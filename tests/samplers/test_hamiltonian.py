"""The Hamiltonian sampler on densities whose margins are known exactly."""

import arviz as az
import numpy as np
import pytest
from scipy import special, stats

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.samplers.hmc.hamiltonian import Sampler
from pymc_lgs.samplers.hmc.regions import Regions, find_clusters
from pymc_lgs.samplers.hmc.walkers import warm_up
from tests.samplers.shapes import continuous

SIZE = 40
UNITS = np.geomspace(1e-6, 1e6, SIZE)
SHAPES = np.geomspace(0.5, 200, SIZE)
STEPS = np.eye(SIZE) - np.eye(SIZE, k=-1)


def far_and_unequal(x):
    white = x / UNITS - 50
    return -(white**2).sum(axis=1) / 2, -white / UNITS


def random_walk(x):
    return -((x @ STEPS.T) ** 2).sum(axis=1) / 2, -x @ STEPS.T @ STEPS


def log_gammas(x):
    return (SHAPES * x - np.exp(x)).sum(axis=1), SHAPES - np.exp(x)


def students(x):
    return -3 * np.log1p(x**2 / 5).sum(axis=1), -6 * x / (5 + x**2)


def shared_scale(x):
    """A mild funnel: the first coordinate is 4 times the log sd of the others."""
    first, rest = x[:, :1], x[:, 1:] * np.exp(-x[:, :1] / 4)
    squares = (rest**2).sum(axis=1, keepdims=True)
    value = -(first**2 + squares) / 2 - (SIZE - 1) * first / 4
    return value[:, 0], np.hstack([(squares - SIZE + 1) / 4 - first, -rest * np.exp(-first / 4)])


def unit_normal(x):
    return -(x**2).sum(axis=1) / 2, -x


# Each density, and the map that makes its coordinates uniform.
DENSITIES = {
    far_and_unequal: lambda x: special.ndtr(x / UNITS - 50),
    random_walk: lambda x: special.ndtr(x / np.sqrt(np.arange(1, SIZE + 1))),
    log_gammas: lambda x: special.gammainc(SHAPES, np.exp(x)),
    students: stats.t(5).cdf,
    shared_scale: lambda x: special.ndtr(x * np.exp(-x[..., :1] * (np.arange(SIZE) > 0) / 4)),
}


def run(gradient, draws=1000, chains=4, count=32, seed=0, target_accept=0.8):
    rng = np.random.default_rng(seed)
    arrival = warm_up(gradient, np.zeros((count, SIZE)), rng)
    target = continuous(lambda x: gradient(x)[0], SIZE)
    clusters = find_clusters(target, gradient, arrival.history, rng, seconds=1.0)
    sampler = Sampler(gradient, arrival, clusters, rng, target_accept)
    return sampler.sample(draws, chains, lambda done: None)


@pytest.mark.parametrize("density", DENSITIES)
def test_every_margin_has_the_right_centre_and_tails(density):
    found = run(density)
    uniform = DENSITIES[density](found.theta)
    for statistic, mean, variance in [
        (uniform, 0.5, 1 / 12),
        (abs(uniform - 0.5) > 0.45, 0.1, 0.09),
    ]:
        size = az.ess(1.0 * statistic, method="mean")
        assert size.min() > 600
        errors = (statistic.mean(axis=(0, 1)) - mean) / np.sqrt(variance / size)
        assert abs(errors).max() < 4.5 and np.mean(errors**2) < 2.5
    assert found.autocorrelation_times.max() < 12 and not found.stats["diverging"].any()


@pytest.mark.parametrize(("draws", "chains", "count"), [(1, 1, 16), (7, 3, 18), (1001, 2, 32)])
def test_each_draw_has_its_own_statistics(draws, chains, count):
    found = run(unit_normal, draws, chains, count)
    assert found.theta.shape == (chains, draws, SIZE)
    assert {values.shape for values in found.stats.values()} == {(chains, draws)}
    np.testing.assert_allclose(found.stats["lp"], -(found.theta**2).sum(axis=2) / 2)


@pytest.mark.parametrize("wanted", [0.8, 0.97])
def test_the_acceptance_rate_reaches_its_target(wanted):
    rate = run(students, target_accept=wanted).stats["acceptance_rate"].mean()
    assert wanted - 0.03 < rate < 1 - (1 - wanted) / 3


def two_modes(depth):
    def gradient(x):
        values, slopes = unit_normal(x)
        # A narrow ridge at zero parts the walkers, and the left side lies `depth` lower.
        side = np.tanh(3 * x[:, 0])
        values += 40 * side**2 + depth * side / 2
        slopes[:, 0] += (80 * side + depth / 2) * 3 * (1 - side**2)
        return values, slopes

    return gradient


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_walkers_weigh_separate_modes(depth):
    x = np.linspace(-8, 8, 4000)
    weights = special.softmax(two_modes(depth)(x[:, None])[0])
    found = run(two_modes(depth))
    left = 1.0 * (found.theta[..., 0] < 0)
    assert abs(left.mean() - weights[x < 0].sum()) < 4 * az.mcse(left) < 0.06
    assert found.modes == 2 and found.autocorrelation_times.max() < 12


def test_too_many_modes_are_refused():
    def gradient(x):
        values, slopes = unit_normal(x)
        sides = np.tanh(3 * x[:, :10])
        slopes[:, :10] += 240 * sides * (1 - sides**2)
        return values + 40 * (sides**2).sum(axis=1), slopes

    with pytest.raises(SamplerFailed, match="more than 32 modes"):
        run(gradient)


def test_walkers_that_cannot_change_modes_show_in_r_hat(monkeypatch):
    monkeypatch.setattr(Regions, "jump", lambda self, walkers, *_: walkers)
    found = run(two_modes(0))
    assert found.autocorrelation_times[0] > 50 > 12 > found.autocorrelation_times[1:].max()
    assert az.rhat(found.theta[..., 0]) > 1.3


def test_walkers_leave_a_mode_without_mass():
    found = run(two_modes(60))
    assert found.theta[..., 0].min() > 0


def test_a_wall_is_respected_and_reported():
    def walled(x):
        values, slopes = unit_normal(x)
        return np.where(x[:, 0] > -1.5, values, np.nan), slopes

    found = run(walled)
    first = found.theta[..., 0]
    assert first.min() > -1.5 and found.stats["diverging"].any()
    assert len(found.failed_points) and (found.failed_points[:, 0] <= -1.5).all()
    assert abs(first.mean() - stats.truncnorm(-1.5, np.inf).mean()) < 4 * az.mcse(first)


def test_no_density_at_the_start():
    with pytest.raises(SamplerFailed, match="start"):
        run(lambda x: (np.full(len(x), -np.inf), x))
