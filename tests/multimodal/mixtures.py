"""Mixtures and conflicting evidence, each beside a Gaussian level."""

from itertools import permutations

import numpy as np
import pymc as pm
from scipy import special, stats

from tests.multimodal.case import Case, case, regression

READINGS = np.array([0.3, -0.4, 1.2, 0.8, 0.1, 0.9])


def _beside_a_level(priors, truth, observe, log_likelihood, regions, images):
    def observe_both(v):
        observe(v)
        pm.Normal("readings", pm.Normal("level"), v.s, observed=READINGS)

    def of_both(v):
        return log_likelihood(v) + regression(READINGS, np.ones((6, 1)), 1, v.s)

    return Case(
        priors | {"s": ("HalfNormal", 1)},
        truth | {"s": 0.6},
        observe_both,
        of_both,
        regions,
        images,
    )


def _mixture(seed, clusters, rows, prior, components, x=None):
    """With `x`, the components' means are slopes on it."""
    rng = np.random.default_rng(seed)
    x = np.ones(rows) if x is None else x
    y = rng.normal(np.resize(clusters, rows) * x, 0.5)

    def observe(v):
        pm.NormalMixture("y", v.w / v.w.sum(), x[:, None] * v.mu, v.sd, observed=y)

    def log_likelihood(v):
        terms = stats.norm.logpdf(y, v.mu[:, :, None] * x, v.sd[:, :, None])
        shares = v.w / v.w.sum(axis=1, keepdims=True)
        return special.logsumexp(terms + np.log(shares)[:, :, None], axis=1).sum(axis=1)

    ones, orders = np.ones(components), permutations(clusters, components)
    return _beside_a_level(
        {"mu": prior, "sd": ("LogNormal", -0.5, 0.7), "w": ("Gamma", 4, 1)},
        {"mu": np.array(clusters[:components]), "sd": ones / 2, "w": 4 * ones},
        observe,
        log_likelihood,
        lambda v: [v.mu[:, i] < v.mu[:, j] for j in range(components) for i in range(j)],
        tuple({"mu": np.array(order)} for order in orders),
    )


@case
def two_components():
    return _mixture(50, [-1.5, 2.0], 60, ("Normal", 0, 3), 2)


@case
def three_components():
    return _mixture(51, [-3.0, 0.5, 4.0], 75, ("Normal", 0, 5), 3)


@case
def three_components_with_unequal_priors():
    return _mixture(52, [-3.0, 0.0, 3.5], 60, ("Normal", np.array([-1.0, 0, 1]), 3), 3)


@case
def two_components_for_three_clusters():
    return _mixture(53, [-4.0, 0.0, 4.0], 60, ("Normal", 0, 4), 2)


@case
def two_components_far_from_their_prior():
    return _mixture(54, [22.0, 27.0], 50, ("Normal", 0, 20), 2)


@case
def two_regressions():
    return _mixture(55, [-1.0, 1.5], 60, ("Normal", 0, 2), 2, np.linspace(0.5, 3, 60))


@case
def four_components():
    return _mixture(56, [-6.0, -2.0, 2.0, 6.0], 60, ("Normal", np.array([-3.0, -1, 1, 3]), 3), 4)


@case
def heavy_tails_in_conflict():
    y = np.array([[7.6, 8.1, 8.4], [-6.2, -5.9, -5.3]])

    def observe(v):
        pm.StudentT("y", nu=1.5, mu=v.where[:, None], sigma=2.0, observed=y)

    return _beside_a_level(
        {"where": ("Cauchy", 0, 0.004)},
        {"where": np.array([8.0, -5.8])},
        observe,
        lambda v: stats.t.logpdf(y, 1.5, v.where[:, :, None], 2.0).sum(axis=(1, 2)),
        lambda v: [v.where[:, 0] > 2, v.where[:, 1] < -2],
        tuple({"where": np.array(where)} for where in ([0, 0.0], [8, 0.0], [0, -5.8])),
    )
