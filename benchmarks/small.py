"""Calls so small that their overhead is all that counts."""

import subprocess
import sys
from functools import partial

import numpy as np
import pymc as pm
from scipy import linalg

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import moments, solved
from benchmarks.harness import Race, add


def small_builder():
    X, y = models.regression_data(10, 5)

    def ours():
        return moments(lgs.LinearGaussianSystem(prior_cov=4, weights=X, noise_cov=1).posterior(y))

    def by_hand():
        cov = linalg.inv(X.T @ X + np.eye(5) / 4)
        return cov @ X.T @ y, np.sqrt(np.diag(cov))

    return Race(ours, {"SciPy by hand, unchecked": by_hand})


def builder(call, rows, columns):
    """One call of a regression builder, beside the product that every solution needs."""
    X, y = models.regression_data(rows, columns)

    def ours():
        return call(lgs.LinearRegression(X, noise_sd=1, prior_sd=2), X, y)

    if rows > 1000:
        return Race(ours, {"one `X.T @ X`": lambda: X.T @ X}, agree=None)
    from sklearn.linear_model import Ridge

    return Race(
        ours,
        {"scikit-learn's `Ridge.fit`": lambda: Ridge(0.25, fit_intercept=False).fit(X, y)},
        agree=None,
    )


def to_pymc(rows):
    X, y = models.regression_data(rows, 50)

    def by_hand():
        with pm.Model(coords={"row": range(rows), "column": range(50)}):
            mean = pm.Data("X", X, dims=("row", "column")) @ pm.Normal("beta", 0, 2, dims="column")
            pm.Normal("y", mean, 1, observed=pm.Data("response", y, dims="row"), dims="row")

    regression = lgs.LinearRegression(X, noise_sd=1, prior_sd=2)
    return Race(lambda: regression.to_pymc(y), {"writing it by hand": by_hand}, agree=None)


def tiny_models(call):
    def built():
        return [models.regression(10 + k, 2, known=True) for k in range(100)]

    ready = built()
    return Race(lambda: [call(model) for model in ready], {"building them": built}, agree=None)


def importing():
    def python(code):
        return partial(subprocess.run, [sys.executable, "-c", code], check=True)

    return Race(python("import pymc, pymc_lgs"), {"`import pymc`": python("import pymc")}, None)


add("small", "builder posterior, 10 x 5", small_builder)
add("small", "`analyze`, 100 tiny models", partial(tiny_models, lambda model: lgs.analyze(model)))
add("small", "`posterior`, 100 tiny models", partial(tiny_models, partial(solved, name="beta")))
add("small", "`import pymc, pymc_lgs`", importing)

for rows, columns in (20, 3), (200_000, 50):
    for name, call in {
        "log_evidence": lambda system, X, y: system.log_evidence(y),
        "update": lambda system, X, y: system.update(y),
        "predict": lambda system, X, y: moments(system.predict(y, X[:100])),
    }.items():
        add("builders", f"`{name}`, {rows:,} x {columns}", partial(builder, call, rows, columns))
    add("builders", f"`to_pymc`, {rows:,} x 50", partial(to_pymc, rows))
