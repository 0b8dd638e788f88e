"""Rows that stay apart: to be summed with any weights, or to have their variances read."""

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import Monomials, expand
from pymc_lgs.precision.products import panel_products
from pymc_lgs.problem.fixed import Part, stacked_mixing
from pymc_lgs.problem.parametric import ParametricMap
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, distinct, pairs_in_rows

_MOST_LISTED_PAIRS = 3e6


class Rows:
    """A map as a constant matrix ``A`` over expanded columns, and the pairs that meet in a row.

    The products of sparse columns are listed. Well-filled columns stay a dense panel unless they
    are few, so that the memory is linear in the entries. A batch is the last axis.

    Attributes
    ----------
    columns : ExpandedColumns
        What the columns of ``A`` stand for.
    left, right : ndarray
        The two columns of each pair, with ``left >= right``.
    floats, cost : float
        The largest array, and roughly the seconds, for each member of a batch.
    """

    def __init__(self, form: ParametricMap, size: int) -> None:
        self.columns = expand([form], size)
        self._monomials = Monomials(self.columns.factors)
        [self._matrix] = self.columns.matrices()
        (rows, width), (panels, _) = self._matrix.shape, self._matrix.split()
        dense = np.unique(stacked_mixing(panels, width).indices) if panels else np.empty(0, int)
        if rows * len(dense) ** 2 / 2 < _MOST_LISTED_PAIRS:
            dense = dense[:0]
        others = np.setdiff1d(np.arange(width), dense)
        self._panel, rest = (
            self._matrix.columns(dense).toarray(),
            self._matrix.columns(others).tocsr(),
        )
        touched = np.unique(rest.indices)
        self._rest, others = rest[:, touched], others[touched]
        self._listed, left, right = _listed(self._rest)
        self._lower = np.tril_indices(len(dense))
        ends = (
            np.concatenate([others[left], dense[self._lower[0]], others.repeat(len(dense))]),
            np.concatenate([others[right], dense[self._lower[1]], np.tile(dense, len(others))]),
        )
        self.left, self.right = np.maximum(*ends), np.minimum(*ends)
        self.floats = max(rows, len(self.left))
        self.cost = costs.multiplying(self._listed) / 2 + costs.ELEMENT * (
            rows + 3 * len(self.left)
        )
        self.cost += self._panel.size * (3 * costs.ELEMENT + costs.DENSE_PRODUCT * len(dense))

    @property
    def places(self) -> tuple[Array, Array]:
        """The elements of ``append(z, 1)`` that each pair joins."""
        return self.columns.column[self.left], self.columns.column[self.right]

    def gram(self, weights: Array) -> Array:
        """Return ``A.T @ diag(weights) @ A`` at each pair."""
        listed = self._listed.T @ weights
        if not self._panel.size:
            return listed
        side = [Part(self._panel)], self._rest
        products = filter(None, (panel_products(side, own, None) for own in weights.T))
        dense = [np.append(each.inner[self._lower], each.cross) for each in products]
        return np.vstack([listed, np.transpose(dense)])

    def gram_transposed(self, numbers: Array) -> Array:
        """Return, for each row, the sum over pairs of its product there times `numbers`."""
        ends = np.cumsum([self._listed.shape[1], len(self._lower[0])])
        listed, inners, crosses = np.split(numbers, ends)
        sums, width = self._listed @ listed, self._panel.shape[1]
        lower = np.zeros((width, width))
        for total, inner, cross in zip(sums.T, inners.T, crosses.T) if width else ():
            lower[self._lower] = inner
            product = self._panel @ lower + self._rest @ cross.reshape(-1, width)
            total += np.einsum("ij,ij->i", product, self._panel)
        return sums

    def moments(self, coefficients: Array, mean: Array, covariances: Array) -> tuple[Array, Array]:
        """Return each row's mean and variance, given the covariances of ``x`` at `places`."""
        scales = self._monomials.at(coefficients)
        pairs = scales[self.left] * scales[self.right]
        pairs *= covariances
        pairs[self.left != self.right] *= 2
        return self._matrix @ (scales * mean[self.columns.column]), self.gram_transposed(pairs)


def _listed(rows: sparse.csr_array) -> tuple[Array | sparse.csr_array, Array, Array]:
    """Return each row's product at each distinct pair of columns, and those pairs."""
    rows.sum_duplicates()
    lengths = np.diff(rows.indptr).astype(np.intp)
    left, right = pairs_in_rows(rows.indptr)
    values, left, right = (
        rows.data[left] * rows.data[right],
        rows.indices[left],
        rows.indices[right],
    )
    example, label = distinct([left, right])
    pointers = np.append(0, np.cumsum(lengths * (lengths + 1) // 2))
    matrix = sparse.csr_array((values, np.array(label), pointers), (len(lengths), len(example)))
    filled = 4 * matrix.nnz > np.prod(matrix.shape)
    return matrix.toarray(order="F") if filled else matrix, left[example], right[example]
