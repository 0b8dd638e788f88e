import numpy as np
import pytest
from scipy import sparse

from pymc_lgs.precision.qr import reduced_rows, slabs_of, triangle, triangles_by_pattern


@pytest.mark.parametrize("shape", [(0, 3), (2, 5), (20_000, 7), (700, 300)])
def test_a_triangle_has_the_gram_matrix_of_its_slabs(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    upper = triangle((rows[slab] for slab in slabs_of(*shape)), shape[1])
    assert not np.tril(upper, -1).any()
    np.testing.assert_allclose(upper.T @ upper, rows.T @ rows, atol=1e-9)


def test_each_pattern_keeps_its_gram_matrix_in_few_rows():
    rng = np.random.default_rng(1)
    group = rng.permutation(np.repeat(np.arange(6), [1, 3, 4, 5, 40, 300]))
    values = rng.normal(size=(len(group), 3))
    members, reduced = map(np.concatenate, zip(*triangles_by_pattern(group[:, None], values)))
    for each in range(6):
        given, found = values[group == each], reduced[group[members] == each]
        assert len(found) <= 3
        np.testing.assert_allclose(found.T @ found, given.T @ given, atol=1e-11)


@pytest.mark.parametrize("entries", [1, 5])
def test_sparse_rows_are_reduced(entries):
    rng, count, width = np.random.default_rng(2), 5000, 30
    rows = np.zeros((count, width))
    rows[np.arange(count)[:, None], rng.integers(width - 1, size=(count, entries))] = 1
    rows[:, -1] = rng.normal(size=count)
    reduced = reduced_rows([sparse.csr_array(half) for half in np.split(rows, 2)])
    assert reduced.shape[0] <= 2 * width
    np.testing.assert_allclose((reduced.T @ reduced).toarray(), rows.T @ rows, atol=1e-9)
