"""Assertions that chains and integrals agree with a shape's reference."""

import numpy as np
from arviz_stats.base import array_stats

from pymc_lgs.samplers.independence.sampler import integrate, sample, seconds
from pymc_lgs.samplers.modes.search import find_modes
from tests.samplers.shapes import counted

LEVELS = [0.01, 0.1, 0.5, 0.9, 0.99]


def modes_of(target, rng):
    return find_modes(target, rng, seconds(target, 4000)).modes


def run_counted(call, target, **options):
    """Return what `sample` or `integrate` does, and its batches once the modes are known."""
    rng, (watched, batches) = np.random.default_rng(0), counted(target)
    return call(watched, modes_of(target, rng), rng=rng, **options), batches


def run(target, seed=0, draws=1000, chains=4, **options):
    rng = np.random.default_rng(seed)
    return sample(target, modes_of(target, rng), draws, chains, rng, **options)


def run_integral(target, seed=0, **options):
    rng = np.random.default_rng(seed)
    found = integrate(target, modes_of(target, rng), rng, **options)
    return found.log_integral, found.error


def quantile_errors(shape, chains):
    """Return the error of the mass below each reference quantile, in Monte Carlo errors."""
    quantiles = np.quantile(shape.reference, LEVELS, axis=0)
    expected = (shape.reference <= quantiles[:, None]).mean(axis=1)
    below = 1.0 * (chains.theta.transpose(2, 0, 1) <= quantiles[:, :, None, None])
    precision = 1 / array_stats.ess(below, method="mean") + 1 / len(shape.reference)
    variance = np.maximum(expected * (1 - expected), 1e-12) * precision
    return (below.mean(axis=(2, 3)) - expected) / np.sqrt(variance)


def assert_mixed(chains):
    theta = chains.theta.transpose(2, 0, 1)
    assert array_stats.ess(theta, method="bulk").min() >= 1000
    assert array_stats.ess(theta, method="tail", prob=(0.05, 0.95)).min() >= 1000
    assert array_stats.rhat(theta).max() <= 1.01


def assert_right(shape, chains):
    assert_mixed(chains)
    assert np.abs(quantile_errors(shape, chains)).max() < 4
