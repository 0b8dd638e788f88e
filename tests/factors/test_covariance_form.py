"""Wide data and kernels are solved through the rows' covariance, unless that would cancel."""

import pickle
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import pymc_lgs as lgs
from pymc_lgs.factors import choose
from pymc_lgs.problem.fixed import KernelRoot, LinearMap
from tests.factors import models
from tests.factors.oracle import Oracle, differences, normal, parts, pick, problem
from tests.factors.test_structures import check_everything

METHOD, POINTS = "Cholesky in covariance form", 300
EVERY = np.arange(POINTS)


def kernel_problem(sd=0.3, prior_sd=2.0, scale=-0.5, view=np.asarray, others=(), points=POINTS):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, points))
    kernel = np.exp(-((x[:, None] - x) ** 2)) + 1e-6 * np.eye(points)
    root = np.linalg.cholesky(kernel)
    design = parts(points, (view(root), pick(np.arange(points), points, scale)))
    y = np.sin(x[: design.shape[0]])
    stated = problem(normal(models.eye(points), 0.1, prior_sd), *others, normal(design, y, sd))
    return replace(stated, kernels=(KernelRoot(root, np.where(np.tri(points), kernel, np.nan)),))


KERNELS = {
    "plain": ({}, True),
    "noise by row": ({"sd": np.geomspace(0.05, 5, POINTS)}, True),
    "rows that say nothing": ({"sd": np.where(EVERY % 7, 0.3, 1e5)}, True),
    "rows of no weight": ({"sd": np.where(EVERY % 7, 0.3, np.inf)}, False),
    "unequal priors": ({"prior_sd": 1 + EVERY / POINTS}, False),
    "unequal scales": ({"scale": 1 + EVERY / POINTS}, False),
    "transposed root": ({"view": np.transpose}, False),
    "reversed rows": ({"view": np.flipud}, False),
    "some rows": ({"view": lambda root: root[:200]}, False),
    "coupled latents": ({"others": [normal(differences(POINTS))]}, False),
    "a sum": ({"others": [normal(sparse.csr_array(np.ones((1, POINTS))))]}, False),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_root(name):
    options, accepted = KERNELS[name]
    stated = kernel_problem(**options)
    solution, oracle = choose.solve(stated), Oracle(stated, exact=False)
    assert (solution.method == METHOD) == accepted
    for each in (solution, pickle.loads(pickle.dumps(solution))):
        check_everything(stated, oracle, each)
    root = solution.colour(np.eye(POINTS))
    assert_allclose(root @ root.T, oracle.cov, atol=1e-9)


def wide_problem(rng, size=260):
    rows = rng.integers(1, 30)
    X = rng.normal(size=(rows, size)) * 10 ** rng.uniform(-1, 1, size) + rng.choice([0, 3])
    X[:, 0] *= rng.choice([1, 100])
    X[-1] = X[0] + rng.choice([1e-6, 1]) * rng.normal(size=size)
    prior = normal(models.eye(size), rng.choice([0, 1e4]), 10 ** rng.uniform(-1, 0, size))
    return problem(prior, normal(X, rng.normal(size=rows), 10 ** rng.uniform(-1.5, 0)))


def test_eight_digits_on_both_sides_of_the_limit():
    rng, methods = np.random.default_rng(0), []
    problems = [wide_problem(rng) for _ in range(16)]
    for stated in [*problems, *(kernel_problem(sd, points=260) for sd in (2e-3, 4e-3, 8e-3))]:
        solution, exact = choose.solve(stated), choose.by_extended_cholesky(stated)
        methods.append(solution.method)
        every, seen = LinearMap.identity(stated.size), stated.blocks[-1].residual.matrix
        for rows in (every, seen, LinearMap.of(differences(stated.size))):
            assert_allclose(solution.variances(rows), exact.variances(rows), rtol=1e-8)
        scale = np.maximum(abs(exact.mean), exact.variances(every) ** 0.5)
        assert (abs(solution.mean - exact.mean) < 1e-8 * scale).all()
        assert_allclose(solution.log_normalizer, exact.log_normalizer, rtol=1e-8)
    assert 4 < methods.count(METHOD) < 15
    assert methods[-3] != methods[-1] == METHOD


def test_solving_leaves_the_kernel_for_the_next_solve():
    stated = kernel_problem()
    first, second = choose.solve(stated), choose.solve(stated)
    assert first.method == second.method == METHOD
    assert first.log_normalizer == second.log_normalizer


@pytest.mark.parametrize("reparameterize", [True, False])
@pytest.mark.parametrize("points", [600, 1100])
def test_latent_gp_model(points, reparameterize):
    x = np.random.default_rng(0).uniform(0, 10, points)
    with pm.Model():
        kernel, mean = 4 * pm.gp.cov.ExpQuad(1, 1.0), pm.gp.mean.Constant(1.0)
        f = pm.gp.Latent(mean_func=mean, cov_func=kernel).prior(
            "f", x[:, None], reparameterize=reparameterize
        )
        pm.Normal("y", f, 0.3, observed=np.sin(x))
        post = lgs.posterior()
    cov = 4 * np.exp(-((x[:, None] - x) ** 2) / 2) + 1e-6 * np.eye(points)
    gain = np.linalg.solve(cov + 0.09 * np.eye(points), cov).T
    assert post.method == METHOD
    assert_allclose(post["f"].mean, 1 + gain @ (np.sin(x) - 1), atol=1e-8)
    assert_allclose(post["f"].sd ** 2, 0.09 * gain.diagonal(), rtol=1e-8)
    assert_allclose(post["f"].cov, 0.09 * gain, atol=1e-10)


def test_wide_model_with_an_intercept():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 3000)), rng.normal(size=20)
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 5) + X @ pm.Normal("b", shape=3000), observed=y)
        post = lgs.posterior()
    gain = np.linalg.solve(25 + X @ X.T + np.eye(20), X)
    assert post.method == METHOD
    assert_allclose(post["b"].mean, y @ gain, atol=1e-12)
    assert_allclose(post["b"].sd ** 2, 1 - (X * gain).sum(axis=0), rtol=1e-10)
