"""Rewrite a form as a constant matrix over extended columns.

An extended column is a latent, or the constant, times a product of coefficients.
"""

from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.indices import is_uniform
from pymc_lgs.solvers.parametric import monomials
from pymc_lgs.solvers.parametric.form import CoefficientMatrix, DenseProduct, Entries, Form
from pymc_lgs.solvers.parametric.labels import distinct


class Extension(NamedTuple):
    """A `form` without coefficients, whose column ``e`` stands for a multiple of one of ours.

    That one is ``append(z, 1)[column[e]]``, and the multiple is the product ``factors[:, e]``.
    """

    form: Form
    column: Array
    factors: Array


class _Leaf(NamedTuple):
    """Entries that are each multiplied by a product of coefficients."""

    row: Array
    column: Array
    value: Array
    factors: Array


def extend(form: Form, size: int, row_coefficient: int | Array = 0) -> Extension:
    """Extend `form`, with its rows multiplied by ``coefficients[row_coefficient]``."""
    leaves: list[_Leaf] = []
    skeleton = _collect(form, row_coefficient, [], leaves)
    column = np.concatenate([leaf.column for leaf in leaves]) % (size + 1)
    factors = monomials.joined([leaf.factors for leaf in leaves])
    example, label = distinct([column, *factors])
    labels = iter(np.split(label, np.cumsum([len(leaf.row) for leaf in leaves])))

    def relabelled(form: Form) -> Form:
        entries = form.entries._replace(column=next(labels))
        products = (each._replace(inner=relabelled(each.inner)) for each in form.products)
        return Form(form.rows, entries, tuple(products))

    return Extension(relabelled(skeleton), column[example], factors[:, example])


def stays_dense(product: DenseProduct, row_coefficient: int | Array) -> bool:
    """Tell whether `extend` keeps the matrix of `product` whole, or must list its elements."""
    select, matrix, _ = product
    return (
        not isinstance(matrix, CoefficientMatrix)
        and is_uniform(select.coefficient_ids())
        and (np.ndim(row_coefficient) == 0 or is_uniform(np.take(row_coefficient, select.row)))
    )


def _collect(
    form: Form, row_coefficient: int | Array, path: list[int], leaves: list[_Leaf]
) -> Form:
    """Move the coefficients of `form` into `leaves`, depth first, and return what is left."""
    by_row = np.broadcast_to(row_coefficient, form.rows)
    dense = [stays_dense(product, row_coefficient) for product in form.products]
    listed = tuple(product for product, stays in zip(form.products, dense) if not stays)
    row, column, value, factors = _listed(Form(form.rows, form.entries, listed))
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
    return Form(form.rows, Entries(row, column, value), tuple(products))


def _listed(form: Form) -> _Leaf:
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
    return _Leaf(row, column, value, monomials.joined([piece.factors for piece in pieces]))
