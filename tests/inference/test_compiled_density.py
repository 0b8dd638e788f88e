"""Only a declared bound ends the support, and PyMC's compiled density settles any other cliff."""

from unittest import mock

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_lgs as lgs
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.inference.marginal_target import CompiledDensity
from pymc_lgs.inference.marginalize import split_model

Y = [0.3, -1.2, 0.8]


def conditional_with(part):
    with pm.Model() as model:
        z, x = pm.Normal("z"), pm.StudentT("x", nu=3)
        pm.Normal("y", z, 1.3, observed=Y)
        part(x, z)
    return split_model(model)


def potential(function):
    return lambda x, z: pm.Potential("p", function(x))


def scale(function):
    return lambda x, z: pm.Normal("w", z, function(x), observed=Y)


# What each adds to a model, and a value of x at which that has no finite density.
DECLARED = {
    "a switch": (potential(lambda x: pt.switch(x > 0, 0, -np.inf)), -1),
    "a weighted switch": (potential(lambda x: 2 * pt.switch(x > 0, 0, -np.inf) - x), -1),
    "a penalty": (potential(lambda x: -pt.switch((x < 0) | (x > 3), np.inf, 0)), 4),
    "the log of an indicator": (potential(lambda x: pt.log(x > 0)), -1),
    "the log of a switch": (potential(lambda x: pt.log(pt.switch(x > 0, x, 0))), -1),
    "a negative scale": (scale(lambda x: x), -1),
    "a probability above one": (lambda x, z: pm.Bernoulli("k", x, observed=[0, 1]), 1.5),
    "data beyond a bound": (lambda x, z: pm.Uniform("u", -9, x, observed=Y), 0.5),
    "a bound beside a NaN": (
        lambda x, z: (pm.Potential("p", pt.sqrt(x)), pm.Poisson("k", x, observed=2)),
        -1,
    ),
}
UNDECLARED = {
    "an overflow": (potential(lambda x: -pt.exp(x)), 800),
    "an infinite density": (potential(pt.exp), 800),
    "a rounded probability": (
        lambda x, z: pm.Bernoulli("k", x / (1 + x * x) ** 0.5, observed=0),
        2.0**40,
    ),
    "a scale that underflows": (scale(pt.exp), -800),
    "the root of a negative number": (scale(pt.sqrt), -1),
}


@pytest.mark.parametrize("name", DECLARED | UNDECLARED)
def test_only_a_declared_bound_ends_the_support(name):
    part, beyond = (DECLARED | UNDECLARED)[name]
    inside, outside = conditional_with(part).evaluate(np.array([[0.9], [beyond]]))[0]
    assert np.isfinite(inside)
    np.testing.assert_equal(outside, -np.inf if name in DECLARED else np.nan)


def test_an_angle_has_one_period():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z") * pt.sin(pm.VonMises("x", 4.0, 1)), observed=Y)
    conditional = split_model(model)
    values = conditional.evaluate(np.array([[-3.2], [-3.1], [3.1], [3.2]]))[0]
    assert list(np.isneginf(values)) == [True, False, False, True]
    conditional.periods.avoid(np.array([[3.1], [-3.1], [1.0]]))
    moved = conditional.evaluate(conditional.periods.wrapped([[-3.1], [3.1]]))[0]
    assert moved == pytest.approx(values[1:3])
    assert np.ptp(conditional.periods.wrapped([[-3.1], [3.1]])) < 0.1


def test_pymc_settles_a_cliff():
    # PyTensor cancels the ratio, which overflows as it is written.
    part = potential(lambda x: pt.sqrt(x) + x * pt.cosh(x) / pt.cosh(x))
    judge = CompiledDensity(conditional_with(part))
    judge.confirm(np.array([[0.5], [-1.0]]))
    judge.confirm_impossible(np.array([[-1.0]]))
    for check in (judge.confirm, judge.confirm_impossible):
        with pytest.raises(SamplerFailed, match="'p' cannot be evaluated"):
            check(np.array([[800.0]]))


def test_pymc_finds_digits_that_were_lost():
    judge = CompiledDensity(
        conditional_with(potential(lambda x: (pt.exp(x) + pt.sin(x)) - pt.exp(x)))
    )
    judge.confirm(np.array([[1.0]]))
    with pytest.raises(SamplerFailed, match="'p' another density"):
        judge.confirm(np.array([[50.0]]))


@pytest.mark.slow
def test_coordinates_of_our_own_are_converted():
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.HalfNormal.dist(shape=3))
        wide = pm.MvNormal("wide", np.ones(12), pm.HalfNormal("s") * (np.eye(12) + 0.5))
        mean = pm.ZeroSumNormal("u", shape=3) + pt.exp(pm.ZeroSumNormal("v", shape=3)) + wide[:3]
        pm.MvNormal("y", mean, chol=chol, observed=Y)
    conditional = split_model(model)
    theta = np.random.default_rng(0).normal(size=(3, len(conditional.start)))
    judge = CompiledDensity(conditional)
    judge.confirm(theta)
    with pytest.raises(SamplerFailed):
        judge.confirm_impossible(theta)


def with_an_overflow_at_its_mode():
    with pm.Model() as model:
        x = pm.Normal("x", 710, 1)
        pm.Potential("p", x * pt.cosh(x) / pt.cosh(x) - 710)
        pm.Normal("y", pm.Normal("z"), observed=Y)
    return model


def test_no_evidence_is_given_where_pymc_sees_further():
    with pytest.raises(lgs.NotConjugateError):
        lgs.evidence(with_an_overflow_at_its_mode())


@pytest.mark.slow
def test_pymc_samples_where_it_sees_further():
    model = with_an_overflow_at_its_mode()
    draws = lgs.sample(model=model, cores=1, random_seed=1, progressbar=False).posterior
    assert draws.attrs["route"] == "pm.sample"
    assert float(draws["x"].mean()) == pytest.approx(711, abs=0.1)


@pytest.mark.parametrize(("root", "compilations"), [(pt.sqrt, 1), (pt.identity, 0), (pt.exp, 0)])
def test_pymc_is_asked_only_about_an_edge_that_is_not_declared(root, compilations):
    with pm.Model(), mock.patch("pymc.compile", wraps=pm.compile) as compile:
        x = pm.Normal("x", 0.2, 1)
        pm.Normal("y", pm.Normal("z", 0, root(x)), observed=Y)
        draws = lgs.sample(random_seed=1, progressbar=False).posterior
    assert draws.attrs["route"] == "independence" and compile.call_count == compilations
    assert bool((draws["x"] > 0).all()) == (root is not pt.exp)


def test_an_integer_at_which_every_evaluation_fails_is_not_dropped():
    with pm.Model(), pytest.raises(lgs.NotConjugateError, match="'p' cannot be evaluated"):
        x = 800.0 * pm.Bernoulli("k", 0.5) + pm.Normal("x")
        pm.Potential("p", pt.sin(x) * pt.cosh(x) / pt.cosh(x))
        pm.Normal("y", pm.Normal("z"), observed=Y)
        lgs.evidence()
