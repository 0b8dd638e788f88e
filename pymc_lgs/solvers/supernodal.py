"""Sparse Cholesky factorisation and selected inversion. Importing this module imports Numba."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers import blas
from pymc_lgs.solvers import supernodal_kernels as kernels
from pymc_lgs.solvers.factor import BreakdownError, Factor
from pymc_lgs.solvers.sparse_precision import SparseMatrix
from pymc_lgs.solvers.structure import Structure

# With fewer columns than this, plain loops beat one BLAS call for each supernode.
_MANY_COLUMNS = 4
_THREADED_WIDTH = 2000


class SupernodalFactor(Factor):
    """The Cholesky factor of a sparse matrix. One `Structure` serves any number of them.

    Parameters
    ----------
    structure : Structure
        The analysed pattern.
    values : ndarray
        The matrix's lower triangle, ``structure.entries`` long, laid out by `Structure.places`
        and zero elsewhere. It is overwritten by the factor.

    Raises
    ------
    BreakdownError
        If the matrix is not positive definite.
    """

    method = "supernodal Cholesky"

    def __init__(self, structure: Structure, values: Array) -> None:
        self.size = len(structure.rank)
        self._structure, self._lower = structure, values
        with self._threads():
            self.log_determinant = kernels.factorise(structure, values)
        if not np.isfinite(self.log_determinant):
            raise BreakdownError

    @classmethod
    def of(cls, matrix: SparseMatrix) -> Self:
        """Order, analyse and factorise one matrix."""
        diagonal, (row, column, value) = matrix
        structure = Structure.of(len(diagonal), row, column)
        values = np.zeros(structure.entries)
        np.add.at(values, structure.places(row, column), value)
        values[structure.diagonal_places()] = diagonal
        return cls(structure, values)

    @cached_property
    def selected_inverse(self) -> Array:
        """The covariance wherever the factor has an entry, laid out like its values."""
        inverse = self._lower.copy()
        with self._threads():
            kernels.invert(self._structure, inverse)
        return inverse

    @cached_property
    def inverse_diagonal(self) -> Array:
        """The variance of each latent."""
        return self.selected_inverse[self._structure.diagonal_places()]

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the factor's pattern."""
        places = self._structure.places(row, column)
        return np.where(places < 0, np.nan, self.selected_inverse[places])

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        work = np.array(columns, float, order="C")
        return self._substitute(work, backward=True)[self._structure.rank]

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._substitute(self._structure.placed(columns), backward=False)

    def _substitute(self, work: Array, backward: bool) -> Array:
        if work.ndim == 1:
            kernels.substitute_vector(self._structure, self._lower, work, backward)
        elif work.shape[1] < _MANY_COLUMNS:
            for column in work.T:
                column[:] = self._substitute(column.copy(), backward)
        else:
            with blas.single_threaded():
                kernels.substitute_matrix(self._structure, self._lower, work, backward)
        return work

    def _threads(self) -> AbstractContextManager[Any]:
        """Let BLAS use threads only where much of the work is in a few large calls."""
        widest = np.diff(self._structure.first).max()
        return blas.single_threaded() if widest < _THREADED_WIDTH else nullcontext()
