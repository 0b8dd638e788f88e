"""Models in which integrating gains little, costs much, or leaves many variables to sample."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from benchmarks.models import SEED, curve_data, regression_data


def generator():
    return np.random.default_rng(SEED + 2)


def relevance(rows=2000, columns=80):
    """A scale for each coefficient, with so many rows that NUTS has an easy time."""
    X, y = regression_data(rows, columns)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.InverseGamma("scale", 3, 3, shape=columns))
        pm.Normal("y", X @ beta + pm.Normal("intercept"), pm.HalfNormal("sigma"), observed=y)
    return model


def heteroscedastic(rows=5000, columns=10, noisy=5):
    X, y = regression_data(rows, columns)
    y = generator().normal(y, np.exp(0.3 * X[:, 0]))
    with pm.Model() as model:
        log_sd = pm.Normal("base") + X[:, :noisy] @ pm.Normal("gamma", shape=noisy)
        mean = pm.Normal("intercept") + X @ pm.Normal("beta", shape=columns)
        pm.Normal("y", mean, pt.exp(log_sd), observed=y)
    return model


def autoregressive_errors(rows=3000, columns=10):
    X, y = regression_data(rows, columns)
    with pm.Model() as model:
        errors = y - pm.Normal("intercept") - X @ pm.Normal("beta", shape=columns)
        rho, start = pm.Normal("rho", 0, 0.5, shape=2), pm.Normal.dist(0, 3)
        process = pm.AR.dist(rho, pm.HalfNormal("sigma"), init_dist=start, shape=rows)
        pm.Potential("y", pm.logp(process, errors))
    return model


def lasso(rows=1000, columns=15):
    X, y = regression_data(rows, columns)
    with pm.Model() as model:
        mean = pm.Normal("intercept") + X @ pm.Laplace("beta", 0, 1, shape=columns)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def many_correlations(effects=10, groups=60, each=25):
    rng = generator()
    group, X = np.arange(groups * each) % groups, rng.normal(size=(groups * each, effects))
    truth = rng.normal(size=(groups, effects)) + rng.normal(0, 0.6, (groups, 1))
    with pm.Model() as model:
        sds = pm.HalfNormal.dist(shape=effects)
        root = pm.LKJCholeskyCov("chol", n=effects, eta=2, sd_dist=sds, store_in_trace=False)[0]
        slopes = pm.Normal("mu", shape=effects) + pm.Normal("z", shape=(groups, effects)) @ root.T
        y = rng.normal((truth[group] * X).sum(axis=1))
        pm.Normal("y", (slopes[group] * X).sum(axis=1), pm.HalfNormal("sigma"), observed=y)
    return model


def one_factor(rows=400, items=25):
    rng = generator()
    y = rng.normal(np.outer(rng.normal(size=rows), rng.uniform(0.5, 1.5, items)))
    with pm.Model() as model:
        mean = pm.Normal("score", shape=(rows, 1)) * pm.HalfNormal("loading", shape=items)
        pm.Normal("y", mean, pm.HalfNormal("sigma", shape=items), observed=y)
    return model


def decay(rows=3000):
    x = np.linspace(0, 5, rows)
    with pm.Model() as model:
        mean = pm.Normal("floor") + pm.Normal("height", 0, 3) * pt.exp(-pm.Gamma("rate", 2, 2) * x)
        y = generator().normal(0.5 + 2 * np.exp(-0.8 * x), 0.3)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def centred_logistic(groups=16, rows=4000):
    """Only the mean of the group effects can be integrated."""
    rng = generator()
    group = rng.integers(groups, size=rows)
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("sd"), shape=groups)
        y = rng.logistic(rng.normal(size=groups)[group]) > 0
        pm.Bernoulli("y", logit_p=u[group], observed=y)
    return model


def robust_groups(groups=100, each=20, columns=40):
    X, y = regression_data(groups * each, columns)
    group = np.arange(len(y)) % groups
    with pm.Model() as model:
        u = pm.StudentT("u", nu=4, sigma=pm.HalfNormal("sd"), shape=groups)
        y = y + generator().standard_t(4, groups)[group]
        mean = pm.Normal("intercept") + u[group] + X @ pm.Normal("beta", shape=columns)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def volatile_level(steps=300):
    rng = generator()
    y = rng.normal(rng.normal(0, 0.3, steps).cumsum(), np.exp(np.sin(np.arange(steps) / 30)))
    with pm.Model() as model:
        level, log_sd = (
            pm.GaussianRandomWalk(name, 0, sd, init_dist=pm.Normal.dist(), shape=steps)
            for name, sd in (("level", pm.HalfNormal("sd")), ("log_sd", 0.1))
        )
        pm.Normal("y", level, pt.exp(log_sd), observed=y)
    return model


def basis_gp(points=1000):
    x, y = curve_data(points)
    with pm.Model() as model:
        kernel = pm.HalfNormal("amplitude") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 3))
        f = pm.gp.HSGP(m=[100], c=1.5, cov_func=kernel).prior("f", x)
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=y)
    return model


def spike_and_slab(rows=200, columns=60):
    X, _ = regression_data(rows, columns)
    y = generator().normal(X[:, :3] @ [2, -1, 0.25])
    with pm.Model() as model:
        beta = pm.Bernoulli("on", 0.2, shape=columns) * pm.Normal("slab", shape=columns)
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma"), observed=y)
    return model


def meta_analysis(studies=10_000):
    rng = generator()
    errors = rng.uniform(0.1, 0.3, studies)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("tau"), shape=studies)
        pm.Normal("y", effect, errors, observed=rng.normal(rng.normal(size=studies), errors))
    return model


def mixture_beside_a_line(rows=500):
    rng = generator()
    x, clustered = rng.normal(size=rows), rng.normal(rng.choice([-3, 0, 3], rows))
    with pm.Model() as model:
        centres = pm.Normal("centres", [-3, 0, 3], 0.5)
        weights, sds = pm.Dirichlet("w", np.ones(3)), pm.HalfNormal("sds", shape=3)
        pm.NormalMixture("clustered", weights, centres, sds, observed=clustered)
        pm.Normal("y", pm.Normal("slope") * x, pm.HalfNormal("sigma"), observed=rng.normal(x))
    return model
