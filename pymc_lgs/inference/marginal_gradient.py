"""The gradient of the marginal density, for batches of hyperparameters."""

import numpy as np

from pymc_lgs.analysis.conditional import side_by_side, unpacked
from pymc_lgs.arrays import Array
from pymc_lgs.graph.evaluate import Plan
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.node import literal, ordered
from pymc_lgs.inference.draws import chunks
from pymc_lgs.inference.marginal import Marginal


class MarginalGradient:
    """Runs the model's graph to the coefficients, the integral, and the graph backwards.

    Raises
    ------
    UntraceableError
        If an operation in the model has no derivative.
    """

    def __init__(self, marginal: Marginal) -> None:
        self._marginal = marginal
        self._plan(guarded=False)

    def _plan(self, guarded: bool) -> None:
        conditional, self._guarded = self._marginal.conditional, guarded
        tracer, nodes = conditional.traced.tracer, conditional.coefficient_nodes
        seeds = [tracer.input("a derivative", node.shape) for node in nodes]
        inputs = [variable.input for variable in conditional.hyperparameters]
        outputs = [(conditional.rest, literal(1.0)), *zip(nodes, seeds)]
        slopes = gradients(outputs, inputs, tracer, guarded)

        forward = set(ordered([conditional.rest, *nodes], lambda n: n.inputs if n.sources else ()))
        backward = ordered(slopes, lambda n: n.inputs if n.sources and n not in forward else ())
        saved = [node for node in backward if node in forward and node.sources]
        self._forward = conditional.plan([conditional.rest, *nodes, *saved])
        self._backward = Plan(slopes, [*seeds, *saved])

    @property
    def cost(self) -> float:
        """Roughly the seconds that one point of a batch takes."""
        work = self._forward.work + self._backward.work
        return self._marginal.integrator.gradient_cost + 5e-10 * work

    def __call__(self, theta: Array) -> tuple[Array, Array]:
        """Return the log density of each row, and its gradient. An angle may take any value."""
        pieces = chunks(len(theta), self._forward.width + self._backward.width)
        values, slopes = map(np.concatenate, zip(*(self._at(theta[rows]) for rows in pieces)))
        # Guards double the cost of the way back, and few models need them.
        if not self._guarded and (np.isfinite(values) & np.isnan(slopes.sum(axis=1))).any():
            self._plan(guarded=True)
            return self(theta)
        return values, slopes

    def _at(self, theta: Array) -> tuple[Array, Array]:
        nodes = self._marginal.conditional.coefficient_nodes
        count, first = len(theta), len(nodes)
        rest, *others = self._forward(*self._marginal.conditional.unpack(theta))
        values, slopes = self._marginal.integrator.gradient(side_by_side(others[:first], count))
        seeds = unpacked(slopes, nodes)
        values = self._marginal.conditional.settled(rest + values, theta)
        return values, side_by_side(self._backward(*seeds, *others[first:]), count)
