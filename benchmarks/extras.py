"""The same integrals by pymc-extras, which pins an older PyMC and so needs its own environment."""

from importlib.util import find_spec

import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.harness import Race, add
from benchmarks.sampling import SETTINGS, nuts, same_means, worst_ess


def conjugate_pair():
    from pymc_extras import marginal

    model = models.schools(centred=True)

    def theirs():
        reduced = marginal.marginalize(model, ["theta"])
        return marginal.recover(nuts(reduced, "nutpie"), model=reduced, random_seed=1)

    peer = {"`marginalize`, nutpie, `recover`": theirs}
    return Race(lambda: lgs.sample(model=model, **SETTINGS), peer, same_means, worst_ess)


def recovery():
    from pymc_extras import marginal

    model = models.schools(centred=True)
    reduced = marginal.marginalize(model, ["theta"])
    trace = lgs.sample(model=model, var_names=["mu", "tau"], **SETTINGS)
    peer = {"`recover`": lambda: marginal.recover(trace.copy(), model=reduced, random_seed=1)}
    return Race(lambda: lgs.recover(trace, model, random_seed=1), peer, same_means)


def laplace():
    """Laplace's approximation is exact for this model."""
    from pymc_extras import fit_laplace

    model = models.regression(known=True)

    def theirs():
        return fit_laplace("trust-ncg", model=model, draws=4000, random_seed=1, progressbar=False)

    peer = {"`fit_laplace`": theirs}
    return Race(lambda: lgs.sample(model=model, **SETTINGS), peer, same_means, worst_ess)


def state_space(steps=200):
    """The peer is spared drawing the states."""
    from pymc_extras.statespace import structural

    parts = structural.LevelTrend(order=1, name="level") + structural.MeasurementError("noise")
    system, model = parts.build(verbose=False), models.local_level(steps)
    with pm.Model(coords=system.coords) as filtered:
        pm.Deterministic("initial_level", pt.zeros(1))
        pm.Deterministic("P0", 100 * pt.eye(1))
        pm.Deterministic("sigma_level", pm.HalfNormal("sd_step")[None])
        pm.Deterministic("sigma_noise", pm.HalfNormal("sigma"))
        dates = pd.date_range("2000", periods=steps)
        system.build_statespace_graph(pd.DataFrame({"data": models.walk_data(steps)}, dates))

    def theirs():
        return nuts(filtered, "nutpie", var_names=["sd_step", "sigma"])

    peer = {"`statespace`, nutpie": theirs}
    return Race(lambda: lgs.sample(model=model, **SETTINGS), peer, same_means, worst_ess)


if find_spec("pymc_extras"):
    add("extras", "eight schools, centred", conjugate_pair)
    add("extras", "`recover`, eight schools", recovery)
    add("extras", "regression, 10,000 x 50, known noise", laplace)
    add("extras", "local level, 200 steps", state_space)
