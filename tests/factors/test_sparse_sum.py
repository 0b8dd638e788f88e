"""Short sparse rows are multiplied out column by column, whatever their pattern."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pymc_lgs.precision.dense import add_pairs
from pymc_lgs.precision.products import Pairs
from pymc_lgs.precision.sparse import SparseSum

ROWS, SIZE = 2000, 400
FINE, OTHER = np.random.default_rng(0).integers(200, size=(2, ROWS))
COLUMNS = {
    "one": [FINE],
    "nested": [FINE, 200 + FINE % 20, 220 + FINE % 4],
    "coarse first": [FINE % 20, 20 + FINE],
    "nested but for one row": [FINE, 200 + (FINE + (np.arange(ROWS) == 1500)) % 20],
    "few levels": [3 + FINE % 20, 50 + OTHER % 30],
    "many levels": [FINE, 200 + OTHER],
    "the same latents": [FINE % 9, OTHER % 9, FINE % 9],
    "long": [FINE + k for k in range(7)],
}


@pytest.mark.parametrize("rows", [ROWS, 100])
@pytest.mark.parametrize("shortened", [0, 1, 2])
@pytest.mark.parametrize("name", COLUMNS)
def test_against_the_dense_product(name, shortened, rows):
    rng, index = np.random.default_rng(1), np.column_stack(COLUMNS[name])[:rows]
    lengths = np.where(np.arange(rows) % 9, index.shape[1], max(index.shape[1] - shortened, 0))
    kept = index[np.arange(index.shape[1]) < lengths[:, None]]
    starts = np.r_[0, lengths.cumsum()]
    matrix = sparse.csr_array((rng.normal(size=len(kept)), kept, starts), (rows, SIZE))
    dense = matrix.toarray()
    for weights in (0.3, rng.normal(size=rows)):
        total = SparseSum(SIZE)
        total.add_product(matrix, weights)
        lower = np.diag(total.diagonal)
        add_pairs(lower, Pairs.joined(total.pieces))
        assert_allclose(lower, np.tril(dense.T * weights @ dense), atol=1e-11)
