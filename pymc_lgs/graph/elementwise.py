"""Operations that act on each element alone."""

from collections.abc import Callable
from functools import cache, partial, reduce
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.elemwise import Elemwise

from pymc_lgs.graph.evaluate import constant, folded
from pymc_lgs.graph.node import FLOAT, Node, Op
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, pick, repeated


def _clip(x: Any, lower: Any, upper: Any, out: Any = None) -> Any:
    """Where the bounds cross, as in ``clip(x, lower, x)``, PyTensor tests the lower one first."""
    if np.any(lower > upper):
        upper = np.where(x < lower, lower, upper)
    return np.clip(x, lower, upper, out=out)


# PyTensor names a NumPy function for most scalar operations. These have none.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}


class Elementwise(Op):
    """One of PyTensor's scalar operations, on inputs with equally many axes."""

    any_leading_axes = pointwise = True

    def __init__(self, scalar: Any, dtype: np.dtype) -> None:
        self.scalar, self.dtype = scalar, dtype
        self.name = type(scalar).__name__.lower()
        if self.name == "cast":
            self.function: Callable[..., Any] = np.asarray
        elif self.name in _FUNCTIONS:
            self.function = _FUNCTIONS[self.name]
        elif spec := getattr(scalar, "nfunc_spec", None):
            self.function = resolve_name(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")
        else:
            self.function = np.vectorize(scalar.impl, otypes=[dtype])

    def work(self, node: Node) -> float:
        """Count Python's overhead where NumPy has none."""
        in_python = isinstance(self.function, np.vectorize)
        each = costs.PYTHON_ELEMENT if in_python else costs.ELEMENT
        return node.size * (each / costs.ELEMENT)

    def run(self, *values: Any) -> Any:
        """Apply the function."""
        return self.function(*values).astype(self.dtype, copy=False)

    def run_into(self, out: Any, *values: Any) -> Any:
        """Apply the function, writing to `out`, which may be one of the inputs."""
        if isinstance(self.function, np.ufunc) or self.function is _clip:
            return self.function(*values, out=out)
        out[...] = self.function(*values)
        return out

    def symbolic(self, *variables: Any) -> Any:
        """Apply PyTensor's own operation."""
        return Elemwise(self.scalar)(*variables)

    def __reduce__(self) -> tuple:
        return Elementwise, (self.scalar, self.dtype)


_operation = cache(Elementwise)


def elementwise(scalar: Any, *inputs: Node, dtype: np.dtype = FLOAT) -> Node:
    """Apply a scalar operation. Sums and products of many inputs become pairs."""
    op = _operation(scalar, dtype)
    if op.name in ("add", "mul") and len(inputs) != 2:
        return reduce(partial(elementwise, scalar, dtype=dtype), inputs)
    if op.name in ("identity", "cast"):
        return cast(inputs[0], dtype)
    if dtype == FLOAT:
        kept = 1 if op.name in ("switch", "polygamma") else 0
        inputs = (*inputs[:kept], *(cast(node, FLOAT) for node in inputs[kept:]))
        if (simpler := _simplified(op.name, *inputs)) is not None:
            return simpler
    shapes = {node.shape for node in inputs}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return folded(Node(op, inputs, shape, dtype))


def cast(node: Node, dtype: np.dtype) -> Node:
    """Return the node with another type."""
    if node.dtype == dtype:
        return node
    return folded(Node(_cast_to(dtype), [node], node.shape, dtype))


@cache
def _cast_to(dtype: np.dtype) -> Elementwise:
    return Elementwise(ps.Cast(ps.get_scalar_type(dtype.name)), dtype)


def named(node: Node, name: str) -> bool:
    """Whether the node is the elementwise operation of that name."""
    return isinstance(node.op, Elementwise) and node.op.name == name


def _simplified(name: str, first: Node, *others: Node) -> Node | None:
    """Give each way of writing a square one spelling, and cancel a log against an exp."""
    last = others[-1] if others else first
    if name == "pow" and not last.sources and last.shape in (first.shape, (1,) * first.ndim):
        exponent = constant(last)
        if (exponent == 2).all():
            return elementwise(ps.sqr, first)
        if (exponent == 1).all():
            return first
    if (name == "mul" and last is first) or (name == "sqr" and named(first, "abs")):
        return elementwise(ps.sqr, first if name == "mul" else first.inputs[0])
    if name == "sqr" and named(first, "sqrt") and _sums_squares(first.inputs[0]):
        return first.inputs[0]
    if name == "log" and named(first, "exp"):
        return first.inputs[0]
    return None


def _sums_squares(node: Node) -> bool:
    node = _beneath(node, "sum", "reshape")
    if node.size == 1 and node.operation == "matrix product":
        return _beneath(node.inputs[0], "reshape") is _beneath(node.inputs[1], "reshape")
    return named(node, "sqr")


def _beneath(node: Node, *operations: str) -> Node:
    while node.operation in operations:
        node = node.inputs[0]
    return node


def broadcast_from(source: Node, node: Node, elements: Array) -> Array:
    """Return the elements of an operand that go into the given elements of an elementwise node."""
    if source.size == node.size:
        return elements
    if source.size == 1:
        return repeated(0, len(elements))
    return pick(np.broadcast_to(np.arange(source.size).reshape(source.shape), node.shape), elements)
