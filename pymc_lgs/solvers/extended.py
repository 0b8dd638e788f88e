"""Sparse Cholesky in double-double arithmetic, for problems that float64 cannot resolve."""

from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.errors import TooLargeError
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers import extended_kernels as kernels
from pymc_lgs.solvers.factor import LONGEST_ROW, Factor
from pymc_lgs.solvers.linear_map import LinearMap, row_slices
from pymc_lgs.solvers.problem import Problem
from pymc_lgs.solvers.products import product_count
from pymc_lgs.solvers.structure import Structure

_STEPS = 20  # in one product and sum of pairs
_MOST_FLOPS = 1e11  # several minutes
_INSTEAD = "Centre the covariates, use more informative priors, or remove a redundant term."


class ExtendedFactor(Factor):
    """``L @ diag(pivots) @ L.T``, with the precision formed and factorised in pairs of floats.

    A pivot that is not positive is replaced by one of the size of its rounding error. That gives
    a huge variance to just those latents that the problem does not identify.

    Attributes
    ----------
    magnitude : ndarray
        The precision's diagonal as it would be if no terms cancelled.
    """

    method = "double-double Cholesky"

    def __init__(self, problem: Problem) -> None:
        self.size = problem.size
        blocks = [
            (_csr(residual.matrix), weights, None if partner is None else _csr(partner.matrix))
            for residual, weights, partner in problem.blocks
        ]
        self._structure = structure = Structure.of(self.size, *_pattern(blocks, self.size))
        _require_time(structure.flops, self.size)
        _require_memory(7 * structure.entries, self.size)
        sums, magnitude = np.zeros((structure.entries, 3)), np.zeros(self.size)
        for left, weights, right in blocks:
            other = left if right is None else right
            kernels.accumulate(
                structure,
                sums,
                magnitude,
                self._positioned(left),
                np.array(np.broadcast_to(weights, left.shape[:1]), float),
                self._positioned(other),
                right is None,
                steps=_STEPS * product_count(left, other),
            )
        magnitude[magnitude == 0] = 1
        self.magnitude = magnitude[structure.rank]
        self._lower = kernels.factorise(structure, sums, magnitude, steps=_STEPS * structure.flops)
        pivots = structure.placed(self._lower[structure.diagonal_places(), 0])
        self.log_determinant = float(np.log(pivots).sum())

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        return self._substitute(columns, forward=False, backward=True)[self._structure.rank]

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._substitute(self._structure.placed(columns), forward=True, backward=False)

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        placed = self._structure.placed(columns)
        return self._substitute(placed, forward=True, backward=True)[self._structure.rank]

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the factor's pattern."""
        places = self._structure.places(row, column)
        return np.where(places < 0, np.nan, self._inverse[places, 0])

    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""
        return self._covariance_from_roots(rows)

    def variances(self, rows: LinearMap) -> Array:
        """Return the variance of each element of ``rows @ z``."""
        variances = np.empty(rows.shape[0])
        width = sum(values.shape[1] for values, _ in rows.split()[0])
        for chunk in row_slices(len(variances), 2**22 // (width + 1)):
            matrix = _csr(rows.rows(chunk))
            variances[chunk] = kernels.quadratic_forms(
                self._structure,
                self._inverse,
                self._positioned(matrix),
                max(LONGEST_ROW, int(self._structure.entries**0.5)),
                steps=_STEPS * product_count(matrix, matrix),
            )
        if len(unknown := np.flatnonzero(np.isnan(variances))):
            variances[unknown] = self._variances_from_roots(rows, unknown)
        return variances

    @cached_property
    def _inverse(self) -> Array:
        return kernels.invert(self._structure, self._lower, steps=_STEPS * self._structure.flops)

    def _positioned(self, matrix: sparse.csr_array) -> kernels.Rows:
        starts, positions = matrix.indptr.astype(np.intp), self._structure.rank[matrix.indices]
        return kernels.Rows(starts, positions, matrix.data)

    def _substitute(self, columns: Array, forward: bool, backward: bool) -> Array:
        vectors = np.array(np.atleast_2d(columns.T), float, order="C")
        steps = 2 * _STEPS * self._structure.entries * len(vectors)
        kernels.substitute(self._structure, self._lower, vectors, forward, backward, steps=steps)
        return vectors.T.reshape(columns.shape)


def _require_memory(floats: float, size: int) -> None:
    require_memory(floats, f"Extended precision for {size:,} latents", _INSTEAD)


def _require_time(flops: float, size: int) -> None:
    if flops > _MOST_FLOPS:
        raise TooLargeError(f"Extended precision for {size:,} latents takes too long. {_INSTEAD}")


def _csr(matrix: LinearMap) -> sparse.csr_array:
    dense = sum(values.size for values, _ in matrix.split()[0])
    _require_memory(6 * dense, matrix.shape[1])
    return matrix.tocsr()


def _pattern(
    blocks: list[tuple[sparse.csr_array, float | Array, sparse.csr_array | None]], size: int
) -> tuple[Array, Array]:
    """Return the rows and columns at which the precision can be nonzero."""
    pattern = sparse.csr_array((size, size), dtype=bool)
    for left, _, right in blocks:
        other = left if right is None else right
        products = product_count(left, other)
        longest = np.minimum(np.diff(left.indptr), np.diff(other.indptr)).max(initial=0)
        _require_time(float(longest) ** 3 / 3, size)
        _require_memory(4 * min(products, size**2), size)
        if size**2 <= min(products, 2**16):
            return np.tril_indices(size)
        pattern = pattern + left.astype(bool).T @ other.astype(bool)
    return pattern.nonzero()
