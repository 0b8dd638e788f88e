"""How a demand passes through each linear operation."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.analysis.coefficients import Scaled, broadcast_from
from pymc_lgs.analysis.entries import copies, negated, shifted, spans, times
from pymc_lgs.analysis.forward import as_matrix_product
from pymc_lgs.analysis.lowering import Lowering, Product, lower
from pymc_lgs.arrays import Array
from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, Op
from pymc_lgs.graph.scan import Loop, State
from pymc_lgs.indices import counting, groups, pick, repeated, run_of
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers.parametric.form import Entries

_LONG_SUM = 256
_LONG_CUMSUM = 32
_FEW_DRIVERS = 64
_FEW_INPUTS = 4


@lower.register(ops.Label | ops.Reshape | ops.Check)
def _(op: Op, node: Node, demand: Entries, lowering: Lowering) -> None:
    lowering.ask(node.inputs[0], demand)


@lower.register
def _(op: ops.Move, node: Node, demand: Entries, lowering: Lowering) -> None:
    moved = demand._replace(column=pick(op.positions, demand.column))
    first, last = np.searchsorted(op.starts, [moved.column.min(), moved.column.max()], "right") - 1
    if first == last:
        parts = {first: moved}
    elif last < first + _FEW_INPUTS:
        below = [moved.column < start for start in op.starts[first : last + 2]]
        parts = {k: moved.take(b & ~a) for k, (a, b) in enumerate(pairwise(below), first)}
    else:
        source = np.searchsorted(op.starts, moved.column, side="right") - 1
        parts = {source[group[0]]: moved.take(group) for group in groups(source)}
    for k, part in parts.items():
        lowering.ask(node.inputs[k], part._replace(column=shifted(part.column, -op.starts[k])))


@lower.register
def _(op: ops.Linear, node: Node, demand: Entries, lowering: Lowering) -> None:
    factor = pick(np.diff(op.matrix.indptr), demand.column).mean()
    lowering.ask_spread(
        node.inputs[0], demand, lambda part: through_sparse(op.matrix, part)[0], factor
    )


def through_sparse(matrix: sparse.csr_array, demand: Entries) -> tuple[Entries, Array]:
    """Return ``demand @ matrix``, and the number of entries that each one of `demand` became."""
    starts, ends = (pick(side, demand.column) for side in (matrix.indptr[:-1], matrix.indptr[1:]))
    counts = ends - starts
    spread = copies(demand, counts)
    stored = slice(starts[0], ends[-1]) if run_of(demand.column) else spans(starts, counts)
    column, value = matrix.indices[stored].astype(int), times(spread.value, matrix.data[stored])
    return spread._replace(column=column, value=value), counts


@lower.register
def _(op: ops.Reduce, node: Node, demand: Entries, lowering: Lowering) -> None:
    [operand] = node.inputs
    # One long row would make every pair of its latents neighbours.
    long = operand.size >= _LONG_SUM * node.size and operand.size <= 4 * lowering.columns.depending(
        node
    )
    if (
        long
        and lowering.columns.imply
        and lowering.is_latent(node)
        and not (lowering.total or lowering.columns.closed)
    ):
        lowering.add_columns(node, demand)
    else:
        lowering.ask_spread(operand, demand, partial(summands, node), operand.size / node.size)


def summands(node: Node, demand: Entries) -> Entries:
    """Return the demand on the operand of a sum."""
    [operand], axes = node.inputs, node.op.axes
    require_memory(operand.size, f"A sum over shape {operand.shape}", "Use `pm.sample`.")
    terms = counting(operand.size)
    if node.size == len(demand.row) == 1:
        return copies(demand, operand.size)._replace(column=terms)
    terms = terms.reshape(operand.shape)
    terms = np.moveaxis(terms, axes, range(-len(axes), 0)).reshape(node.size, -1)
    return copies(demand, terms.shape[1])._replace(column=terms[demand.column].ravel())


@lower.register
def _(op: ops.CumSum, node: Node, demand: Entries, lowering: Lowering) -> None:
    length, stride = node.shape[op.axis], stride_of(node)
    if length >= _LONG_CUMSUM and not lowering.total:
        _recurrence(node, node, demand, lowering)
    elif lowering.total and demand.coefficient is None:
        weights = np.bincount(demand.column, demand.value, node.size).reshape(node.shape)
        weights = np.flip(np.cumsum(np.flip(weights, op.axis), op.axis), op.axis).ravel()
        lowering.ask(node.inputs[0], Entries(repeated(0, node.size), np.arange(node.size), weights))
    else:
        counts = demand.column // stride % length + 1
        spread = copies(demand, counts)
        earlier = spread.column - stride * spans(np.zeros_like(counts), counts)
        lowering.ask(node.inputs[0], spread._replace(column=earlier))


def stride_of(node: Node) -> int:
    """Return how many elements lie between two steps of a running sum."""
    return int(np.prod(node.shape[node.ndim + node.op.axis + 1 :]))


@lower.register
def _(op: Loop, node: Node, demand: Entries, lowering: Lowering) -> None:
    states, equations = op.recurrence.states, op.recurrence.equations
    lowering.ask((states if op.output < len(states) else equations)[op.output], demand)


@lower.register
def _(op: State, node: Node, demand: Entries, lowering: Lowering) -> None:
    _recurrence(node, op.recurrence.outputs[op.output], demand, lowering)


def _recurrence(implied: Node, computed: Node, demand: Entries, lowering: Lowering) -> None:
    """Give a recurrence columns of its own, unless only a few latents drive it."""
    columns = lowering.columns
    if computed not in columns.written_out:
        if columns.imply and columns.depending(computed) > min(_FEW_DRIVERS, computed.size // 8):
            lowering.add_columns(implied, demand)
            return
        columns.written_out[computed] = as_matrix_product(computed, columns.inputs_of(computed))
    lowering.ask(columns.written_out[computed], demand)


@lower.register
def _(op: Elementwise, node: Node, demand: Entries, lowering: Lowering) -> None:
    _ELEMENTWISE[op.name](node, demand, lowering)


def _signed_sum(node: Node, demand: Entries, lowering: Lowering) -> None:
    if not lowering.total and (levels := lowering.columns.as_levels(node)):
        lowering.ask(levels, demand)
        return
    *added, last = node.inputs
    for operand in added:
        lowering.ask_operand(operand, node, demand)
    if node.op.name != "add":
        demand = demand._replace(value=negated(demand.value))
    lowering.ask_operand(last, node, demand)


def _multiply(node: Node, demand: Entries, lowering: Lowering) -> None:
    factors = node.inputs if len(node.inputs) == 2 else node.inputs * 2
    factor, operand = sorted(factors, key=lambda n: (lowering.is_latent(n), n.sources > 0, n.size))
    elements = broadcast_from(factor, node, demand.column)
    if lowering.is_latent(factor):
        left = demand._replace(column=broadcast_from(operand, node, demand.column))
        lowering.products.append(Product(operand, factor, left, elements))
    elif operand.size == 1 < factor.size and not factor.sources and lowering.is_tall(demand):
        column = constant(factor).reshape(-1, 1)
        lowering.add_product(demand, column, partial(lowering.nested, operand), counting(1))
    else:
        lowering.ask_operand(operand, node, lowering.times(demand, factor, elements))


def _divide(node: Node, demand: Entries, lowering: Lowering) -> None:
    numerator, denominator = node.inputs
    factor = lowering.factor(denominator, broadcast_from(denominator, node, demand.column))
    divided = lowering.table.multiply(demand, lowering.table.reciprocal(factor))
    lowering.ask_operand(numerator, node, divided)


def _switch(node: Node, demand: Entries, lowering: Lowering) -> None:
    condition, *branches = node.inputs
    if not condition.sources:
        # The branch not taken is never read, so it may hold NaN.
        chosen = pick(constant(condition), broadcast_from(condition, node, demand.column)) != 0
        for branch, mask in zip(branches, (chosen, ~chosen)):
            lowering.ask_operand(branch, node, demand.take(mask))
        return
    for branch, order in zip(branches, (1, -1)):
        latent = lowering.is_latent(branch)
        gate = ops.combine(ps.switch, condition, *(1.0 if latent else branch, 0.0)[::order])
        gated = lowering.times(demand, gate, broadcast_from(gate, node, demand.column))
        if latent:
            lowering.ask_operand(branch, node, gated)
        else:
            lowering.add_constant(gated)


def _log(node: Node, demand: Entries, lowering: Lowering) -> None:
    """Split ``log(weights * sigma)``, which holds no latent, so that it costs nothing per row."""
    table = lowering.table
    scale, ids = lowering.factor(node.inputs[0], demand.column)
    if (scale > 0).all():
        logs = Scaled(repeated(1.0, len(ids)), table.apply(ps.log, ids))
        lowering.add_constant(table.multiply(demand, logs))
        lowering.add_constant(demand._replace(value=demand.value * np.log(scale)))
    else:
        lowering.add_constant(lowering.times(demand, node, demand.column))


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
