"""Condition on noisy observations through their covariance, without inverting a prior.

Every answer is then the prior less a correction, and each user of `KernelFactor` judges how far
that may cancel. For independent latents seen through dense rows it is at most the *stiffness*: the
most that the rows multiply the precision by, in any direction. Stiffer problems are declined.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
from scipy import linalg

from pymc_lgs.factors.accuracy import TOLERANCE, is_sum_of_squares
from pymc_lgs.factors.base import BreakdownError, Factor, is_selection, row_products, scale_rows
from pymc_lgs.factors.dense import DenseFactor
from pymc_lgs.precision.dense import require_dense_memory
from pymc_lgs.precision.products import gram, longest_sum
from pymc_lgs.precision.sparse import SparsePrecision, is_dense, sparse_precision
from pymc_lgs.problem.fixed import LinearMap, Problem, consecutive_columns
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, LOG_ROOT_2PI, Array, is_uniform
from pymc_lgs.runtime.chunks import slices


class KernelFactor:
    """The Cholesky factor of a kernel matrix plus noise variances, or a `BreakdownError`.

    It overwrites the lower triangle of the matrix with `lower`, and ignores the rest. Methods that
    take `cross` want a column of covariances with the observations for each quantity of interest.
    """

    def __init__(self, kernel: Array, noise: Array) -> None:
        self.noise = noise
        self.prior_variances = kernel.diagonal().copy()
        self.lower = np.require(kernel, float, ["C", "W"])
        np.fill_diagonal(self.lower, self.prior_variances + noise)
        with blas.threads_for(len(noise) ** 3):
            if not factorise(self.lower):
                raise BreakdownError
        self.log_determinant = 2 * float(np.log(self.lower.diagonal()).sum())

    @cached_property
    def inverse_root(self) -> Array:
        """The inverse of the factor, in C order."""
        inverse, size = np.tril(self.lower), len(self.lower)
        with blas.threads_for(size**3):
            blas.call("dtrtri", b"U", b"N", size, inverse, max(size, 1), np.zeros(1, int))
        return inverse

    @cached_property
    def precisions(self) -> Array:
        """The diagonal of the inverse of the kernel plus noise."""
        return np.einsum("ij,ij->j", self.inverse_root, self.inverse_root)

    @property
    def inflations(self) -> Array:
        """Each observation's variance in units of what it would be if the others were known."""
        return (self.prior_variances + self.noise) * self.precisions

    def whiten(self, columns: Array) -> Array:
        """Multiply by the inverse of the factor."""
        return divided(self.lower, columns)

    def solve(self, columns: Array) -> Array:
        """Multiply by the inverse of the kernel plus noise."""
        return divided(self.lower, self.whiten(columns), transpose=True)

    def log_density(self, residuals: Array) -> float:
        """Return the log density of observations less their prior mean."""
        squares = (self.whiten(residuals) ** 2).sum()
        return float(-(squares + self.log_determinant) / 2 - len(residuals) * LOG_ROOT_2PI)

    def fitted_variances(self) -> Array:
        """Return the posterior variances of the values that were observed.

        This costs a third as much as `variances`, and is exact where the noise is small. Where the
        noise dwarfs the posterior it cancels, and `variances` does not.
        """
        return self.noise * (1 - self.noise * self.precisions)

    def variances(self, prior: Array, cross: Array) -> Array:
        """Return the posterior variances that go with some prior ones."""
        whitened = self.whiten(cross)
        return prior - np.einsum("ij,ij->j", whitened, whitened)

    def covariance(self, prior: Array, cross: Array, observed: Array | None) -> Array:
        """Return the posterior covariance of values, among which the observed may stand."""
        whitened = self.whiten(cross)
        with blas.threads_for(len(prior) * whitened.size):
            cov = prior - whitened.T @ whitened
            if observed is not None:
                # Where the noise is small that difference cancels, and this product does not.
                sharp = np.flatnonzero(self.noise < self.prior_variances)
                scaled, seen = np.zeros((len(observed), len(sharp))), observed[sharp]
                scaled[sharp, np.arange(len(sharp))] = self.noise[sharp]
                rows = self.whiten(scaled)
                cov[seen] = rows.T @ whitened
                cov[:, seen] = cov[seen].T
                cov[np.ix_(seen, seen)] = np.diag(self.noise[sharp]) - rows.T @ rows
        return cov


def divided(lower: Array, columns: Array, transpose: bool = False) -> Array:
    """Return the columns times the inverse of a lower triangle, or of its transpose."""
    with blas.threads_for(len(lower) * columns.size):
        return linalg.solve_triangular(lower, columns, int(transpose), True, check_finite=False)


def factorise(matrix: Array) -> bool:
    """Replace the lower triangle of a C-ordered matrix by its Cholesky factor, if there is one."""
    failed = np.zeros(1, int)
    blas.call("dpotrf", b"U", len(matrix), matrix, max(len(matrix), 1), failed)
    return not failed[0]


class CovarianceForm(Factor):
    """The factor of ``diag(1 / prior) + rows.T @ diag(1 / noise) @ rows``.

    `rows` is held by reference. `kernel`, which is overwritten, is the lower triangle of
    ``rows @ diag(prior) @ rows.T``, and `terms` the longest sum behind it or `prior`. `magnitude`
    bounds the precision's diagonal. The risk of keeping under eight digits is a `BreakdownError`.
    """

    method = "Cholesky in covariance form"
    _triangular = False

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
        log_variances = float(np.log(noise).sum() + np.log(prior).sum())
        self.log_determinant = self._seen.log_determinant - log_variances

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
            pull = self._seen.solve(self._rows @ scale_rows(columns, self._prior))
            return scale_rows(columns - self._rows.T @ pull, self._prior)

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance that Andrews (1968) gives."""
        with self._threads(columns):
            deviations = scale_rows(columns, np.sqrt(self._prior))
            half = divided(self._shifted, self._rows @ deviations)
            pull = self._rows.T @ divided(self._seen.lower, half, transpose=True)
            return deviations - scale_rows(pull, self._prior)

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        with self._threads(columns):
            half = self._seen.whiten(self._rows @ scale_rows(columns, self._prior))
            pull = self._rows.T @ divided(self._shifted, half, transpose=True)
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
                first = chunk.start if self._triangular else 0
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

    @cached_property
    def _gains(self) -> Array:
        """The covariance of each latent with the whitened observations."""
        return self._seen.whiten(self._rows * self._prior).T

    @cached_property
    def _shifted(self) -> Array:
        return self._seen.lower + np.diag(np.sqrt(self._seen.noise))

    def _threads(self, columns: Array) -> AbstractContextManager[Any]:
        return blas.threads_for(2 * len(self._rows) * columns.size)


class KernelForm(CovarianceForm):
    """The case in which the rows are the triangular root of a known kernel matrix.

    The variances of the function then need only the factor's inverse: three cubic steps in all,
    the root's own included, which makes "exact: GP, 4,000 points" 1.7 times as fast. Draws and
    covariances are cheaper from the factor of the precision, which is made when first asked for.
    """

    _triangular = True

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
            panels, scattered = rows.split()
            selects = not panels and scattered is not None and is_selection(scattered)
            return super().variances(rows) if selects else self._dense.variances(rows)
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
