"""What the library assumes of PyMC and PyTensor beyond their public names."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_lgs.graph import internals, value_of


def test_printed_name():
    assert internals.printed_name(pm.HalfNormal.dist().owner.op) == "HalfNormal"


def test_support_shape():
    draw = pm.Dirichlet.dist(np.ones((2, 5)))
    assert [value_of(length) for length in internals.support_shape(draw.owner)] == [5]


def test_a_given_factor_is_marked_and_a_product_by_hand_is_not():
    first, second = pt.matrices("first", "second")
    marked = pm.MvNormal.dist(np.zeros(2), chol=first).owner.inputs[3]
    assert internals.is_covariance_from_chol(marked.owner)
    assert not internals.is_covariance_from_chol((second @ second.T).owner)


def test_only_the_zero_sum_check_is_recognised():
    def checks(distribution):
        return sum(
            map(internals.is_zero_sum_check, ancestors([pm.logp(distribution, pt.vector())]))
        )

    assert checks(pm.ZeroSumNormal.dist(shape=3)) == 1
    assert checks(pm.Normal.dist(shape=3)) == 0


def test_a_users_density_is_told_from_a_derived_one():
    def draw(size):
        return pm.Normal.dist(size=size).exp()

    own = [pm.CustomDist.dist(logp=pt.neg), pm.CustomDist.dist(dist=draw, logp=pt.neg)]
    derived = [pm.CustomDist.dist(dist=draw), pm.Normal.dist(), pm.Weibull.dist(1, 1)]
    assert all(internals.has_users_density(rv.owner.op) for rv in own)
    assert not any(internals.has_users_density(rv.owner.op) for rv in derived)


def test_default_transforms_are_recognised():
    with pm.Model() as model:
        pm.HalfNormal("log")
        pm.Uniform("interval", 0, 2)
        pm.Truncated("truncated", pm.Gamma.dist(2, 1), upper=3)
        pm.Mixture("mixture", [0.5, 0.5], [pm.HalfNormal.dist(), pm.Exponential.dist(1)])
        cut = pm.Uniform("cut", 0, 2, default_transform=pm.distributions.transforms.Interval(0, 1))
    for rv, transform in model.rvs_to_transforms.items():
        assert internals.is_default_transform(transform, rv) == (rv is not cut)
