"""Loops that carry a state from step to step."""

from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node, Op, sources_of
from pymc_lgs.graph.ops import Input, move, take
from pymc_lgs.graph.vectorize import vectorize
from pymc_lgs.runtime.arrays import Array


@dataclass(eq=False)
class Recurrence:
    """The body of a scan, and what it is run on.

    Attributes
    ----------
    steps : int
        How often the body runs.
    sequences, buffers, fixed : list of Node
        The arrays read a row at a time, the states with their initial rows set, and the rest.
    taps : list of tuple of int
        For each state, the negative lags that the body reads.
    body_inputs : list of Node
        A row of each sequence, then each tap of each state. The body reads `fixed` directly.
    body_outputs : list of Node
        The next row of each state, then the outputs that are not fed back.
    state_bit : int
        The source bit that marks whatever depends on `states`.
    outputs : list of Node
        The nodes that run the loop.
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
            rows[k] = take(positions, buffer, rows[k])
        return rows

    def _window(self, node: Node, start: int) -> Node:
        return move(itemgetter(slice(start, start + self.steps)), node)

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
class State(Input):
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
        return self.recurrence.steps * (self.recurrence.body.work + 200)

    def run(self, *values: Array) -> Array:
        """Run the loop."""
        return self.recurrence.run(*values)[self.output]

    def symbolic(self, *variables: Any) -> Any:
        """Apply the original scan."""
        return self.restate(*variables)[self.output]
