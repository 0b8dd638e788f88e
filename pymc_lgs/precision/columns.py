"""Rewrite parametric maps as constant matrices over expanded columns.

An expanded column is a latent, or the constant, times a monomial: a product of coefficients.
Monomials are the columns of a table of coefficient numbers. Coefficient 0 is 1, so it pads those
that have fewer factors than the table has rows.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.problem.parametric import CoefficientMatrix, DenseProduct, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array, distinct, is_uniform


class ExpandedColumns(NamedTuple):
    """Maps without coefficients, whose column ``e`` stands for a multiple of one of ours.

    That one is ``append(z, 1)[column[e]]``, and the multiple is the monomial ``factors[:, e]``.
    """

    forms: tuple[ParametricMap, ...]
    column: Array
    factors: Array

    def matrices(self) -> list[LinearMap]:
        """Return the constant matrices, with dense data by reference."""
        return [form.at(np.ones(1), len(self.column)).matrix for form in self.forms]

    def arrays(self) -> list[Array]:
        """Return the constant matrices as dense arrays."""
        width = max(len(self.column), 1)
        return [DenseMap(form, width).at(np.ones((1, 1)))[0] for form in self.forms]


class _Leaf(NamedTuple):
    """Entries that are each multiplied by a product of coefficients."""

    row: Array
    column: Array
    value: Array
    factors: Array


def expand(
    forms: Sequence[ParametricMap], size: int, row_coefficient: int | Array = 0
) -> ExpandedColumns:
    """Expand maps over the same columns, the first one times ``coefficients[row_coefficient]``."""
    leaves: list[_Leaf] = []
    skeletons = [_collect(f, 0 if k else row_coefficient, [], leaves) for k, f in enumerate(forms)]
    column = np.concatenate([leaf.column for leaf in leaves]) % (size + 1)
    factors = joined_monomials([leaf.factors for leaf in leaves])
    example, label = distinct([column, *factors])
    labels = iter(np.split(label, np.cumsum([len(leaf.row) for leaf in leaves])))

    def relabelled(form: ParametricMap) -> ParametricMap:
        entries = form.entries._replace(column=next(labels))
        products = (each._replace(inner=relabelled(each.inner)) for each in form.products)
        return ParametricMap(form.rows, entries, tuple(products))

    return ExpandedColumns(tuple(map(relabelled, skeletons)), column[example], factors[:, example])


def stays_dense(product: DenseProduct, row_coefficient: int | Array) -> bool:
    """Tell whether `expand` keeps the matrix of `product` whole, or must list its elements."""
    select, matrix, _ = product
    return (
        not isinstance(matrix, CoefficientMatrix)
        and is_uniform(select.coefficient_ids())
        and (np.ndim(row_coefficient) == 0 or is_uniform(np.take(row_coefficient, select.row)))
    )


def _collect(
    form: ParametricMap, row_coefficient: int | Array, path: list[int], leaves: list[_Leaf]
) -> ParametricMap:
    """Move the coefficients of `form` into `leaves`, depth first, and return what is left."""
    by_row = np.broadcast_to(row_coefficient, form.rows)
    dense = [stays_dense(product, row_coefficient) for product in form.products]
    listed = tuple(product for product, stays in zip(form.products, dense) if not stays)
    row, column, value, factors = _listed(ParametricMap(form.rows, form.entries, listed))
    outer = [np.full(len(row), factor) for factor in path if factor]
    if np.any(row_coefficient):
        outer.append(by_row[row])
    leaves.append(_Leaf(row, column, value, np.vstack([factors, *outer]) if outer else factors))
    products = []
    for (select, matrix, inner), stays in zip(form.products, dense):
        if stays and len(select.row):
            inner_path = [*path, select.coefficient_ids()[0], by_row[select.row[0]]]
            rest = _collect(inner, 0, inner_path, leaves)
            products.append(DenseProduct(select._replace(coefficient=None), matrix, rest))
    return ParametricMap(form.rows, Entries(row, column, value), tuple(products))


def _listed(form: ParametricMap) -> _Leaf:
    """Multiply the products of `form` out into single entries."""
    own = _Leaf(*form.entries[:3], form.entries.coefficient_ids()[None])
    if not form.products:
        return own
    pieces = [own]
    for select, matrix, inner in form.products:
        right = _listed(inner)
        outer, inside = np.indices((len(select.row), len(right.row))).reshape(2, -1)
        value = select.value[outer] * right.value[inside]
        place = (select.column[outer], right.row[inside])
        factors = [right.factors[:, inside], select.coefficient_ids()[outer]]
        if isinstance(matrix, CoefficientMatrix):
            factors.append(matrix.start + np.ravel_multi_index(place, matrix.shape))
        else:
            value *= matrix[place]
        pieces.append(_Leaf(select.row[outer], right.column[inside], value, np.vstack(factors)))
    row, column, value = (np.concatenate([piece[k] for piece in pieces]) for k in range(3))
    return _Leaf(row, column, value, joined_monomials([piece.factors for piece in pieces]))


def joined_monomials(tables: Sequence[Array]) -> Array:
    """Put tables side by side, written so that equal products have equal columns."""
    depth = max(len(table) for table in tables)
    result = np.zeros((depth, sum(table.shape[1] for table in tables)), np.intp)
    start = 0
    for table in tables:
        result[: len(table), start : start + table.shape[1]] = table
        start += table.shape[1]
    # A sorting network: np.sort is slow on many short columns.
    for end in range(depth - 1, 0, -1):
        for upper, lower in pairwise(result[: end + 1]):
            upper[:], lower[:] = np.maximum(upper, lower), np.minimum(upper, lower)
    return result[: max(result.any(axis=1).sum(), 1)]


def monomials_at(table: Array, coefficients: Array) -> Array:
    """Return each product, given `coefficients` along the first axis."""
    values = coefficients.take(table[0], axis=0)
    for factor in table[1:]:
        values *= coefficients.take(factor, axis=0)
    return values


class Monomials:
    """A table that is prepared for long batches. Coefficients run along the first axis."""

    def __init__(self, table: Array) -> None:
        example, label = distinct([np.append(0, table)])
        self._used, self._table = np.append(0, table)[example], label[1:].reshape(table.shape)

    def at(self, coefficients: Array) -> Array:
        """Return each product."""
        return monomials_at(self._table, self._gathered(coefficients))

    def pull_back(self, coefficients: Array, weights: Array) -> Array:
        """Return the gradient of the sum of ``weights * at(coefficients)``."""
        sums, product, others = self._terms
        terms = monomials_at(others, self._gathered(coefficients))
        terms *= weights.take(product, axis=0)
        gradient = np.zeros_like(coefficients)
        gradient[self._used] = sums @ terms
        return gradient

    def _gathered(self, coefficients: Array) -> Array:
        # `take` would copy all of a transposed array, each time.
        return np.ascontiguousarray(coefficients[self._used])

    @cached_property
    def _terms(self) -> tuple[sparse.csr_array, Array, Array]:
        """A term for each true factor: their sums by factor, their products and other factors."""
        position, product = np.nonzero(self._table)
        others, every = self._table[:, product], np.arange(len(product))
        places = (others[position, every], every)
        others[position, every] = 0
        sums = sparse.csr_array((np.ones(len(every)), places), (len(self._used), len(every)))
        return sums, product, joined_monomials([others])
