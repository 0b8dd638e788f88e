"""Problems whose scales range over many orders of magnitude are right to eight digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors import choose
from pymc_lgs.precision import sparse as sparse_precision
from pymc_lgs.problem.fixed import Block
from tests.factors.models import eye
from tests.factors.oracle import Oracle, affine, differences, normal, parts, pick, problem


def scale(rng, low, high, size=None):
    return 10 ** rng.uniform(low, high, size)


def noise(rng, low, high, rows):
    return scale(rng, low, high, rows if rng.random() < 0.5 else None)


def regression(rng, level):
    size = rng.integers(2, 8)
    rows = rng.choice([size + 2, 50, 3000], p=[0.45, 0.45, 0.1])
    X = rng.normal(size=(rows, size)) * scale(rng, -3, 3, size)
    X += rng.integers(2, size=size) * scale(rng, 0, 9, size)
    X[:, 0], sd = 1, noise(rng, -6, 2, rows)
    beta = rng.normal(size=size) * rng.integers(2, size=size)
    y = level + X @ beta + sd * rng.normal(size=rows) * rng.choice([1, 1e3])
    return problem(normal(eye(size), sd=scale(rng, 0, 9)), normal(X, y, sd))


def walk(rng, level):
    steps = differences(20, rng.integers(1, 3)) * rng.uniform(0.5, 2)
    seen = normal(eye(20), level + rng.normal(size=20), noise(rng, -3, 3, 20))
    return problem(normal(steps, sd=scale(rng, -8, 1)), seen)


def wide(rng, level):
    rows, size = rng.integers(1, 6), 25
    X = rng.normal(size=(rows, size)) * scale(rng, -1, 1, size)
    X += rng.choice([0, scale(rng, 0, 4)])
    if rng.random() < 0.3:
        X[-1] = X[0] + scale(rng, -8, 0) * rng.normal(size=size)
    prior_sd = np.full(size, scale(rng, -1, 3))
    prior_sd[0] *= rng.choice([1, scale(rng, 0, 8)])
    blocks = [normal(eye(size), rng.choice([0, level]), prior_sd)]
    if rng.random() < 0.4:
        blocks.append(normal(differences(size), sd=scale(rng, -3, 1)))
    return problem(*blocks, normal(X, level + rng.normal(size=rows), noise(rng, -7, 1, rows)))


def groups(rng, level):
    rows, size, spread = rng.choice([60, 2000], p=[0.9, 0.1]), 15, rng.uniform(0.1, 1)
    ones, sd = np.ones((rows, 1)), scale(rng, -5, 1)
    pieces = [(pick(rng.integers(1, size, rows), size, spread), None), (ones, 0)]
    if rng.random() < 0.5:
        mean = np.r_[0, np.full(size - 1, spread / (size - 1))]
        pieces.append((-ones, sparse.csr_array(mean[None])))
    seen = normal(parts(size, *pieces), level + sd * rng.normal(size=rows), sd)
    return problem(normal(eye(size), sd=scale(rng, -1, 5)), seen)


def partner(rng, level):
    penalty = differences(15).T @ differences(15)
    penalty = penalty.toarray() if rng.random() < 0.5 else penalty
    smooth = Block(affine(eye(15), -rng.choice([0, level])), scale(rng, -2, 12), affine(penalty))
    seen = normal(eye(15), level + rng.normal(size=15), scale(rng, -2, 2))
    return problem(smooth, seen, linear=rng.normal(size=15))


def intrinsic(rng, level):
    design = parts(25, (eye(24), 0), (np.ones((24, 1)), 24))
    return problem(
        normal(parts(25, (differences(24), 0)), sd=scale(rng, -4, 1)),
        normal(parts(25, (sparse.csr_array(np.ones((1, 24))), 0)), sd=scale(rng, -6, 3)),
        normal(design, level + rng.normal(size=24), scale(rng, -4, 2)),
    )


@pytest.mark.parametrize("seeds", [10, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [regression, walk, wide, groups, partner, intrinsic])
def test_right_or_refused(kind, seeds, monkeypatch):
    # Send these small problems down the paths that large ones take.
    monkeypatch.setattr(sparse_precision, "_LONG_ROW", 6)
    refused = 0
    for seed in range(seeds):
        monkeypatch.setattr(choose, "_ALWAYS_DENSE", 0 if seed % 3 else 250)
        rng = np.random.default_rng(seed)
        stated = kind(rng, rng.choice([0, scale(rng, 0, 9)]))
        try:
            solution = choose.solve(stated)
        except UnidentifiedError:
            refused += 1
            continue
        oracle, rows = Oracle(stated), stated.blocks[-1].residual.matrix.rows(slice(20))
        oracle.check(solution, 1e-8)
        assert_allclose(solution.variances(rows) ** 0.5, oracle.variances(rows) ** 0.5, rtol=1e-8)
    assert refused <= 1 + seeds / 10
