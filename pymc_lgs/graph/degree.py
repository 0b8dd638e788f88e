"""Prove that a graph is a polynomial of low degree in chosen inputs, or say where it is not.

There is one rule for each operation, and refusal is the default. Nothing is inferred from values.
"""

from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import NamedTuple

from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.elementwise import Elementwise
from pymc_lgs.graph.node import FLOAT, Node, Op, ordered
from pymc_lgs.graph.scan import Loop


class Obstacle(NamedTuple):
    """An operation that is not linear in the inputs of `sources`."""

    operation: str
    sources: int


class Conflict(NamedTuple):
    """A product that makes the degree too high: the inputs of only one side can stay."""

    left: int
    right: int


class Degrees:
    """The degree of nodes in the inputs that the bits of `latents` mark."""

    def __init__(self, latents: int) -> None:
        self.latents = latents
        self._degrees: dict[Node, int] = {}
        self._products: dict[Node, Conflict] = {}
        self._faults: list[Obstacle | Conflict] = []

    def faults(self, output: Node, most: int) -> list[Obstacle | Conflict]:
        """Return what keeps `output` above the degree `most`, leaving out faults seen before."""
        self._faults = []
        for node in ordered([output], self._unvisited):
            if node.sources & self.latents and node not in self._degrees:
                self._degrees[node] = _degree(node.op, node, self)
        self.at_most(most, output)
        return self._faults

    def _unvisited(self, node: Node) -> Sequence[Node]:
        return () if node in self._degrees or not node.sources & self.latents else parents(node)

    def of(self, node: Node) -> int:
        """Return the degree of a node that has been visited."""
        return self._degrees.get(node, 0)

    def forbid(self, operation: str, *nodes: Node) -> int:
        """Record that these operands must be free of latents."""
        for node in nodes:
            if node.sources & self.latents:
                self._faults.append(Obstacle(operation, node.sources & self.latents))
        return 0

    def at_most(self, most: int, node: Node) -> None:
        """Record a fault if the node's degree is higher."""
        if most == 0:
            self.forbid("a variable that is not Gaussian", node)
        elif self.of(node) > most:
            self._faults.append(self._products[node])

    def add(self, node: Node, operands: Iterable[Node]) -> int:
        """Return the degree of a linear function of the operands."""
        highest = max(operands, key=self.of)
        if self.of(highest) == 2:
            self._products[node] = self._products[highest]
        return self.of(highest)

    def multiply(self, node: Node, left: Node, right: Node) -> int:
        """Return the degree of a product."""
        if not (self.of(left) and self.of(right)):
            return self.add(node, (left, right))
        self._products[node] = Conflict(left.sources & self.latents, right.sources & self.latents)
        if self.of(left) + self.of(right) == 3:
            self._faults.append(self._products[node])
        elif self.of(left) == 2:
            self.at_most(1, left)
            self.at_most(1, right)
        return 2


def parents(node: Node) -> Sequence[Node]:
    """Return what a node is computed from, looking inside a scan."""
    if not isinstance(node.op, Loop):
        return node.inputs
    recurrence = node.op.recurrence
    return [*recurrence.equations[: len(recurrence.states)], recurrence.equations[node.op.output]]


@singledispatch
def _degree(op: Op, node: Node, degrees: Degrees) -> int:
    return degrees.forbid(op.name, *node.inputs)


@_degree.register
def _(op: ops.Input, node: Node, degrees: Degrees) -> int:
    return 1


@_degree.register(ops.Label | ops.Reshape | ops.Move | ops.Linear | ops.CumSum)
def _(op: Op, node: Node, degrees: Degrees) -> int:
    return degrees.add(node, node.inputs)


@_degree.register
def _(op: ops.Reduce, node: Node, degrees: Degrees) -> int:
    if op.name == "sum":
        return degrees.add(node, node.inputs)
    return degrees.forbid(op.name, *node.inputs)


@_degree.register
def _(op: ops.Check, node: Node, degrees: Degrees) -> int:
    degrees.forbid(f"the check '{op.message}'", *node.inputs[1:])
    return degrees.add(node, node.inputs[:1])


@_degree.register
def _(op: Elementwise, node: Node, degrees: Degrees) -> int:
    match op.name if node.dtype == FLOAT else None, node.inputs:
        case "add" | "sub" | "neg", operands:
            return degrees.add(node, operands)
        case "mul", (left, right):
            return degrees.multiply(node, left, right)
        case "sqr", (operand,):
            return degrees.multiply(node, operand, operand)
        case "truediv", (numerator, denominator):
            degrees.forbid("a denominator", denominator)
            return degrees.add(node, [numerator])
        case "switch", (condition, *branches):
            degrees.forbid("the condition of a switch", condition)
            return degrees.add(node, branches)
    return degrees.forbid(op.name, *node.inputs)


@_degree.register
def _(op: linalg.MatMul, node: Node, degrees: Degrees) -> int:
    return degrees.multiply(node, *node.inputs)


@_degree.register
def _(op: linalg.Solve, node: Node, degrees: Degrees) -> int:
    degrees.forbid("a matrix inverse", node.inputs[0])
    return degrees.add(node, node.inputs[1:])


@_degree.register
def _(op: Loop, node: Node, degrees: Degrees) -> int:
    *updates, own = parents(node)
    for update in updates:
        degrees.at_most(1, update)
    return 1 if op.output < len(updates) else degrees.add(node, [own])
