"""Each of PyMC's other distributions, beside a Gaussian block, keeps PyMC's own density."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest

import pymc_lgs as lgs
from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from tests.analysis.distributions import OTHERS, REALS, WIDE, spline
from tests.oracle import PYTHON


@pytest.mark.parametrize("observed", [True, False], ids=["observed", "free"])
@pytest.mark.parametrize("name", OTHERS)
def test_the_density_is_pymcs(name, observed):
    parameters, data = OTHERS[name]
    role = {"observed": np.array(data)} if observed else {"shape": np.shape(data)}
    with WIDE(), pm.Model() as model:
        a = pm.HalfNormal("a")
        other = getattr(pm, name)("other", **parameters(a), **role)
        pm.Normal("y", pm.Normal("z"), a, observed=REALS)
    analysis, traced = examine(model, whole=True)
    assert list(analysis.gaussian) == ["z"]
    conditional = SplitModel(traced, ["z"])
    theta = conditional.start + 0.1 * ~conditional.discrete
    values = [model.rvs_to_values[v.rv] for v in conditional.hyperparameters]
    with WIDE():
        density = pytensor.function(values, model.logp([a, other]), mode=PYTHON)
        expected = density(*(batch[0] for batch in conditional.unpack(theta[None])))
    assert np.isfinite(expected)
    assert conditional.evaluate(theta[None])[0][0] == pytest.approx(expected, rel=1e-9)


def test_a_prior_from_an_earlier_fit_is_sampled():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("z"), pm.Interpolated("s", **spline()), observed=REALS)
    draws = lgs.sample(model=model, random_seed=1).posterior
    s = np.arange(0.005, 3, 0.01)
    weights = (1 + s) * s**-2 * np.exp(-3 * np.var(REALS) / 2 / s**2)
    assert draws.s.mean() == pytest.approx(np.average(s, weights=weights), abs=0.05)


def test_a_dirichlet_with_named_dimensions():
    with pm.Model(coords={"k": range(3)}):
        shares = pmd.Dirichlet("w", pmd.as_xtensor(np.ones(3), dims=("k",)), core_dims="k")
        pmd.Normal("y", pmd.Normal("z"), shares, observed=pmd.as_xtensor(REALS, dims=("k",)))
        assert list(lgs.analyze().gaussian) == ["z"]
