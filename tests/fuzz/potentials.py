"""Potentials of degree at most two. None is convex, so the posterior stays proper."""

import pymc as pm
import pytensor.tensor as pt

from tests.fuzz import densities
from tests.fuzz.densities import products, summed
from tests.fuzz.parameters import coefficient, covariance, scale
from tests.fuzz.shaping import as_vector, at_most, companion
from tests.fuzz.twin import contract


def add_potential(draft, symbolic, density, *operands):
    pm.Potential(draft.name("potential"), symbolic(*(x.symbolic for x in operands)))
    draft.add_term(density, *operands)


def squares(draft, x):
    spelling = draft.pick(
        lambda x, w: -0.5 * w * x**2,
        lambda x, w: -(x * w * x).sum() / 2,
        lambda x, w: pt.sum(pt.square(x) / (-2 / w.astype("float64"))),
        lambda x, w: -0.5 * pt.dot((x * w).ravel(), x.ravel()),
    )
    add_potential(draft, spelling, lambda x, w: products(x, w * x), x, scale(draft, x.shape))


def quadratic_form(draft, x):
    x = as_vector(at_most(draft, x, 140))
    add_potential(
        draft,
        draft.pick(lambda x, q: -0.5 * x @ q @ x, lambda x, q: -(pt.outer(x, x) * q).sum() / 2),
        lambda x, q: products(x, contract("ij,j->i", q, x)),
        x,
        covariance(draft, x.size),
    )


def normal_logp(draft, x):
    add_potential(
        draft,
        lambda x, mean, sd: pm.logp(pm.Normal.dist(mean, sd), x, warn_rvs=False),
        lambda x, mean, sd: densities.normal(x - mean, sd),
        x,
        draft.noise(()),
        draft.data(draft.rng.uniform(0.5, 2)),
    )


def cross_product(draft, x):
    add_potential(
        draft,
        lambda x, y: 0.7 * x * y - x**2 - (y - 1) * (y + 2),
        lambda x, y: densities.total(products(2 * x, x - 0.7 * y), products(2 * y - 2, y + 2)),
        x,
        companion(draft, x.shape),
    )


def tilt(draft, x):
    add_potential(draft, pt.mul, lambda x, w: summed(x * w), x, coefficient(draft, x.shape))


def running_squares(draft, x):
    """A quadratic expression that passes through further linear operations."""
    x = as_vector(x)
    weights = draft.data(draft.rng.uniform(0, 1 / x.size, x.size))
    add_potential(
        draft,
        lambda x, w: -0.5 * pt.cumsum(x**2)[::-1] @ w,
        lambda x, w: products(x, w.cumsum(axis=0)[::-1] * x),
        x,
        weights,
    )


POTENTIALS = [squares, quadratic_form, normal_logp, cross_product, tilt, running_squares]
