"""Integrate many independent latents that are seen through few rows, in the space of those rows.

On the benchmark's "regression, 100 x 5,000", summing the latents of one scale once gains 3x alone.
"""

from functools import cached_property
from typing import Self

import numpy as np

from pymc_lgs.factors.batch import Batch, rounding_error, with_constant
from pymc_lgs.factors.levels import cholesky
from pymc_lgs.integration.method import Method
from pymc_lgs.precision.columns import ExpandedColumns, Monomials, expand, monomials_at
from pymc_lgs.precision.gram import Terms, gram, terms_of
from pymc_lgs.precision.parametric import Precision
from pymc_lgs.precision.reduction import longest_row
from pymc_lgs.problem.parametric import ParametricBlock, block_rows, rows_with_products
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, distinct

_SHORTEST_ROW = 100
_MOST_GROUPS = 32


class Woodbury(Method):
    """Woodbury's identity.

    Parameters
    ----------
    size : int
        The number of latents.
    prior : Terms
        The rest of the problem, in which no two latents meet.
    rows : ExpandedColumns
        The residuals that join the latents, with at most one expanded column for each latent.
    weights : float or ndarray
        Their weights, which are constant and not negative.
    """

    name = "Woodbury's identity"

    def __init__(
        self, size: int, prior: Terms, rows: ExpandedColumns, weights: float | Array
    ) -> None:
        self.size = size
        self._prior = Precision(size, prior)
        matrix = rows.arrays()[0] * np.sqrt(np.reshape(weights, (-1, 1)))
        example, factor = distinct(rows.factors)
        self._table, latent = rows.factors[:, example], rows.column < size
        self._design = np.zeros((size, len(matrix)))
        self._design[rows.column[latent]] = matrix.T[latent]
        self._factor = np.zeros(size, np.intp)
        self._factor[rows.column[latent]] = factor[latent]
        self._offsets, self._offset_factor = matrix.T[~latent], factor[~latent]
        self._columns = Monomials(self._table[:, np.append(self._factor, self._offset_factor)])
        self._groups = self._grouped(prior)
        order = len(matrix)
        summing = self._design.size * (costs.ELEMENT + costs.DENSE_PRODUCT * order)
        self.cost = 20 * costs.ELEMENT * size + 4 * costs.cholesky(order)
        self.cost += summing if self._groups is None else 0
        self.gradient_cost = self.cost + 1.3 * summing
        self.floats, self.fewest = max(size, order**2), 8

    @classmethod
    def of(cls, blocks: list[ParametricBlock], size: int) -> Self | None:
        """Return the method for the sum of `blocks`, or None if that lacks the structure."""
        long = [block for block in blocks if size > _SHORTEST_ROW and longest_row(block) > size / 2]
        if len(long) != 1:
            return None
        block, dense = long[0], rows_with_products(long[0])
        data = block_rows(block, dense)
        squares = data.partner is None and not np.any(data.coefficient)
        if not (squares and 0 < dense.sum() < size / 2 and np.min(data.weights) >= 0):
            return None
        rest = [each for each in blocks if each is not block]
        rest += [] if dense.all() else [block_rows(block, ~dense)]
        rows = expand([data.residual], size)
        if max(map(longest_row, rest), default=2) > 1 or np.bincount(rows.column)[:size].max() > 1:
            return None
        prior = terms_of([gram(each, size) for each in rest], size)
        if ((prior.row != prior.column) & (prior.row < size)).any():
            return None
        return cls(size, prior, rows, data.weights)

    def factor(self, coefficients: Array) -> "WoodburyFactor":
        """Return the Gaussians of a chunk of rows."""
        size, order = self._design.shape
        entries, magnitudes, *_ = self._prior.values(coefficients.T)
        entries = np.ascontiguousarray(entries.T)
        variance, border = 1 / entries[:, :size], entries[:, size + 1 :]
        mean = -border * variance
        factors = monomials_at(self._table, coefficients.T).T
        scale = factors.take(self._factor, axis=1)
        if self._groups is None:
            roots = (self._design * each[:, None] for each in scale * np.sqrt(variance))
            kernel = np.array([root.T @ root for root in roots])
        else:
            example, sums = self._groups
            shares = scale[:, example] ** 2 * variance[:, example]
            kernel = (shares @ sums).reshape(-1, order, order)
        offset = factors[:, self._offset_factor] @ self._offsets
        factor = WoodburyFactor(mean, variance, scale, self._design, offset, kernel)
        factor.peak -= (entries[:, size] + np.einsum("bi,bi->b", border, mean)) / 2
        factor.error += rounding_error(magnitudes, with_constant((mean**2 + variance).T, 1.0))
        return factor

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for a chunk of rows."""
        factor = self.factor(coefficients)
        squares = with_constant(factor.inverse_diagonal + factor.mean**2, 1.0)
        gradients = self._prior.gradient(coefficients.T, np.vstack([squares, factor.mean]))
        slopes = factor.mean.T * factor.alignment + factor.reach * factor.leverage
        each = np.vstack([slopes.T, self._offsets @ factor.residual.T])
        gradients -= self._columns.pull_back(coefficients.T, each)
        return factor.log_normalizer, factor.error, gradients.T

    def _grouped(self, prior: Terms) -> tuple[Array, Array] | None:
        """Sum the latents whose variances keep fixed ratios, if they fall into a few groups.

        Returns one latent of each group, and the group's covariance per variance of that latent.
        """
        own = (prior.row == prior.column) & (prior.row < self.size)
        if not np.array_equal(np.sort(prior.row[own]), np.arange(self.size)):
            return None
        order = np.flatnonzero(own)[np.argsort(prior.row[own])]
        example, group = distinct([self._factor, prior.monomial[order]])
        if len(example) > _MOST_GROUPS:
            return None
        precision = prior.value[order]
        relative = self._design * (precision[example[group]] / precision)[:, None]
        members = (group == each for each in range(len(example)))
        return example, np.array([(self._design[m].T @ relative[m]).ravel() for m in members])


class WoodburyFactor(Batch):
    """Independent latents with the residuals ``(scale * z) @ design + offset``, of unit weight.

    `mean` and `variance` are the prior's, and `kernel` the residuals' covariance under it. Each
    argument but `design`, and each attribute that `Factor` lacks, has the batch as its first axis.

    Attributes
    ----------
    reach : ndarray
        Times `design`, the prior covariance of the latents with the residuals.
    residual : ndarray
        The residuals' posterior mean.
    """

    method = Woodbury.name

    def __init__(
        self,
        mean: Array,
        variance: Array,
        scale: Array,
        design: Array,
        offset: Array,
        kernel: Array,
    ) -> None:
        self.size, self._design, self.reach = len(design), design, scale * variance
        self._prior_mean, self._variance, self._scale = mean, variance, scale
        diagonal = np.einsum("bii->bi", kernel)
        diagonal += 1.0
        self._root = cholesky(kernel)
        pivots = np.einsum("bii->bi", self._root)
        self.log_determinant = 2 * np.log(pivots).sum(axis=1) - np.log(variance).sum(axis=1)
        failed = ~np.isfinite(pivots).all(axis=1)
        kernel[failed] = self._root[failed] = np.eye(design.shape[1])
        self._inverse = np.linalg.inv(kernel)
        offset = offset + (scale * mean) @ design
        self.residual = _times(self._inverse, offset)
        self.peak = -np.einsum("bi,bi->b", offset, self.residual) / 2
        squares = np.einsum("bii->bi", self._inverse) + self.residual**2
        self.error = rounding_error(diagonal.T, squares.T)

    @cached_property
    def alignment(self) -> Array:
        """The product of each latent's column of the design with `residual`."""
        return self.residual @ self._design.T

    @cached_property
    def leverage(self) -> Array:
        """The squared length of each latent's column, in the metric of the rows' covariance."""
        design = self._design
        return np.array([np.einsum("ij,ij->i", design @ each, design) for each in self._inverse])

    @cached_property
    def mean(self) -> Array:
        """The mean of ``z``."""
        return (self._prior_mean - self.reach * self.alignment).T

    @cached_property
    def inverse_diagonal(self) -> Array:
        """The variance of each latent."""
        return (self._variance - self.reach**2 * self.leverage).T

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance."""
        shared = np.einsum("bkj,kj->bk", self._design[row] @ self._inverse, self._design[column])
        shared *= self.reach[:, row] * self.reach[:, column]
        return (self._variance[:, row] * (row == column) - shared).T

    def draw(self, which: Array, rng: np.random.Generator, wanted: Array | slice) -> Array:
        """Correct draws from the prior by simulated residuals, which is Matheron's rule."""
        draws = np.sqrt(self._variance[which]) * rng.standard_normal((len(which), self.size))
        simulated = (self._scale[which] * draws) @ self._design
        simulated += rng.standard_normal(simulated.shape)
        residual = _times(self._inverse[which], simulated) + self.residual[which]
        draws += self._prior_mean[which]
        return draws[:, wanted] - self.reach[which][:, wanted] * (residual @ self._design[wanted].T)

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance that Andrews (1968) gives."""
        deviations = np.sqrt(self._variance) * columns.T
        pull = _times(self._andrews, (self._scale * deviations) @ self._design)
        return (deviations - self.reach * (pull @ self._design.T)).T

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        pull = _times(self._andrews.mT, (self.reach * columns.T) @ self._design)
        return (np.sqrt(self._variance) * (columns.T - self._scale * (pull @ self._design.T))).T

    @cached_property
    def _andrews(self) -> Array:
        return np.linalg.inv((self._root + np.eye(self._design.shape[1])) @ self._root.mT)


def _times(matrices: Array, rows: Array) -> Array:
    return (matrices @ rows[:, :, None])[:, :, 0]
