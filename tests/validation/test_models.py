"""`lgs.validate` on PyMC models and on builders, against real NUTS chains."""

import numpy as np
import pymc as pm
import pytest

import pymc_lgs as lgs
from tests.validation.synthetic import chains_of, tree

GROUP = np.arange(24) % 4
Y = np.random.default_rng(0).normal(GROUP, 1)


def grouped(noise=1.0, offset=0.0):
    with pm.Model(coords={"group": list("abcd")}) as model:
        effect = pm.ZeroSumNormal("effect", 2, dims="group")
        mean = pm.Deterministic("mean", pm.Normal("intercept", 0, 5) + effect, dims="group")
        pm.Normal("y", mean[GROUP] + offset, noise or pm.HalfCauchy("sigma", 1), observed=Y)
    return model


@pytest.fixture(scope="module")
def check():
    with grouped():
        return lgs.validate(random_seed=1, cores=1, quiet=True)


def test_an_exact_model_agrees_with_nuts(check):
    assert check.verdict == "agree"
    assert {"intercept", "effect[d]", "sum of effect"} <= set(check.table.index.unique("element"))
    assert check.resolution.mean < 0.2
    assert check.resolution.sd < 0.15


@pytest.mark.parametrize("change", [{"noise": 1.15}, {"offset": 0.04}])
def test_the_posterior_of_a_slightly_different_model_disagrees(check, change):
    wrong = lgs.posterior(grouped(**change))
    assert lgs.validate(grouped(), wrong, check.idata, random_seed=1).verdict == "disagree"


def test_draws_can_be_what_is_checked(check):
    draws = lgs.posterior(grouped()).sample(random_seed=2)
    assert lgs.validate(grouped(), draws, check.idata, random_seed=1).verdict == "agree"


def test_a_posterior_that_lacks_a_variable_is_inconclusive(check):
    with pm.Model():
        pm.Normal("intercept")
        other = lgs.posterior()
    result = lgs.validate(grouped(), other, check.idata)
    assert result.verdict == "inconclusive"
    assert "missing from the posterior under test: 'effect'" in result.cause


def test_a_builder_is_matched_to_its_variable_and_not_to_a_helper():
    regression = lgs.LinearRegression(np.eye(3), noise_sd=1, prior_cov=[1, 2, 0], prior_mean=1)
    y = [0.5, 2.0, 3.0]
    gaussian, model = regression.posterior(y), regression.to_pymc(y)
    assert "beta" not in [variable.name for variable in model.free_RVs]
    result = lgs.validate(model, gaussian, tree(beta=chains_of(gaussian, seed=0)), random_seed=0)
    assert result.verdict == "agree"


def test_a_model_without_a_gaussian_part_is_refused_before_sampling():
    with pm.Model(), pytest.raises(lgs.NotConjugateError, match="'rate'"):
        pm.Poisson("count", pm.Exponential("rate", 1), observed=3)
        lgs.validate()


def test_an_unknown_name_is_refused_before_sampling():
    with pytest.raises(ValueError, match="the model lacks: 'efect'"):
        lgs.validate(grouped(), var_names="efect")


@pytest.mark.slow
def test_unknown_scales_agree_and_a_wrong_model_does_not():
    model, names = grouped(noise=None), ["sigma", "mean"]
    check = lgs.validate(model, random_seed=1, var_names=names, cores=1, quiet=True)
    assert check.verdict == "agree"
    wrong = lgs.sample(model=grouped(None, offset=0.05), chains=4, random_seed=1, progressbar=False)
    assert lgs.validate(model, wrong, check.idata, 1, var_names=names).verdict == "disagree"


@pytest.mark.slow
def test_a_funnel_is_inconclusive_rather_than_blamed_on_the_posterior():
    with pm.Model():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, 12, observed=np.linspace(-5, 15, 8))
        check = lgs.validate(random_seed=1, draws=1000, cores=1, quiet=True)
    assert check.verdict == "inconclusive"
    assert "divergences" in check.cause
