"""How a row selection passes through each linear operation."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.analysis.extract.arrangement import OWN_FORM
from pymc_lgs.analysis.extract.coefficients import Scaled
from pymc_lgs.analysis.extract.columns import as_matrix_product
from pymc_lgs.analysis.extract.entries import copies, negated, shifted, spans, times
from pymc_lgs.analysis.extract.lowering import Bilinear, Lowering, lower
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.elementwise import Elementwise, broadcast_from
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.matrices import diagonal_of, if_mostly_zeros
from pymc_lgs.graph.node import Node, Op
from pymc_lgs.graph.scan import Loop, State
from pymc_lgs.problem.parametric import CoefficientMatrix, Entries
from pymc_lgs.runtime.arrays import Array, counting, distinct, groups, pick, repeated
from pymc_lgs.runtime.memory import require_memory

_LONG_SUM = 256
_LONG_CUMSUM = 32
_FEW_DRIVERS = 64
_FEW_INPUTS = 4
_MANY_ROWS = 512

_LARGE_MATRIX = 100
_MOST_VECTORS = 8


@lower.register(ops.Label | ops.Reshape | ops.Check)
def _(op: Op, node: Node, selection: Entries, lowering: Lowering) -> None:
    lowering.ask(node.inputs[0], selection)


@lower.register
def _(op: ops.Move, node: Node, selection: Entries, lowering: Lowering) -> None:
    moved = selection._replace(column=pick(op.positions, selection.column))
    first, last = np.searchsorted(op.starts, [moved.column.min(), moved.column.max()], "right") - 1
    if first == last:
        parts = {first: moved}
    elif last < first + _FEW_INPUTS:
        # Masks need no sort, which saves a tenth on the benchmark "nested factors, 1e6 rows".
        below = [moved.column < start for start in op.starts[first : last + 2]]
        parts = {k: moved.take(b & ~a) for k, (a, b) in enumerate(pairwise(below), first)}
    else:
        source = np.searchsorted(op.starts, moved.column, side="right") - 1
        parts = {source[group[0]]: moved.take(group) for group in groups(source)}
    for k, part in parts.items():
        lowering.ask(node.inputs[k], part._replace(column=shifted(part.column, -op.starts[k])))


@lower.register
def _(op: ops.Linear, node: Node, selection: Entries, lowering: Lowering) -> None:
    factor = pick(np.diff(op.matrix.indptr), selection.column).mean()
    lowering.ask_spread(
        node.inputs[0], selection, lambda part: _through_sparse(op.matrix, part)[0], factor
    )


def _through_sparse(matrix: sparse.csr_array, selection: Entries) -> tuple[Entries, Array]:
    """Return ``selection @ matrix``, and how many entries each one of `selection` became."""
    starts, ends = (pick(matrix.indptr[k:], selection.column) for k in (0, 1))
    counts = ends - starts
    spread = copies(selection, counts)
    stored = spans(starts, counts)
    column, value = matrix.indices[stored].astype(int), times(spread.value, matrix.data[stored])
    return spread._replace(column=column, value=value), counts


@lower.register
def _(op: ops.Reduce, node: Node, selection: Entries, lowering: Lowering) -> None:
    [operand], columns = node.inputs, lowering.columns
    # One long row would make every pair of its latents neighbours.
    long = _LONG_SUM * node.size <= operand.size <= 4 * columns.depending(node)
    may_imply = columns.imply and not (lowering.total or columns.closed)
    if long and may_imply and lowering.is_latent(node):
        lowering.add_columns(node, selection)
    else:
        lowering.ask_spread(operand, selection, partial(summands, node), operand.size / node.size)


def summands(node: Node, selection: Entries) -> Entries:
    """Return the selection on the operand of a sum."""
    [operand], axes = node.inputs, node.op.axes
    require_memory(operand.size, f"A sum over shape {operand.shape}", "Use `pm.sample`.")
    terms = counting(operand.size)
    if node.size == len(selection.row) == 1:
        return copies(selection, operand.size)._replace(column=terms)
    terms = terms.reshape(operand.shape)
    terms = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(node.size, -1)
    return copies(selection, terms.shape[1])._replace(column=terms[selection.column].ravel())


@lower.register
def _(op: ops.CumSum, node: Node, selection: Entries, lowering: Lowering) -> None:
    length, stride = node.shape[op.axis], stride_of(node)
    if length >= _LONG_CUMSUM and not lowering.total:
        _recurrence(node, node, selection, lowering)
    elif lowering.total and selection.coefficient is None:
        weights = np.bincount(selection.column, selection.value, node.size).reshape(node.shape)
        weights = np.flip(np.cumsum(np.flip(weights, op.axis), op.axis), op.axis).ravel()
        lowering.ask(node.inputs[0], Entries(repeated(0, node.size), np.arange(node.size), weights))
    else:
        counts = selection.column // stride % length + 1
        spread = copies(selection, counts)
        earlier = spread.column - stride * spans(np.zeros_like(counts), counts)
        lowering.ask(node.inputs[0], spread._replace(column=earlier))


def stride_of(node: Node) -> int:
    """Return how many elements lie between two steps of a running sum."""
    return int(np.prod(node.shape[node.ndim + node.op.axis + 1 :]))


@lower.register
def _(op: Loop, node: Node, selection: Entries, lowering: Lowering) -> None:
    states, equations = op.recurrence.states, op.recurrence.equations
    lowering.ask((states if op.output < len(states) else equations)[op.output], selection)


@lower.register
def _(op: State, node: Node, selection: Entries, lowering: Lowering) -> None:
    _recurrence(node, op.recurrence.outputs[op.output], selection, lowering)


def _recurrence(implied: Node, computed: Node, selection: Entries, lowering: Lowering) -> None:
    """Give a recurrence columns of its own, unless only a few latents drive it."""
    columns = lowering.columns
    if computed not in columns.written_out:
        if columns.imply and columns.depending(computed) > min(_FEW_DRIVERS, computed.size // 8):
            lowering.add_columns(implied, selection)
            return
        columns.written_out[computed] = as_matrix_product(computed, columns.inputs_of(computed))
    lowering.ask(columns.written_out[computed], selection)


@lower.register
def _(op: Elementwise, node: Node, selection: Entries, lowering: Lowering) -> None:
    _ELEMENTWISE[op.name](node, selection, lowering)


def _signed_sum(node: Node, selection: Entries, lowering: Lowering) -> None:
    if not lowering.total and (levels := lowering.columns.as_levels(node)):
        lowering.ask(levels, selection)
        return
    *added, last = node.inputs
    for operand in added:
        lowering.ask_operand(operand, node, selection)
    if node.op.name != "add":
        selection = selection._replace(value=negated(selection.value))
    lowering.ask_operand(last, node, selection)


def _multiply(node: Node, selection: Entries, lowering: Lowering) -> None:
    factors = node.inputs if len(node.inputs) == 2 else node.inputs * 2
    factor, operand = sorted(factors, key=lambda n: (lowering.is_latent(n), n.sources > 0, n.size))
    elements = broadcast_from(factor, node, selection.column)
    if factor is operand and (unscaled := _without_row_scales(operand, selection, lowering)):
        lowering.products.append(unscaled)
    elif lowering.is_latent(factor):
        left = selection._replace(column=broadcast_from(operand, node, selection.column))
        lowering.products.append(Bilinear(operand, factor, left, elements))
    elif operand.size == 1 < factor.size and not factor.sources and lowering.is_tall(selection):
        column = constant(factor).reshape(-1, 1)
        lowering.add_product(selection, column, partial(lowering.nested, operand), counting(1))
    else:
        lowering.ask_operand(operand, node, lowering.times(selection, factor, elements))


def _without_row_scales(node: Node, selection: Entries, lowering: Lowering) -> Bilinear | None:
    """Turn ``(residual / sd)**2`` into a weighted square, where few rows share each sd.

    The residual's matrix then stays free of them, and a `Precision` need not list its entries.
    """
    if node.operation != "truediv" or len(selection.row) < _MANY_ROWS:
        return None
    residual, sd = node.inputs
    if lowering.is_latent(sd) or not lowering.is_latent(residual):
        return None
    scales = lowering.factor(sd, broadcast_from(sd, node, selection.column))
    if len(distinct([scales.ids])[0]) < max(_MANY_ROWS / 2, len(selection.row) / 50):
        return None
    inverse = lowering.table.reciprocal(scales)
    weights = Scaled(inverse.scale**2, lowering.table.apply(ps.sqr, inverse.ids))
    elements = broadcast_from(residual, node, selection.column)
    weighted = lowering.table.multiply(selection._replace(column=elements), weights)
    return Bilinear(residual, residual, weighted, weighted.column)


def _divide(node: Node, selection: Entries, lowering: Lowering) -> None:
    numerator, denominator = node.inputs
    factor = lowering.factor(denominator, broadcast_from(denominator, node, selection.column))
    divided = lowering.table.multiply(selection, lowering.table.reciprocal(factor))
    lowering.ask_operand(numerator, node, divided)


def _switch(node: Node, selection: Entries, lowering: Lowering) -> None:
    condition, *branches = node.inputs
    if not condition.sources:
        # The branch not taken is never read, so it may hold NaN.
        chosen = pick(constant(condition), broadcast_from(condition, node, selection.column)) != 0
        for branch, mask in zip(branches, (chosen, ~chosen)):
            lowering.ask_operand(branch, node, selection.take(mask))
        return
    for branch, order in zip(branches, (1, -1)):
        latent = lowering.is_latent(branch)
        gate = ops.combine(ps.switch, condition, *(1.0 if latent else branch, 0.0)[::order])
        gated = lowering.times(selection, gate, broadcast_from(gate, node, selection.column))
        if latent:
            lowering.ask_operand(branch, node, gated)
        else:
            lowering.add_constant(gated)


def _log(node: Node, selection: Entries, lowering: Lowering) -> None:
    """Split ``log(weights * sigma)``, which holds no latent, so that it costs nothing per row."""
    table = lowering.table
    scale, ids = lowering.factor(node.inputs[0], selection.column)
    if (scale > 0).all():
        logs = Scaled(repeated(1.0, len(ids)), table.apply(ps.log, ids))
        lowering.add_constant(table.multiply(selection, logs))
        lowering.add_constant(selection._replace(value=selection.value * np.log(scale)))
    else:
        lowering.add_constant(lowering.times(selection, node, selection.column))


_ELEMENTWISE = {
    "add": _signed_sum,
    "sub": _signed_sum,
    "neg": _signed_sum,
    "mul": _multiply,
    "sqr": _multiply,
    "truediv": _divide,
    "switch": _switch,
    "log": _log,
}


@lower.register
def _(op: linalg.Solve, node: Node, selection: Entries, lowering: Lowering) -> None:
    matrix, right = node.inputs
    if matrix.sources and (diagonal := diagonal_of(matrix)):
        column = ops.reshape(diagonal, (*diagonal.shape, 1))
        lowering.ask(ops.combine(ps.true_div, right, column), selection)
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
    # Each selected element is a line of the fixed factor times a line of the operand.
    def lines(part: Entries) -> list[_Lines]:
        both = _lines(node, part.column)
        return sorted(both, key=lambda x: (lowering.is_latent(x.node), x.node.sources > 0))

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
        spread, counts = _through_sparse(
            (scattered.T if transposed else scattered).tocsr(), on_rows
        )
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

    selects = [on_rows] if len(vectors) == 1 else map(on_rows.take, groups(numbers))
    offsets = operand_lines.stride * np.arange(length)
    for select, start in zip(selects, operand_lines.first[vectors]):
        lowering.add_product(select, matrix, partial(lowering.nested, operand), start + offsets)
    return True
