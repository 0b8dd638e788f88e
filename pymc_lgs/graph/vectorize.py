"""Give a traced graph one more leading axis: the steps of a scan, or a stack of matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor.graph.replace import vectorize_graph
from scipy import sparse

from pymc_lgs.graph.node import Node, Op, ordered, sources_of
from pymc_lgs.graph.ops import Check, Input, Linear, Move, Reshape, broadcast, linear, reshape, take
from pymc_lgs.runtime.arrays import Array


def vectorize(outputs: Sequence[Node], stacks: Mapping[Node, Node], length: int) -> list[Node]:
    """Return the outputs for `length` values at once of the inputs that `stacks` replaces."""
    stacked = dict(stacks)
    replaced = sources_of(stacks)

    def lifted(node: Node) -> Node:
        return stacked.get(node) or reshape(node, (1, *node.shape))

    for node in ordered(outputs, lambda n: n.inputs if n.sources & replaced else ()):
        if node not in stacked and node.sources & replaced:
            stacked[node] = _stack(node.op, node, [lifted(n) for n in node.inputs], length)
    return [broadcast(lifted(node), (length, *node.shape)) for node in outputs]


@singledispatch
def _stack(op: Op, node: Node, inputs: list[Node], length: int) -> Node:
    op = op if op.any_leading_axes else Stacked(op, length)
    return Node(op, inputs, (length, *node.shape), node.dtype)


@_stack.register
def _(op: Input, node: Node, inputs: list[Node], length: int) -> Node:
    return Node(op, (), (length, *node.shape), node.dtype, node.sources)


@_stack.register
def _(op: Check, node: Node, inputs: list[Node], length: int) -> Node:
    value = broadcast(inputs[0], (length, *node.shape))
    return Node(op, [value, *inputs[1:]], value.shape, node.dtype)


@_stack.register
def _(op: Reshape, node: Node, inputs: list[Node], length: int) -> Node:
    return reshape(inputs[0], (length, *node.shape))


@_stack.register
def _(op: Linear, node: Node, inputs: list[Node], length: int) -> Node:
    return linear(
        sparse.kron(sparse.eye_array(length), op.matrix), inputs[0], (length, *node.shape)
    )


@_stack.register
def _(op: Move, node: Node, inputs: list[Node], length: int) -> Node:
    source = np.searchsorted(op.starts, op.positions, side="right") - 1
    starts = np.cumsum([0, *(n.size for n in inputs)])
    strides = np.diff(op.starts) * [n.shape[0] > 1 for n in inputs]
    first = op.positions - op.starts[source] + starts[source]
    return take(first + np.multiply.outer(np.arange(length), strides[source]), *inputs)


@dataclass(eq=False)
class Stacked(Op):
    """Any operation, applied along one more leading axis."""

    op: Op
    length: int

    def __post_init__(self) -> None:
        self.name = self.op.name

    def run(self, *values: Array) -> Array:
        """Treat the new axis as part of the batch."""
        leading = (max(map(len, values)), self.length)
        merged = [
            np.broadcast_to(v, leading + v.shape[2:]).reshape(-1, *v.shape[2:]) for v in values
        ]
        out = self.op.run(*merged)
        return out.reshape(leading + out.shape[1:])

    def symbolic(self, *variables: Any) -> Any:
        """Leave the new axis to PyTensor."""
        cores = [variable[0].type() for variable in variables]
        return vectorize_graph(self.op.symbolic(*cores), dict(zip(cores, variables)))
