"""Forms that keep their digits where the written one rounds to 0, 1 or infinity.

PyMC's densities count on PyTensor's compiler for this. As written, a Bernoulli's is minus infinity
from a logit of 37 on, which would cut the posterior off there.
"""

from functools import partial

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.graph import ops
from pymc_lgs.graph.determinant import Sign
from pymc_lgs.graph.elementwise import Elementwise, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.gamma_ratios import with_gamma_ratios
from pymc_lgs.graph.node import FLOAT, Node
from pymc_lgs.graph.ops import combine

_DEEPEST = 10
_NEVER_NEGATIVE = {"abs", "erfc", "exp", "ive", "kve", "sigmoid", "softplus", "sqr", "sqrt"}
_KEEPS_SIGN = {"add", "mul", "prod", "reciprocal", "sum", "truediv"}
_POWERS = {"reciprocal": -1.0, "sqr": 2.0, "sqrt": 0.5}
_COPIES = ops.Move | ops.Reshape

_add, _sub, _mul = (partial(combine, scalar) for scalar in (ps.add, ps.sub, ps.mul))
_neg, _softplus, _sigmoid = (partial(combine, s) for s in (ps.neg, ps.softplus, ps.sigmoid))
_abs, _plain_log = (partial(combine, scalar) for scalar in (ps.abs, ps.log))


def stabilised(node: Node) -> Node:
    """Return a safer form of a new elementwise node, or else the node itself."""
    if not (node.dtype == FLOAT and isinstance(node.op, Elementwise)):
        return node
    safer = _safer(node.op.name, node, *node.inputs)
    if safer is None and node.op.name in ("add", "sub"):
        safer = with_gamma_ratios(node)
    return node if safer is None else ops.broadcast(safer, node.shape)


def _safer(name: str, node: Node, first: Node, *others: Node) -> Node | None:
    if name == "log":
        return _log(first) or _log_near_one(first)
    if name == "log1p" and named(first, "neg"):
        return _log(stabilised(_sub(1.0, first.inputs[0])))
    if name == "log1p":
        return _log(_add(1.0, first))
    if name == "sub" and _equals(first, 1):
        return _complement(others[0])
    if name == "sub" and named(first, "exp") and _equals(others[0], 1):
        return combine(ps.expm1, first.inputs[0])
    if name == "add":
        return _from_its_floor(node)
    if name == "pow" and _equals(others[0], -1):
        return stabilised(combine(ps.reciprocal, first))
    if name in ("truediv", "reciprocal") and (odds := _added_to(node.inputs[-1], 1)):
        if named(odds, "exp") and (name == "reciprocal" or _equals(first, 1)):
            return _sigmoid(_neg(odds.inputs[0]))
        if named(odds, "exp") and named(first, "exp") and first.inputs == odds.inputs:
            return _sigmoid(odds.inputs[0])
    if name == "truediv" and named(first, "exp") and _sums(others[0], first):
        return (total := _log(others[0])) and combine(ps.exp, _sub(first.inputs[0], total))
    if name in ("abs", "sign") and named(first, "mul") and _is_sign(first.inputs[0]):
        sign, size = first.inputs
        return (size if name == "abs" else sign) if named(size, "exp") else None
    return None


def _sums(node: Node, terms: Node) -> bool:
    """Whether the node is the sum of the terms along some axes, as a softmax's denominator is."""
    total = node.inputs[0] if node.operation == "reshape" else node
    return total.operation == "sum" and total.inputs[0] is terms


def _is_sign(node: Node) -> bool:
    return named(node, "cast") and isinstance(node.inputs[0].op, Sign)


def _equals(node: Node, value: float) -> bool:
    return not node.sources and node.size == 1 and bool(constant(node) == value)


def _beside(node: Node, name: str, value: float) -> Node | None:
    """Return the other operand, if the node adds or multiplies by the value."""
    if not named(node, name):
        return None
    left, right = node.inputs
    return right if _equals(left, value) else left if _equals(right, value) else None


def _added_to(node: Node, value: float) -> Node | None:
    return _beside(node, "add", value)


def _doubled(node: Node) -> Node | None:
    """Return what the node is written as half of."""
    if named(node, "truediv") and _equals(node.inputs[1], 2):
        return node.inputs[0]
    return _beside(node, "mul", 0.5)


def _from_its_floor(node: Node) -> Node | None:
    """Return ``1 + f(x)``, or half of it, where `f` falls to -1."""
    if term := _added_to(node, 1):
        return _above_minus_one(term, term.inputs[0]) if term.inputs else None
    if (half := _added_to(node, 0.5)) and (term := _doubled(half)) and term.inputs:
        whole = _above_minus_one(term, term.inputs[0])
        return whole and _mul(0.5, whole)
    return None


def _above_minus_one(odd: Node, argument: Node) -> Node | None:
    """Return one plus the function of `odd`, at another argument."""
    if named(odd, "erf"):
        return combine(ps.erfc, _neg(argument))
    return _mul(2.0, _sigmoid(_mul(2.0, argument))) if named(odd, "tanh") else None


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
            return inside and _mul(2.0, inside)
        return combine(ps.erfc, _neg(first)) if named(node, "erfc") else None
    if double := _doubled(node):
        inside = _complement(double, 2)
        return inside and _mul(0.5, inside)
    if named(node, "sub") and _equals(first, 1):
        return last
    if named(node, "exp"):
        return _neg(combine(ps.expm1, first))
    if named(node, "neg") and named(first, "expm1"):
        return combine(ps.exp, first.inputs[0])
    if named(node, "truediv") and named(last, "add") and first in last.inputs:
        return combine(ps.true_div, last.inputs[last.inputs[0] is first], last)
    if named(node, "sigmoid"):
        return _sigmoid(_neg(first))
    return _above_minus_one(node, _neg(first)) if node.operation in ("erf", "tanh") else None


def _log_near_one(node: Node) -> Node | None:
    if named(node, "sub") and _equals(node.inputs[0], 1):
        return combine(ps.log1p, _neg(node.inputs[1]))
    return (term := _added_to(node, 1)) and combine(ps.log1p, term)


def _log(node: Node, depth: int = 0) -> Node | None:
    """Return the logarithm, taken inside the node; None if nothing in there saturates."""
    if not (node.inputs and node.dtype == FLOAT) or depth > _DEEPEST:
        return None
    if (direct := _log_of_function(node.operation, node, node.inputs[0])) is not None:
        return direct
    name = node.op.name
    operands = {"pow": node.inputs[:1], "switch": node.inputs[1:]}.get(name, node.inputs)
    known = name in _KEEPS_SIGN or name in _POWERS or name in ("pow", "sub", "switch")
    if not (known or isinstance(node.op, _COPIES)) or _is_shifted(node):
        return None
    inside = [_log(source, depth + 1) for source in operands]
    # A long product overflows by itself.
    if name == "prod" and not _is_never_negative(operands[0]):
        signs = ops.reduced(combine(ps.sign, operands[0]), node.op.axes, ps.mul)
        return _add(_from_logs(node, _plain_log(_abs(operands[0]))), _plain_log(signs))
    if not (any(inside) or name == "prod") or not _has_real_logs(node, operands):
        return None
    logs = (log or elementwise(ps.log, source) for log, source in zip(inside, operands))
    return ops.broadcast(_from_logs(node, *logs), node.shape)


def _log_of_function(name: str | None, node: Node, first: Node) -> Node | None:
    if name == "exp":
        return first
    if name == "sigmoid":
        return _neg(_softplus(_neg(first)))
    if name == "neg" and named(first, "expm1"):
        return combine(ps.log1mexp, first.inputs[0])
    if name == "expm1":
        return _add(first, combine(ps.log1mexp, _neg(first)))
    if name == "erfc":
        scaled = _sub(_plain_log(combine(ps.erfcx, first)), combine(ps.sqr, first))
        return combine(ps.switch, ops.compare(ps.gt, first, 5.0), scaled, _plain_log(node))
    if name in ("i0", "i1"):
        return _add(_plain_log(combine(ps.ive, float(name[1]), first)), _abs(first))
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
        return combine(ps.switch, ops.compare(ps.eq, exponent, 0.0), 0.0, _mul(exponent, left))
    if name in _POWERS:
        return _mul(_POWERS[name], left)
    if name in ("mul", "truediv"):
        return (_add if name == "mul" else _sub)(left, right)
    if name == "prod":
        return ops.reduced(left, op.axes)
    if name == "sub":
        return _add(left, combine(ps.log1mexp, _sub(right, _finite(left))))
    if name == "add":
        top = combine(ps.maximum, left, right)
        return _add(top, _softplus(_sub(combine(ps.minimum, left, right), _finite(top))))
    top = ops.reduced(left, op.axes, ps.maximum)
    kept = [1 if k in op.axes else n for k, n in enumerate(left.shape, -left.ndim)]
    shifted = combine(ps.exp, _sub(left, ops.reshape(_finite(top), kept)))
    return _add(top, _plain_log(ops.reduced(shifted, op.axes)))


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
    if node.operation in ("pow", "switch"):
        operands = node.inputs[:1] if named(node, "pow") else node.inputs[1:]
        return depth < _DEEPEST and all(_is_never_negative(n, depth + 1) for n in operands)
    passes_on = node.operation in _KEEPS_SIGN or isinstance(node.op, _COPIES | ops.Label)
    return (
        passes_on
        and depth < _DEEPEST
        and all(_is_never_negative(source, depth + 1) for source in node.inputs)
    )


def _is_shifted(node: Node) -> bool:
    """Whether this adds up ``exp(x - x.max())``, as `logsumexp` does, and so is safe already."""
    term = node.inputs[-1]
    if not (
        node.operation in ("add", "sum") and named(term, "exp") and named(term.inputs[0], "sub")
    ):
        return False
    shift = term.inputs[0].inputs[1]
    while isinstance(shift.op, ops.Reshape) or named(shift, "switch"):
        shift = shift.inputs[-1]
    return shift.operation in ("max", "maximum")
