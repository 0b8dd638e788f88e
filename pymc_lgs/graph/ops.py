"""The operations that rearrange, add up and guard arrays, with their constructors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.scalar import ScalarType
from scipy import sparse

from pymc_lgs.graph.elementwise import cast, elementwise
from pymc_lgs.graph.evaluate import constant, folded
from pymc_lgs.graph.node import BOOL, FLOAT, Node, Op, Shape, UntraceableError, literal, widened
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, counting

_SHORT_AXIS = 6
# Rules go by name, so a reduction must not share one with the elementwise operation in it.
_REDUCTIONS = {
    "add": "sum",
    "mul": "prod",
    "and": "all",
    "or": "any",
    "maximum": "max",
    "minimum": "min",
}


@dataclass(eq=False)
class Input(Op):
    """A value that the caller supplies."""

    name: str

    def run(self) -> Any:
        """Refuse: whoever needs this value has not supplied it."""
        raise UntraceableError(f"it depends on {self.name}, which has no value")

    symbolic = run


@dataclass(eq=False)
class Label(Op):
    """Marks a model variable, so that its value can be supplied in place of its ancestors'."""

    name = "a variable"
    may_be_view = True

    def run(self, value: Any) -> Any:
        """Pass the value on."""
        return value

    symbolic = run


@dataclass(eq=False)
class Reshape(Op):
    """The same elements in the same order."""

    shape: Shape
    name = "reshape"
    may_be_view = True

    def run(self, value: Array) -> Array:
        """Reshape each member."""
        return value.reshape(len(value), *self.shape)

    def symbolic(self, variable: Any) -> Any:
        """Reshape."""
        return variable.reshape(self.shape)


@dataclass(eq=False)
class Move(Op):
    """Any operation that only copies elements: indexing, transposing, joining, broadcasting."""

    function: Callable[..., Array]
    shapes: list[Shape]
    name = "indexing"
    may_be_view = True

    @cached_property
    def starts(self) -> Array:
        """Where each input begins, and the last one ends, when all are laid end to end."""
        return np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.shapes)])

    @cached_property
    def positions(self) -> Array:
        """Where each element comes from: the operation, run on arrays of positions."""
        spans = zip(self.starts, self.starts[1:], self.shapes)
        return np.asarray(
            self.function(
                *((np.arange(a, b) if a else counting(b)).reshape(s) for a, b, s in spans)
            )
        )

    def run(self, *values: Array) -> Array:
        """Gather each member's elements."""
        count = max(map(len, values))
        if count == 1:
            return np.asarray(self.function(*(value[0, ...] for value in values)))[None]
        flat = [np.broadcast_to(v.reshape(len(v), -1), (count, v[0].size)) for v in values]
        return (flat[0] if len(flat) == 1 else np.hstack(flat)).take(self.positions, axis=1)

    def symbolic(self, *variables: Any) -> Any:
        """Gather."""
        flat = pt.concatenate([variable.ravel() for variable in variables])
        return flat[self.positions.ravel()].reshape(self.positions.shape)


@dataclass(eq=False)
class Linear(Op):
    """A constant sparse matrix times the flattened input."""

    matrix: sparse.csr_array
    shape: Shape
    name = "sparse product"

    def work(self, node: Node) -> float:
        """Count the entries of the matrix."""
        return max(node.size, self.matrix.nnz)

    def run(self, value: Array) -> Array:
        """Multiply each member."""
        return (self.matrix @ value.reshape(len(value), -1).T).T.reshape(len(value), *self.shape)

    def symbolic(self, variable: Any) -> Any:
        """Multiply by scattering, which every backend supports."""
        entries = self.matrix.tocoo()
        terms = entries.data * variable.ravel()[entries.col]
        return pt.zeros(entries.shape[0])[entries.row].inc(terms).reshape(self.shape)


@dataclass(eq=False)
class Reduce(Op):
    """A sum, or another reduction, over axes that are counted from the end."""

    scalar: Any
    axes: tuple[int, ...]
    dtype: np.dtype
    any_leading_axes = True

    def __post_init__(self) -> None:
        name = type(self.scalar).__name__.lower()
        self.name = _REDUCTIONS.get(name, f"a reduction by {name}")

    def run(self, value: Array) -> Array:
        """Reduce each member."""
        function = getattr(np, self.scalar.nfunc_spec[0])
        if self.axes == (-1,) and 1 < value.shape[-1] <= _SHORT_AXIS < value.size // 64:
            # NumPy starts its inner loop afresh for each row, which is slow for short ones: this
            # gains up to twofold on the benchmark's "a mixture beside a line".
            return reduce(function, np.moveaxis(value.astype(self.dtype, copy=False), -1, 0))
        return function.reduce(value, self.axes, self.dtype)

    def symbolic(self, variable: Any) -> Any:
        """Reduce."""
        return getattr(pt, self.name)(variable, axis=self.axes)


@dataclass(eq=False)
class CumSum(Op):
    """Running sums along an axis that is counted from the end."""

    axis: int
    name = "cumsum"
    any_leading_axes = True

    def run(self, value: Array) -> Array:
        """Accumulate each member."""
        return np.cumsum(value, self.axis)

    def symbolic(self, variable: Any) -> Any:
        """Accumulate."""
        return pt.cumsum(variable, self.axis)


@dataclass(eq=False)
class Check(Op):
    """The first input where all the others are true throughout, and `otherwise` where not."""

    message: str
    otherwise: float
    name = "a constraint"
    may_be_view = True

    def run(self, value: Array, *conditions: Array) -> Array:
        """Blank the members that fail."""
        for condition in conditions:
            if not condition.all():
                holds = condition.reshape(len(condition), -1).all(axis=1)
                value = np.where(holds.reshape(-1, *[1] * (value.ndim - 1)), value, self.otherwise)
        count = max(map(len, (value, *conditions)))
        return value if len(value) == count else np.broadcast_to(value, (count, *value.shape[1:]))

    def symbolic(self, variable: Any, *conditions: Any) -> Any:
        """Switch on the conditions."""
        return pt.switch(pt.all([c.all() for c in conditions]), variable, self.otherwise)


@dataclass(eq=False)
class Opaque(Op):
    """One output of any other PyTensor operation, computed a member at a time by `perform`."""

    apply: Any
    output: int
    shape: Shape | None = None
    failure: Array | None = None
    """The result where free variables take values, off their support, that it cannot handle."""
    may_be_view = True

    def __post_init__(self) -> None:
        self.name = type(self.apply.op).__name__

    def work(self, node: Node) -> float:
        """Count the call from Python too."""
        return node.size + costs.PERFORM / costs.ELEMENT

    def run(self, *values: Any) -> Any:
        """Perform the operation on each member."""
        count = max(map(len, values), default=1)
        results = [self._perform([v[i % len(v)] for v in values]) for i in range(count)]
        if self.shape is not None and any(np.shape(r) != self.shape for r in results):
            raise UntraceableError(f"the shape of {self.name} changes with its inputs")
        if not isinstance(results[0], np.ndarray | np.generic):
            return results
        batch = np.stack(results) if count > 1 else np.asarray(results[0])[None]
        return batch.astype(widened(batch.dtype), copy=False)

    def _perform(self, values: list[Any]) -> Any:
        storage: list[list[Any]] = [[None] for _ in self.apply.outputs]
        typed = [
            np.asarray(value) if isinstance(variable.type, pt.TensorType) and np.isscalar(value)
            else value[()] if isinstance(variable.type, ScalarType)
            else value
            for variable, value in zip(self.apply.inputs, values)
        ]  # fmt: skip
        try:
            with as_written():
                self.apply.op.perform(self.apply, typed, storage)
        except NotImplementedError:
            raise UntraceableError(f"{self.name} cannot be evaluated without compiling") from None
        except (ArithmeticError, ValueError):
            if self.failure is None:
                raise
            return self.failure
        return storage[self.output][0]

    def symbolic(self, *variables: Any) -> Any:
        """Apply the operation again."""
        return self.apply.op.make_node(*variables).outputs[self.output]


@contextmanager
def as_written() -> Iterator[None]:
    """Mark an operation that runs as the user wrote it, so that its failure is the model's."""
    try:
        yield
    except (IndexError, AssertionError) as error:
        raise ValueError(str(error)) from error


def reshape(node: Node, shape: Sequence[int]) -> Node:
    """Return the node in another shape. One length may be -1."""
    shape = np.broadcast_to(0, node.shape).reshape(shape).shape if -1 in shape else tuple(shape)
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    if shape == node.shape:
        return node
    reshaped = Node(Reshape(shape), [node], shape, node.dtype)
    if reshaped.size != node.size:
        raise ValueError(f"an array of shape {node.shape} cannot take the shape {shape}")
    return folded(reshaped)


def padded(node: Node, ndim: int) -> Node:
    """Return the node with leading axes of length 1, up to `ndim` axes."""
    return reshape(node, (1,) * (ndim - node.ndim) + node.shape)


def move(function: Callable[..., Array], *inputs: Node) -> Node:
    """Apply a NumPy function that only copies elements."""
    dtype = np.result_type(*{node.dtype for node in inputs})
    shapes = [node.shape for node in inputs]
    shape = np.shape(function(*(np.broadcast_to(False, shape) for shape in shapes)))
    return Node(Move(function, shapes), [cast(node, dtype) for node in inputs], shape, dtype)


def take(positions: Array, *inputs: Node) -> Node:
    """Return the elements at `positions` of the inputs laid end to end."""
    return move(partial(_take, positions), *inputs)


def _take(positions: Array, *arrays: Array) -> Array:
    return np.concatenate([array.ravel() for array in arrays])[positions]


def broadcast(node: Node, shape: Sequence[int]) -> Node:
    """Return the node repeated up to `shape`."""
    if padded(node, len(shape)).shape == tuple(shape):
        return reshape(node, shape)
    return move(partial(np.broadcast_to, shape=tuple(shape)), node)


def linear(matrix: Any, node: Node, shape: Sequence[int]) -> Node:
    """Return a constant sparse matrix times the flattened node, in the given shape."""
    op = Linear(sparse.csr_array(matrix, dtype=float), tuple(shape))
    return Node(op, [cast(node, FLOAT)], shape)


def reduced(
    node: Node, axes: Sequence[int] | None = None, scalar: Any = ps.add, dtype: np.dtype = FLOAT
) -> Node:
    """Return the sum, or another reduction, over some axes or all."""
    from_end = tuple(
        a % node.ndim - node.ndim for a in (range(node.ndim) if axes is None else axes)
    )
    if not from_end:
        return cast(node, dtype)
    shape = [n for axis, n in enumerate(node.shape, -node.ndim) if axis not in from_end]
    return folded(Node(Reduce(scalar, from_end, dtype), [node], shape, dtype))


def checked(value: Node, message: str, otherwise: float, *conditions: Node) -> Node:
    """Return `value`, guarded by conditions. One that is constant and false is an error."""
    if not all(node.sources or np.all(constant(node)) for node in conditions):
        raise ValueError(f"it fails the check '{message}'")
    varying = [node for node in conditions if node.sources]
    if not varying:
        return value
    return Node(Check(message, otherwise), [value, *varying], value.shape, value.dtype)


def combine(scalar: Any, *operands: Any, dtype: np.dtype = FLOAT) -> Node:
    """Apply a scalar operation to nodes and numbers, broadcasting as NumPy does."""
    nodes = [x if isinstance(x, Node) else literal(x) for x in operands]
    ndim = max(node.ndim for node in nodes)
    return elementwise(scalar, *(padded(node, ndim) for node in nodes), dtype=dtype)


compare = partial(combine, dtype=BOOL)
log = partial(combine, ps.log)
