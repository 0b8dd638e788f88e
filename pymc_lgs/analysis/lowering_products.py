"""How a demand passes through matrix products and solves."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.entries import copies, every
from pymc_lgs.analysis.lowering import Lowering, Product, lower
from pymc_lgs.analysis.lowering_rules import through_sparse
from pymc_lgs.arrays import Array
from pymc_lgs.graph import linalg
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node
from pymc_lgs.indices import is_repeated, repeated
from pymc_lgs.solvers.parametric.form import CoefficientMatrix, DenseProduct, Entries
from pymc_lgs.solvers.parametric.labels import distinct

_LARGE_MATRIX = 100
_MOST_VECTORS = 8
_SPARSE_BELOW = 0.1


@lower.register
def _(op: linalg.Solve, node: Node, demand: Entries, lowering: Lowering) -> None:
    matrix, right = node.inputs
    inverse = linalg.inverse(matrix, op.triangle)
    if not matrix.sources:
        _require_invertible(constant(matrix), constant(inverse), linalg.unpadded(matrix))
    lowering.ask(linalg.matmul(inverse, right), demand)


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
def _(op: linalg.MatMul, node: Node, demand: Entries, lowering: Lowering) -> None:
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

    fixed, operand = lines(demand)
    if lowering.is_latent(fixed.node):
        longer = copies(demand, operand.length)._replace(column=operand.elements())
        lowering.products.append(Product(operand.node, fixed.node, longer, fixed.elements()))
    elif not _by_reference(fixed, fixed.node is node.inputs[1], operand, demand, lowering):
        lowering.ask_spread(operand.node, demand, spread, operand.length)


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
    lines: _Lines, transposed: bool, operand_lines: _Lines, demand: Entries, lowering: Lowering
) -> bool:
    """Meet the demand without writing out a large single matrix, if that can be done."""
    fixed, operand, shape = lines.node, operand_lines.node, lines.node.shape[-2:]
    if fixed.size < _LARGE_MATRIX or fixed.size > shape[0] * shape[1]:
        return False
    on_rows, length = demand._replace(column=lines.number), operand_lines.length
    if not fixed.sources:
        matrix = constant(fixed).reshape(shape)
        matrix = matrix.T if transposed else matrix
        sample = matrix[:: 1 + len(matrix) // 64]
        if np.count_nonzero(sample) < _SPARSE_BELOW * sample.size:
            spread, counts = through_sparse(sparse.csr_array(matrix), on_rows)
            elements = np.repeat(operand_lines.first, counts) + operand_lines.stride * spread.column
            lowering.ask(operand, spread._replace(column=elements))
            return True
    if lowering.total or not lowering.dense or length < 2:
        return False
    vectors, numbers = distinct([operand_lines.first])
    if len(vectors) > _MOST_VECTORS:
        return False
    if fixed.sources:
        stored = linalg.transpose(fixed) if transposed else fixed
        matrix = CoefficientMatrix(lowering.table.register(stored), (stored.shape[-2], length))

    for k, start in enumerate(operand_lines.first[vectors]):
        select = on_rows if len(vectors) == 1 else on_rows.take(numbers == k)
        inner = every(length)._replace(column=start + operand_lines.stride * np.arange(length))
        # What all rows share moves inside, which leaves the matrix as the user gave it.
        if is_repeated(select.value):
            inner = inner._replace(value=repeated(select.value[0], length))
            select = select._replace(value=repeated(1.0, len(select.row)))
        if select.coefficient is not None and is_repeated(select.coefficient):
            inner = inner._replace(coefficient=repeated(select.coefficient[0], length))
            select = select._replace(coefficient=None)
        form = lowering.nested(operand, inner, length)
        lowering.dense_products.append(DenseProduct(select, matrix, form))
    return True
