"""Follow a PyTensor graph, restating each operation by its rule, and turn nodes back into one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch
from itertools import count
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.basic import as_symbolic
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Eye, Nonzero, Split
from pytensor.tensor.extra_ops import Repeat, Unique
from pytensor.tensor.shape import Reshape
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.type_other import NoneConst

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, Shape, UntraceableError, literal, ordered, widened
from pymc_lgs.graph.ops import Input, Opaque
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import COPIED_ELEMENTS, SMALLER_MATRIX, require_memory

RANDOM = 1
"""The source bit of random draws that are not variables of the model."""

_SHAPED_BY_VALUES = (Alloc, AllocEmpty, ARange, Eye, Nonzero, Repeat, Reshape, Split, Unique)

type Copies = dict[int, tuple[Array, Array]]
"""By an array's id: the array, which keeps that id taken, and its copy."""


class Tracer:
    """Maps PyTensor variables to nodes. Shared data is read when it is first met.

    Set an entry of `nodes`, which holds all that is traced so far, to give a variable a meaning.
    """

    def __init__(self, outer: "Tracer | None" = None) -> None:
        self.nodes: dict[Any, Node] = {}
        self._outermost: dict[Any, Node] = self.nodes if outer is None else outer._outermost
        self._copies: Copies = {} if outer is None else outer._copies
        self._bits: Iterator[int] = count(1) if outer is None else outer._bits

    def sibling(self) -> "Tracer":
        """Return an empty tracer whose nodes can be combined with this one's."""
        other = Tracer()
        other._bits = self._bits
        return other

    def new_bit(self) -> int:
        """Return a source bit that nothing else has."""
        return 1 << next(self._bits)

    def input(self, name: str, shape: Shape, dtype: Any = float) -> Node:
        """Return a new input."""
        return Node(Input(name), (), shape, widened(dtype), self.new_bit())

    def __call__(self, variable: Any) -> Node:
        """Return the node for a variable."""
        nodes, outer = self.nodes, self._outermost

        def parents(v: Any) -> Sequence[Any]:
            known = v in nodes or v.owner is None or (v.name is not None and v in outer)
            return () if known else v.owner.inputs

        for v in ordered([variable], parents):
            if v in nodes:
                continue
            if v.name is not None and v in outer:
                nodes[v] = outer[v]
            elif v.owner is None:
                nodes[v] = _leaf(v, self._copies)
            else:
                apply = v.owner
                traced = translate(apply.op, apply, [nodes[i] for i in apply.inputs], self)
                for output, node in zip(apply.outputs, traced):
                    nodes.setdefault(output, node)
        return nodes[variable]

    def call(self, outputs: Sequence[Any], arguments: Mapping[Any, Node]) -> list[Node]:
        """Trace a graph as the body of a function: the same graph may be called again."""
        inner = Tracer(self)
        inner.nodes.update(arguments)
        return [inner(output) for output in outputs]

    def data_of_length_one(self, variable: Any) -> list[str]:
        """Name the shared data that a variable is computed from, where an axis has length 1."""
        outer = self._outermost
        arguments = {self.nodes.get(v) for v in ancestors([variable]) if v.owner is None}
        roots = [variable] if self.nodes is outer else [v for v in outer if outer[v] in arguments]
        shared = [v for v in ancestors(roots) if isinstance(v, TensorSharedVariable) and v in outer]
        return [v.name for v in shared if (None, 1) in zip(v.type.shape, outer[v].shape)]


def nothing() -> Node:
    """Return a node for what holds no numbers, such as a generator or an absent size."""
    return literal(())


def _leaf(variable: Any, copies: Copies) -> Node:
    if not hasattr(variable.type, "dtype"):
        return nothing()
    if isinstance(variable, Constant):
        return literal(_detached(variable.data, copies))
    if isinstance(variable, SharedVariable):
        return literal(variable.get_value(borrow=True))
    raise UntraceableError(f"it depends on {variable}, which is no part of this model")


def _detached(data: Any, copies: Copies) -> Any:
    """Copy an array unless it is large, because a constant shares its memory with the user's own.

    Views of one array, such as its columns, become the same views of one copy.
    """
    if type(data) is not np.ndarray or data.dtype == object or not data.size:
        return data
    owner = data.base if isinstance(data.base, np.ndarray) and data.base.flags.forc else data
    if owner.size > COPIED_ELEMENTS:
        return data
    if data.size == 1 or not owner.flags.forc:
        return data.copy()
    if id(owner) not in copies:
        copies[id(owner)] = owner, owner.flatten("K")
    offset = data.ctypes.data - owner.ctypes.data
    return np.ndarray(data.shape, data.dtype, copies[id(owner)][1], offset, data.strides)


@singledispatch
def translate(op: Any, apply: Any, inputs: list[Node], tracer: Tracer) -> Sequence[Node]:
    """Return a node for each output of `apply`. Without a rule, the operation stays opaque."""
    return opaque(apply, inputs)


def opaque(apply: Any, inputs: list[Node]) -> list[Node]:
    """Return nodes that can be evaluated, but about which nothing is proved."""
    varies = any(node.sources for node in inputs)
    if varies and isinstance(apply.op, _SHAPED_BY_VALUES):
        raise UntraceableError(shape_varies(type(apply.op).__name__))
    if isinstance(apply.op, Eye):
        rows, columns = (int(constant(node)) for node in inputs[:2])
        require_memory(rows * columns, f"A matrix of {rows:,} by {columns:,}", SMALLER_MATRIX)
    nodes = []
    for k, output in enumerate(apply.outputs):
        op, shape = Opaque(apply, k), getattr(output.type, "shape", ())
        dtype = widened(getattr(output.type, "dtype", object))
        if None in shape:
            samples = [_sample(node) for node in inputs]
            with np.errstate(all="ignore"):
                [value] = op.run(*samples)
            if not varies:
                nodes.append(literal(value))
                continue
            shape = value.shape
        op.shape = shape
        if varies and dtype.kind != "O":
            op.failure = np.broadcast_to(np.array(np.nan if dtype.kind == "f" else 0, dtype), shape)
        nodes.append(Node(op, inputs, shape, dtype))
    return nodes


def shape_varies(operation: str) -> str:
    """Return the reason for refusing an operation whose shape is not fixed."""
    return (
        f"the shape of its {operation} depends on a free variable; "
        "select with `pt.switch`, which keeps the shape fixed"
    )


def _sample(node: Node) -> list[Any]:
    """Return a batch of one harmless value, from which to learn an output's shape."""
    if not node.sources:
        return [constant(node)]
    if node.dtype.kind != "f":
        return [np.zeros(node.shape, node.dtype)]
    return [np.ones(node.shape) + (np.eye(node.shape[-2], node.shape[-1]) if node.ndim > 1 else 0)]


def restate(outputs: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
    """Return a PyTensor variable for each output, in terms of the variables in `given`."""
    variables = dict(given)
    for node in ordered(outputs, lambda n: n.inputs if n.sources and n not in given else ()):
        if node in given:
            continue
        if node.sources:
            variable = node.op.symbolic(*(variables[source] for source in node.inputs))
            variables[node] = pt.specify_shape(variable, node.shape) if node.ndim else variable
        elif (value := constant(node)) is None:
            variables[node] = NoneConst
        elif isinstance(value, np.ndarray):
            variables[node] = pt.constant(value, dtype=value.dtype)
        else:
            variables[node] = as_symbolic(value)
    return [variables[node] for node in outputs]
