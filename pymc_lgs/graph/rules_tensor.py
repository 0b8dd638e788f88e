"""How PyTensor's arithmetic and indexing are restated."""

from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.mixture import IfElse  # its home in PyTensor differs between versions
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from pymc_lgs.errors import quoted
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.distances import expanded_distances
from pymc_lgs.graph.elementwise import cast, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, Nodes, UntraceableError, literal, widened
from pymc_lgs.graph.stability import stabilised
from pymc_lgs.graph.trace import Tracer, opaque, shape_varies, translate
from pymc_lgs.runtime.arrays import Array

_Fill = extra_ops.FillDiagonal | extra_ops.FillDiagonalOffset


def _dtype(apply: Any) -> np.dtype:
    return widened(apply.outputs[0].type.dtype)


def _fixed(nodes: Nodes, operation: str) -> list[Any]:
    """Return the values of inputs that decide a shape."""
    if any(node.sources for node in nodes):
        raise UntraceableError(shape_varies(operation))
    return [constant(node) for node in nodes]


@translate.register
def _(op: Elemwise, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    if isinstance(op.scalar_op, ps.Second):
        # Only the shape of the first input matters, so its values are no dependency.
        return [ops.broadcast(inputs[1], np.broadcast_shapes(*(n.shape for n in inputs)))]
    if len(apply.outputs) > 1:
        return opaque(apply, inputs)
    if len({node.shape for node in inputs}) > 1:
        _require_declared_broadcast(apply, inputs, tracer)
    if isinstance(op.scalar_op, ps.Clip) and (found := expanded_distances(apply.outputs[0])):
        columns = np.broadcast_shapes(*(tracer(pt.as_tensor(x)).shape[1:] for x in found))
        return [tracer(found.exact(*columns))]
    if isinstance(op.scalar_op, ps.Switch) and (taken := _only_branch(*inputs)):
        shape = np.broadcast_shapes(*(node.shape for node in inputs))
        return [ops.broadcast(cast(taken, _dtype(apply)), shape)]
    return [stabilised(elementwise(op.scalar_op, *inputs, dtype=_dtype(apply)))]


def _only_branch(condition: Node, yes: Node, no: Node) -> Node | None:
    """Return the branch that is always taken, so that no check in the other one counts."""
    if condition.sources or not (yes.sources or no.sources):
        return None
    taken = yes if constant(condition).all() else None if constant(condition).any() else no
    # Data off the support stays beside its latents, where it is found and named.
    return taken if taken is None or taken.sources or np.isfinite(constant(taken)).all() else None


def _require_declared_broadcast(apply: Any, inputs: Nodes, tracer: Tracer) -> None:
    """Refuse, as PyTensor does, to repeat data whose length merely happens to be one."""
    shape = np.broadcast_shapes(*(node.shape for node in inputs))
    for variable, node in zip(apply.inputs, inputs):
        for declared, actual, needed in zip(variable.type.shape, node.shape, shape):
            repeats = declared is None and actual == 1 and needed > 1
            if repeats and (short := tracer.data_of_length_one(variable)):
                raise ValueError(
                    f"the data {quoted(short)} has length 1 where {needed} values are needed, and "
                    "PyMC does not broadcast `pm.Data`; give it the full length, or use a scalar"
                )


@translate.register
def _(op: ps.ScalarOp, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [elementwise(op, *inputs, dtype=_dtype(apply))]


@translate.register
def _(op: CAReduce, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    if not getattr(op.scalar_op, "nfunc_spec", None):
        return opaque(apply, inputs)
    [terms] = inputs
    if op.scalar_op == ps.add and terms.dtype == FLOAT and len(op.axis or ()) == 1:
        axis = op.axis[0] % terms.ndim
        if simpler := _as_sum(terms, axis) or _as_matrix_product(terms, axis):
            return [ops.reshape(simpler, terms.shape[:axis] + terms.shape[axis + 1 :])]
    return [ops.reduced(cast(inputs[0], _dtype(apply)), op.axis, op.scalar_op, _dtype(apply))]


def _as_sum(terms: Node, axis: int) -> Node | None:
    """Return ``stack(parts).sum(axis=0)`` as ``sum(parts)``."""
    function = getattr(terms.op, "function", None)
    if getattr(function, "func", None) is not _join or function.args[0] % terms.ndim != axis:  # type: ignore[union-attr]
        return None
    single = all(part.shape[axis] == 1 for part in terms.inputs)
    return elementwise(ps.add, *terms.inputs) if single else None


def _as_matrix_product(terms: Node, axis: int) -> Node | None:
    """Return ``(X * beta).sum(axis=1)`` as ``X @ beta``, which reads `X` where it lies."""
    if not named(terms, "mul") or terms.ndim < 2 or not terms.size:
        return None
    length = terms.shape[axis]
    for factors in (terms.inputs, terms.inputs[::-1]):
        first, second = ({k for k, n in enumerate(x.shape) if n > 1} - {axis} for x in factors)
        apart = first and max(first) < min(second, default=terms.ndim)
        if apart and all(x.shape[axis] == length for x in factors):
            left, right = (ops.move(partial(np.moveaxis, source=axis, destination=end), x)
                           if axis != end % x.ndim else x
                           for x, end in zip(factors, (-1, 0)))  # fmt: skip
            return linalg.matmul(ops.reshape(left, (-1, length)), ops.reshape(right, (length, -1)))
    return None


@translate.register
def _(op: extra_ops.CumOp, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    [x] = inputs
    if op.mode != "add" or x.dtype != FLOAT:
        return opaque(apply, inputs)
    return [Node(ops.CumSum(op.axis % x.ndim - x.ndim), inputs, x.shape)]


@translate.register(TypeCastingOp | DeepCopyOp | extra_ops.CpuContiguous)
@translate.register(basic.TensorFromScalar | basic.ScalarFromTensor)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return inputs[:1]


@translate.register
def _(op: SpecifyShape, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    lengths = [constant(node) if node.dtype != object else None for node in inputs[1:]]
    if any(n is not None and n != actual for n, actual in zip(lengths, inputs[0].shape)):
        raise ValueError(f"an array has shape {inputs[0].shape}, which is not the declared one")
    return inputs[:1]


@translate.register
def _(op: CheckAndRaise, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    value, *pending = inputs
    parameter_check = getattr(op, "can_be_replaced_by_ninf", False)
    if not (parameter_check or any(node.sources for node in inputs)):
        # An assertion fails only where its value is used, and PyMC leaves some that never are.
        return opaque(apply, inputs)
    conditions = []
    while pending:
        node = pending.pop()
        if node.operation == "all" or _is_stack(node) or isinstance(node.op, ops.Reshape):
            pending.extend(node.inputs)
        else:
            conditions.append(node)
    return [ops.checked(value, op.msg, -np.inf if parameter_check else np.nan, *conditions)]


@translate.register
def _(op: IfElse, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    condition, branches = inputs[0], list(zip(inputs[1:], inputs[1 + op.n_outs :]))
    if not condition.sources:
        return [yes if constant(condition) else no for yes, no in branches]
    if any(yes.shape != no.shape for yes, no in branches):
        raise UntraceableError(shape_varies("ifelse"))
    return [
        elementwise(ps.switch, ops.padded(condition, yes.ndim), yes, no, dtype=yes.dtype)
        for yes, no in branches
    ]


@translate.register(Shape | Shape_i)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    shape = np.array(inputs[0].shape, dtype=np.int64)
    return [literal(shape[op.i] if isinstance(op, Shape_i) else shape)]


@translate.register
def _(op: Reshape, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [ops.reshape(inputs[0], _fixed(inputs[1:], "reshape")[0].tolist())]


@translate.register
def _(op: DimShuffle, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    [x] = inputs
    shape = [1 if axis == "x" else x.shape[axis] for axis in op.new_order]
    long_axes = [axis for axis in op.shuffle if x.shape[axis] != 1]
    if long_axes != sorted(long_axes):
        x = ops.move(partial(np.transpose, axes=[*op.shuffle, *op.drop]), x)
    return [ops.reshape(x, shape)]


@translate.register
def _(op: basic.Alloc, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [ops.broadcast(inputs[0], [int(n) for n in _fixed(inputs[1:], "broadcast")])]


@translate.register
def _(op: basic.AllocEmpty, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    shape = [int(n) for n in _fixed(inputs, "empty array")]
    return [ops.broadcast(literal(np.zeros((), _dtype(apply))), shape)]


def _stack(*arrays: Array) -> Array:
    return np.array(arrays)


def _is_stack(node: Node) -> bool:
    return isinstance(node.op, ops.Move) and node.op.function is _stack


def _join(axis: int, *arrays: Array) -> Array:
    return np.concatenate(arrays, axis)


@translate.register
def _(op: basic.MakeVector, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    if not inputs:
        return [literal(np.empty(0, _dtype(apply)))]
    return [cast(ops.move(_stack, *inputs), _dtype(apply))]


@translate.register
def _(op: basic.Join, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [cast(ops.move(partial(_join, op.axis), *inputs), _dtype(apply))]


@translate.register
def _(op: basic.Split, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    x, ends = inputs[0], np.cumsum([0, *_fixed(inputs[1:], "split")[0]])
    if ends[-1] != x.shape[op.axis]:
        raise ValueError(f"an axis of length {x.shape[op.axis]} is read as one of {ends[-1]}")
    before = (slice(None),) * (op.axis % x.ndim)
    return [ops.move(itemgetter((*before, slice(a, b))), x) for a, b in pairwise(ends)]


@ops.as_written()
def _perform(apply: Any, settings: list[Any], *arrays: Array) -> Array:
    storage: list[list[Any]] = [[None]]
    apply.op.perform(apply, [*arrays, *settings], storage)
    return storage[0][0]


@translate.register(basic.ExtractDiag | basic.PermuteRowElements | extra_ops.Repeat | _Fill)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    moved = 2 if isinstance(op, _Fill) else 1
    return [ops.move(partial(_perform, apply, _fixed(inputs[moved:], str(op))), *inputs[:moved])]


@translate.register(JoinDims | SplitDims)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    blank = np.broadcast_to(False, inputs[0].shape)
    return [ops.reshape(inputs[0], _perform(apply, _fixed(inputs[1:], str(op)), blank).shape)]


def _index(op: Any, indices: Nodes) -> tuple | None:
    """Return the NumPy index, or None where a free variable chooses the elements."""
    if not any(node.sources for node in indices):
        values = [constant(node)[()] for node in indices]
        return subtensor.unflatten_index_variables(values, op.idx_list)
    for entry in subtensor.unflatten_index_variables(indices, op.idx_list):
        if isinstance(entry, slice):
            _fixed([n for n in (entry.start, entry.stop, entry.step) if n is not None], "slice")
        elif entry.dtype == bool:
            _fixed([entry], "boolean index")
    return None


@translate.register(subtensor.Subtensor | subtensor.AdvancedSubtensor)
@ops.as_written()
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    index, source = _index(op, inputs[1:]), inputs[0]
    if index and _is_stack(source) and isinstance(index[0], int | np.integer):
        return [source.inputs[index[0]]]
    return opaque(apply, inputs) if index is None else [ops.move(itemgetter(index), inputs[0])]


def _assign(index: tuple, target: Array, values: Array) -> Array:
    result = np.array(target)
    result[index] = values
    return result


@translate.register(subtensor.IncSubtensor | subtensor.AdvancedIncSubtensor)
@ops.as_written()
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    target, values, index = inputs[0], cast(inputs[1], inputs[0].dtype), _index(op, inputs[2:])
    if index is None:
        return opaque(apply, inputs)
    if op.set_instead_of_inc:
        return [ops.move(partial(_assign, index), target, values)]
    if getattr(op, "ignore_duplicates", False):
        zeros = ops.broadcast(literal(False), target.shape)
        updates = ops.move(partial(_assign, index), zeros, values)
    elif target.dtype != FLOAT:
        return opaque(apply, inputs)
    else:
        # Repeated indices add up, so this is a sparse product and not a move.
        rows = np.arange(target.size).reshape(target.shape)[index]
        columns = np.broadcast_to(np.arange(values.size).reshape(values.shape), np.shape(rows))
        places = (np.ravel(rows), columns.ravel())
        matrix = sparse.coo_array((np.ones(columns.size), places), (target.size, values.size))
        updates = ops.linear(matrix, values, target.shape)
    return [elementwise(ps.add, target, updates, dtype=target.dtype)]
