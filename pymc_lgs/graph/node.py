"""The nodes of a traced graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import count
from math import prod
from operator import or_
from typing import Any, ClassVar

import numpy as np
import pytensor.scalar as ps

FLOAT = np.dtype(float)
BOOL = np.dtype(bool)
_SERIALS = count()

type Shape = tuple[int, ...]
type Nodes = list[Node]


class UntraceableError(Exception):
    """A graph holds something that cannot be restated, such as a shape that is not fixed."""


class Op(ABC):
    """An operation on arrays that carry one extra leading axis: the batch."""

    name: str
    """What messages call the operation."""

    any_leading_axes: ClassVar[bool] = False
    """Whether `run` reads only trailing axes, so that more leading ones change nothing."""

    pointwise: ClassVar[bool] = False
    """Whether each element of the result needs only the same element of each input."""

    reads_lower_triangle: ClassVar[bool] = False
    """Whether `run` ignores what lies above the diagonal of its input."""

    may_be_view: ClassVar[bool] = False
    """Whether `run` can return a view or a sparse matrix, which takes less than its size."""

    def work(self, node: "Node") -> float:
        """Return the cost of one member of a batch, in units of one elementwise operation."""
        return node.size

    @abstractmethod
    def run(self, *values: Any) -> Any:
        """Compute a batch. An input that is the same throughout has a batch of length 1."""

    @abstractmethod
    def symbolic(self, *variables: Any) -> Any:
        """Apply the operation to PyTensor variables."""


def _operator(scalar: Any, reflected: bool = False) -> Callable[..., "Node"]:
    def apply(*operands: Any) -> "Node":
        from pymc_lgs.graph.ops import combine  # which is built on this module

        return combine(scalar, *(operands[::-1] if reflected else operands))

    return apply


class Node:
    """An array of known shape: a constant, an input, or an operation on other nodes.

    `serial` grows with each node made, so that it orders any graph. `sources` has a bit for each
    input that the node's *values* depend on. A constant has none, and gets its `value` when
    something asks for it. Arithmetic on nodes, arrays and numbers gives new nodes, in float64.
    """

    __slots__ = ("dtype", "inputs", "op", "serial", "shape", "size", "sources", "value")
    __array_ufunc__ = None  # so that an array on the left defers to the node
    __add__, __radd__ = _operator(ps.add), _operator(ps.add, reflected=True)
    __sub__, __rsub__ = _operator(ps.sub), _operator(ps.sub, reflected=True)
    __mul__, __rmul__ = _operator(ps.mul), _operator(ps.mul, reflected=True)
    __truediv__, __neg__ = _operator(ps.true_div), _operator(ps.neg)

    def __init__(
        self,
        op: Any,
        inputs: Sequence["Node"],
        shape: Iterable[int],
        dtype: np.dtype = FLOAT,
        sources: int = 0,
    ) -> None:
        self.serial = next(_SERIALS)
        self.op = op
        self.inputs = tuple(inputs)
        self.shape: Shape = tuple(shape)
        self.size = prod(self.shape)
        self.dtype = dtype
        self.sources: int = reduce(or_, [node.sources for node in inputs], sources)
        self.value: Any = None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def operation(self) -> str | None:
        """The name of the operation. An input has none: its name is the user's, and may be any."""
        return self.op.name if self.inputs else None


def literal(value: Any) -> Node:
    """Return a constant. Floats are widened, so that everything is computed in float64."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = np.asarray(value)
    dtype = widened(getattr(value, "dtype", object))
    node = Node(None, (), getattr(value, "shape", ()), dtype)
    node.value = value.astype(dtype, copy=False) if hasattr(value, "astype") else value
    return node


def widened(dtype: Any) -> np.dtype:
    """Return float64 for every float type, and other types as they are."""
    dtype = np.dtype(dtype)
    return FLOAT if dtype.kind == "f" else dtype


def sources_of(nodes: Iterable[Node]) -> int:
    """Return the bits of all the inputs that some nodes depend on."""
    return reduce(or_, (node.sources for node in nodes), 0)


def varying(outputs: Iterable[Node]) -> list[Node]:
    """Return those of `outputs` and their ancestors that are not constant, parents first."""
    return [n for n in ordered(outputs, lambda n: n.inputs if n.sources else ()) if n.sources]


def ordered[T](outputs: Iterable[T], parents: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `outputs` and their ancestors, parents first, at any depth of graph."""
    order, seen = [], set()
    stack = [(output, False) for output in outputs][::-1]
    while stack:
        item, finished = stack.pop()
        if finished:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack.extend([(parent, False) for parent in parents(item) if parent not in seen])
    return order
