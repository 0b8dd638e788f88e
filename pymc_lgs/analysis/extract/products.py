"""How a row selection passes through matrix products and solves."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.analysis.extract.arrangement import OWN_FORM
from pymc_lgs.analysis.extract.entries import copies
from pymc_lgs.analysis.extract.lowering import Bilinear, Lowering, lower
from pymc_lgs.analysis.extract.rules import through_sparse
from pymc_lgs.graph import linalg
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.matrices import diagonal_of, if_mostly_zeros
from pymc_lgs.graph.node import Node
from pymc_lgs.graph.ops import combine, reshape
from pymc_lgs.problem.parametric import CoefficientMatrix, Entries
from pymc_lgs.runtime.arrays import Array, distinct, groups, repeated

_LARGE_MATRIX = 100
_MOST_VECTORS = 8


@lower.register
def _(op: linalg.Solve, node: Node, selection: Entries, lowering: Lowering) -> None:
    matrix, right = node.inputs
    if matrix.sources and (diagonal := diagonal_of(matrix)):
        lowering.ask(
            combine(ps.true_div, right, reshape(diagonal, (*diagonal.shape, 1))), selection
        )
        return
    inverse = linalg.inverse(matrix, op.triangle)
    if not matrix.sources:
        _require_invertible(constant(matrix), constant(inverse), linalg.unpadded(matrix))
    lowering.ask(linalg.matmul(inverse, right), selection)


def _require_invertible(matrix: Array, inverse: Array, origin: Node) -> None:
    """Refuse to invert where rounding in the matrix itself would show in the answer."""
    condition = ((matrix**2).sum(axis=-1) * (inverse**2).sum(axis=-2)).sum(axis=-1).max()
    # A Cholesky factor carries the rounding of the covariance, whose condition is the square.
    if not condition < (1e11 if isinstance(origin.op, linalg.Cholesky) else 1e22):
        raise FloatingPointError("a covariance or other matrix that is singular or nearly so")


class _Lines(NamedTuple):
    """Rows or columns of a stack of matrices: `length` elements each, `stride` apart."""

    node: Node
    first: Array
    number: Array
    """Which row or column of its own matrix each one is."""
    stride: int
    length: int

    def elements(self) -> Array:
        return np.add.outer(self.first, self.stride * np.arange(self.length)).ravel()


@lower.register
def _(op: linalg.MatMul, node: Node, selection: Entries, lowering: Lowering) -> None:
    # Each demanded element is a line of the fixed factor times a line of the operand.
    def lines(part: Entries) -> list[_Lines]:
        return sorted(
            _lines(node, part.column),
            key=lambda x: (lowering.is_latent(x.node), x.node.sources > 0),
        )

    def spread(part: Entries) -> Entries:
        fixed, operand = lines(part)
        longer = copies(part, operand.length)._replace(column=operand.elements())
        return lowering.times(longer, fixed.node, fixed.elements())

    fixed, operand = lines(selection)
    if lowering.is_latent(fixed.node):
        longer = copies(selection, operand.length)._replace(column=operand.elements())
        lowering.products.append(Bilinear(operand.node, fixed.node, longer, fixed.elements()))
    elif not _by_reference(fixed, fixed.node is node.inputs[1], operand, selection, lowering):
        lowering.ask_spread(operand.node, selection, spread, operand.length)


def _lines(node: Node, elements: Array) -> tuple[_Lines, _Lines]:
    left, right = node.inputs
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    zeros = repeated(0, len(elements))
    row, column = np.divmod(elements, columns) if columns > 1 else (elements, zeros)
    starts = [zeros, zeros]
    if node.size > rows * columns:
        member, row = np.divmod(row, rows)
        for k, factor in enumerate(node.inputs):
            firsts = np.arange(factor.size).reshape(factor.shape)[..., 0, 0]
            starts[k] = np.broadcast_to(firsts, node.shape[:-2]).ravel()[member]
    first_of_right = column if starts[1] is zeros else starts[1] + column
    return (
        _Lines(left, starts[0] + row * inner, row, 1, inner),
        _Lines(right, first_of_right, column, columns, inner),
    )


def _by_reference(
    lines: _Lines, transposed: bool, operand_lines: _Lines, selection: Entries, lowering: Lowering
) -> bool:
    """Meet the selection without writing out a large single matrix, if that can be done."""
    fixed, operand, shape = lines.node, operand_lines.node, lines.node.shape[-2:]
    if fixed.size < _LARGE_MATRIX or fixed.size > shape[0] * shape[1]:
        return False
    on_rows, length = selection._replace(column=lines.number), operand_lines.length
    if not fixed.sources and (scattered := if_mostly_zeros(fixed)) is not None:
        spread, counts = through_sparse((scattered.T if transposed else scattered).tocsr(), on_rows)
        firsts = copies(selection._replace(column=operand_lines.first), counts).column
        lowering.ask(operand, spread._replace(column=firsts + operand_lines.stride * spread.column))
        return True
    if lowering.total or not lowering.dense or length < 2:
        return False
    vectors, numbers = distinct([operand_lines.first])
    each = len(selection.row) / len(vectors)
    if len(vectors) > _MOST_VECTORS and _MOST_VECTORS * each < max(lowering.rows, _LARGE_MATRIX):
        if not lowering.trial or each * length < OWN_FORM:
            return False
        lowering.provisional = True
    if fixed.sources:
        stored = linalg.transpose(fixed) if transposed else fixed
        matrix = CoefficientMatrix(lowering.table.register(stored), (stored.shape[-2], length))
    else:
        matrix = constant(fixed).reshape(shape).T if transposed else constant(fixed).reshape(shape)

    form_of = partial(lowering.nested, operand)
    selects = [on_rows] if len(vectors) == 1 else map(on_rows.take, groups(numbers))
    for select, start in zip(selects, operand_lines.first[vectors]):
        lowering.add_product(
            select, matrix, form_of, start + operand_lines.stride * np.arange(length)
        )
    return True
