"""One model against itself: written in another way, or at a tenth of the size.

A spelling's peer is the plain spelling, so a ratio above 0.33 keeps within three times its time.
"""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import solved
from benchmarks.harness import Race, add, close


def drawn(model, name):
    draws = lgs.sample(model=model, random_seed=1, progressbar=False).posterior[name].values
    return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))


def within_error(ours, theirs):
    return all((abs(a - b) < 0.15 * theirs[1]).all() for a, b in zip(ours, theirs))


def race(name, peer, build, variable, call=solved):
    """Register ``build(plain=False)`` against ``build(plain=True)``, which share `variable`."""

    def setup():
        ours, theirs = (partial(call, build(plain), variable) for plain in (False, True))
        return Race(ours, {peer: theirs}, close if call is solved else within_error)

    add("spellings", name, setup)


def walk(spelling, plain, steps=1_000_000):
    if plain or spelling != "start":
        return models.local_level(steps, True, "distribution" if plain else spelling)
    with pm.Model() as model:
        start = pm.Normal("start", sigma=np.sqrt(10**2 - 0.1**2))
        level = pm.Deterministic("level", start + 0.1 * pm.Normal("moves", shape=steps).cumsum())
        pm.Normal("y", level, observed=models.walk_data(steps))
    return model


def regression(product, plain):
    return models.regression(200_000, 30, True, np.matmul if plain else product)


def by_columns(X, slopes):
    return sum(slopes[k] * x for k, x in enumerate(X.T))


def scalar_slopes(plain):
    if plain:
        return regression(np.matmul, plain)
    X, y = models.regression_data(200_000, 30)
    with pm.Model() as model:
        slopes = [pm.Normal(f"beta{k}", sigma=2) for k in range(30)]
        pm.Normal("y", pm.Normal("intercept", sigma=5) + by_columns(X, slopes), 0.7, observed=y)
    return model


def responses(plain, count=12):
    X, _ = models.regression_data(20_000, 20)
    Y = np.random.default_rng(models.SEED).normal(X @ np.ones((20, count)))
    with pm.Model() as model:
        B = pm.Normal("B", shape=(20, count))
        for k in range(count) if plain else [slice(None)]:
            pm.Normal(f"y{k}", X @ B[:, k], observed=Y[:, k])
    return model


def groups(plain, count=200):
    rng = np.random.default_rng(models.SEED)
    group = rng.integers(count, size=50_000)
    with pm.Model() as model:
        u = pm.Normal("u", shape=count)
        y = rng.normal(rng.normal(size=count)[group])
        pm.Normal("y", u[group] if plain else np.eye(count)[group] @ u, observed=y)
    return model


def independent_noise(plain):
    X, y = models.regression_data(1000, 10)
    with pm.Model() as model:
        mean, sigma = X @ pm.Normal("beta", shape=10), pm.HalfNormal("sigma")
        if plain:
            pm.Normal("y", mean, sigma, observed=y)
        else:
            pm.MvNormal("y", mean, sigma**2 * np.eye(len(y)), observed=y)
    return model


def related_effects(plain, count=200):
    rng, kinship = np.random.default_rng(models.SEED), linalg.toeplitz(0.5 ** np.arange(count))
    root, group = np.linalg.cholesky(kinship), rng.integers(count, size=2000)
    with pm.Model() as model:
        sd = pm.HalfNormal("sd")
        if plain:
            u = pm.Deterministic("u", sd * (root @ pm.Normal("z", shape=count)))
        else:
            u = pm.MvNormal("u", np.zeros(count), sd**2 * kinship)
        pm.Normal("y", u[group], observed=rng.normal((root @ rng.normal(size=count))[group]))
    return model


for name, spelling in {
    "local level as a cumsum": "cumsum",
    "local level as a start plus a cumsum": "start",
    "local level as a scan": "scan",
}.items():
    race(name, "`GaussianRandomWalk`", partial(walk, spelling), "level")

for name, product in {
    "`einsum`": lambda X, b: pt.einsum("ij,j->i", X, b),
    "`(X * beta).sum(1)`": lambda X, b: (b * X).sum(axis=1),
    "a Python sum over columns": by_columns,
}.items():
    race(name, "`X @ beta`", partial(regression, product), "beta")

race("a variable for each column", "`X @ beta`", scalar_slopes, "intercept")
race("`X @ B`, 12 responses", "a likelihood for each", responses, "B")
race("a one-hot matrix", "`u[group]`", groups, "u")
race("draws: `MvNormal`, diagonal", "`Normal`", independent_noise, "beta", drawn)
race("draws: `MvNormal`, `sd**2 * K`", "`sd * (L @ z)`", related_effects, "u", drawn)

for name, sizes in {
    "regression": lambda n: models.regression(n, 20, known=True),
    "local level": lambda n: models.local_level(n, known=True),
    "nested factors": lambda n: models.crossed(n, (n // 10, n // 100), True, nested=True),
}.items():

    def growth(build=sizes):
        small, large = (
            partial(lambda m: lgs.posterior(m).joint().sd, build(n)) for n in (10**5, 10**6)
        )
        return Race(large, {"a tenth of the size": small}, agree=None)

    add("growth", f"{name}, 1e6 rows", growth)
