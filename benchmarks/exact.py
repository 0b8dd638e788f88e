"""Means, all sds and the normaliser, against the specialist tool for each structure."""

from functools import partial

import numpy as np
import pymc as pm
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


def wide(rows=100, columns=5000, floor=True):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    X, y = models.regression_data(rows, columns)
    model = models.regression(rows, columns, known=True)
    ours = partial(solved, model, "beta")

    def by_hand():
        # One library throughout, since the threads of NumPy's BLAS and SciPy's slow each other.
        inverse = np.linalg.inv(np.linalg.cholesky(25 + 4 * (X @ X.T) + 0.49 * np.eye(rows)))
        gain = 4 * inverse @ X
        return inverse @ y @ gain, np.sqrt(4 - np.einsum("ij,ij->j", gain, gain))

    if floor:
        return Race(ours, {"Woodbury by hand, unchecked": by_hand})
    # `BayesianRidge` forms the whole covariance, and takes forty times as long as this.
    gp = GaussianProcessRegressor(kernels.DotProduct(1e-9), alpha=0.49, optimizer=None)
    scaled = np.column_stack([2 * X, np.full(rows, 5.0)])
    coefficients = 2 * np.eye(columns, columns + 1)
    return Race(
        ours, {"scikit-learn": lambda: gp.fit(scaled, y).predict(coefficients, return_std=True)}
    )


def wide_with_flat_intercept(rows=100, columns=5000):
    X, y = models.regression_data(rows, columns)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + X @ pm.Normal("beta", shape=columns), observed=y)
    return Race(partial(solved, model, "beta"), {"one QR": lambda: np.linalg.qr(X.T)}, agree=None)


def level_and_covariates(steps=200_000, columns=10):
    X, y = models.regression_data(steps, columns)
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", sigma=0.1, init_dist=pm.Normal.dist(), shape=steps)
        pm.Normal("y", level + X @ pm.Normal("beta", shape=columns), observed=y)
    return Race(partial(solved, model, "level"), {"one QR": lambda: np.linalg.qr(X)}, agree=None)


def kernel(builder, points=4000):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    x, y = models.curve_data(points)
    model = models.gaussian_process(points, known=True)

    def ours():
        if builder:
            gp = lgs.GaussianProcessRegression(x, pm.gp.cov.Matern52(1, 1.0), noise_sd=0.3)
            return moments(gp.posterior(y))
        return moments(lgs.posterior(model)["f"])

    def theirs():
        gp = GaussianProcessRegressor(kernels.Matern(1.0, nu=2.5), alpha=0.09, optimizer=None)
        return gp.fit(x, y).predict(x, return_std=True)

    # The model holds PyMC's jitter of 1e-6, which shows in the fifth digit.
    return Race(ours, {"scikit-learn": theirs}, partial(close, tolerance=1e-6 if builder else 1e-4))


def rotated_kernel(points=4000):
    """The sds of `f` and of the white noise behind it take four steps of ``points³ / 3`` flops."""
    model = models.gaussian_process(points, known=True)
    matrix = np.asfortranarray(np.eye(points) + 1 / points)

    def floor():
        return [linalg.lapack.dpotrf(matrix, clean=False)[1] for _ in range(4)]

    return Race(lambda: solved(model, "f"), {"four Cholesky factorisations": floor}, agree=None)


def field(side):
    (image, seen), model = models.image_data(side), models.field(side)
    steps = sparse.eye_array(side - 1, side, k=1) - sparse.eye_array(side - 1, side)
    precision = 25 * sparse.kronsum(*[steps.T @ steps] * 2, format="csc")
    precision += sparse.diags_array(0.01 + 4 * seen.ravel(), format="csc")

    def theirs():
        # These settings take a quarter off the time of `spsolve` in its best order.
        factor = sparse.linalg.splu(
            precision, "MMD_AT_PLUS_A", 0.0, panel_size=4, options={"SymmetricMode": True}
        )
        return [factor.solve(4 * (image * seen).ravel())]

    return Race(lambda: solved(model, "u"), {"SuperLU, mean only": theirs})


def large_deterministic(rows=500_000):
    X, y = models.regression_data(rows, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("mean", X @ pm.Flat("beta", shape=30)), observed=y)

    def by_hand():
        root = linalg.cholesky(X.T @ X)
        basis = X @ linalg.inv(root)
        return basis @ (basis.T @ y), np.sqrt(np.einsum("ij,ij->i", basis, basis))

    return Race(lambda: solved(model, "mean"), {"NumPy by hand, unchecked": by_hand})


for name, setup in {
    "regression, 2e6 x 100": partial(tall, False, "lstsq"),
    "regression, 2e6 x 100, floor": partial(tall, False, "X.T @ X"),
    "regression, 2e6 x 100, builder": partial(tall, True, "X.T @ X"),
    "regression, 100 x 5,000": partial(wide, floor=False),
    "regression, 100 x 5,000, floor": wide,
    "regression, 300 x 20,000, floor": partial(wide, 300, 20_000),
    "regression, 100 x 5,000, flat intercept, floor": wide_with_flat_intercept,
    "local level and 10 covariates, floor": level_and_covariates,
    "GP, 4,000 points": partial(kernel, False),
    "GP, 4,000 points, builder": partial(kernel, True),
    "GP, 4,000 points, with rotated latents, floor": rotated_kernel,
    "field, 500²": partial(field, 500),
    "field, 1000²": partial(field, 1000),
    "a Deterministic of 500,000 rows, floor": large_deterministic,
}.items():
    add("exact", name, setup)
