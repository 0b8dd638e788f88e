"""How a demand passes through matrix products and solves."""

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.entries import copies, distinct, every, where
from pymc_lgs.analysis.lowering import Lowering, Product, lower
from pymc_lgs.analysis.lowering_rules import through_sparse
from pymc_lgs.arrays import Array
from pymc_lgs.graph import linalg
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node
from pymc_lgs.indices import is_repeated, repeated
from pymc_lgs.solvers.parametric.form import CoefficientMatrix, DenseProduct, Entries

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


@lower.register
def _(op: linalg.MatMul, node: Node, demand: Entries, lowering: Lowering) -> None:
    left, right = node.inputs
    fixed_right = (lowering.is_latent(left), left.sources > 0) > (
        lowering.is_latent(right),
        right.sources > 0,
    )
    # Each demanded element is a line of `fixed` times a line of `operand`.
    lines = _lines(node, demand.column)
    (fixed, operand), (fixed_lines, operand_lines) = (
        pair[::-1] if fixed_right else pair for pair in (node.inputs, lines)
    )
    if not lowering.is_latent(fixed) and _by_reference(
        fixed, fixed_right, operand, fixed_lines, operand_lines, demand, lowering
    ):
        return
    spread = copies(demand, left.shape[-1])
    elements = fixed_lines.elements()
    spread = spread._replace(column=operand_lines.elements())
    if lowering.is_latent(fixed):
        lowering.products.append(Product(operand, fixed, spread, elements))
    else:
        lowering.ask(operand, lowering.times(spread, fixed, elements))


class _Lines:
    """Rows or columns of a stack of matrices: `length` elements each, `stride` apart."""

    def __init__(self, first: Array, index: Array, stride: int, length: int) -> None:
        self.first, self.index, self.stride, self.length = first, index, stride, length

    def elements(self) -> Array:
        return np.add.outer(self.first, self.stride * np.arange(self.length)).ravel()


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
        _Lines(starts[0] + row * inner, row, 1, inner),
        _Lines(first_of_right, column, columns, inner),
    )


def _by_reference(
    fixed: Node,
    transposed: bool,
    operand: Node,
    fixed_lines: _Lines,
    operand_lines: _Lines,
    demand: Entries,
    lowering: Lowering,
) -> bool:
    """Meet the demand without writing out a large single matrix, if that can be done."""
    shape = fixed.shape[-2:]
    if fixed.size < _LARGE_MATRIX or fixed.size > shape[0] * shape[1]:
        return False
    on_rows, length = demand._replace(column=fixed_lines.index), operand_lines.length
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
    vectors, numbers = distinct(operand_lines.first)
    if len(vectors) > _MOST_VECTORS:
        return False
    if fixed.sources:
        stored = linalg.transpose(fixed) if transposed else fixed
        matrix = CoefficientMatrix(lowering.table.register(stored), (stored.shape[-2], length))

    for k, start in enumerate(operand_lines.first[vectors]):
        select = on_rows if len(vectors) == 1 else where(on_rows, numbers == k)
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
