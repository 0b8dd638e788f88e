"""Dense factorisations: Cholesky, with or without pivoting, and QR of the rows themselves."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import lapack
from scipy.linalg.blas import dtrmm

from pymc_lgs.factors.base import BreakdownError, Factor, is_selection
from pymc_lgs.precision.dense import require_dense_memory
from pymc_lgs.precision.products import row_chunks, symmetric, used_columns
from pymc_lgs.precision.qr import triangle, weighted_slabs
from pymc_lgs.problem.fixed import LinearMap, Problem
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import CACHED_FLOATS
from pymc_lgs.runtime.memory import require_memory


class DenseFactor(Factor):
    """The inverse of a triangular root of the precision, with the latents in reverse order.

    The reversal makes the root of the covariance a lower triangle, so that its product with the
    lower triangular root of a kernel costs a third of a general product.
    """

    def __init__(self, root: Array, method: str) -> None:
        self.size = len(root)
        self.method = method
        self.log_determinant = 2 * float(np.log(np.abs(root.diagonal())).sum())
        self._inverse_root = lapack.dtrtri(root, lower=1, overwrite_c=1)[0] if self.size else root
        squares = np.einsum("ij,ij->j", self._inverse_root, self._inverse_root)
        self.inverse_diagonal = squares[::-1]

    @classmethod
    def cholesky(cls, precision: Array) -> Self:
        """Factorise a matrix, of which only the lower triangle is read."""
        with blas.threads_for(len(precision) ** 3):
            root, failed = lapack.dpotrf(precision[::-1, ::-1].copy().T, lower=1, overwrite_a=1)
            if failed:
                raise BreakdownError
            return cls(root, "dense Cholesky")

    @classmethod
    def qr(cls, problem: Problem) -> tuple[Self, Array]:
        """Factorise a sum of squares without forming its precision, and return its diagonal too.

        A pivot that is lost to rounding is replaced by one of that size.
        """
        size = problem.size
        require_dense_memory(size)
        upper = triangle((slab[:, -2::-1] for slab in weighted_slabs(problem.blocks)), size)
        with blas.threads_for(size**3):
            diagonal = np.einsum("ij,ij->j", upper, upper)
            diagonal[diagonal == 0] = 1
            least = np.finfo(float).eps * np.sqrt(diagonal)
            lost = np.flatnonzero(np.abs(upper.diagonal()) < least)
            upper[lost, lost] = least[lost]
            return cls(np.asfortranarray(upper.T), "dense QR"), diagonal[::-1]

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        return self._times(columns, transpose=True)[::-1]

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._times(columns[::-1], transpose=False)

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance."""
        return self._covariance[row, column]

    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""
        panels, scattered = rows.split()
        if panels or scattered is None or not is_selection(scattered):
            return self._covariance_from_roots(rows)
        index, scale = scattered.indices, scattered.data
        return self._covariance[index[:, None], index] * np.outer(scale, scale)

    @cached_property
    def _covariance(self) -> Array:
        require_dense_memory(self.size)
        with blas.threads_for(self.size**3):
            return symmetric(lapack.dlauum(self._inverse_root, lower=1)[0])[::-1, ::-1]

    def _times(self, columns: Array, transpose: bool) -> Array:
        if not columns.size:
            return columns
        with blas.threads_for(self.size * columns.size):
            if columns.ndim == 1:
                # BLAS's triangular product with a vector starts threads at any size.
                vector = np.ascontiguousarray(columns)
                return (self._inverse_root.T if transpose else self._inverse_root) @ vector
            return dtrmm(1.0, self._inverse_root, columns, lower=1, trans_a=transpose)

    def _prefers_roots(self, rows: int, dense_columns: int) -> bool:
        return (
            rows <= dense_columns
            or self.size <= 2 * dense_columns
            or rows * self.size <= CACHED_FLOATS
        )

    def _variances_from_roots(self, rows: LinearMap, which: Array | None = None) -> Array:
        """Work in the cache and on all cores, and skip the zeros of triangular rows."""
        count, size = rows.shape
        if which is not None or count * size <= CACHED_FLOATS:
            return super()._variances_from_roots(rows, which)
        variances = np.empty(count)

        def fill(chunks: Sequence[slice | Array]) -> None:
            for chunk in chunks:
                dense = rows.rows(chunk).toarray()
                used = used_columns(dense)
                roots = dense[:, used - 1 :: -1].copy()
                corner = self._inverse_root[size - used :, size - used :]
                flags = b"L", b"L", b"N", b"N"
                blas.call("dtrmm", *flags, used, len(roots), 1.0, corner, size, roots, used)
                variances[chunk] = np.einsum("ij,ij->i", roots, roots)

        panels = [values for values, _ in rows.split()[0]]
        blas.in_step(fill, row_chunks(panels, count, size), size, least=2)
        return variances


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
