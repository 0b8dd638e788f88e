"""Draws of another model of the same data are refused, and those of any sampler accepted."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_lgs as lgs

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(3, 1, 30), np.arange(30) % 6
Y = X + RNG.normal(size=6)[GROUP] + RNG.normal(size=30)

pytestmark = pytest.mark.filterwarnings("ignore:Pareto k")


def model(noise=lambda: pm.LogNormal("s", 0, 0.2), x=X, known=False):
    with pm.Model() as built:
        effects = pm.Normal("z", shape=6) * (1 if known else pm.HalfNormal("tau"))
        mean = pm.Flat("a") + pm.Normal("b") * x + effects[GROUP]
        pm.Normal("y", mean, 1 if known else noise(), observed=Y)
    return built


def sampled(built):
    return lgs.sample(model=built, random_seed=1, progressbar=False)


def bare(idata):
    """Return the draws without the log densities that their sampler recorded."""
    return xr.DataTree.from_dict({"posterior": idata["posterior"].to_dataset()})


CALLS = {
    "loo": lgs.loo,
    "predict": lambda built, idata: lgs.predict(built, idata=idata).predictions["y"].shape,
    "recover": lambda built, idata: lgs.recover(idata, built).posterior["z"].shape,
}


@pytest.mark.parametrize("strip", [lambda idata: idata, bare])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "other",
    [
        {"noise": lambda: pm.LogNormal("s", -2, 0.1)},
        {"noise": lambda: pm.LogNormal("s", 0.25, 0.2)},
        {"noise": lambda: pm.LogNormal("s", 0, 0.03)},
        {"x": X[::-1]},
    ],
)
def test_draws_of_another_model(other, call, strip):
    with pytest.raises(ValueError, match="another model"):
        CALLS[call](model(), strip(sampled(model(**other))))


@pytest.mark.parametrize("known", [False, True])
def test_draws_whose_latents_alone_mean_something_else(known):
    with pytest.raises(ValueError, match="draws of 'a'"):
        lgs.predict(model(known=known), idata=sampled(model(x=X - 0.5 * X.mean(), known=known)))


@pytest.mark.parametrize("call", CALLS)
def test_own_draws_however_they_are_kept(call, tmp_path):
    idata = sampled(model())
    idata.to_netcdf(tmp_path / "draws.nc")
    loaded = xr.load_datatree(tmp_path / "draws.nc")
    for kept in (loaded, bare(idata), idata.sel(draw=slice(5, None, 7), chain=[3, 1])):
        assert CALLS[call](model(), kept)


def test_a_covariance_matrix_among_the_hyperparameters():
    def slopes(eta):
        with pm.Model() as built:
            root, *_ = pm.LKJCholeskyCov("L", eta, 3, pm.HalfNormal.dist())
            effects = (pm.Normal("z", shape=(6, 3)) @ root.T)[GROUP]
            pm.Normal("y", (effects * np.vander(X - 3, 3)).sum(1), 1, observed=Y)
        return built

    idata = sampled(slopes(2))
    assert CALLS["predict"](slopes(2), idata) == CALLS["predict"](slopes(2), bare(idata))
    with pytest.raises(ValueError, match="another model"):
        CALLS["predict"](slopes(9), idata)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_draws_of_nuts(sampler):
    settings = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    idata = pm.sample(model=model(), nuts_sampler=sampler, **settings)
    for call in CALLS.values():
        assert call(model(), idata) and call(model(), bare(idata))
        with pytest.raises(ValueError, match="another model"):
            call(model(lambda: pm.LogNormal("s", 0.1, 0.2)), idata)
