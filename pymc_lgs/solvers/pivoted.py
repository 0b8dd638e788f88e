"""Roots of covariances that may be singular, without adding anything to them."""

import numpy as np
from scipy.linalg import lapack

from pymc_lgs.arrays import Array
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers import blas


def pivoted_root(matrix: Array, rounding: float = 0.0) -> Array:
    """Return ``root`` with ``root @ root.T == matrix`` and as many columns as the rank.

    The matrix is taken to be positive semidefinite, and nothing is added to it. `rounding`
    is the error in its correlations, where that exceeds the precision of float64.
    """
    require_memory(4 * matrix.size, f"A root of shape {matrix.shape}", "Take a smaller variable.")
    # The rank is judged on correlations, so that it does not depend on the units.
    scale = np.sqrt(matrix.diagonal().clip(0))
    divisor = np.where(scale > 0, scale, 1.0)
    tolerance = max(4 * len(matrix) * np.finfo(float).eps, rounding)
    correlation = matrix / divisor / divisor[:, None]
    with blas.threads_for(len(matrix) ** 3):
        upper, pivots, rank, _ = lapack.dpstrf(correlation.T, tol=tolerance, overwrite_a=True)
    root = np.empty((len(matrix), rank))
    root[pivots - 1] = upper[:rank].T * np.tri(len(matrix), rank)
    return root * scale[:, None]


def semidefinite_cholesky(matrix: Array) -> Array:
    """Return a lower triangular root from the lower triangle; NaN if the matrix is indefinite."""
    full = np.tril(matrix) + np.tril(matrix, -1).T
    if np.isfinite(full).all():
        root = pivoted_root(full)
        scale = np.sqrt(abs(full.diagonal()))
        if (abs(root @ root.T - full) <= 1e-9 * np.outer(scale, scale)).all():
            upper = np.linalg.qr(root.T, mode="r")
            lower = np.zeros_like(full)
            lower[:, : len(upper)] = upper.T * np.where(upper.diagonal() < 0, -1, 1)
            return lower
    return np.full_like(full, np.nan)
