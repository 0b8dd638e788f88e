"""One model against itself: written in another way, or at a tenth of the size."""

from functools import partial

import numpy as np
import pytensor.tensor as pt

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import solved
from benchmarks.harness import Race, add
from benchmarks.series import walk


def spelling(product):
    plain, other = (models.regression(200_000, 30, True, f) for f in (np.matmul, product))
    return Race(lambda: solved(other, "beta"), {"`X @ beta`": lambda: solved(plain, "beta")})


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
