"""Forms that keep their digits where the written one rounds to 0, 1 or infinity.

PyMC's densities count on PyTensor's compiler for this. As written, a Bernoulli's is minus infinity
from a logit of 37 on, which would cut the posterior off there.
"""

from collections import defaultdict
from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.graph import ops
from pymc_lgs.graph.determinant import Determinant
from pymc_lgs.graph.elementwise import Elementwise, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, literal
from pymc_lgs.graph.ops import combine

_DEEPEST = 10
_NEVER_NEGATIVE = {"abs", "erfc", "exp", "ive", "kve", "sigmoid", "softplus", "sqr", "sqrt"}
_KEEPS_SIGN = {"add", "mul", "prod", "reciprocal", "sum", "truediv"}
_POWERS = {"reciprocal": -1.0, "sqr": 2.0, "sqrt": 0.5}
_COPIES = ops.Move | ops.Reshape

_abs, _softplus, _sigmoid = (partial(combine, s) for s in (ps.abs, ps.softplus, ps.sigmoid))

_DEEPEST_SUM = 12
_STIRLING_FROM = 1e4  # its first correction is then exact to rounding

type _Sum = dict[Node, Fraction | int]
"""Nodes that broadcast together, each with its weight. Weights must cancel exactly."""


def stabilised(node: Node) -> Node:
    """Return a safer form of a new elementwise node, or else the node itself."""
    if not (node.dtype == FLOAT and isinstance(node.op, Elementwise)):
        return node
    safer = _safer(node.op.name, node, *node.inputs)
    if safer is None and node.op.name in ("add", "sub"):
        safer = _with_gamma_ratios(node)
    return node if safer is None else ops.broadcast(safer, node.shape)


def _safer(name: str, node: Node, first: Node, *others: Node) -> Node | None:
    if name == "log":
        return _log(first) or _log_near_one(first)
    if name == "log1p" and named(first, "neg"):
        return _log(stabilised(1.0 - first.inputs[0]))
    if name == "log1p":
        return _log(1.0 + first)
    if name == "sub" and _equals(first, 1):
        return _complement(others[0])
    if name == "sub" and named(first, "exp") and _equals(others[0], 1):
        return combine(ps.expm1, first.inputs[0])
    if name == "add":
        return _from_its_floor(node)
    if name == "pow" and _equals(others[0], -1):
        return stabilised(combine(ps.reciprocal, first))
    if name in ("truediv", "reciprocal") and (odds := _beside(node.inputs[-1], "add", 1)):
        if named(odds, "exp") and (name == "reciprocal" or _equals(first, 1)):
            return _sigmoid(-odds.inputs[0])
        if named(odds, "exp") and named(first, "exp") and first.inputs == odds.inputs:
            return _sigmoid(odds.inputs[0])
    if name == "truediv" and named(first, "exp") and _sums(others[0], first):
        return (total := _log(others[0])) and combine(ps.exp, first.inputs[0] - total)
    if name in ("abs", "sign") and named(first, "mul") and _is_sign(first.inputs[0]):
        sign, size = first.inputs
        return (size if name == "abs" else sign) if named(size, "exp") else None
    return None


def _sums(node: Node, terms: Node) -> bool:
    """Whether the node is the sum of the terms along some axes, as a softmax's denominator is."""
    total = node.inputs[0] if node.operation == "reshape" else node
    return total.operation == "sum" and total.inputs[0] is terms


def _is_sign(node: Node) -> bool:
    return named(node, "cast") and isinstance(node.inputs[0].op, Determinant)


def _equals(node: Node, value: float) -> bool:
    return not node.sources and node.size == 1 and bool(constant(node) == value)


def _beside(node: Node, name: str, value: float) -> Node | None:
    """Return the other operand, if the node adds or multiplies by the value."""
    if not named(node, name):
        return None
    left, right = node.inputs
    return right if _equals(left, value) else left if _equals(right, value) else None


def _doubled(node: Node) -> Node | None:
    """Return what the node is written as half of."""
    if named(node, "truediv") and _equals(node.inputs[1], 2):
        return node.inputs[0]
    return _beside(node, "mul", 0.5)


def _from_its_floor(node: Node) -> Node | None:
    """Return ``1 + f(x)``, or half of it, where `f` falls to -1."""
    if term := _beside(node, "add", 1):
        return _above_minus_one(term, term.inputs[0]) if term.inputs else None
    if (half := _beside(node, "add", 0.5)) and (term := _doubled(half)) and term.inputs:
        whole = _above_minus_one(term, term.inputs[0])
        return whole and 0.5 * whole
    return None


def _above_minus_one(odd: Node, argument: Node) -> Node | None:
    """Return one plus the function of `odd`, at another argument."""
    if named(odd, "erf"):
        return combine(ps.erfc, -argument)
    return 2.0 * _sigmoid(2.0 * argument) if named(odd, "tanh") else None


def _complement(node: Node, whole: float = 1) -> Node | None:
    """Return `whole`, which is 1 or 2, minus the node, where that needs no subtraction."""
    if not node.inputs:
        return None
    first, last = node.inputs[0], node.inputs[-1]
    if isinstance(node.op, _COPIES) and len(node.inputs) == 1:
        inside = _complement(first, whole)
        return inside and Node(node.op, [ops.broadcast(inside, first.shape)], node.shape)
    if whole == 2:
        if half := _beside(node, "mul", 2):
            inside = _complement(half)
            return inside and 2.0 * inside
        return combine(ps.erfc, -first) if named(node, "erfc") else None
    if double := _doubled(node):
        inside = _complement(double, 2)
        return inside and 0.5 * inside
    if named(node, "sub") and _equals(first, 1):
        return last
    if named(node, "exp"):
        return -combine(ps.expm1, first)
    if named(node, "neg") and named(first, "expm1"):
        return combine(ps.exp, first.inputs[0])
    if named(node, "truediv") and named(last, "add") and first in last.inputs:
        return last.inputs[last.inputs[0] is first] / last
    if named(node, "sigmoid"):
        return _sigmoid(-first)
    return _above_minus_one(node, -first) if node.operation in ("erf", "tanh") else None


def _log_near_one(node: Node) -> Node | None:
    if named(node, "sub") and _equals(node.inputs[0], 1):
        return combine(ps.log1p, -node.inputs[1])
    return (term := _beside(node, "add", 1)) and combine(ps.log1p, term)


def _log(node: Node, depth: int = 0) -> Node | None:
    """Return the logarithm, taken inside the node; None if nothing in there saturates."""
    if not (node.inputs and node.dtype == FLOAT) or depth > _DEEPEST:
        return None
    if (direct := _log_of_function(node.operation, node, node.inputs[0])) is not None:
        return direct
    name, operands = node.op.name, _signed_operands(node)
    known = name in _KEEPS_SIGN or name in _POWERS or name in ("pow", "sub", "switch")
    if not (known or isinstance(node.op, _COPIES)) or _is_shifted(node):
        return None
    inside = [_log(source, depth + 1) for source in operands]
    # A long product overflows by itself.
    if name == "prod" and not _is_never_negative(operands[0]):
        signs = ops.reduced(combine(ps.sign, operands[0]), node.op.axes, ps.mul)
        return _from_logs(node, ops.log(_abs(operands[0]))) + ops.log(signs)
    if not (any(inside) or name == "prod") or not _has_real_logs(node, operands):
        return None
    logs = (log or elementwise(ps.log, source) for log, source in zip(inside, operands))
    return ops.broadcast(_from_logs(node, *logs), node.shape)


def _log_of_function(name: str | None, node: Node, first: Node) -> Node | None:
    if name == "exp":
        return first
    if name == "sigmoid":
        return -_softplus(-first)
    if name == "neg" and named(first, "expm1"):
        return combine(ps.log1mexp, first.inputs[0])
    if name == "expm1":
        return first + combine(ps.log1mexp, -first)
    if name == "erfc":
        scaled = ops.log(combine(ps.erfcx, first)) - combine(ps.sqr, first)
        return combine(ps.switch, ops.compare(ps.gt, first, 5.0), scaled, ops.log(node))
    if name in ("i0", "i1"):
        return ops.log(combine(ps.ive, float(name[1]), first)) + _abs(first)
    return None


def _has_real_logs(node: Node, operands: tuple[Node, ...]) -> bool:
    """Whether the operands have logarithms wherever the node has one."""
    if isinstance(node.op, _COPIES) or node.operation in ("reciprocal", "sqrt", "switch"):
        return True
    if node.operation == "pow" and not node.inputs[1].sources:
        return bool(np.all(constant(node.inputs[1]) % 2)) or _is_never_negative(operands[0])
    needed = any if node.operation in ("mul", "truediv") else all
    return needed(map(_is_never_negative, operands))


def _from_logs(node: Node, *logs: Node) -> Node:
    """Return the logarithm of a node from those of its operands."""
    op, name, left, right = node.op, node.op.name, logs[0], logs[-1]
    if isinstance(op, _COPIES):
        return Node(op, logs, node.shape)
    if name == "switch":
        return combine(ps.switch, node.inputs[0], left, right)
    if name == "pow":
        exponent = node.inputs[1]
        return combine(ps.switch, ops.compare(ps.eq, exponent, 0.0), 0.0, exponent * left)
    if name in _POWERS:
        return _POWERS[name] * left
    if name in ("mul", "truediv"):
        return left + right if name == "mul" else left - right
    if name == "prod":
        return ops.reduced(left, op.axes)
    if name == "sub":
        return left + combine(ps.log1mexp, right - _finite(left))
    if name == "add":
        top = combine(ps.maximum, left, right)
        return top + _softplus(combine(ps.minimum, left, right) - _finite(top))
    top = ops.reduced(left, op.axes, ps.maximum)
    kept = [1 if k in op.axes else n for k, n in enumerate(left.shape, -left.ndim)]
    shifted = combine(ps.exp, left - ops.reshape(_finite(top), kept))
    return top + ops.log(ops.reduced(shifted, op.axes))


def _finite(log: Node) -> Node:
    """Return a logarithm that can be subtracted from the logarithm of zero."""
    return combine(ps.maximum, log, np.finfo(float).min)


def _is_never_negative(node: Node, depth: int = 0) -> bool:
    if node.operation in _NEVER_NEGATIVE:
        return True
    if not node.sources:
        return bool(np.all(constant(node) >= 0))
    if named(node, "neg") and named(node.inputs[0], "expm1"):
        exponent = node.inputs[0].inputs[0]
        return named(exponent, "neg") and _is_never_negative(exponent.inputs[0], depth + 1)
    keeps_sign = node.operation in _KEEPS_SIGN or isinstance(node.op, _COPIES | ops.Label)
    if not (keeps_sign or node.operation in ("pow", "switch")) or depth >= _DEEPEST:
        return False
    return all(_is_never_negative(source, depth + 1) for source in _signed_operands(node))


def _signed_operands(node: Node) -> tuple[Node, ...]:
    """Return the inputs without an exponent or a condition."""
    return {"pow": node.inputs[:1], "switch": node.inputs[1:]}.get(node.op.name, node.inputs)


def _is_shifted(node: Node) -> bool:
    """Whether this adds up ``exp(x - x.max())``, as `logsumexp` does, and so is safe already."""
    term = node.inputs[-1]
    adds_exps = node.operation in ("add", "sum") and named(term, "exp")
    if not (adds_exps and named(term.inputs[0], "sub")):
        return False
    shift = term.inputs[0].inputs[1]
    while isinstance(shift.op, ops.Reshape) or named(shift, "switch"):
        shift = shift.inputs[-1]
    return shift.operation in ("max", "maximum")


def _with_gamma_ratios(total: Node) -> Node | None:
    """Return a sum with the log gammas in it paired up; None if there is no such pair.

    As written, a Student-t density is rounding error from 1e13 degrees of freedom on, and so is a
    beta-binomial one at such a concentration. That can pass for a peak far above the true one.
    """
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
    adds = node.operation in ("add", "neg", "reshape", "sub")
    if adds and node.sources and depth < _DEEPEST_SUM // 2:
        return any(_may_add_log_gamma(source, depth + 1) for source in node.inputs)
    return _is_log_gamma(node)


def _is_log_gamma(node: Node) -> bool:
    return node.operation == "gammaln" and bool(node.sources)


def _is_bounded(node: Node) -> bool:
    """Whether a node is a constant or a count, and so cannot grow along with the arguments."""
    return not node.sources or (node.operation == "cast" and node.inputs[0].dtype != FLOAT)


def _summands(total: Node) -> _Sum:
    terms: _Sum = defaultdict(int)
    pending = [(total, Fraction(1), 0)]
    while pending:
        node, weight, depth = pending.pop()
        opens = node.sources and node.dtype == FLOAT and depth < _DEEPEST_SUM
        parts = _parts(node) if opens else []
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


def _added(terms: _Sum) -> Node:
    parts = [n if w == 1 else float(w) * n for n, w in terms.items() if w]
    parts.sort(key=lambda node: (node.sources > 0, node.size))
    return sum(parts[1:], parts[0]) if parts else literal(0.0)


def _log_ratio(upper: Node, lower: Node, gap: Node) -> Node:
    """Return ``gammaln(a) - gammaln(b)``, given ``a - b`` without rounding."""
    [a], [b] = upper.inputs, lower.inputs
    correction = (combine(ps.reciprocal, a) - combine(ps.reciprocal, b)) / 12
    stirling = gap * (ops.log(b) - 1) + (a - 0.5) * combine(ps.log1p, gap / b) + correction
    large = ops.compare(ps.gt, combine(ps.minimum, a, b), _STIRLING_FROM)
    return combine(ps.switch, large, stirling, upper - lower)
