"""The models that are timed, written as users write them. `known` fixes their scales."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import sparse

SEED = 11


def scale(name, truth, known=False):
    return truth if known else pm.HalfNormal(name)


def regression_data(rows, columns):
    rng = np.random.default_rng(SEED)
    X = rng.standard_normal((rows, columns))
    return X, rng.normal(X @ rng.standard_normal(columns) - 1, 0.7)


def regression(rows=10_000, columns=50, known=False, product=np.matmul, weighted=False):
    X, y = regression_data(rows, columns)
    spread = 1 + np.arange(rows) / rows if weighted else 1
    with pm.Model() as model:
        level, beta = pm.Normal("intercept", sigma=5), pm.Normal("beta", sigma=2, shape=columns)
        noise = scale("sigma", 0.7, known) * spread
        pm.Normal(
            "y", level + (X @ beta if product is np.matmul else product(X, beta)), noise, observed=y
        )
    return model


def marginal_regression(rows, columns):
    """`regression` with its coefficients integrated by hand."""
    X, y = regression_data(rows, columns)
    with pm.Model() as model:
        noise = pm.HalfNormal("sigma") ** 2 * np.eye(rows)
        pm.MvNormal("y", np.zeros(rows), 25 + 4 * X @ X.T + noise, observed=y)
    return model


def group_effects(name, count, truth, known=False, centred=False, mean=0.0):
    sd = scale(f"sd_{name}", truth, known)
    if centred:
        return pm.Normal(name, mean, sd, shape=count)
    return pm.Deterministic(name, mean + sd * pm.Normal(f"z_{name}", shape=count))


def schools(centred=False):
    """Rubin's (1981) eight schools."""
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", sigma=5), pm.HalfCauchy("tau", 5)
        theta = (
            pm.Normal("theta", mu, tau, shape=8) if centred else mu + tau * pm.Normal("z", shape=8)
        )
        errors = [15.0, 10, 16, 11, 9, 11, 10, 18]
        pm.Normal("y", theta, errors, observed=[28.0, 8, -3, 7, -1, 1, 18, 12])
    return model


def varying_slopes(rows=919, groups=85, centred=False, known=False, balance=1.0):
    rng = np.random.default_rng(SEED)
    shares = rng.gamma(balance, size=groups)
    group, x = rng.choice(groups, rows, p=shares / shares.sum()), rng.binomial(1, 0.2, rows)
    truth = rng.normal([1.5, -0.7], [0.35, 0.2], (groups, 2))[group]
    with pm.Model() as model:
        a, b = (
            group_effects(name, groups, sd, known, centred, pm.Normal(f"mu_{name}", sigma=5))
            for name, sd in (("a", 0.35), ("b", 0.2))
        )
        y = rng.normal(truth[:, 0] + truth[:, 1] * x, 0.72)
        pm.Normal("y", a[group] + b[group] * x, scale("sigma", 0.72, known), observed=y)
    return model


def correlated_slopes(subjects=18, days=10):
    rng = np.random.default_rng(SEED)
    design = np.stack([np.ones(days), np.arange(days)])
    y = rng.normal(rng.normal([2.5, 0.1], [0.25, 0.06], (subjects, 2)) @ design, 0.25)
    with pm.Model() as model:
        root = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(shape=2))[0]
        lines = pm.Normal("mu", sigma=5, shape=2) + pm.Normal("z", shape=(subjects, 2)) @ root.T
        pm.Normal(
            "y", pm.Deterministic("lines", lines) @ design, pm.HalfNormal("sigma"), observed=y
        )
    return model


def factors(codes, y, known=False):
    with pm.Model() as model:
        mean = pm.Normal("intercept", sigma=5)
        for k, code in enumerate(codes):
            mean += (scale(f"sd{k}", 0.4, known) * pm.Normal(f"z{k}", shape=int(code.max()) + 1))[
                code
            ]
        pm.Normal("y", mean, scale("sigma", 1.0, known), observed=y)
    return model


def crossed(rows=20_000, levels=(1000, 300), known=False, nested=False):
    rng = np.random.default_rng(SEED)
    codes = [rng.integers(count, size=rows) for count in levels]
    codes = [codes[0] % count for count in levels] if nested else codes
    mean = 3 + sum(rng.normal(0, 0.4, count)[code] for count, code in zip(levels, codes))
    return factors(codes, rng.normal(mean), known)


def walk_data(steps):
    rng = np.random.default_rng(SEED)
    return rng.normal(rng.normal(0, 0.1, steps).cumsum())


def local_level(steps=2000, known=False, spelling="distribution"):
    with pm.Model() as model:
        sd = scale("sd_step", 0.1, known)
        if spelling == "distribution":
            level = pm.GaussianRandomWalk(
                "level", 0, sd, init_dist=pm.Normal.dist(0, 10), shape=steps
            )
        else:
            moves = pt.full(steps, sd, dtype="float64")[0].set(10) * pm.Normal("moves", shape=steps)
            if spelling == "scan":
                level = pytensor.scan(pt.add, moves, pt.zeros(()), return_updates=False)
            level = pm.Deterministic("level", level if spelling == "scan" else moves.cumsum())
        pm.Normal("y", level, scale("sigma", 1.0, known), observed=walk_data(steps))
    return model


def curve_data(points):
    rng = np.random.default_rng(SEED)
    x = np.sort(10 * rng.random(points))
    return x[:, None], rng.normal(np.cos(x) + np.cos(2.7 * x) / 2, 0.3)


def gaussian_process(points=200, known=False, marginal=False):
    x, y = curve_data(points)
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(1, 1.0 if known else pm.Gamma("length", 4, 3))
        kernel, noise = scale("amplitude", 1.0, known) ** 2 * kernel, scale("sigma", 0.3, known)
        if marginal:
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, y, noise)
        else:
            pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", x), noise, observed=y)
    return model


def image_data(side):
    rng = np.random.default_rng(SEED)
    wave = np.cos(np.arange(side) * 6 / side)
    return rng.normal(np.outer(wave, wave), 0.5), rng.random((side, side)) > 1 / 3


def field(side=500):
    image, seen = image_data(side)
    with pm.Model() as model:
        u = pm.Normal("u", sigma=10, shape=image.shape)
        pm.Potential("smooth", -12.5 * sum((pt.diff(u, axis=k) ** 2).sum() for k in (0, 1)))
        pm.Normal("y", u[seen], 0.5, observed=image[seen])
    return model


def unknown_field(side=100):
    """An intrinsic field with both scales unknown."""
    image, seen = image_data(side)
    with pm.Model() as model:
        u, sd = pm.Flat("u", shape=image.shape), pm.HalfNormal("sd_field")
        roughness = sum((pt.diff(u, axis=k) ** 2).sum() for k in (0, 1))
        pm.Potential("smooth", -0.5 * roughness / sd**2 - (side**2 - 1) * pt.log(sd))
        pm.Normal("y", u[seen], pm.HalfNormal("sigma"), observed=image[seen])
    return model


def areas(side=78):
    """A proper CAR on a lattice, with both of its parameters unknown."""
    line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    W, y = sparse.csr_matrix(sparse.kronsum(line, line)), image_data(side)[0].ravel()
    with pm.Model() as model:
        alpha, tau = pm.Uniform("alpha", 0, 1), pm.Gamma("tau", 2, 1)
        pm.Normal("y", pm.CAR("u", np.zeros(len(y)), W=W, alpha=alpha, tau=tau), 0.4, observed=y)
    return model


def many_groups(groups, each):
    rng, group = np.random.default_rng(SEED), np.arange(groups * each) % groups
    return factors([group], rng.normal(rng.normal(1, 0.5, groups)[group]))


def horseshoe(rows=100, columns=50):
    X, _ = regression_data(rows, columns)
    y = np.random.default_rng(SEED + 1).normal(X[:, :3] @ [2, -1, 1])
    with pm.Model() as model:
        shrink = pm.HalfCauchy("tau", 0.1) * pm.HalfCauchy("local", 1, shape=columns)
        beta = pm.Deterministic("beta", shrink * pm.Normal("z", shape=columns))
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma"), observed=y)
    return model


def scale_per_group(groups=10, each=20, pooled=True):
    rng = np.random.default_rng(SEED)
    group = np.arange(groups * each) % groups
    y = rng.normal(rng.normal(size=groups)[group], rng.uniform(0.5, 2, groups)[group])
    with pm.Model() as model:
        means = group_effects(
            "means", groups, 1.0, known=not pooled, mean=pm.Normal("mu", sigma=5) if pooled else 0
        )
        pm.Normal("y", means[group], pm.HalfNormal("sigma", 2, shape=groups)[group], observed=y)
    return model


def counts(rows=500, groups=30):
    """Almost nothing here can be integrated."""
    rng = np.random.default_rng(SEED)
    group = rng.integers(groups, size=rows)
    with pm.Model() as model:
        rate = pm.math.exp(group_effects("u", groups, 0.5, mean=pm.Normal("mu"))[group])
        pm.Poisson("y", rate, observed=rng.poisson(rng.lognormal(1, 0.5, groups)[group]))
    return model
