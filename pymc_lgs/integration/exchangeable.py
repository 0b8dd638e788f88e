"""Integrate many interchangeable latents at the cost of a few.

The effects of groups with equally many rows have the same precision and the same neighbours, and
differ only in how strongly they are tied to those. Rotating such a class by a QR of its ties leaves
a few latents that carry them all, and copies of one latent that has none.

This gains over 100x on the benchmark's "125,000 groups of two, without the effects".
"""

from typing import Self

import numpy as np
from scipy import sparse

from pymc_lgs.factors.batch import Batch, with_constant
from pymc_lgs.factors.program import Program
from pymc_lgs.integration.cholesky import CholeskyMethod, analysed
from pymc_lgs.integration.method import Method
from pymc_lgs.precision.columns import Monomials, monomials_at
from pymc_lgs.precision.gram import Terms
from pymc_lgs.precision.parametric import Precision
from pymc_lgs.precision.qr import triangles_by_pattern
from pymc_lgs.runtime import chunks, costs
from pymc_lgs.runtime.arrays import Array, distinct, run_of

_FEWEST_LATENTS = 200
_MOST_TERMS = 64
_OWN = -1


class _Ties:
    """Each latent's terms as a row, with a column for each pair of a neighbour and a monomial.

    The columns of the terms on the diagonal come first, and have the neighbour `_OWN`.
    """

    def __init__(self, terms: Terms, size: int) -> None:
        row, column, value, monomial, *_ = terms
        lower, upper = column < size, (row < size) & (row != column)
        latent = np.append(column[lower], row[upper])
        node = np.append(np.where(row == column, _OWN, row)[lower], column[upper])
        value, monomial = (np.append(each[lower], each[upper]) for each in (value, monomial))
        example, feature = distinct([node, monomial])
        self.node, self.monomial = node[example], monomial[example]
        self.matrix = sparse.csr_array((value, (latent, feature)), (size, len(example)))
        self.lengths, self.own = np.diff(self.matrix.indptr), int((self.node == _OWN).sum())

    def rows(self, latents: Array) -> tuple[Array, Array, Array]:
        """Return the columns of equally long rows, and their values off and on the diagonal."""
        stored = self.matrix.indptr[latents, None] + np.arange(self.lengths[latents[0]])
        columns, values = self.matrix.indices[stored], self.matrix.data[stored]
        return columns, values * (columns >= self.own), values * (columns < self.own)

    def classes(self, terms: Terms) -> Array:
        """Number the large classes, no two of them neighbours, and give the other latents -1."""
        size, counts = len(self.lengths), np.bincount(self.lengths)[:_MOST_TERMS]
        label = np.full(size + 1, -1)
        for length in np.flatnonzero(counts > 2 * np.arange(1, len(counts) + 1)):
            columns, _, diagonal = self.rows(alike := np.flatnonzero(self.lengths == length))
            if length:
                label[alike] = distinct([*columns.T, *diagonal.T])[1] + label.max() + 1
        members = np.bincount(label + 1)[label + 1]
        label[:-1][members[:-1] <= 2 * (self.lengths + 1)] = -1
        row, column = terms.row, terms.column
        joined = (label[row] >= 0) & (label[column] >= 0) & (row != column)
        row, column, rank = row[joined], column[joined], members * (size + 1) + label
        label[np.isin(label, label[np.where(rank[row] < rank[column], row, column)])] = -1
        label[label >= 0] = distinct([label[label >= 0]])[1]
        return label[:-1]


class Exchangeable(Method):
    """A method whose latents are a copy from each class, the rotated ones, and the others."""

    name = "Cholesky with exchangeable latents merged"

    def __init__(
        self, inner: CholeskyMethod, ties: _Ties, label: Array, copies: Array, table: Array
    ) -> None:
        self._inner, self._ties, self._label, self._copies = inner, ties, label, copies
        self._kept, self._table = np.flatnonzero(label < 0), table[:, ties.monomial]
        self.size, self.floats, self.fewest = len(label), inner.floats, inner.fewest
        self.cost, self.gradient_cost = inner.cost, inner.gradient_cost
        self._diagonal = ties.matrix[distinct([np.append(label, -1)])[0][1:]][:, : ties.own]
        self._monomials = Monomials(self._table[:, : ties.own])

    @classmethod
    def of(cls, terms: Terms, size: int) -> Self | None:
        """Merge the classes, if they hold most of the latents."""
        if size < _FEWEST_LATENTS:
            return None
        label = (ties := _Ties(terms, size)).classes(terms)
        merged, classes = label >= 0, label.max() + 1
        if 2 * merged.sum() < size:
            return None
        copies, pieces, count = np.bincount(label[merged]), [], classes
        for length in np.unique(ties.lengths[merged]):
            alike = np.flatnonzero(merged & (ties.lengths == length))
            columns, off, diagonal = ties.rows(alike)
            for members, upper in triangles_by_pattern(label[alike, None], off):
                rotated = np.arange(count, count := count + len(members))
                pieces.append((rotated.repeat(length), columns[members], upper + diagonal[members]))
            own, first = np.unique(label[alike], return_index=True)
            pieces.append((own.repeat(length), columns[first], diagonal[first]))
            copies[own] -= length
        latent, feature, value = (np.concatenate([a.ravel() for a in own]) for own in zip(*pieces))
        latent, feature, value = latent[value != 0], feature[value != 0], value[value != 0]

        kept = np.append(~merged, True)
        position, on = count + np.cumsum(kept) - 1, feature < ties.own
        others = kept[terms.row] & kept[terms.column]
        drift = np.nanmax((terms.magnitude / np.abs(terms.value))[~others], initial=1.0)
        reduced = Terms(
            np.append(
                np.where(on, latent, position[ties.node[feature]]), position[terms.row[others]]
            ),
            np.append(latent, position[terms.column[others]]),
            np.append(value, terms.value[others]),
            np.append(ties.monomial[feature], terms.monomial[others]),
            terms.table,
            np.append(drift * np.abs(value) * on, terms.magnitude[others]),
        )
        plan = analysed(precision := Precision(int(position[-1]), reduced))
        return (
            None
            if plan is None
            else cls(CholeskyMethod(precision, plan), ties, label, copies, terms.table)
        )

    def factor(self, coefficients: Array) -> Batch:
        """Return the Gaussians of the merged latents, with the integrals of the whole problem."""
        factor = self._inner.factor(coefficients)
        factor.peak = factor.peak + self._log_copies(self._pivots(coefficients))
        return factor

    def differentiate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """Return the log normaliser, its estimated error and its gradient for a chunk of rows."""
        values, errors, gradients = self._inner.differentiate(coefficients)
        pivots = self._pivots(coefficients)
        slopes = self._diagonal.T @ ((1 - self._copies[:, None]) / (2 * pivots))
        gradients += self._monomials.pull_back(coefficients.T, slopes).T
        return values + self._log_copies(pivots), errors, gradients

    def program(self) -> Program | None:
        """Return `gradient` in a form for compiled code, if it is small enough for that to pay."""
        if found := self._inner.program():
            found.copies[: len(self._copies)] = self._copies
        return found

    def draw(
        self, coefficients: Array, repeats: Array, rng: np.random.Generator, wanted: Array | slice
    ) -> Array:
        """Draw the other latents, and then each wanted member of a class given those."""
        ties, kept, size = self._ties, self._kept, self._inner.size
        # One more latent shows by its NaN where the factor has failed, even if none is kept.
        given = self._inner.draw(coefficients, repeats, rng, slice(size - len(kept) - 1, size))
        wanted, points = np.arange(self.size)[wanted], np.repeat(np.arange(len(repeats)), repeats)
        label, draws = self._label[wanted], np.empty((len(given), len(wanted)))
        draws[:, label < 0] = given[:, 1 + np.searchsorted(kept, wanted[label < 0])]
        members = np.flatnonzero(label >= 0)
        label, where = label[members], run_of(members) or members
        pulls = ties.matrix[wanted[members]][:, ties.own :]
        pulls = pulls.toarray() if 4 * pulls.nnz > np.prod(pulls.shape) else pulls
        neighbours = 1 + np.searchsorted(kept, ties.node[ties.own :])

        def work(rows: slice, rng: np.random.Generator) -> None:
            own, x = coefficients[points[rows]], with_constant(given[rows].T, 1.0)
            sds = (self._pivots(own) ** -0.5 + 0 * x[0]).T.take(label, axis=1)
            pull = (monomials_at(self._table[:, ties.own :], own.T) * x[neighbours]).T @ pulls.T
            pull *= sds
            noise = rng.standard_normal(sds.shape)
            noise -= pull
            noise *= sds
            draws[rows, where] = noise

        if len(members):
            jobs = chunks.slices(len(draws), len(members) + size, fewest=4)
            chunks.run_random(work, jobs, costs.NORMAL * draws.size, rng)
        return draws

    def _pivots(self, coefficients: Array) -> Array:
        return self._diagonal @ self._monomials.at(coefficients.T)

    def _log_copies(self, pivots: Array) -> Array:
        """Return the log integral over the copies that the inner problem leaves out."""
        return (self._copies - 1) @ np.log(2 * np.pi / pivots) / 2
