"""What all factorisations of a precision matrix have in common."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from pymc_lgs.problem.fixed import LinearMap, Part, stacked_mixing
from pymc_lgs.runtime import blas, chunks
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory

CANCELLATION = 1e7
"""A sum this much smaller than its terms has just over eight digits left."""

LONGEST_ROW = 64
"""The variance of a row with more entries comes from a solve, not from its pairs."""


class BreakdownError(ArithmeticError):
    """A factorisation met a pivot that is not positive, or lost too many digits."""


class Factor(ABC):
    """The Gaussian ``exp(peak - (z - mean) @ Q @ (z - mean) / 2)``, or a batch of them.

    It is held as a root ``G`` of the covariance, with ``G @ G.T = inv(Q)``. Methods that take
    `columns` accept a vector or a matrix, and leave it unchanged.

    A `Batch` has its members along the last axis of every attribute and result. Member ``k`` works
    on column ``k``, and one that is alone on all columns. A member without a factor gives NaN.
    `variances` and `covariance` are for a single factor; `Rows` reads the variances of a batch.

    Attributes
    ----------
    size : int
        The order of ``Q``.
    log_determinant : float or ndarray
        Of ``Q``.
    peak : float or ndarray
        The log density at the mean.
    error : float or ndarray
        An estimate of the rounding error in `log_normalizer`, which also bounds that of a draw in
        sds. It is zero for what `choose.solve` returns, which keeps eight digits or raises.
    method : str
        The factorisation, in words.
    """

    size: int
    log_determinant: Any
    peak: Any = 0.0
    error: Any = 0.0
    method: str

    @cached_property
    def mean(self) -> Array:
        """The mean of ``z``."""
        return np.zeros(self.size)

    @property
    def log_normalizer(self) -> Any:
        """The log of the density's integral."""
        return self.peak + (self.size * math.log(2 * math.pi) - self.log_determinant) / 2

    def located(self, mean: Array, peak: float) -> Self:
        """Give the density its mode and its height there, in place."""
        self.mean, self.peak = mean, peak
        return self

    @abstractmethod
    def colour(self, columns: Array) -> Array:
        """Multiply by ``G``."""

    @abstractmethod
    def whiten(self, columns: Array) -> Array:
        """Multiply by ``G.T``."""

    @abstractmethod
    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of ``inv(Q)``, with NaN for those outside the factor's pattern."""

    @cached_property
    def inverse_diagonal(self) -> Array:
        """The diagonal of ``inv(Q)``."""
        every = np.arange(self.size)
        return self.inverse_entries(every, every)

    @property
    def uncancelled_diagonal(self) -> Array:
        """The size of the largest term in each element of `inverse_diagonal`."""
        return self.inverse_diagonal

    def solve(self, columns: Array) -> Array:
        """Multiply by ``inv(Q)``."""
        return self.colour(self.whiten(columns))

    def roots(self, columns: Array) -> Array:
        """Return a matrix ``R`` with ``R.T @ R = columns.T @ inv(Q) @ columns``."""
        return self.whiten(columns)

    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""
        count = rows.shape[0]
        if count * self.size <= max(2 * chunks.BATCH_FLOATS, 4 * count**2):
            return self._covariance_from_roots(rows)
        parts = chunks.batches(count, self.size)
        product = np.hstack([rows @ self.solve(rows.rows(c).toarray().T) for c in parts])
        return (product + product.T) / 2

    def variances(self, rows: LinearMap) -> Array:
        """Return the variance of each element of ``rows @ z``."""
        (panels, scattered), count = rows.split(), rows.shape[0]
        if not (count and self.size):
            return np.zeros(count)
        if not panels and scattered is not None and is_selection(scattered):
            return scattered.data**2 * self.inverse_diagonal[scattered.indices]
        if self._prefers_roots(count, sum(values.shape[1] for values, _ in panels)):
            return self._variances_from_roots(rows)
        with blas.single_threaded():
            variances, bound = self._variances_from_entries(count, panels, scattered)
        doubtful = np.flatnonzero(~(bound**2 <= CANCELLATION * variances))
        if len(doubtful):
            variances[doubtful] = self._variances_from_roots(rows, doubtful)
        return variances

    def _prefers_roots(self, rows: int, dense_columns: int) -> bool:
        """Say whether a solve for each row is cheaper than one for each dense column."""
        return rows <= dense_columns

    def _covariance_from_roots(self, rows: LinearMap) -> Array:
        count = rows.shape[0]
        if not (count and self.size):
            return np.zeros((count, count))
        require_memory(
            3 * count * self.size + count**2,
            f"The covariance of {count:,} elements among {self.size:,} latents",
            "Use `.sd`, or take the covariance of a smaller variable.",
        )
        roots = self.roots(rows.toarray().T)
        with blas.threads_for(count * roots.size):
            return roots.T @ roots

    def _variances_from_roots(self, rows: LinearMap, which: Array | None = None) -> Array:
        """Return the variances of all rows, or some, as sums of squares, which cannot cancel."""
        variances = np.empty(rows.shape[0] if which is None else len(which))
        for chunk in chunks.batches(len(variances), self.size):
            roots = self.roots(rows.rows(chunk if which is None else which[chunk]).toarray().T)
            variances[chunk] = np.einsum("ij,ij->j", roots, roots)
        return variances

    def _variances_from_entries(
        self, count: int, panels: list[Part], scattered: sparse.csr_array | None
    ) -> tuple[Array, Array]:
        """Return variances, NaN where unknown, and the sds that perfect correlation would give."""
        variances, bound = np.zeros(count), np.zeros(count)
        if scattered is not None:
            variances += self._sparse_variances(scattered)
            # `abs` would merge repeated entries in the caller's matrix.
            absolute = (np.abs(scattered.data), scattered.indices, scattered.indptr)
            bound += sparse.csr_array(absolute, scattered.shape) @ self.uncancelled_diagonal**0.5
        if not panels:
            return variances, bound
        mixing = stacked_mixing(panels, self.size)
        width = mixing.shape[0]
        require_memory(
            4 * width * self.size,
            f"The covariance of {width:,} dense columns with {self.size:,} latents",
            "Take the sds of a smaller variable.",
        )
        columns = mixing.toarray().T
        roots = self.roots(columns)
        inner = roots.T @ roots
        sds = np.sqrt(inner.diagonal())
        twice_cross = None if scattered is None else np.multiply(2, self.solve(columns), order="C")
        for chunk in chunks.slices(count, width / 4):
            dense = np.hstack([values[chunk] for values, _ in panels])
            product = dense @ inner
            if scattered is not None:
                product += scattered[chunk] @ twice_cross
            variances[chunk] += np.einsum("ij,ij->i", product, dense)
            bound[chunk] += np.abs(dense) @ sds
        return variances, bound

    def _sparse_variances(self, rows: sparse.csr_array) -> Array:
        lengths = np.diff(rows.indptr)
        variances = np.full(len(lengths), np.nan)
        for length in np.flatnonzero(np.bincount(lengths)[: LONGEST_ROW + 1]):
            alike = np.flatnonzero(lengths == length)
            first, second = np.triu_indices(length, 1)
            for chunk in chunks.slices(len(alike), max(len(first), 1)):
                places = rows.indptr[alike[chunk]] + np.arange(length)[:, None]
                index, value = rows.indices[places], rows.data[places]
                total = (value**2 * self.inverse_diagonal[index]).sum(axis=0)
                if length > 1:
                    shared = self.inverse_entries(index[first].ravel(), index[second].ravel())
                    shared = shared.reshape(len(first), -1)
                    total += 2 * (value[first] * value[second] * shared).sum(axis=0)
                variances[alike[chunk]] = total
        return variances


def is_selection(matrix: sparse.csr_array) -> bool:
    """Say whether every row has exactly one entry."""
    count = matrix.shape[0]
    return len(matrix.indices) == count and bool((matrix.indptr == np.arange(count + 1)).all())


def scale_rows(columns: Array, scales: Array) -> Array:
    """Return a vector or a matrix with each row multiplied by its scale."""
    return (columns.T * scales).T


def row_products(matrix: Array, row: Array, column: Array) -> Array:
    """Return entries of ``matrix @ matrix.T``."""
    return np.einsum("ij,ij->i", matrix[row], matrix[column])
