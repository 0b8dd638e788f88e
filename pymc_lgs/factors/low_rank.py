"""A sparse precision plus a few dense rows, with nothing of size latents² formed.

Beside the dense factor, it makes "exact: regression, 100 x 5,000, flat intercept, floor" 90 times
as fast.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from pymc_lgs.factors.base import CANCELLATION, BreakdownError, Factor
from pymc_lgs.factors.dense import DenseFactor
from pymc_lgs.precision.sparse import LowRank, SparseMatrix
from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array

# Rounding that leaves the update's span enters variances squared, so this leaves ten digits.
_STIFFEST = 1e20


def updated_factor(
    matrix: SparseMatrix, update: LowRank, factorise: Callable[[SparseMatrix], Factor]
) -> tuple[Factor, Array]:
    """Return the factor of a sparse matrix plus an update, and what was added to the diagonal.

    The sparse matrix alone may be singular, as with a flat intercept or an intrinsic prior. So
    a few latents are pinned by adding to its diagonal, and the update takes the pins out again.
    """
    pins = _pins(matrix, update)
    pinned = np.flatnonzero(pins)
    if len(pinned):
        units = np.zeros((len(pinned), len(pins)))
        units[np.arange(len(pinned)), pinned] = 1
        update = LowRank.joined([update, LowRank(units, np.diag(-pins[pinned]))])
    base = factorise(matrix._replace(diagonal=matrix.diagonal + pins))
    with blas.threads_for(update.rows.size * len(update.rows)):
        return UpdatedFactor(base, update), pins


def _pins(matrix: SparseMatrix, update: LowRank) -> Array:
    diagonal, rows, added = matrix.diagonal, update.rows, update.magnitude
    pins = np.zeros(len(diagonal))
    if len(matrix.pairs.row) or matrix.strips:
        heaviest = np.abs(rows).argmax(axis=1)
        pins[heaviest] = np.abs(diagonal[heaviest])
    # Each latent competes with the others for what the rows say, so it gets only a share.
    ratios = np.divide(added, diagonal, out=np.full(len(added), np.inf), where=diagonal > 0)
    share = added / (1 + np.median(ratios) * len(added) / len(rows))
    vague = diagonal < 1e-3 * share
    if vague.sum() <= len(rows):
        pins[vague] = share[vague]
    return pins


def _is_resolved(small: Factor, upper: Array, inner: Array) -> bool:
    """Say whether ``I + upper @ inner @ upper.T`` keeps eight digits through its rounding."""
    magnitude = 1 + np.einsum("ij,ij->i", np.abs(upper) @ np.abs(inner), np.abs(upper))
    # Each of the update's rows was rounded as a whole. That matters if they are nearly dependent,
    # in proportion to a row's length times its pull on the latents.
    roots = small.whiten(upper)
    pulls = small.colour(roots)
    lengths, sds, pull, gain = (
        np.linalg.norm(columns, axis=0) for columns in (upper, roots, pulls, pulls @ inner)
    )
    return bool(
        magnitude.max() < _STIFFEST
        and magnitude @ small.inverse_diagonal < CANCELLATION
        and (lengths * gain < CANCELLATION).all()
        and (lengths * pull <= CANCELLATION * sds**2).all()
    )


def _thin_qr(tall: Array) -> tuple[Array, Array]:
    """Return Householder's QR, overwriting `tall`, by matrix products even for few columns."""
    width = tall.shape[1]
    reflectors, mixing, _ = lapack.dgeqrt(width, tall, overwrite_a=True)
    upper, identity = np.triu(reflectors[:width]), np.eye(width)
    reflectors[:width] = np.tril(reflectors[:width], -1) + identity
    basis = reflectors @ (-np.triu(mixing) @ reflectors[:width].T)
    basis[:width] += identity
    return basis, upper


class UpdatedFactor(Factor):
    """The factor of ``base + update``, by Woodbury's identity in an orthonormal basis.

    Where the base is whitened the precision is the identity, except on the span of the update's
    rows. There it is a small dense matrix.
    """

    def __init__(self, base: Factor, update: LowRank) -> None:
        self.size = base.size
        self.method = f"{base.method} with a low-rank update"
        self._base = base
        whitened = base.whiten(update.rows.T)
        # Taking the stiffest rows first grades the small matrix, which Cholesky tolerates.
        stiffness = np.einsum("ij,ij->j", whitened, whitened) * np.abs(update.inner.diagonal())
        order = np.argsort(-stiffness)
        self._basis, upper = _thin_qr(whitened.T[order].T)
        inner, identity = update.inner[np.ix_(order, order)], np.eye(len(upper))
        self._small = DenseFactor.cholesky(identity + upper @ inner @ upper.T)
        if not _is_resolved(self._small, upper, inner):
            raise BreakdownError
        self.log_determinant = base.log_determinant + self._small.log_determinant

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        inside, outside = self._project(columns)
        return self._base.colour(outside + self._basis @ self._small.colour(inside))

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        inside, outside = self._project(self._base.whiten(columns))
        return outside + self._basis @ self._small.whiten(inside)

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        inside, outside = self._project(self._base.whiten(columns))
        # The first projection leaves rounding error on the span, where the answer may be tiny.
        outside = self._project(outside)[1]
        return self._base.colour(outside + self._basis @ self._small.solve(inside))

    def roots(self, columns: Array) -> Array:
        """Return a root of the columns' covariance, keeping its two orthogonal parts apart."""
        inside, outside = self._project(self._base.whiten(columns))
        return np.concatenate([outside, self._small.whiten(inside)])

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the base's pattern."""
        left, right = self._correction
        change = np.einsum("ij,ij->i", left[row], right[column])
        return self._base.inverse_entries(row, column) + change

    @cached_property
    def inverse_diagonal(self) -> Array:
        """The variance of each latent."""
        base = self._base.inverse_diagonal
        variances = base + np.einsum("ij,ij->i", *self._correction)
        cancelled = np.flatnonzero(~(base < 0.1 * CANCELLATION * variances))
        # Each costs a solve. Over a diagonal base they cannot outnumber the update's rows.
        if len(cancelled) > 2 * self._small.size:
            raise BreakdownError
        if len(cancelled):
            latents = LinearMap.identity(self.size)
            variances[cancelled] = self._variances_from_roots(latents, cancelled)
        return variances

    @property
    def uncancelled_diagonal(self) -> Array:
        """The larger of each latent's variances with and without the update."""
        return np.maximum(self._base.inverse_diagonal, self.inverse_diagonal)

    @cached_property
    def _correction(self) -> tuple[Array, Array]:
        """Two thin matrices whose product the update adds to the covariance."""
        spread, identity = self._base.colour(self._basis), np.eye(self._small.size)
        with blas.threads_for(spread.size * len(identity)):
            return spread @ (self._small.solve(identity) - identity), spread

    def _project(self, columns: Array) -> tuple[Array, Array]:
        inside = self._basis.T @ columns
        return inside, columns - self._basis @ inside
