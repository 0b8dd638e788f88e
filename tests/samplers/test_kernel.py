import numpy as np
from scipy import stats

from pymc_lgs.samplers.independence.sampler import metropolis, stickiness, tail_index
from pymc_lgs.samplers.target import normalized


def test_the_chain_is_exact_even_where_the_ceiling_is_far_too_low():
    rng = np.random.default_rng(0)
    states = rng.integers(3, size=400_000)
    mass = np.array([0.85, 0.12, 0.03])
    visited, _ = metropolis(np.log(mass)[states], 100, 3000, rng)
    shares = (states[visited[:, 50:], None] == np.arange(3)).mean(axis=1)
    assert (np.abs(shares.mean(axis=0) - mass) < 4 * stats.sem(shares)).all()


def test_weights_under_the_ceiling_never_stick():
    rng = np.random.default_rng(0)
    log_weights = np.log(rng.uniform(0.5, 1, 10_000))
    _, accepted = metropolis(log_weights, 4, 1000, rng)
    assert accepted.all()
    assert stickiness(normalized(log_weights), 4000) < 1


def test_one_heavy_point_is_sticky():
    assert stickiness(normalized(np.append(np.zeros(5000), np.log(20))), 4000) > 1


def test_the_tail_index_of_pareto_weights():
    weights = np.random.default_rng(0).random(160_000) ** -0.8
    assert abs(tail_index(weights) - 0.8) < 4 * 0.8 / 20
