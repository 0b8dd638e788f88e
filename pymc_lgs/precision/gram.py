"""The one pass over the rows, which leaves terms whose number does not depend on theirs."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import ExpandedColumns, expand, joined_monomials
from pymc_lgs.precision.products import Pairs, Side
from pymc_lgs.precision.sparse import SparseSum
from pymc_lgs.problem.fixed import LinearMap, Part, stacked_mixing
from pymc_lgs.problem.parametric import ParametricBlock, columns_in
from pymc_lgs.runtime.arrays import Array, distinct, is_uniform

# Up to this size a plain product is quicker than SciPy can set up a sparse one.
_DENSE_FLOATS, _DENSE_WIDTH = 40_000, 400
_RUN = 256


class Gram(NamedTuple):
    """A block as a symmetric matrix ``G`` over expanded columns ``e``, given where ``i >= j``.

    Its log density is ``-coefficients[coefficient] * e @ G @ e / 2``.
    """

    columns: ExpandedColumns
    coefficient: int
    i: Array
    j: Array
    value: Array
    sign: int
    """That of all weights, if the block is a sum of squares and they agree; otherwise 0."""
    additions: Array
    """For each column, the most terms that one of its sums added one after another."""


class Terms(NamedTuple):
    """The lower triangle of ``M`` in a log density ``-x @ M @ x / 2``, with ``x = append(z, 1)``.

    A term adds `value` times the monomial ``table[:, monomial]`` at ``(row, column)``.
    """

    row: Array
    column: Array
    value: Array
    monomial: Array
    table: Array
    magnitude: Array
    """For terms on the diagonal, the size of the numbers whose rounding `value` carries."""


def gram(block: ParametricBlock, size: int) -> Gram:
    """Sum `block` over its rows."""
    uniform, rows = is_uniform(block.coefficient), block.residual.rows
    squares = uniform and block.partner is None
    forms = [block.residual] if squares else [block.residual, block.partner or block.residual]
    columns = expand(forms, size, 0 if uniform else block.coefficient)
    width = len(columns.column)
    if rows * width <= _DENSE_FLOATS and width <= _DENSE_WIDTH:
        pairs = _small_product(columns.arrays(), block.weights)
    else:
        pairs = _large_product(columns.matrices(), block.weights)
    terms = np.zeros(width)
    for form in columns.forms:
        terms += np.bincount(form.entries.column, minlength=width)
        for product in form.products:
            terms[columns_in(product.inner)] = rows
    coefficient = int(np.max(block.coefficient)) if uniform else 0
    sign = squares * (int(np.min(block.weights) >= 0) or -int(np.max(block.weights) <= 0))
    return Gram(columns, coefficient, *pairs, sign, np.minimum(terms, _RUN + terms / _RUN))


def terms_of(grams: list[Gram], size: int) -> Terms:
    """Put the Gram matrices of several blocks in terms of the latents."""
    pieces, tables, count = [], [], 0
    for (_, column, factors), coefficient, i, j, value, _, additions in grams:
        first, second = column[i], column[j]
        value = np.where((first == second) & (i != j), 2 * value, value)
        # The constant's columns hold responses, whose roundings differ and so average out.
        drift = 1 + (column < size) * additions / 16
        magnitude = np.abs(value) * drift[i] * (first == second)
        monomial = distinct(factors)[1]
        example, label = distinct([monomial[i], monomial[j]])
        weight = np.full((1, len(example)), coefficient)
        tables.append(np.concatenate([factors[:, i[example]], factors[:, j[example]], weight]))
        pieces.append((first, second, value, label + count, magnitude))
        count += len(example)
    table = joined_monomials(tables)
    example, label = distinct(table)
    row, column, value, monomial, magnitude = map(np.concatenate, zip(*pieces))
    return Terms(row, column, value, label[monomial], table[:, example], magnitude)


def _small_product(arrays: list[Array], weights: float | Array) -> Pairs:
    left, right = arrays[0], arrays[-1]
    # Sums of small integers are exact until they are scaled.
    product = (left.T * weights) @ right if np.ndim(weights) else (left.T @ right) * weights
    i, j = np.nonzero(lower := np.tril(product + product.T))
    return Pairs(i, j, lower[i, j] / 2)


def _large_product(matrices: list[LinearMap], weights: float | Array) -> Pairs:
    """Multiply out as for a fixed problem, with each run of a sparse column as a column."""
    width = matrices[0].shape[1]
    owner, sides = np.arange(width), []
    for panels, scattered in map(_separated, matrices):
        if scattered is not None:
            scattered, owner = _in_runs(scattered, owner)
        sides.append((panels, scattered))
    for _, scattered in sides:
        if scattered is not None:
            scattered.resize((scattered.shape[0], len(owner)))
    total = SparseSum(len(owner))
    if (products := total.add_sparse_parts(sides, weights)) is not None:
        total.add_panel_products(products)
    matrix, every = total.matrix(), np.arange(len(owner))
    halved = Pairs(every, every, matrix.diagonal / 2)
    i, j, value = Pairs.joined([halved, matrix.all_pairs()])
    i, j = owner[i], owner[j]
    places = np.maximum(i, j), np.minimum(i, j)
    lower = sparse.csr_array((np.where(i == j, 2 * value, value), places), (width, width))
    lower.eliminate_zeros()
    entries = lower.tocoo()
    return Pairs(entries.row.astype(np.intp), entries.col.astype(np.intp), entries.data)


def _separated(matrix: LinearMap) -> Side:
    """Split a matrix into parts of which no two reach the same column.

    Parts that meet in a column may cancel, as a response and its fitted value do. That must happen
    row by row, before anything is squared.
    """
    (panels, scattered), width = matrix.split(), matrix.shape[1]
    reaches = [stacked_mixing([part], width) for part in panels]
    reaches += [] if scattered is None else [scattered]
    users = sum((np.bincount(each.indices, minlength=width) > 0 for each in reaches), 0)
    if not np.any(users > 1):
        return panels, scattered
    shared, others = np.flatnonzero(users > 1), sparse.diags_array(1.0 * (users == 1))
    summed = Part(matrix.columns(shared).toarray(), sparse.eye_array(width, format="csr")[shared])
    rest = [(values, mixing @ others) for (values, _), mixing in zip(panels, reaches)]
    panels = [summed, *(Part(values, mixing) for values, mixing in rest if mixing.count_nonzero())]
    return panels, None if scattered is None else scattered @ others


def _in_runs(matrix: sparse.csr_array, owner: Array) -> tuple[sparse.csr_array, Array]:
    """Move each run of a long column to a new one, since a long sum of one number drifts.

    `owner` lists the original of each column so far, and is returned with the new ones.
    """
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    if counts.max(initial=0) <= _RUN:
        return matrix, owner
    by_column, runs = matrix.tocsc(), -(-counts // _RUN)
    column = np.repeat(np.arange(len(runs)), runs)
    within = np.arange(len(column)) - (np.cumsum(runs) - runs)[column]
    starts = [np.zeros(len(owner), int), by_column.indptr[column] + _RUN * within, [counts.sum()]]
    pieces = (by_column.data, by_column.indices, np.concatenate(starts))
    owner = np.append(owner, column)
    return sparse.csc_array(pieces, (matrix.shape[0], len(owner))).tocsr(), owner
