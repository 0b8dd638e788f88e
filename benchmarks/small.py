"""Calls so small that their overhead is all that counts."""

import subprocess
import sys
from functools import partial

import numpy as np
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
