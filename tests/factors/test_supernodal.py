"""The reusable analysis of a sparse pattern, and the factors that share it."""

import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from threadpoolctl import threadpool_limits

from pymc_lgs.errors import TooLargeError
from pymc_lgs.factors import banded
from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.factors.supernodal import factor as supernodal
from pymc_lgs.factors.supernodal import structure as structure_module
from pymc_lgs.factors.supernodal.factor import SupernodalFactor
from pymc_lgs.factors.supernodal.structure import Structure
from pymc_lgs.precision.sparse import sparse_precision
from pymc_lgs.runtime.jit import Kernel
from tests.factors import models


@pytest.fixture
def three_threads():
    with threadpool_limits(3):
        yield


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("seed", range(40))
def test_one_structure_serves_many_values(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(supernodal, "_PARALLEL_SIZE", 0)
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 300))
    mask = rng.random((size, size)) < rng.choice([0, 0.5, 2, 5, 40]) / size
    mask[rng.integers(size, size=seed % 3)] = True
    row, column = np.nonzero(np.tril(mask | mask.T | np.eye(size, dtype=bool)))
    structure = Structure.of(size, row, column)
    places = structure.places(row, column)
    for _ in range(2):
        matrix = np.zeros((size, size))
        matrix[row, column] = matrix[column, row] = rng.normal(size=len(row))
        np.fill_diagonal(matrix, 1 + np.abs(matrix).sum(axis=1))
        values = np.bincount(places, matrix[row, column], structure.entries)
        factor, inverse = SupernodalFactor(structure, values), np.linalg.inv(matrix)
        assert_allclose(factor.log_determinant, np.linalg.slogdet(matrix)[1], rtol=1e-12)
        assert_allclose(factor.selected_inverse[places], inverse[row, column], atol=1e-14)
        assert_allclose(factor.solve(np.eye(size)), inverse, atol=1e-14)
        assert_allclose(factor.solve(np.ones(size)), inverse.sum(axis=1), atol=1e-14)


@pytest.mark.parametrize("bad", [-1.0, 0.0, np.nan])
def test_bad_pivot_is_reported(bad):
    structure = Structure.of(1, np.zeros(1, int), np.zeros(1, int))
    with pytest.raises(BreakdownError):
        SupernodalFactor(structure, np.array([bad]))


@pytest.mark.parametrize(("stated", "size"), [(models.field, 24), (models.trend, 200)])
def test_a_field_is_told_from_a_band(stated, size):
    factor = banded.banded_factor(sparse_precision(stated(size)).matrix, 3)
    assert (factor is None) == (stated is models.field)


def test_grid_fills_in_little():
    change = models.edges(100)
    assert Structure.of(100**2, *(change.T @ change).nonzero()).entries < 40 * 100**2


def test_ruinous_fill_in_is_refused(monkeypatch):
    monkeypatch.setattr(structure_module, "available_bytes", lambda: 10**8)
    graph = sparse.random_array((50_000, 50_000), density=1e-4, rng=np.random.default_rng(0))
    with pytest.raises(TooLargeError, match="50,000 latents, which fills in heavily"):
        Structure.of(50_000, *graph.nonzero())


def test_kernels_compile_without_a_writable_cache(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert Kernel(lambda number: number + 1)(1) == 2


def test_a_changed_helper_is_not_served_from_the_cache(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from pymc_lgs.runtime.jit import Kernel\nfrom callee import value\n"
        "@Kernel\ndef run():\n    return value()\nprint(run())\n"
    )
    for number in ("1", "22"):
        (tmp_path / "callee.py").write_text(
            f"from pymc_lgs.runtime.jit import helper\n@helper\ndef value():\n    return {number}\n"
        )
        script = f"import sys; sys.path.append({str(tmp_path)!r}); import kernel"
        root = Path(__file__).parents[2]
        assert int(subprocess.check_output([sys.executable, "-c", script], cwd=root)) == int(number)
