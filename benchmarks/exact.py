"""Means, all sds and the normaliser, against the specialist tool for each structure."""

import subprocess
import sys
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg, sparse

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.harness import Race, add, close


def moments(gaussian):
    return np.ravel(gaussian.mean), np.ravel(gaussian.sd)


def solved(model, name):
    post = lgs.posterior(model)
    return {each: moments(post[each]) for each in post}[name]


def tall(builder, peer, rows=2_000_000, columns=100):
    X, y = models.regression_data(rows, columns)
    with pm.Model() as model:
        pm.Normal(
            "y", X @ pm.Flat("beta", shape=columns) + pm.Normal("a", 0, 1e-9), 0.7, observed=y
        )

    def ours():
        if builder:
            return moments(lgs.LinearRegression(X, noise_sd=0.7).posterior(y))
        return solved(model, "beta")

    if peer == "X.T @ X":
        return Race(ours, {"one `X.T @ X`": lambda: X.T @ X}, agree=None)
    return Race(ours, {"`lstsq`, mean only": lambda: np.linalg.lstsq(X, y)[:1]})


def wide(rows=100, columns=5000):
    X, y = models.regression_data(rows, columns)
    model = models.regression(rows, columns, known=True)

    def by_hand():
        root = linalg.cholesky(25 + 4 * X @ X.T + 0.49 * np.eye(rows), lower=True)
        gain, white = (linalg.solve_triangular(root, a, lower=True) for a in (4 * X, y))
        return gain.T @ white, np.sqrt(4 - (gain**2).sum(axis=0))

    return Race(lambda: solved(model, "beta"), {"Woodbury by hand": by_hand})


def statsmodels_smoother(y, transition, observation, variances, initial, default=False):
    from statsmodels.tsa.statespace import kalman_smoother as kalman

    size = len(transition)
    smoother = kalman.KalmanSmoother(1, size, size)
    smoother.bind(y[:, None].copy())
    smoother["transition"], smoother["design"] = transition, np.atleast_2d(observation)
    smoother["selection"], smoother["state_cov"] = np.eye(size), np.diag(variances)
    smoother["obs_cov"] = np.eye(1)
    smoother.initialize_known(np.zeros(size), initial * np.eye(size))

    def smooth():
        result = smoother.smooth(
            None if default else kalman.SMOOTHER_STATE | kalman.SMOOTHER_STATE_COV
        )
        return result.smoothed_state.T.ravel(), np.sqrt(
            np.diagonal(result.smoothed_state_cov)
        ).ravel()

    return {f"statsmodels, {'default' if default else 'states only'}": smooth}


LEVEL = np.eye(1), [1.0], [0.01], 100.0


def seasonal():
    season = np.vstack([-np.ones(11), np.eye(10, 11)])
    transition = linalg.block_diag([[1, 1], [0, 1]], season)
    return transition, np.eye(13)[[0, 2]].sum(axis=0), np.pad([1e-2, 1e-4, 1e-3], (0, 10)), 100.0


def walk(spelling="distribution", steps=1_000_000):
    model = models.local_level(steps, known=True, spelling=spelling)
    return Race(
        lambda: solved(model, "level"), statsmodels_smoother(models.walk_data(steps), *LEVEL)
    )


def state_space(steps, transition, observation, variances, initial, default=False):
    y = models.walk_data(steps)

    def ours():
        system = lgs.StateSpaceSystem(
            transition=transition,
            transition_cov=variances,
            observation=observation,
            observation_cov=1,
            initial_cov=initial,
        )
        return moments(system.smooth(y))

    return Race(ours, statsmodels_smoother(y, transition, observation, variances, initial, default))


def kernel(builder, points=4000):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, y = models.curve_data(points)
    model = models.gaussian_process(points, known=True)

    def ours():
        if builder:
            gp = lgs.GaussianProcessRegression(x, pm.gp.cov.Matern52(1, 1.0), noise_sd=0.3)
            return moments(gp.posterior(y))
        return solved(model, "f")

    def theirs():
        gp = GaussianProcessRegressor(kernels.Matern(1.0, nu=2.5), alpha=0.09, optimizer=None)
        return gp.fit(x, y).predict(x, return_std=True)

    # The model holds PyMC's jitter of 1e-6, which shows in the fifth digit.
    return Race(ours, {"scikit-learn": theirs}, partial(close, tolerance=1e-6 if builder else 1e-4))


def exponential_kernel(points=1_000_000):
    import celerite2

    y, decay = models.walk_data(points), np.exp(-1 / 50)

    def ours():
        system = lgs.StateSpaceSystem(
            transition=decay,
            transition_cov=1 - decay**2,
            observation=1,
            observation_cov=1,
            initial_cov=1,
        )
        return moments(system.smooth(y))

    def theirs():
        term = celerite2.terms.RealTerm(a=1, c=1 / 50)
        return [
            celerite2.GaussianProcess(term, np.arange(points, dtype=float), diag=1.0).predict(y)
        ]

    return Race(ours, {"celerite2, mean only": theirs})


def by_spsolve(precision, shift, part=slice(None)):
    matrix = sparse.csc_array(precision)
    return {
        "`spsolve`, mean only": lambda: [
            sparse.linalg.spsolve(matrix, shift, "MMD_AT_PLUS_A")[part]
        ]
    }


def field(side):
    (image, seen), model = models.image_data(side), models.field(side)
    steps = sparse.eye_array(side - 1, side, k=1) - sparse.eye_array(side - 1, side)
    precision = 25 * sparse.kronsum(*[steps.T @ steps] * 2) + sparse.diags_array(
        0.01 + 4 * seen.ravel()
    )
    return Race(lambda: solved(model, "u"), by_spsolve(precision, 4 * (image * seen).ravel()))


def spelling(product):
    plain, other = (models.regression(200_000, 30, True, f) for f in (np.matmul, product))
    return Race(lambda: solved(other, "beta"), {"`X @ beta`": lambda: solved(plain, "beta")})


def large_deterministic(rows=500_000):
    X, y = models.regression_data(rows, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("mean", X @ pm.Flat("beta", shape=30)), observed=y)

    def by_hand():
        root = linalg.cholesky(X.T @ X)
        basis = X @ linalg.inv(root)
        return basis @ (basis.T @ y), np.sqrt(np.einsum("ij,ij->i", basis, basis))

    return Race(lambda: solved(model, "mean"), {"NumPy by hand": by_hand})


def small_builder():
    X, y = models.regression_data(10, 5)

    def ours():
        return moments(lgs.LinearGaussianSystem(prior_cov=4, weights=X, noise_cov=1).posterior(y))

    def by_hand():
        cov = linalg.inv(X.T @ X + np.eye(5) / 4)
        return cov @ X.T @ y, np.sqrt(np.diag(cov))

    return Race(ours, {"SciPy by hand, unchecked": by_hand})


def tiny_models(call):
    def built():
        return [models.regression(10 + k, 2, known=True) for k in range(100)]

    ready = built()
    return Race(lambda: [call(model) for model in ready], {"building them": built}, agree=None)


def importing():
    def python(code):
        return partial(subprocess.run, [sys.executable, "-c", code], check=True)

    return Race(python("import pymc, pymc_lgs"), {"`import pymc`": python("import pymc")}, None)


for name, setup in {
    "regression, 2e6 x 100": partial(tall, False, "lstsq"),
    "regression, 2e6 x 100, floor": partial(tall, False, "X.T @ X"),
    "regression, 2e6 x 100, builder": partial(tall, True, "X.T @ X"),
    "regression, 100 x 5,000": wide,
    "local level, 1e6 steps": walk,
    "local level, 1e6 steps, builder": partial(state_space, 1_000_000, *LEVEL),
    "the same level, peer's default output": partial(state_space, 1_000_000, *LEVEL, True),
    "trend and 12 seasons, 1e5 steps, builder": partial(state_space, 100_000, *seasonal()),
    "the same trend, peer's default output": partial(state_space, 100_000, *seasonal(), True),
    "exponential kernel, 1e6 points, builder": exponential_kernel,
    "GP, 4,000 points": partial(kernel, False),
    "GP, 4,000 points, builder": partial(kernel, True),
    "field, 500²": partial(field, 500),
    "field, 1000²": partial(field, 1000),
    "a Deterministic of 500,000 rows": large_deterministic,
}.items():
    add("exact", name, setup)

for name, setup in {
    "local level as a cumsum": partial(walk, "cumsum"),
    "local level as a scan": partial(walk, "scan"),
    "`einsum`": partial(spelling, lambda X, b: pt.einsum("ij,j->i", X, b)),
    "`(X * beta).sum(1)`": partial(spelling, lambda X, b: (b * X).sum(axis=1)),
    "a Python sum over columns": partial(
        spelling, lambda X, b: sum(b[k] * x for k, x in enumerate(X.T))
    ),
}.items():
    add("spellings", name, setup)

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

add("small", "builder posterior, 10 x 5", small_builder)
add("small", "`analyze`, 100 tiny models", partial(tiny_models, lambda model: lgs.analyze(model)))
add("small", "`posterior`, 100 tiny models", partial(tiny_models, partial(solved, name="beta")))
add("small", "`import pymc, pymc_lgs`", importing)
