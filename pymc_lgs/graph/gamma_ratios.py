"""Differences of log gamma functions that keep their digits at large arguments.

As written, a Student-t density is rounding error from 1e13 degrees of freedom on, and so is a
beta-binomial one at such a concentration. That error can pass for a peak far above the true one.
"""

from collections import defaultdict
from fractions import Fraction
from functools import reduce
from itertools import product

import pytensor.scalar as ps

from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, literal
from pymc_lgs.graph.ops import combine

_DEEPEST = 12
_STIRLING_FROM = 1e4  # its first correction is then exact to rounding

type Sum = dict[Node, Fraction | int]
"""Nodes that broadcast together, each with its weight. Weights must cancel exactly."""


def with_gamma_ratios(total: Node) -> Node | None:
    """Return a sum with the log gammas in it paired up; None if there is no such pair."""
    if not _may_add_log_gamma(total.inputs[1]):
        return None
    terms, ratios = _summands(total), {}
    gammas = [node for node in terms if _is_log_gamma(node)]
    for upper, lower in product(gammas, gammas):
        if not terms[upper] == -terms[lower] > 0:
            continue
        gap = _summands(upper.inputs[0])
        for node, weight in _summands(lower.inputs[0]).items():
            gap[node] -= weight
        if all(_is_bounded(node) for node, weight in gap.items() if weight):
            ratios[_log_ratio(upper, lower, _added(gap))] = terms[upper]
            terms[upper] = terms[lower] = 0
    return _added(terms | ratios) if ratios else None


def _may_add_log_gamma(node: Node, depth: int = 0) -> bool:
    """A quick look, since every sum of every model passes here."""
    if (
        node.sources
        and node.operation in ("add", "neg", "reshape", "sub")
        and depth < _DEEPEST // 2
    ):
        return any(_may_add_log_gamma(source, depth + 1) for source in node.inputs)
    return _is_log_gamma(node)


def _is_log_gamma(node: Node) -> bool:
    return node.operation == "gammaln" and bool(node.sources)


def _is_bounded(node: Node) -> bool:
    """Whether a node is a constant or a count, and so cannot grow along with the arguments."""
    return not node.sources or (node.operation == "cast" and node.inputs[0].dtype != FLOAT)


def _summands(total: Node) -> Sum:
    terms: Sum = defaultdict(int)
    pending = [(total, Fraction(1), 0)]
    while pending:
        node, weight, depth = pending.pop()
        parts = _parts(node) if node.sources and node.dtype == FLOAT and depth < _DEEPEST else []
        pending.extend((part, weight * factor, depth + 1) for part, factor in parts)
        if not parts:
            terms[node] += weight
    return terms


def _parts(node: Node) -> list[tuple[Node, Fraction | int]]:
    match node.operation, node.inputs:
        case "add" | "sub" as name, (left, right):
            return [(left, 1), (right, 1 if name == "add" else -1)]
        case "neg", (operand,):
            return [(operand, -1)]
        case "reshape", (operand,) if node.shape[node.ndim - operand.ndim :] == operand.shape:
            return [(operand, 1)]
        case "truediv", (operand, number) if _is_number(number):
            return [(operand, 1 / Fraction(constant(number).item()))]
        case "mul", (left, right) if _is_number(left) or _is_number(right):
            number, operand = (left, right) if _is_number(left) else (right, left)
            return [(operand, Fraction(constant(number).item()))]
    return []


def _is_number(node: Node) -> bool:
    return not node.sources and node.size == 1 and 0 < abs(constant(node).item()) < float("inf")


def _added(terms: Sum) -> Node:
    parts = [n if w == 1 else combine(ps.mul, float(w), n) for n, w in terms.items() if w]
    parts.sort(key=lambda node: (node.sources > 0, node.size))
    return reduce(lambda left, right: combine(ps.add, left, right), parts or [literal(0.0)])


def _log_ratio(upper: Node, lower: Node, gap: Node) -> Node:
    """Return ``gammaln(a) - gammaln(b)``, given ``a - b`` without rounding."""
    [a], [b] = upper.inputs, lower.inputs
    growth = combine(ps.log1p, combine(ps.true_div, gap, b))
    stirling: Sum = {
        combine(ps.mul, gap, combine(ps.sub, combine(ps.log, b), 1.0)): 1,
        combine(ps.mul, combine(ps.sub, a, 0.5), growth): 1,
        combine(ps.sub, combine(ps.reciprocal, a), combine(ps.reciprocal, b)): Fraction(1, 12),
    }
    large = ops.compare(ps.gt, combine(ps.minimum, a, b), _STIRLING_FROM)
    return combine(ps.switch, large, _added(stirling), combine(ps.sub, upper, lower))
