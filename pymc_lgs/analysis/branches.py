"""Terms in which a remaining variable switches between branches that may have no density.

The Gaussian form multiplies each branch by zero or one, which does not silence a failed check or an
infinite coefficient. Whether such a term has a density is therefore read from the term itself.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.analysis.degree import parents
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, literal, ordered
from pymc_lgs.graph.vectorize import vectorize

_ALWAYS_DEFINED = {"add", "cast", "cos", "matrix product", "mul", "neg", "sin", "sqr", "sub", "sum"}
_REARRANGING = ops.Input | ops.Label | ops.Reshape | ops.Move | ops.Linear | ops.CumSum


def has_fragile_branch(term: Node, latents: int) -> bool:
    """Whether a switch on remaining variables has a branch that can fail, and one with latents."""
    branches = [
        branch
        for node in ordered([term], lambda n: parents(n) if n.sources & latents else ())
        if node.operation == "switch" and node.sources & latents and node.inputs[0].sources
        for branch in node.inputs[1:]
    ]
    return any(map(_can_fail, ordered(branches, _values_read)))


def _values_read(node: Node) -> Sequence[Node]:
    if not node.sources or isinstance(node.op, ops.Label) or node.dtype != FLOAT:
        return ()
    return node.inputs


def _can_fail(node: Node) -> bool:
    if node.dtype != FLOAT or node.operation == "switch":
        return False
    if not node.sources:
        return bool(np.isinf(constant(node)).any())
    if node.operation == "truediv":
        return bool(node.inputs[1].sources)
    return not (node.operation in _ALWAYS_DEFINED or isinstance(node.op, _REARRANGING))


def at_fixed_latents(terms: Sequence[Node], latents: Sequence[Node]) -> list[Node]:
    """Return the terms at arbitrary values of the latents, none of which is zero."""
    values = {n: literal(np.cos(np.arange(n.size) + 1.0).reshape(1, *n.shape)) for n in latents}
    return vectorize(terms, values, 1)


def is_finite(node: Node) -> Node:
    """Return which elements are finite."""
    return ops.compare(ps.lt, ops.combine(ps.abs, node), np.inf)


def silenced(coefficient: Node) -> Node:
    """Return zero where a coefficient is not finite, as only a branch not taken can make it."""
    return ops.combine(ps.switch, is_finite(coefficient), coefficient, 0.0)
