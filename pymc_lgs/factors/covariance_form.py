"""Independent latents seen through dense rows, solved by factorising the rows' covariance.

Every answer is then the prior less a correction. That cancels by at most the *stiffness*: the
most that the rows multiply the precision by, in any direction. Stiffer problems are declined.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np

from pymc_lgs.factors.accuracy import TOLERANCE, is_sum_of_squares
from pymc_lgs.factors.base import BreakdownError, Factor, is_selection, row_products, scale_rows
from pymc_lgs.factors.dense import DenseFactor
from pymc_lgs.factors.kernel import KernelFactor, divided
from pymc_lgs.precision.dense import require_dense_memory
from pymc_lgs.precision.products import gram, longest_sum
from pymc_lgs.precision.sparse import SparsePrecision, is_dense, sparse_precision
from pymc_lgs.problem.fixed import Problem
from pymc_lgs.problem.linear_map import LinearMap, consecutive_columns
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array, is_uniform
from pymc_lgs.runtime.chunks import slices


class CovarianceForm(Factor):
    """The factor of ``diag(1 / prior) + rows.T @ diag(1 / noise) @ rows``.

    Parameters
    ----------
    prior, noise : ndarray
        The variances of the latents, and of the rows' noise.
    rows : ndarray
        Held by reference.
    kernel : ndarray
        ``rows @ diag(prior) @ rows.T``, with zeros above the diagonal. It is overwritten.
    terms : float
        The longest sum behind an entry of `kernel` or `prior`.

    Attributes
    ----------
    magnitude : ndarray
        A bound on the precision's diagonal.

    Raises
    ------
    BreakdownError
        If this form might keep fewer than eight digits.
    """

    method = "Cholesky in covariance form"

    def __init__(
        self, prior: Array, rows: Array, noise: Array, kernel: Array, terms: float
    ) -> None:
        # Adding up n equal terms can lose about n / 10 units in the last place.
        rounding = EPSILON * max(terms, 100) / 10
        stiffness = trace = float((1 + kernel.diagonal() / noise).sum())
        if not rounding * trace < TOLERANCE:
            stiffness = 1 + _largest_row_sum(kernel, noise**-0.5)
        if not rounding * stiffness < TOLERANCE:
            raise BreakdownError
        self._seen = KernelFactor(kernel, noise)
        if stiffness != trace and not rounding * self._seen.inflations.sum() < TOLERANCE:
            raise BreakdownError
        self._prior, self._rows = prior, rows
        self.size, self.magnitude = len(prior), stiffness / prior
        self.log_determinant = self._seen.log_determinant - float(
            np.log(noise).sum() + np.log(prior).sum()
        )

    @classmethod
    def of(cls, problem: Problem, precision: SparsePrecision) -> Self:
        """Factorise a diagonal precision with an update of squares, or raise `BreakdownError`."""
        prior, update = _prior_variances(problem, precision), precision.update
        if update is None or 2 * len(update.rows) > problem.size:
            raise BreakdownError
        weights = update.inner.diagonal()
        if np.count_nonzero(update.inner) > len(weights) or not (weights > 0).all():
            raise BreakdownError
        kernel = gram([update.rows.T], prior[0] if (prior == prior[0]).all() else prior)
        terms = max(longest_sum(problem.size), precision.rounding.terms.max())
        return cls(prior, update.rows, 1 / weights, kernel, terms)

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        with self._threads(columns):
            pull = self._seen.solve(self._times(scale_rows(columns, self._prior)))
            return scale_rows(columns - self._times(pull, transpose=True), self._prior)

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance that Andrews (1968) gives."""
        with self._threads(columns):
            deviations = scale_rows(columns, np.sqrt(self._prior))
            half = divided(self._shifted, self._times(deviations))
            pull = self._times(divided(self._seen.lower, half, transpose=True), transpose=True)
            return deviations - scale_rows(pull, self._prior)

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        with self._threads(columns):
            half = self._seen.whiten(self._times(scale_rows(columns, self._prior)))
            pull = self._times(divided(self._shifted, half, transpose=True), transpose=True)
            return scale_rows(columns - pull, np.sqrt(self._prior))

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance."""
        return self._prior[row] * (row == column) - row_products(self._gains, row, column)

    @cached_property
    def inverse_diagonal(self) -> Array:
        """The variance of each latent."""
        count, inverse, explained = len(self._rows), self._seen.inverse_root, np.empty(self.size)

        def fill(chunks: Sequence[slice]) -> None:
            for chunk in chunks:
                first = self._first_row(chunk.start)
                white = self._rows[first:, chunk].copy()
                (height, width), corner = white.shape, inverse[first:, first:]
                flags = b"R", b"U", b"N", b"N"
                blas.call("dtrmm", *flags, width, height, 1.0, corner, count, white, width)
                explained[chunk] = np.einsum("ij,ij->j", white, white)

        blas.in_step(fill, slices(self.size, count, fewest=256), count, 4)
        variances = self._prior * (1 - self._prior * explained)
        # Substitution is slower than a product with the inverse, but its errors cancel.
        if len(sharp := np.flatnonzero(variances < 1e-3 * self._prior)):
            prior = self._prior[sharp]
            variances[sharp] = self._seen.variances(prior, self._rows[:, sharp] * prior)
        return variances

    @property
    def uncancelled_diagonal(self) -> Array:
        """The prior variances."""
        return self._prior

    def _first_row(self, latent: int) -> int:
        """Return the first row that reads this latent or a later one."""
        return 0

    @cached_property
    def _gains(self) -> Array:
        """The covariance of each latent with the whitened observations."""
        return self._seen.whiten(self._rows * self._prior).T

    @cached_property
    def _shifted(self) -> Array:
        return self._seen.lower + np.diag(np.sqrt(self._seen.noise))

    def _times(self, columns: Array, transpose: bool = False) -> Array:
        return (self._rows.T if transpose else self._rows) @ columns

    def _threads(self, columns: Array) -> AbstractContextManager[Any]:
        return blas.threads_for(2 * len(self._rows) * columns.size)


class KernelForm(CovarianceForm):
    """The case in which the rows are the triangular root of a known kernel matrix.

    The variances of the function then need only the factor's inverse: three cubic steps in all,
    the root's own included, which makes "exact: GP, 4,000 points" 1.7 times as fast. Draws and
    covariances are cheaper from the factor of the precision, which is made when first asked for.
    """

    @classmethod
    def of_problem(cls, problem: Problem) -> Self:
        """Factorise noisy values of a kernel root times white noise, or raise `BreakdownError`."""
        for block, known in product(problem.blocks, problem.kernels):
            if scale := _multiple_of(known.root, block.residual.matrix):
                break
        else:
            raise BreakdownError
        rest = replace(problem, blocks=tuple(b for b in problem.blocks if b is not block))
        if len(rest.blocks) + 1 != len(problem.blocks) or is_dense(rest):
            raise BreakdownError
        precision = sparse_precision(rest)
        prior = _prior_variances(problem, precision)
        if precision.update is not None or (prior != prior[0]).any():
            raise BreakdownError
        require_dense_memory(problem.size)
        kernel = np.tril(known.kernel)
        if prior[0] != 1:
            kernel *= prior[0]
        noise = 1 / (np.broadcast_to(block.weights, problem.size) * scale**2)
        if not np.isfinite(noise).all():
            raise BreakdownError
        return cls(prior, known.root, noise, kernel, precision.rounding.terms.max())

    def variances(self, rows: LinearMap) -> Array:
        """Return the variance of each element of ``rows @ z``."""
        if not (scale := _multiple_of(self._rows, rows)):
            return super().variances(rows) if _selects(rows) else self._dense.variances(rows)
        seen, variances = self._seen, self._seen.fitted_variances()
        # This cancels where a row says little of its own value.
        if len(vague := np.flatnonzero(~(seen.prior_variances + seen.noise < 1e6 * variances))):
            variances[vague] = self._dense.variances(LinearMap.of(self._rows[vague]))
        return scale**2 * variances

    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""
        return self._dense.covariance(rows)

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        return self._dense.colour(columns)

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._dense.whiten(columns)

    @cached_property
    def _dense(self) -> DenseFactor:
        require_dense_memory(self.size)
        precision = gram([self._rows], 1 / self._seen.noise)
        precision.flat[:: self.size + 1] += 1 / self._prior
        return DenseFactor.cholesky(precision)

    def _first_row(self, latent: int) -> int:
        return latent


def _prior_variances(problem: Problem, precision: SparsePrecision) -> Array:
    """Return the inverse of the sparse part, which must be a positive diagonal."""
    diagonal, pairs, strips = precision.matrix
    if len(pairs.row) or strips or not (is_sum_of_squares(problem) and (diagonal > 0).all()):
        raise BreakdownError
    return 1 / diagonal


def _largest_row_sum(lower: Array, scales: Array) -> float:
    """Bound the eigenvalues of a symmetric matrix with its rows and columns scaled."""
    sizes = np.abs(lower)
    with blas.single_threaded():
        return float((scales * (sizes @ scales + scales @ sizes - sizes.diagonal() * scales)).max())


def _multiple_of(root: Array, matrix: LinearMap) -> float:
    """Return the number by which a map multiplies this very array, or else zero."""
    if len(matrix.parts) != 1 or matrix.shape != root.shape:
        return 0.0
    values, mixing = matrix.parts[0]
    if getattr(values, "__array_interface__", None) != root.__array_interface__:
        return 0.0
    if mixing is None:
        return 1.0
    return float(mixing.data[0]) if consecutive_columns(mixing) and is_uniform(mixing.data) else 0.0


def _selects(rows: LinearMap) -> bool:
    panels, scattered = rows.split()
    return not panels and scattered is not None and is_selection(scattered)
