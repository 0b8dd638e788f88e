"""Each structure goes to its solver, and every solver agrees with the oracle and the others."""

import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from threadpoolctl import threadpool_info

from pymc_lgs.factors import choose
from pymc_lgs.factors.accuracy import is_sum_of_squares
from pymc_lgs.factors.choose import solve
from pymc_lgs.precision.sparse import sparse_precision
from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.runtime.chunks import retain_freed_memory
from tests.factors import models
from tests.factors.oracle import Oracle, affine, differences, normal, parts, pick, problem

DENSE, BAND, SPARSE = "dense Cholesky", "banded Cholesky", "supernodal Cholesky"
BORDER, UPDATE = " with a dense border", " with a low-rank update"


def flattened(stated):
    blocks = [
        block._replace(residual=affine(block.residual.matrix.tocsr(), block.residual.offset))
        for block in stated.blocks
    ]
    return problem(*blocks)


CASES = {
    "tiny": (lambda: models.regression(10, 4), DENSE),
    "tall": (lambda: models.regression(20_000, 30), DENSE),
    "tall by column": (lambda: models.regression(20_000, 30, "F", True, groups=9), DENSE),
    "nested": (lambda: models.regression(3000, 5, "F", True, groups=300), "diagonal" + BORDER),
    "wide": (lambda: models.wide(20, 400), "Cholesky in covariance form"),
    "wide, flat intercept": (lambda: models.wide(20, 400, intercept=True), "diagonal" + UPDATE),
    "wide, improper walk": (lambda: models.wide(20, 300, 30.0, walk=True), BAND + UPDATE),
    "kernel": (lambda: models.kernel(600), DENSE),
    "kernel, some rows": (lambda: models.kernel(600, 400, intercept=True), DENSE),
    "walk": (lambda: models.walk(400), BAND),
    "second-order walk": (lambda: models.walk(400, order=2), BAND),
    "walk with covariates": (lambda: models.walk(400, covariates=3), BAND + BORDER),
    "walk with sparse covariates": (lambda: flattened(models.walk(400, 1, 0.1, 2)), BAND + BORDER),
    "trend": (lambda: models.trend(200), BAND),
    "small crossed": (lambda: models.crossed(2000, 250, 100), DENSE),
    "crossed": (lambda: models.crossed(1500, 400, 100, 20), SPARSE),
    "field": (lambda: models.field(24), SPARSE),
    "field by partner": (lambda: models.field(18, by_partner=True), DENSE),
    "icar": (lambda: models.icar(24), SPARSE + UPDATE),
    "icar, dense sum": (lambda: models.icar(18, dense_sum=True), DENSE + UPDATE),
    "zero sum": (lambda: models.zero_sum(2000, 300), "diagonal" + BORDER + UPDATE),
    "small assorted": (lambda: models.assorted(30, 12), DENSE),
    "tall assorted": (lambda: models.assorted(3000, 40), DENSE),
    "assorted": (lambda: models.assorted(500, 300), DENSE),
}
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def small_problems_reach_the_sparse_solver(monkeypatch):
    monkeypatch.setattr(choose, "_NEVER_COMPILED", 500)
    monkeypatch.setattr(choose, "_WIDEST_BAND", 10)


@cache
def case(name):
    stated = CASES[name][0]()
    return stated, Oracle(stated, exact=False)


def views(stated):
    rng, size = np.random.default_rng(0), stated.size
    yield stated.blocks[-1].residual.matrix.rows(slice(700))
    yield LinearMap.of(differences(size)[:300])
    yield LinearMap.of(pick(rng.integers(size, size=50), size, -2.0))
    yield LinearMap.of(sparse.random_array((300, size), density=2 / size, rng=rng))
    yield LinearMap.of(rng.normal(size=(3, size)))
    mean = sparse.csr_array(np.full((1, size), 1 / size))
    yield parts(size, (models.eye(size)[:300], None), (-np.ones((min(size, 300), 1)), mean))
    yield LinearMap((3, size), ())
    yield LinearMap.of(np.empty((0, size)))


def check_everything(stated, oracle, solution):
    oracle.check(solution, 1e-9)
    for rows in views(stated):
        assert_allclose(solution.variances(rows), oracle.variances(rows), rtol=1e-9)
        few = rows.rows(slice(20))
        expected = oracle.covariance(few)
        assert_allclose(solution.covariance(few), expected, atol=1e-9 * expected.max(initial=0))
    columns = np.random.default_rng(1).normal(size=(stated.size, 5))
    for given in (columns, columns[:, 0], columns[:, :2], np.asfortranarray(columns)):
        expected = oracle.cov @ given
        assert_allclose(solution.solve(given), expected, atol=1e-9 * np.abs(expected).max())


@each_case
def test_chosen_solver_matches_the_oracle(name):
    stated, oracle = case(name)
    solution = pickle.loads(pickle.dumps(solve(stated)))
    assert solution.method == CASES[name][1]
    check_everything(stated, oracle, solution)
    root = solution.colour(np.eye(stated.size))
    assert_allclose(root @ root.T, oracle.cov, atol=1e-9 * oracle.cov.max())


@each_case
def test_every_other_solver_agrees(name):
    stated, oracle = case(name)
    solutions = [
        choose.by_dense_cholesky(stated),
        choose.by_sparse_cholesky(stated, sparse_precision(stated)),
    ]
    if is_sum_of_squares(stated):
        solutions.append(choose.by_qr(stated))
    if "kernel" not in name:
        solutions.append(choose.by_extended_cholesky(stated))
    for solution in solutions:
        check_everything(stated, oracle, pickle.loads(pickle.dumps(solution)))


def test_extended_draws_have_the_right_covariance():
    stated, oracle = case("small assorted")
    root = choose.by_extended_cholesky(stated).colour(np.eye(stated.size))
    assert_allclose(root @ root.T, oracle.cov, atol=1e-14)


def test_no_latents():
    solution = solve(problem(normal(np.empty((2, 0)), [1.0, 2.0]), constant=1.0))
    assert solution.log_normalizer == -1.5
    assert solution.mean.shape == (0,)
    assert solution.colour(np.empty((0, 3))).shape == (0, 3)
    assert_allclose(solution.variances(LinearMap((2, 0), ())), [0, 0])
    assert_allclose(solution.covariance(LinearMap((2, 0), ())), np.zeros((2, 2)))


@pytest.mark.parametrize("size", [3, 300])
def test_blocks_without_rows_or_without_latents(size):
    stated = problem(
        normal(models.eye(size)),
        normal(np.empty((0, size)), sd=np.empty(0)),
        normal(sparse.csr_array((0, size))),
        normal(sparse.csr_array((50, size)), 2.0),
        normal(LinearMap((50, size), ()), 1.0),
    )
    for solution in (solve(stated), choose.by_qr(stated), choose.by_extended_cholesky(stated)):
        Oracle(stated, exact=False).check(solution, 1e-12)


@pytest.mark.parametrize("size", [5, 300])
def test_repeated_entries_add_up_and_the_input_is_unchanged(size):
    index = np.random.default_rng(0).integers(size, size=(2 * size, 2))
    index[::7, 1] = index[::7, 0]
    matrix = sparse.csr_array(
        (np.ones(4 * size, int), index.ravel(), np.arange(0, 4 * size + 1, 2))
    )
    matrix.resize(2 * size, size)
    for array in (matrix.data, matrix.indices, matrix.indptr):
        array.flags.writeable = False
    stated = problem(normal(models.eye(size)), normal(matrix, 1.0))
    for solution in (solve(stated), choose.by_extended_cholesky(stated)):
        check_everything(stated, Oracle(stated, exact=False), solution)


@pytest.mark.parametrize(
    ("stated", "floats"),
    [
        (lambda: models.regression(100_000, 100), 100_000 * 100 / 4),
        (lambda: models.regression(100_000, 100, "F", True, groups=20), 100_000 * 100 / 4),
        (lambda: models.wide(20, 5000), 5000**2 / 10),
        (lambda: models.zero_sum(10_000, 5000), 5000**2 / 10),
    ],
)
def test_nothing_large_is_formed(stated, floats):
    stated = stated()
    retain_freed_memory()  # which allocates once in a process
    tracemalloc.start()
    solve(stated).variances(stated.blocks[-1].residual.matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * floats


def test_threads_agree_and_leave_blas_as_it_was():
    names = ["tall", "field", "wide", "trend"] * 3
    expected = [case(name)[1].mean for name in names]
    before = [library["num_threads"] for library in threadpool_info()]
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda name: solve(case(name)[0]).mean, names))
    assert_allclose(np.concatenate(means), np.concatenate(expected), atol=1e-9)
    assert [library["num_threads"] for library in threadpool_info()][: len(before)] == before


def test_small_and_medium_problems_do_not_load_numba():
    script = """
import sys
sys.modules["numba"] = None
from types import ModuleType
package = sys.modules["pymc_lgs"] = ModuleType("pymc_lgs")
package.__path__ = ["pymc_lgs"]
from pymc_lgs.factors.choose import solve
from tests.factors import models
for stated in (
    models.crossed(5000, 1000, 300), models.field(38), models.field(30), models.trend(700),
    models.walk(50_000, covariates=2), models.walk(100, 2, 1e-9), models.wide(20, 5000),
):
    solve(stated).variances(stated.blocks[-1].residual.matrix)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
