"""The constant Gram matrix of a block over extended columns: the one pass over the rows."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import ExpandedColumns, expand
from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.linear_map import LinearMap, Part
from pymc_lgs.problem.parametric import ParametricBlock, columns_in
from pymc_lgs.runtime.arrays import Array, is_uniform

_DENSE_FLOATS = 40_000
_DENSE_FLOPS = 1e7
_RUN = 256
_ONE = np.ones(1)


class Gram(NamedTuple):
    """A block as a sum over pairs of extended columns.

    Its log density is ``-coefficients[coefficient] * sum(value * left[i] * right[j]) / 2``. For a
    block of squares, `right` is `left` and the pairs have ``i >= j``.
    """

    left: ExpandedColumns
    right: ExpandedColumns
    coefficient: int
    i: Array
    j: Array
    value: Array
    sign: int
    """That of all weights, if the block is a sum of squares and they agree; otherwise 0."""
    drift: Array
    """For each column of `left`, the relative error of its sums in units of eps."""


def gram(block: ParametricBlock, size: int) -> Gram:
    """Sum `block` over its rows."""
    uniform = is_uniform(block.coefficient)
    left = expand(block.residual, size, 0 if uniform else block.coefficient)
    squares = uniform and block.partner is None
    right = left if squares else expand(block.partner or block.residual, size)
    i, j, value = _nonzero_products(left, block.weights, right)
    if squares:
        lower = i >= j
        i, j, value = i[lower], j[lower], value[lower]
        value[i != j] *= 2
    coefficient = int(np.max(block.coefficient)) if uniform else 0
    sign = squares * (int(np.min(block.weights) >= 0) or -int(np.max(block.weights) <= 0))
    return Gram(left, right, coefficient, i, j, value, sign, _drift(left, size))


def dense_matrix(extension: ExpandedColumns) -> Array:
    """Return the constant matrix of an extension."""
    return DenseMap(extension.form, max(len(extension.column), 1)).at(_ONE[None])[0]


def _nonzero_products(
    left: ExpandedColumns, weights: float | Array, right: ExpandedColumns
) -> tuple[Array, Array, Array]:
    rows, width = left.form.rows, max(len(left.column), len(right.column))
    if rows * width <= _DENSE_FLOATS and rows * width**2 <= _DENSE_FLOPS:
        matrix = dense_matrix(left)
        product = _cross(matrix, weights, matrix if right is left else dense_matrix(right))
        i, j = np.nonzero(product)
        return i, j, product[i, j]
    lefts = _parts(left)
    rights = lefts if right is left else _parts(right)
    total = sparse.csr_array((len(left.column), len(right.column)))
    for a, (left_values, left_mixing) in enumerate(lefts):
        for b, (right_values, right_mixing) in enumerate(rights):
            if right is not left or a >= b:
                cross = sparse.csr_array(_cross(left_values, weights, right_values))
                piece = left_mixing.T @ (cross @ right_mixing)
                total += piece + piece.T if right is left and a > b else piece
    entries = total.tocoo()
    return entries.row.astype(np.intp), entries.col.astype(np.intp), entries.data


def _cross(left: Any, weights: float | Array, right: Any) -> Any:
    if np.ndim(weights) == 0:
        return (left.T @ right) * weights
    if sparse.issparse(right):
        return left.T @ (sparse.diags_array(weights) @ right)
    return left.T @ (np.reshape(weights, (-1, 1)) * right)


def _parts(extension: ExpandedColumns) -> list[tuple[Any, sparse.csr_array]]:
    """Return pairs ``(values, mixing)`` that add up to the matrix, arranged to keep digits."""
    width = len(extension.column)
    matrix = extension.form.at(_ONE, width).matrix
    parts = [_with_mixing(part) for part in matrix.parts]
    users = sum((np.bincount(mixing.indices, minlength=width) > 0 for _, mixing in parts), 0)
    if not np.any(shared := users > 1):
        return parts
    # Parts that meet in a column may cancel, as a response and its fitted value do. That must
    # happen row by row, before anything is squared.
    picked = sparse.eye_array(width, format="csr")[shared]
    summed = LinearMap(
        (matrix.shape[0], picked.shape[0]),
        tuple(Part(values, mixing @ picked.T) for values, mixing in parts),
    )
    others = sparse.diags_array(1.0 - shared)
    rest = [(values, mixing @ others) for values, mixing in parts]
    return [(summed.toarray(), picked), *(part for part in rest if part[1].count_nonzero())]


def _with_mixing(part: Part) -> tuple[Any, sparse.csr_array]:
    values, mixing = part
    if mixing is not None:
        return values, mixing
    # A long sum of one rounded number drifts. So cut each column into runs, and add those up.
    by_column = values.tocsc()
    runs = -(-np.diff(by_column.indptr) // _RUN)
    column = np.repeat(np.arange(len(runs)), runs)
    every = np.arange(len(column) + 1)
    starts = by_column.indptr[column] + _RUN * (every[:-1] - (np.cumsum(runs) - runs)[column])
    pieces = (by_column.data, by_column.indices, np.append(starts, by_column.nnz))
    return (
        sparse.csc_array(pieces, (values.shape[0], len(column))),
        sparse.csr_array((np.ones(len(column)), column, every), (len(column), len(runs))),
    )


def _drift(extension: ExpandedColumns, size: int) -> Array:
    """Return how many roundings each column's sums may be off by, if all terms round alike."""
    form, width = extension.form, len(extension.column)
    terms = np.bincount(form.entries.column, minlength=width)
    for product in form.products:
        terms[columns_in(product.inner)] = form.rows
    # The constant's columns hold responses, whose roundings differ and so average out.
    return 1 + (extension.column < size) * np.minimum(terms, _RUN + terms / _RUN) / 16
