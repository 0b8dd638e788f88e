"""The route for many independent latents seen through few rows, in the space of those rows."""

from typing import NamedTuple, Self

import numpy as np

from pymc_lgs.factors.elimination import dense_cost
from pymc_lgs.factors.levels import cholesky
from pymc_lgs.integration.integrator import Chunk, FastRoute
from pymc_lgs.precision.assembly import Assembly, rounding_error
from pymc_lgs.precision.columns import ExpandedColumns, Products, expand, monomials_at
from pymc_lgs.precision.gram import dense_matrix, gram
from pymc_lgs.precision.reduction import Terms, longest_row, terms_of
from pymc_lgs.problem.parametric import ParametricBlock, block_rows, rows_with_products
from pymc_lgs.runtime.arrays import Array, distinct

_SHORTEST_ROW = 100
_MOST_GROUPS = 32


class _Conditioned(NamedTuple):
    """A chunk of points. The batch is the first axis."""

    scale: Array
    """The product of coefficients by which each latent enters the rows."""
    variance: Array
    mean: Array
    """The prior's."""
    inverse: Array
    """The inverse of the rows' covariance."""
    residual: Array
    """The rows' posterior mean."""
    log_normalizer: Array
    error: Array


class Woodbury(FastRoute):
    """Woodbury's identity.

    Parameters
    ----------
    size : int
        The number of latents.
    prior : Terms
        The rest of the problem, in which no two latents meet.
    rows : ExpandedColumns
        The residuals that join the latents, with at most one extended column for each latent.
    weights : float or ndarray
        Their weights, which are constant and not negative.
    """

    method = "Woodbury's identity"

    def __init__(
        self, size: int, prior: Terms, rows: ExpandedColumns, weights: float | Array
    ) -> None:
        self.size = size
        slots = np.where(prior.row == prior.column, prior.row, size + 1 + prior.column)
        self._prior = Assembly(prior, slots, 2 * size + 1, size + 1)
        matrix = dense_matrix(rows) * np.sqrt(np.reshape(weights, (-1, 1)))
        example, factor = distinct(rows.factors)
        self._table, latent = rows.factors[:, example], rows.column < size
        self._design = np.zeros((size, len(matrix)))
        self._design[rows.column[latent]] = matrix.T[latent]
        self._factor = np.zeros(size, np.intp)
        self._factor[rows.column[latent]] = factor[latent]
        self._offsets, self._offset_factor = matrix.T[~latent], factor[~latent]
        columns = np.concatenate([self._factor, self._offset_factor])
        self._columns = Products(self._table[:, columns])
        self._groups = self._grouped(prior)
        order = len(matrix)
        summing = size * order * (1e-9 + 2e-11 * order) if self._groups is None else 0
        self.cost = 2e-8 * size + 4 * dense_cost(order) + summing
        self.gradient_cost = self.cost + size * order * (1e-9 + 4e-11 * order)
        self.floats, self.fewest = max(size, order**2), 8

    @classmethod
    def of(cls, blocks: list[ParametricBlock], size: int) -> Self | None:
        """Return the route for the sum of `blocks`, or None if that lacks the structure."""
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
        rows = expand(data.residual, size)
        if max(map(longest_row, rest), default=2) > 1 or np.bincount(rows.column)[:size].max() > 1:
            return None
        prior = terms_of([gram(each, size) for each in rest])
        if ((prior.row != prior.column) & (prior.row < size)).any():
            return None
        return cls(size, prior, rows, data.weights)

    def solve(self, coefficients: Array) -> Chunk:
        """Solve the problem for each row of `coefficients`."""
        state = self._state(coefficients)

        def draw(which: Array, rng: np.random.Generator) -> Array:
            # Matheron's rule: correct a draw from the prior by a simulated residual.
            scale, variance = state.scale[which], state.variance[which]
            draws = np.sqrt(variance) * rng.standard_normal(variance.shape)
            simulated = (scale * draws) @ self._design
            simulated += rng.standard_normal(simulated.shape)
            residual = (state.inverse[which] @ simulated[:, :, None])[:, :, 0]
            draws -= scale * variance * ((residual + state.residual[which]) @ self._design.T)
            return draws + state.mean[which]

        return Chunk(state.log_normalizer, state.error, draw)

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for each row."""
        state = self._state(coefficients)
        reach = state.scale * state.variance
        leverage = np.array(
            [np.einsum("ij,ij->i", self._design @ each, self._design) for each in state.inverse]
        )
        alignment = state.residual @ self._design.T
        mean = state.mean - reach * alignment
        squares = state.variance - reach**2 * leverage + mean**2
        moments = np.vstack([squares.T, np.ones(len(mean)), mean.T])
        each = np.vstack(
            [(mean * alignment + reach * leverage).T, self._offsets @ state.residual.T]
        )
        gradients = self._prior.gradient(coefficients.T, moments)
        gradients -= self._columns.pull_back(coefficients.T, each)
        return state.log_normalizer, state.error, gradients.T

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

    def _state(self, coefficients: Array) -> _Conditioned:
        size, order = self._design.shape
        values, magnitudes = self._prior.at(coefficients.T)
        values = np.ascontiguousarray(values.T)
        variance, border = 1 / values[:, :size], values[:, size + 1 :]
        mean = -border * variance
        factors = monomials_at(self._table, coefficients.T).T
        scale = factors.take(self._factor, axis=1)
        if self._groups is None:
            roots = (self._design * each[:, None] for each in scale * np.sqrt(variance))
            covariance = np.array([root.T @ root for root in roots])
        else:
            example, sums = self._groups
            shares = scale[:, example] ** 2 * variance[:, example]
            covariance = (shares @ sums).reshape(-1, order, order)
        diagonal = np.einsum("bii->bi", covariance)
        diagonal += 1.0
        pivots = np.einsum("bii->bi", cholesky(covariance))
        covariance[~np.isfinite(pivots).all(axis=1)] = np.eye(order)
        inverse = np.linalg.inv(covariance)
        offset = (scale * mean) @ self._design + factors[:, self._offset_factor] @ self._offsets
        residual = (inverse @ offset[:, :, None])[:, :, 0]

        log_normalizer = (
            size * np.log(2 * np.pi)
            + np.log(variance).sum(axis=1)
            - 2 * np.log(pivots).sum(axis=1)
            - values[:, size]
            - np.einsum("bi,bi->b", border, mean)
            - np.einsum("bi,bi->b", offset, residual)
        ) / 2
        error = rounding_error(diagonal.T, (np.einsum("bii->bi", inverse) + residual**2).T)
        error += rounding_error(magnitudes, np.vstack([(mean**2 + variance).T, np.ones(len(mean))]))
        return _Conditioned(scale, variance, mean, inverse, residual, log_normalizer, error)
