"""Reverse-mode differentiation of traced graphs, which gives traced graphs again."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial, singledispatch
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from scipy import sparse

from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.determinant import Determinant, SparseLogSize
from pymc_lgs.graph.elementwise import Elementwise, elementwise
from pymc_lgs.graph.node import FLOAT, Node, Op, UntraceableError, literal, ordered
from pymc_lgs.graph.trace import Tracer, restate


def gradients(
    seeds: Sequence[tuple[Node, Node]],
    inputs: Sequence[Node],
    tracer: Tracer,
    guarded: bool = False,
) -> list[Node]:
    """Return the derivative of a scalar with respect to each input, or raise `UntraceableError`.

    `seeds` pair each node that the scalar is a function of with the derivative with respect to it.
    If `guarded`, zero times an infinite derivative is zero, as in a branch that is not taken.
    """
    parts: dict[Node, list[Node]] = defaultdict(list)
    for node, adjoint in seeds:
        parts[node].append(adjoint)
    for node in reversed(ordered(list(parts), lambda n: n.inputs if _varies(n) else ())):
        if node in parts and node.inputs and _varies(node):
            adjoint = elementwise(ps.add, *parts[node])
            for source, part in _pull_back(node.op, node, adjoint, tracer):
                if guarded and node.op.pointwise:
                    part = ops.combine(ps.switch, ops.compare(ps.eq, adjoint, 0.0), 0.0, part)
                if _varies(source):
                    parts[source].append(_summed_to(part, source))
    return [elementwise(ps.add, *parts.get(n, [literal(np.zeros(n.shape))])) for n in inputs]


def _varies(node: Node) -> bool:
    return bool(node.sources) and node.dtype == FLOAT


def _summed_to(adjoint: Node, node: Node) -> Node:
    """Undo the broadcasting of `node`."""
    adjoint = ops.padded(adjoint, node.ndim)
    spread = [k for k, length in enumerate(node.shape) if length == 1 != adjoint.shape[k]]
    kept = [1 if k in spread else length for k, length in enumerate(adjoint.shape)]
    return ops.broadcast(ops.reshape(ops.reduced(adjoint, spread), kept), node.shape)


type Adjoints = Sequence[tuple[Node, Node]]


@singledispatch
def _pull_back(op: Op, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    """Return inputs of `node`, each with its share of the derivative. By default, ask PyTensor."""
    given = {n: pt.tensor(dtype=n.dtype, shape=n.shape) for n in node.inputs if n.sources}
    [output] = restate([node], given)
    sources, seed = list(filter(_varies, given)), output.type()
    symbolic = _symbolic_pull_back(output, seed, [given[n] for n in sources], op.name)
    meanings = {variable: n for n, variable in given.items()} | {output: node, seed: adjoint}
    return list(zip(sources, tracer.call(symbolic, meanings)))


def _symbolic_pull_back(output: Any, seed: Any, inputs: list[Any], name: str) -> list[Any]:
    try:
        return pt.grad(None, inputs, known_grads={output: seed}, disconnected_inputs="ignore")
    except (NotImplementedError, NullTypeGradError):
        raise UntraceableError(f"{name} has no derivative") from None


@cache
def _scalar_pull_back(op: Elementwise, dtypes: tuple[np.dtype, ...], k: int) -> list[Any]:
    """Return scalars for the inputs, the output, its derivative, and that of input `k`."""
    inputs, seed = [pt.scalar(dtype=dtype.name) for dtype in dtypes], pt.dscalar()
    output = op.symbolic(*inputs)
    return [*inputs, output, seed, *_symbolic_pull_back(output, seed, [inputs[k]], op.name)]


@_pull_back.register
def _(op: Elementwise, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    dtypes, adjoints = tuple(n.dtype for n in node.inputs), []
    for k, source in enumerate(node.inputs):
        if _varies(source):
            *blanks, symbolic = _scalar_pull_back(op, dtypes, k)
            meanings = dict(zip(blanks, [*node.inputs, node, adjoint]))
            adjoints.append((source, tracer.call([symbolic], meanings)[0]))
    return adjoints


@_pull_back.register(ops.Label | ops.Reshape | ops.Check)
def _(op: Op, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    return [(node.inputs[0], ops.reshape(adjoint, node.inputs[0].shape))]


@_pull_back.register
def _(op: ops.Move, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    places = (op.positions.ravel(), np.arange(node.size))
    copies = sparse.csr_array((np.ones(node.size), places), (op.starts[-1], node.size))
    return [
        (source, ops.linear(copies[start : start + source.size], adjoint, source.shape))
        for source, start in zip(node.inputs, op.starts)
        if _varies(source)
    ]


@_pull_back.register
def _(op: ops.Linear, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    return [(node.inputs[0], ops.linear(op.matrix.T, adjoint, node.inputs[0].shape))]


@_pull_back.register
def _(op: ops.Reduce, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    if op.name != "sum":
        return _pull_back.dispatch(Op)(op, node, adjoint, tracer)
    [source] = node.inputs
    kept = [1 if k in op.axes else n for k, n in enumerate(source.shape, -source.ndim)]
    return [(source, ops.reshape(adjoint, kept))]


@_pull_back.register
def _(op: ops.CumSum, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    flip = partial(ops.move, partial(np.flip, axis=op.axis))
    return [(node.inputs[0], flip(Node(op, [flip(adjoint)], node.shape)))]


@_pull_back.register
def _(op: Determinant, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    [matrices], weight = node.inputs, ops.reshape(adjoint, (*node.shape, 1, 1))
    return [(matrices, weight * linalg.transpose(linalg.inverse(matrices)))]


@_pull_back.register
def _(op: SparseLogSize, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    if op.gradient:
        raise UntraceableError("a sparse determinant has no second derivative")
    [weights] = node.inputs
    slopes = Node(SparseLogSize(op.sums, gradient=True), [weights], weights.shape)
    return [(weights, adjoint * slopes)]


@_pull_back.register
def _(op: linalg.MatMul, node: Node, adjoint: Node, tracer: Tracer) -> Adjoints:
    left, right = node.inputs
    return [
        (left, linalg.matmul(adjoint, linalg.transpose(right))),
        (right, linalg.matmul(linalg.transpose(left), adjoint)),
    ]
