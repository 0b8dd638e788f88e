"""Reduce a problem to terms whose number does not depend on the number of rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_lgs.precision.columns import joined_monomials, stays_dense
from pymc_lgs.precision.gram import Gram
from pymc_lgs.problem.parametric import (
    ParametricBlock,
    ParametricProblem,
    block_rows,
    columns_in,
    forms_of,
    rows_with_products,
)
from pymc_lgs.problem.parametric_map import CONSTANT, CoefficientMatrix, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array, distinct

_SECONDS_PER_TERM = 4e-9
_SECONDS_PER_GRAM = 5e-4
_MOST_LISTED_TERMS = 2e7
_QUICKLY_LISTED_TERMS = 1e6
_MOST_LAGS = 32
_CHEAP_PAIRS = 1e5


class Terms(NamedTuple):
    """The lower triangle of ``M`` in a log density ``-x @ M @ x / 2``, with ``x = append(z, 1)``.

    A term adds `value` times the product ``table[:, monomial]`` at ``(row, column)``.
    """

    row: Array
    column: Array
    value: Array
    monomial: Array
    table: Array
    magnitude: Array
    """For terms on the diagonal, the size of the numbers whose rounding `value` carries."""


def terms_of(grams: list[Gram]) -> Terms:
    """Add up the Gram matrices of several blocks."""
    rows, columns, values, magnitudes, labels, tables = [], [], [], [], [], []
    count = 0
    for left, right, coefficient, i, j, value, _, drift in grams:
        first, second = left.column[i], right.column[j]
        rows.append(np.maximum(first, second))
        columns.append(np.minimum(first, second))
        values.append(np.where(first == second, value, value / 2))
        magnitudes.append(np.abs(value) * drift[i] * (first == second))
        example, label = distinct([distinct(left.factors)[1][i], distinct(right.factors)[1][j]])
        weight = np.full((1, len(example)), coefficient)
        factors = [left.factors[:, i[example]], right.factors[:, j[example]], weight]
        tables.append(np.concatenate(factors))
        labels.append(label + count)
        count += len(example)
    table = joined_monomials(tables)
    example, label = distinct(table)
    row, column, value, magnitude = map(np.concatenate, (rows, columns, values, magnitudes))
    return Terms(row, column, value, label[np.concatenate(labels)], table[:, example], magnitude)


def split(problem: ParametricProblem) -> tuple[list[ParametricBlock], list[ParametricBlock]]:
    """Return the blocks to reduce, the remainder among them, and those to evaluate densely."""
    one = ParametricMap(1, Entries(np.zeros(1, int), np.full(1, CONSTANT), np.ones(1)))
    reduced: list[ParametricBlock] = []
    direct: list[ParametricBlock] = []
    for block in (*problem.blocks, ParametricBlock(problem.remainder, -2.0, 0, one)):
        partner = block.partner and _by_lag(block.partner)
        block = block._replace(residual=_by_lag(block.residual), partner=partner)
        if _pairs(block) > _CHEAP_PAIRS + 4 * (problem.size + 1) ** 2 + _direct_terms(
            block, problem.size
        ):
            direct.append(block)
            continue
        if not _listed_terms(block):
            reduced.append(block)
            continue
        dense = rows_with_products(block)
        if not dense.all():
            reduced.append(block_rows(block, ~dense))
        for piece in _by_group(block_rows(block, dense)):
            (reduced if _worth_listing(piece, problem.size) else direct).append(piece)
    return [block for block in reduced if block.residual.rows], direct


def _by_lag(form: ParametricMap) -> ParametricMap:
    """Give each coefficient its own product, where a matrix's rows are mixed as by AR errors."""
    products = []
    for product in form.products:
        select = product.select
        mixes = select.coefficient is not None and np.bincount(select.row, minlength=1).max() > 1
        ids = np.unique(select.coefficient_ids()) if mixes else ()
        if 1 < len(ids) <= _MOST_LAGS and not isinstance(product.matrix, CoefficientMatrix):
            products += [product._replace(select=select.take(select.coefficient == k)) for k in ids]
        else:
            products.append(product)
    return ParametricMap(form.rows, form.entries, tuple(products))


def direct_cost(block: ParametricBlock, size: int) -> float:
    """Return roughly the seconds that the Gram matrix of `block` takes when formed densely."""
    products = [product for form in forms_of(block) for product in form.products]
    elements = sum(max(m.shape[0], len(select.row)) * m.shape[1] for select, m, _ in products)
    return block.residual.rows * (size + 1) * (2.5e-9 + 1e-11 * size) + 1e-9 * (size**2 + elements)


def _worth_listing(block: ParametricBlock, size: int) -> bool:
    terms = _listed_terms(block)
    matrices = [product.matrix for form in forms_of(block) for product in form.products]
    # The terms of a row of data share their few products of coefficients, which makes them cheap.
    cheap = terms < _QUICKLY_LISTED_TERMS and not any(
        isinstance(matrix, CoefficientMatrix) for matrix in matrices
    )
    return terms <= min((10 if cheap else 1) * _direct_terms(block, size), _MOST_LISTED_TERMS)


def _direct_terms(block: ParametricBlock, size: int) -> float:
    return direct_cost(block, size) / _SECONDS_PER_TERM


def longest_row(block: ParametricBlock) -> int:
    """Return roughly the order of the largest dense square that `block` adds to the precision."""
    return min(
        int(np.bincount(form.entries.row[form.entries.column != CONSTANT], minlength=1).max())
        + sum(len(columns_in(product.inner)) for product in form.products)
        for form in forms_of(block)
    )


def _pairs(block: ParametricBlock) -> float:
    """Count the pairs of extended columns that a reduction of `block` would hold."""
    form = block.residual
    row, column, _, ids = form.entries
    inside = sum(_extended_columns(product.inner) for product in form.products)
    if ids is None:
        return float(inside) ** 2
    pairs = np.bincount(row).astype(float) ** 2
    if pairs.sum() > _CHEAP_PAIRS:
        # Rows over the same extended columns, as those of one group are, share their pairs.
        example, extended = distinct([column + 1, ids])
        marks = np.random.default_rng(0).integers(2**30, size=len(example))
        pairs = pairs[np.unique(np.bincount(row, marks[extended]), return_index=True)[1]]
        return min(pairs.sum(), float(len(example)) ** 2) + float(inside) ** 2
    return pairs.sum() + float(inside) ** 2


def _extended_columns(form: ParametricMap) -> int:
    entries = form.entries
    own = len(distinct([entries.column + 1, entries.coefficient_ids()])[0])
    return own + sum(_extended_columns(product.inner) for product in form.products)


def _listed_terms(block: ParametricBlock) -> float:
    """Count the terms that the elements of dense matrices would add if they had to be listed."""
    return sum(_listed_in(form, block.coefficient) for form in forms_of(block))


def _listed_in(form: ParametricMap, row_coefficient: int | Array) -> float:
    total = 0.0
    for product in form.products:
        if stays_dense(product, row_coefficient):
            inside = _listed_in(product.inner, 0)
            # The matrix mixes the listed rows, so that all their entries meet.
            total += inside * product.inner.rows
        else:
            total += len(product.select.row) * _entry_count(product.inner) ** 2 / 2
    return total


def _entry_count(form: ParametricMap) -> float:
    return len(form.entries.row) + sum(
        len(product.select.row) * _entry_count(product.inner) for product in form.products
    )


def _by_group(block: ParametricBlock) -> Iterator[ParametricBlock]:
    """Split the rows by their coefficients, where groups are few and BLAS can then sum each."""
    rows = block.residual.rows
    keys = [np.broadcast_to(block.coefficient, rows)]
    for form in forms_of(block):
        for select, matrix, _ in form.products:
            if not isinstance(matrix, CoefficientMatrix):
                keys.append(np.zeros(rows, int))
                keys[-1][select.row] = select.coefficient_ids()
    example, group = distinct(keys)
    few = len(example) <= rows / 10
    if few and len(example) * _SECONDS_PER_GRAM < 10 * _SECONDS_PER_TERM * _listed_terms(block):
        yield from (block_rows(block, group == each) for each in range(len(example)))
    else:
        yield block
