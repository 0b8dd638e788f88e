"""Decide which blocks of a problem are summed once, and which at each point."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_lgs.precision.columns import stays_dense
from pymc_lgs.problem.parametric import (
    CONSTANT,
    CoefficientMatrix,
    Entries,
    ParametricBlock,
    ParametricMap,
    ParametricProblem,
    block_rows,
    columns_in,
    forms_of,
    rows_with_products,
)
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, distinct, is_uniform

_MOST_LISTED_TERMS = 2e7
_QUICKLY_LISTED_TERMS = 1e6
_MOST_LAGS = 32
_MOST_GROUPS = 64
_CHEAP_PAIRS = 1e5


class Blocks(NamedTuple):
    """The blocks of a problem, its remainder among them, by how a `Precision` takes them."""

    summed: list[ParametricBlock]
    weighted: list[ParametricBlock]
    direct: list[ParametricBlock]


def sort_blocks(problem: ParametricProblem) -> Blocks:
    """Give each block, or each set of its rows, the cheapest treatment."""
    one = ParametricMap(1, Entries(np.zeros(1, int), np.full(1, CONSTANT), np.ones(1)))
    size, blocks = problem.size, Blocks([], [], [])
    for block in (*problem.blocks, ParametricBlock(problem.remainder, -2.0, 0, one)):
        partner = block.partner and _by_lag(block.partner)
        block = block._replace(residual=_by_lag(block.residual), partner=partner)
        if _pairs(block) > _CHEAP_PAIRS + 4 * (size + 1) ** 2 + _direct_terms(block, size):
            blocks.direct.append(block)
        elif _has_row_weights(block):
            blocks.weighted.append(block)
        elif _listed_terms(block):
            dense = rows_with_products(block)
            blocks.summed.extend([] if dense.all() else [block_rows(block, ~dense)])
            for piece in _by_group(block_rows(block, dense)):
                (blocks.summed if _worth_listing(piece, size) else blocks.direct).append(piece)
        elif block.residual.rows:
            blocks.summed.append(block)
    return blocks


def row_lengths(form: ParametricMap) -> Array:
    """Return roughly how many expanded columns each row has."""
    lengths = np.bincount(form.entries.row, minlength=form.rows).astype(float)
    for select, _, inner in form.products:
        lengths += np.bincount(select.row, minlength=form.rows) * row_lengths(inner).sum()
    return lengths


def _has_row_weights(block: ParametricBlock) -> bool:
    """Whether a large sum of squares has too many weights to be summed once for each."""
    if block.partner is not None or is_uniform(block.coefficient):
        return False
    weights = len(distinct([np.asarray(block.coefficient)])[0])
    pairs = weights * (row_lengths(block.residual) ** 2).mean() / 2
    return weights > _MOST_GROUPS and pairs > _CHEAP_PAIRS / 2 and not _listed_in(block.residual, 0)


def _by_lag(form: ParametricMap) -> ParametricMap:
    """Give each coefficient its own product, where a matrix's rows are mixed as by AR errors.

    The matrix can then be summed once, which gains 100x on "AR(2) errors, 30,000 x 20".
    """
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
    each = 2.5 * costs.ELEMENT + costs.DENSE_PRODUCT * size / 3
    return block.residual.rows * (size + 1) * each + costs.ELEMENT * (size**2 + elements)


def _worth_listing(block: ParametricBlock, size: int) -> bool:
    terms = _listed_terms(block)
    matrices = [product.matrix for form in forms_of(block) for product in form.products]
    # The terms of a row of data share their few products of coefficients, which makes them cheap.
    cheap = terms < _QUICKLY_LISTED_TERMS and not any(
        isinstance(matrix, CoefficientMatrix) for matrix in matrices
    )
    return terms <= min((10 if cheap else 1) * _direct_terms(block, size), _MOST_LISTED_TERMS)


def _direct_terms(block: ParametricBlock, size: int) -> float:
    return direct_cost(block, size) / costs.LISTED_TERM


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
    if few and len(example) * costs.GRAM < 10 * costs.LISTED_TERM * _listed_terms(block):
        yield from (block_rows(block, group == each) for each in range(len(example)))
    else:
        yield block
