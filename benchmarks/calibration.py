"""Measure the false alarms and the power of `lgs.validate` on real NUTS chains.

Each model is compiled once and sampled with many seeds, under the default settings of
`lgs.validate`. The true posterior is checked against every trace. So are three wrong ones, each
spoilt in one element chosen at random.

    python benchmarks/calibration.py regression --runs 200 --first-seed 0
"""

import argparse
from collections import Counter

import numpy as np
import nutpie
import pymc as pm
import xarray as xr

import pymc_lgs as lgs
from pymc_lgs.validation.validate import CHAINS, DRAWS, TARGET_ACCEPT, better_settings

SPOILT = ("mean off by 0.2 sd", "sd off by 15%", "dropped correlation")
WEAKEST_DROPPED = 0.3


def regression(rng):
    X = rng.normal(size=(100, 6)) + rng.normal(size=(100, 1))
    X[:, 1] += X[:, 0]
    y = X @ rng.normal(size=6) + rng.normal(size=100)
    pm.Normal("y", pm.Normal("intercept", 0, 5) + X @ pm.Normal("beta", shape=6), 1, observed=y)


def walk(rng, steps=100):
    y = np.cumsum(0.3 * rng.normal(size=steps)) + rng.normal(size=steps)
    level = pm.GaussianRandomWalk("level", sigma=0.3, init_dist=pm.Normal.dist(0, 10), shape=steps)
    pm.Normal("y", level, 1, observed=y)


def long_walk(rng):
    walk(rng, steps=2000)


def zero_sum(rng):
    row, column = rng.integers(20, size=200), rng.integers(3, size=200)
    rows, columns = pm.ZeroSumNormal("rows", shape=20), pm.ZeroSumNormal("columns", shape=3)
    mean = pm.Normal("intercept", 0, 5) + rows[row] + columns[column]
    pm.Normal("y", mean, 1, observed=rng.normal(size=200))


def unknown_scales(rng):
    group = rng.integers(8, size=80)
    y = rng.normal(size=8)[group] + rng.normal(size=80)
    offsets = pm.HalfCauchy("tau", 1) * pm.Normal("z", shape=8)
    pm.Normal("y", pm.Normal("mu", 0, 2) + offsets[group], pm.HalfNormal("sigma"), observed=y)


MODELS = {
    build.__name__: build for build in (regression, walk, long_walk, zero_sum, unknown_scales)
}


class SpoiltGaussian(lgs.Gaussian):
    """A flat Gaussian with one element moved, stretched, or cut loose from the others."""

    def __init__(self, true, element, shift=0.0, stretch=1.0, loose=False):
        chosen = np.arange(true.mean.size) == element
        super().__init__(true.mean.values + shift * true.sd.values * chosen)
        self.true, self.element, self.loose = true, element, loose
        self.scale = np.where(chosen, stretch, 1.0)

    def _variances(self):
        return (self.scale * self.true.sd.values) ** 2

    def _covariance(self):
        raise NotImplementedError("Validation must not need a dense covariance.")

    def _deviations(self, count, rng):
        deviations = self.scale * (self.true.sample(count, rng) - self.true.mean.values)
        if self.loose:
            rng.shuffle(deviations[:, self.element])
        return deviations


def spoilt_draws(draws, element, shift=0.0, stretch=1.0, loose=False):
    draws = draws.copy()
    own = draws[..., element]
    own[:] = own.mean() + shift * own.std() + stretch * (own - own.mean())
    if loose:
        own[:] = np.roll(own, 1, axis=0)
    return as_tree(draws)


def flatten(tree, names):
    arrays = [tree["posterior"][name].values for name in names]
    return np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2)


def as_tree(draws):
    posterior = xr.Dataset({"z": (("chain", "draw", "element"), draws)})
    return xr.DataTree.from_dict({"posterior": posterior})


def three_faults(draws, rng):
    """Return an element and a fault for each entry of SPOILT."""
    correlations = np.corrcoef(draws[0].T) - np.eye(draws.shape[2])
    correlated = np.flatnonzero(np.abs(correlations).max(axis=1) >= WEAKEST_DROPPED)
    first, second = rng.integers(draws.shape[2], size=2)
    return [
        (first, {"shift": rng.choice([-0.2, 0.2])}),
        (second, {"stretch": rng.choice([0.85, 1.15])}),
        (rng.choice(correlated), {"loose": True}),
    ]


def one_run(model, compiled, seed, with_power):
    """Return the outcomes of one seed, as (case, verdict) pairs."""
    rng = np.random.default_rng(seed)
    names = [variable.name for variable in model.free_RVs]
    exact = lgs.analyze(model).kind == "exact"
    if exact:
        true = lgs.posterior(model)
    else:
        true = lgs.sample(
            2 * DRAWS, chains=CHAINS, model=model, random_seed=seed, progressbar=False
        )

    def check(**changes):
        settings = {"draws": DRAWS, "chains": CHAINS, "target_accept": TARGET_ACCEPT} | changes
        nuts_seed = int(rng.integers(2**31))
        idata = nutpie.sample(compiled, seed=nuts_seed, cores=1, progress_bar=False, **settings)
        return lgs.validate(model, true, idata, rng)

    result, outcomes = check(), []
    if better := better_settings(result):
        result = check(**better)
        outcomes.append(("NUTS", "run twice"))
    outcomes.append(("true posterior", result.verdict))
    if with_power:
        sampled = flatten(result.idata, names)
        flat = as_tree(sampled)
        flat["sample_stats"] = result.idata["sample_stats"].to_dataset()
        for case, (element, fault) in zip(SPOILT, three_faults(sampled, rng)):
            if exact:
                wrong = SpoiltGaussian(true.joint(*names), element, **fault)
            else:
                wrong = spoilt_draws(flatten(true, names), element, **fault)
            outcomes.append((case, lgs.validate(None, wrong, flat, rng).verdict))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--power-every", type=int, default=1, help="spoil every nth run")
    arguments = parser.parse_args()

    with pm.Model() as model:
        MODELS[arguments.model](np.random.default_rng(0))
    compiled = nutpie.compile_pymc_model(model)
    counts = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        counts.update(one_run(model, compiled, seed, seed % arguments.power_every == 0))
    for case in ("true posterior", *SPOILT, "NUTS"):
        print(f"{case:22}", {verdict: n for (name, verdict), n in counts.items() if name == case})


if __name__ == "__main__":
    main()
