"""Arrange a form's dense products as the plainest spelling of the model would give them.

Columns that were multiplied one by one become one matrix, and the rows of several responses become
a form for each. The first halves the time of 5,000 rows by 60 columns, and saves a seventh on the
benchmark "a Python sum over columns".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pymc_lgs.problem.parametric import CONSTANT, DenseProduct, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array, groups, is_repeated, is_same, repeated, tally

OWN_FORM = 2**14
"""Rows whose dense products have this many elements repay the overhead of a form of their own."""


def merged(products: Sequence[DenseProduct]) -> tuple[DenseProduct, ...]:
    """Return the same sum, with one product for those that select alike from a matrix or column."""
    alike: dict[tuple, list[DenseProduct]] = {}
    for number, product in enumerate(products):
        select, matrix, _ = product
        source = "columns" if _is_covariate(product) else id(matrix)
        key = (source, matrix.shape, *(array[0] for array in _arrays(select)))
        if key in alike and not all(map(is_same, _arrays(select), _arrays(alike[key][0].select))):
            key = (number,)
        alike.setdefault(key, []).append(product)
    return tuple(each[0] if len(each) == 1 else _as_one(each) for each in alike.values())


def _arrays(entries: Entries) -> tuple[Array, ...]:
    return (*entries[:3], entries.coefficient_ids())


def _is_covariate(product: DenseProduct) -> bool:
    """Whether the matrix is one column of data, other than an intercept's or the response."""
    _, matrix, inner = product
    if not isinstance(matrix, np.ndarray) or matrix.shape[1] > 1 or is_repeated(matrix):
        return False
    return bool(inner.products or (inner.entries.column != CONSTANT).any())


def _as_one(products: list[DenseProduct]) -> DenseProduct:
    select, matrix, inner = products[0]
    if all(product.matrix is matrix for product in products):
        return DenseProduct(select, matrix, _total([p.inner for p in products], inner.rows))
    products = sorted(products, key=lambda product: _address(product.matrix))
    inners = [_in_row(k, product.inner) for k, product in enumerate(products)]
    matrix = _side_by_side([product.matrix for product in products])
    return DenseProduct(select, matrix, _total(inners, len(inners)))


def _total(forms: list[ParametricMap], rows: int) -> ParametricMap:
    products = tuple(product for form in forms for product in form.products)
    return ParametricMap(rows, Entries.joined([form.entries for form in forms]), products)


def _in_row(row: int, single: ParametricMap) -> ParametricMap:
    def moved(entries: Entries) -> Entries:
        return entries._replace(row=repeated(row, len(entries.row)))

    products = tuple(product._replace(select=moved(product.select)) for product in single.products)
    return ParametricMap(row + 1, moved(single.entries), products)


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def _side_by_side(columns: list[Any]) -> Array:
    """Return the columns as a matrix, which is a view if they lie evenly in one array."""
    first, steps = columns[0], np.diff([_address(column) for column in columns])
    shape, stride = (len(first), len(columns)), first.strides[0]
    shared = all(c.base is first.base and c.strides[0] == stride for c in columns)
    if shared and first.base is not None and (steps == steps[0]).all():
        return as_strided(first, shape, (stride, steps[0]), writeable=False)
    return np.concatenate([column.T for column in columns]).T


def row_groups(form: ParametricMap) -> list[Array]:
    """Return the sets of rows that share their dense products, or none if the form is best whole.

    A product that serves few of a form's rows is stored with zeros in all the others.
    """
    if all(2 * len(product.select.row) > form.rows for product in form.products):
        return []
    # Equal sums of different products only leave their rows together.
    signature, elements = np.zeros(form.rows, int), 0
    for number, (select, matrix, _) in enumerate(form.products, 1):
        tally(signature, select.row, number)
        elements += len(select.row) * matrix.shape[1]
    found = groups(signature)
    return found if 1 < len(found) <= min(elements / OWN_FORM, 2 * len(form.products)) else []
