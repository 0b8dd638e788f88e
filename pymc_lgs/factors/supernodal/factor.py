"""Sparse Cholesky factorisation and selected inversion. Importing this module imports Numba."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

import numpy as np

from pymc_lgs.factors.base import BreakdownError, Factor
from pymc_lgs.factors.batch import Stack, rounding_error
from pymc_lgs.factors.supernodal import kernels
from pymc_lgs.factors.supernodal.structure import Structure
from pymc_lgs.precision.parametric import Pattern, Values
from pymc_lgs.precision.sparse import SparseMatrix
from pymc_lgs.runtime import blas, costs
from pymc_lgs.runtime.arrays import Array

# With fewer columns than this, plain loops beat one BLAS call for each supernode.
_MANY_COLUMNS = 4
_THREADED_WIDTH = 2000
_PARALLEL_SIZE = 20_000
# Each thread keeps a copy of the top of the tree.
_MOST_THREADS = 4


class SupernodalFactor(Factor):
    """The Cholesky factor of a sparse matrix. One `Structure` serves any number of them.

    Parameters
    ----------
    structure : Structure
        The analysed pattern.
    values : ndarray
        The matrix's lower triangle, ``structure.entries`` long, laid out by `Structure.places`
        and zero elsewhere. It is overwritten by the factor.
    parallel : bool
        Whether to share subtrees among threads. The members of a batch have a thread each.

    Raises
    ------
    BreakdownError
        If the matrix is not positive definite.
    """

    method = "supernodal Cholesky"

    def __init__(self, structure: Structure, values: Array, parallel: bool = True) -> None:
        self.size = len(structure.rank)
        self._structure, self._lower = structure, values
        self._subtrees, self._top = _divide(structure, parallel)
        self.log_determinant = self._factorise_subtrees()
        with self._threads():
            origins = structure.value_start
            self.log_determinant += kernels.factorise(
                structure, self._top, values, origins, np.empty(0), origins
            )
        if not np.isfinite(self.log_determinant):
            raise BreakdownError

    @classmethod
    def of(cls, matrix: SparseMatrix) -> Self:
        """Order, analyse and factorise one matrix."""
        diagonal, (row, column, value) = matrix.diagonal, matrix.all_pairs()
        structure = Structure.of(len(diagonal), row, column)
        values = np.zeros(structure.entries)
        np.add.at(values, structure.places(row, column), value)
        values[structure.diagonal_places()] = diagonal
        return cls(structure, values)

    @cached_property
    def selected_inverse(self) -> Array:
        """The covariance wherever the factor has an entry, laid out like its values."""
        inverse = np.zeros(len(self._lower))

        def fill(share: Sequence[Array]) -> None:
            for nodes in share:
                kernels.invert(self._structure, nodes, self._lower, inverse)

        with self._threads():
            fill([self._top])
        blas.in_parallel(fill, self._subtrees, least=1)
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

    def _factorise_subtrees(self) -> float:
        if not self._subtrees:
            return 0.0
        structure, values, top = self._structure, self._lower, self._top
        starts, lengths = structure.value_start[top], np.diff(structure.value_start)[top]
        origins, top_origins = structure.value_start.copy(), np.full_like(structure.value_start, -1)
        origins[top], top_origins[top] = -1, np.cumsum(lengths) - lengths

        def eliminate(share: Sequence[Array]) -> tuple[float, Array]:
            updates = np.zeros(lengths.sum())
            arrays = values, origins, updates, top_origins
            return sum(kernels.factorise(structure, nodes, *arrays) for nodes in share), updates

        log_determinants, updates = zip(*blas.in_parallel(eliminate, self._subtrees, least=1))
        for own in updates:
            kernels.add_panels(values, starts, lengths, own)
        return sum(log_determinants)

    def _substitute(self, work: Array, backward: bool) -> Array:
        if work.ndim == 1:
            (self._backward if backward else self._forward)(work)
        elif work.shape[1] < _MANY_COLUMNS:
            for column in work.T:
                column[:] = self._substitute(column.copy(), backward)
        else:
            with blas.single_threaded():
                kernels.substitute_matrix(self._structure, self._lower, work, backward)
        return work

    def _forward(self, work: Array) -> None:
        def sweep(share: Sequence[int]) -> Array:
            # Threads add to the same ancestors, so each has a vector of its own.
            own = np.where(np.isin(self._owners, share, kind="sort"), work, 0.0)
            for k in share:
                self._sweep(self._subtrees[k], own, backward=False)
            return own

        if self._subtrees:
            swept = blas.in_parallel(sweep, range(len(self._subtrees)), least=1)
            work[:] = sum(swept, np.where(self._owners < 0, work, 0.0))
        self._sweep(self._top, work, backward=False)

    def _backward(self, work: Array) -> None:
        def sweep(share: Sequence[Array]) -> None:
            for nodes in share:
                self._sweep(nodes, work, backward=True)

        sweep([self._top])
        if self._subtrees:
            blas.in_parallel(sweep, self._subtrees, least=1)

    def _sweep(self, nodes: Array, work: Array, backward: bool) -> None:
        kernels.substitute_vector(self._structure, nodes, self._lower, work, backward)

    @cached_property
    def _owners(self) -> Array:
        """The subtree of each position, or -1 for the top."""
        owners = np.full(len(self._structure.first) - 1, -1, np.int8)
        for k, nodes in enumerate(self._subtrees):
            owners[nodes] = k
        return owners[self._structure.supernode]

    def _threads(self) -> AbstractContextManager[Any]:
        """Let BLAS use threads only where much of the work is in a few large calls."""
        widest = np.diff(self._structure.first).max()
        return blas.single_threaded() if widest < _THREADED_WIDTH else nullcontext()


class SupernodalPlan:
    """The `SymbolicFactor` of a large pattern, which factorises the members of a batch in turn."""

    method = SupernodalFactor.method

    def __init__(self, pattern: Pattern) -> None:
        size, row, column = pattern.size, pattern.row, pattern.column
        self._inside = np.flatnonzero(row < size)
        row, column = row[self._inside], column[self._inside]
        self._structure = structure = Structure.of(size, row, column)
        self._places = structure.places(row, column)
        below = np.diff(structure.row_start) - np.diff(structure.first)
        self.floats: float = structure.entries
        self.cost = costs.SUPERNODAL_CALL + costs.DENSE_PRODUCT * structure.flops
        self.cost += float((costs.SUPERNODE + costs.SUPERNODAL_UPDATE * below**2 / 2).sum())
        self.cost += 4 * costs.ELEMENT * structure.entries
        self.solve_cost = 4 * costs.DENSE_PRODUCT * structure.entries + 12 * costs.ELEMENT * size
        self.solve_cost += costs.SPARSE_PRODUCT * len(structure.rows)

    def factor(self, values: Values) -> Stack:
        """Factorise a batch of matrices."""
        members = map(self._member, values.entries.T, values.magnitudes.T)
        return Stack(list(members), len(self._structure.rank))

    def _member(self, entries: Array, magnitudes: Array) -> Factor | None:
        lower = np.zeros(self._structure.entries)
        lower[self._places] = entries[self._inside]
        try:
            factor = SupernodalFactor(self._structure, lower, parallel=False)
        except BreakdownError:
            return None
        white = factor.whiten(-entries[-factor.size :])
        factor.located(factor.colour(white), (white @ white - entries[factor.size]) / 2)
        # A step of one sd along every whitened axis shows a weakly held direction.
        squares = factor.mean**2 + factor.colour(np.copysign(1.0, white)) ** 2
        factor.error = rounding_error(magnitudes, np.append(squares, 1.0))
        return factor


def _divide(structure: Structure, parallel: bool) -> tuple[list[Array], Array]:
    """Return the supernodes of each thread's subtrees, and the ancestors that they share."""
    with blas.single_threaded() as threads:
        threads = min(threads, _MOST_THREADS)
    if parallel and threads > 1 and len(structure.rank) >= _PARALLEL_SIZE:
        owner = kernels.divide_tree(structure, threads)
        if threads * np.diff(structure.value_start)[owner < 0].sum() < structure.entries:
            return [np.flatnonzero(owner == k) for k in range(threads)], np.flatnonzero(owner < 0)
    return [], np.arange(len(structure.first) - 1)
