"""Loops: those that carry a state from step to step, and those that are one more leading axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from pytensor.graph.replace import vectorize_graph
from scipy import sparse

from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node, Op, ordered, sources_of
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array


def vectorize(outputs: Sequence[Node], stacks: Mapping[Node, Node], length: int) -> list[Node]:
    """Return the outputs for `length` values at once of the inputs that `stacks` replaces."""
    stacked = dict(stacks)
    replaced = sources_of(stacks)

    def lifted(node: Node) -> Node:
        return stacked.get(node) or ops.reshape(node, (1, *node.shape))

    for node in ordered(outputs, lambda n: n.inputs if n.sources & replaced else ()):
        if node not in stacked and node.sources & replaced:
            stacked[node] = _stack(node, [lifted(n) for n in node.inputs], length)
    return [ops.broadcast(lifted(node), (length, *node.shape)) for node in outputs]


def _stack(node: Node, inputs: list[Node], length: int) -> Node:
    shape = (length, *node.shape)
    match op := node.op:
        case ops.Input():
            return Node(op, (), shape, node.dtype, node.sources)
        case ops.Check():
            return Node(op, [ops.broadcast(inputs[0], shape), *inputs[1:]], shape, node.dtype)
        case ops.Reshape():
            return ops.reshape(inputs[0], shape)
        case ops.Linear():
            return ops.linear(sparse.kron(sparse.eye_array(length), op.matrix), inputs[0], shape)
        case ops.Move():
            source = np.searchsorted(op.starts, op.positions, side="right") - 1
            starts = np.cumsum([0, *(n.size for n in inputs)])
            strides = np.diff(op.starts) * [n.shape[0] > 1 for n in inputs]
            first = op.positions - op.starts[source] + starts[source]
            return ops.take(first + np.multiply.outer(np.arange(length), strides[source]), *inputs)
    return Node(op if op.any_leading_axes else Stacked(op, length), inputs, shape, node.dtype)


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


@dataclass(eq=False)
class Recurrence:
    """The body of a scan, and what it is run on.

    `sequences` are read a row at a time, and `fixed` whole. `buffers` are the states with their
    initial rows set, and `taps` the negative lags at which each is read. `body_inputs` are a row of
    each sequence, then each tap of each state. `body_outputs` are the next row of each state, then
    those that are not fed back. `state_bit` marks what depends on `states`; `outputs` run the loop.
    """

    steps: int
    sequences: list[Node]
    buffers: list[Node]
    fixed: list[Node]
    taps: list[tuple[int, ...]]
    body_inputs: list[Node]
    body_outputs: list[Node]
    state_bit: int
    outputs: list[Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        """Everything that the loop reads."""
        return [*self.sequences, *self.buffers, *self.fixed]

    @cached_property
    def depths(self) -> list[int]:
        """The number of initial rows in each state."""
        return [-min(taps) for taps in self.taps]

    @cached_property
    def states(self) -> list[Node]:
        """Stand-ins for the whole trajectories, which `equations` define."""
        sources = sources_of(self.inputs) | self.state_bit
        return [
            Node(State("a scan's state", self, k), (), buffer.shape, buffer.dtype, sources)
            for k, buffer in enumerate(self.buffers)
        ]

    @cached_property
    def equations(self) -> list[Node]:
        """Each output, for all steps at once, as a function of `states`."""
        windows = [self._window(sequence, 0) for sequence in self.sequences]
        for state, taps, depth in zip(self.states, self.taps, self.depths):
            windows += [self._window(state, depth + tap) for tap in taps]
        rows = vectorize(self.body_outputs, dict(zip(self.body_inputs, windows)), self.steps)
        for k, (buffer, depth) in enumerate(zip(self.buffers, self.depths)):
            positions = np.arange(buffer.size).reshape(buffer.shape)
            computed = buffer.size + np.arange(rows[k].size).reshape(rows[k].shape)
            positions[depth : depth + self.steps] = computed
            rows[k] = ops.take(positions, buffer, rows[k])
        return rows

    def _window(self, node: Node, start: int) -> Node:
        return ops.move(itemgetter(slice(start, start + self.steps)), node)

    @cached_property
    def body(self) -> Evaluator:
        """One step."""
        return Evaluator(self.body_outputs, [*self.body_inputs, *self._varying])

    @property
    def _varying(self) -> list[Node]:
        return [node for node in self.fixed if node.sources]

    def run(self, *values: Array) -> list[Array]:
        """Run the loop on a batch of `inputs`."""
        count = max(map(len, values))
        given = dict(zip(self.inputs, values))
        outs = [np.array(np.broadcast_to(given[n], (count, *n.shape))) for n in self.buffers]
        outs += [
            np.empty((count, self.steps, *node.shape), node.dtype)
            for node in self.body_outputs[len(outs) :]
        ]
        depths = self.depths + [0] * (len(outs) - len(self.depths))
        varying = [given[node] for node in self._varying]
        for step in range(self.steps):
            rows = [given[sequence][:, step] for sequence in self.sequences]
            for out, taps, depth in zip(outs, self.taps, depths):
                rows += [out[:, step + depth + tap] for tap in taps]
            for out, depth, row in zip(outs, depths, self.body(*rows, *varying)):
                out[:, step + depth] = row
        return outs


@dataclass(eq=False)
class State(ops.Input):
    """One whole trajectory of a `Recurrence`."""

    recurrence: Recurrence
    output: int


@dataclass(eq=False)
class Loop(Op):
    """One output of a `Recurrence`. `restate` applies the original scan to new variables."""

    recurrence: Recurrence
    output: int
    restate: Any
    name = "scan"

    def work(self, node: Node) -> float:
        """Count Python's overhead at each step too, spread over a typical batch."""
        return self.recurrence.steps * (self.recurrence.body.work + costs.SCAN_STEP / costs.ELEMENT)

    def run(self, *values: Array) -> Array:
        """Run the loop."""
        return self.recurrence.run(*values)[self.output]

    def symbolic(self, *variables: Any) -> Any:
        """Apply the original scan."""
        return self.restate(*variables)[self.output]
