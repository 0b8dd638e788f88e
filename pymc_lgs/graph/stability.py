"""Forms that keep their digits where the written one rounds to 0, 1 or infinity.

PyMC's densities count on PyTensor's compiler for this. As written, a Bernoulli's is minus infinity
from a logit of 37 on, which would cut the posterior off there.
"""

from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node
from pymc_lgs.graph.ops import combine

_DEEPEST = 10
_NEVER_NEGATIVE = {"abs", "erfc", "exp", "ive", "kve", "sigmoid", "softplus", "sqr", "sqrt"}
_KEEPS_SIGN = {"add", "mul", "reciprocal", "sum", "truediv"}
_POWERS = {"reciprocal": -1.0, "sqr": 2.0, "sqrt": 0.5}
_COPIES = ops.Move | ops.Reshape

_add, _sub, _mul = (partial(combine, scalar) for scalar in (ps.add, ps.sub, ps.mul))
_neg, _softplus = (partial(combine, scalar) for scalar in (ps.neg, ps.softplus))


def stabilised(node: Node) -> Node:
    """Return a safer form of a new elementwise node, or else the node itself."""
    if not (node.sources and node.dtype == FLOAT and isinstance(node.op, Elementwise)):
        return node
    name, first, last = node.op.name, node.inputs[0], node.inputs[-1]
    safer = None
    if name == "log":
        safer = _log(first)
    elif name == "log1p" and named(first, "neg"):
        safer = _log(stabilised(_sub(1.0, first.inputs[0])))
    elif name == "log1p":
        safer = _log(_add(1.0, first))
    elif name == "sub" and _is_one(first):
        safer = _complement(last)
    elif (term := _added_to_one(node)) and named(term, "erf"):
        safer = combine(ps.erfc, _neg(term.inputs[0]))
    elif name == "truediv" and (term := _added_to_one(last)):
        odds = named(first, "exp") and named(term, "exp") and first.inputs == term.inputs
        safer = combine(ps.sigmoid, first.inputs[0]) if odds else None
    return node if safer is None else ops.broadcast(safer, node.shape)


def _is_one(node: Node) -> bool:
    return not node.sources and node.size == 1 and bool(constant(node) == 1)


def _added_to_one(node: Node) -> Node | None:
    if named(node, "add"):
        left, right = node.inputs
        return right if _is_one(left) else left if _is_one(right) else None
    return None


def _complement(node: Node) -> Node | None:
    """Return one minus the node, where that can be had without a subtraction."""
    if isinstance(node.op, _COPIES) and len(node.inputs) == 1:
        inside = _complement(node.inputs[0])
        return inside and Node(node.op, [inside], node.shape)
    if named(node, "sigmoid"):
        return combine(ps.sigmoid, _neg(node.inputs[0]))
    return combine(ps.erfc, node.inputs[0]) if named(node, "erf") else None


def _log(node: Node, depth: int = 0) -> Node | None:
    """Return the logarithm, taken inside the node; None if nothing in there saturates."""
    if not (node.sources and node.inputs and node.dtype == FLOAT) or depth > _DEEPEST:
        return None
    op, first = node.op, node.inputs[0]
    if named(node, "exp"):
        return first
    if named(node, "sigmoid"):
        return _neg(_softplus(_neg(first)))
    if named(node, "erfc"):
        scaled = _sub(combine(ps.log, combine(ps.erfcx, first)), combine(ps.sqr, first))
        return combine(ps.switch, ops.compare(ps.gt, first, 5.0), scaled, combine(ps.log, node))
    if not isinstance(op, _COPIES):
        known = op.name in _KEEPS_SIGN or op.name in _POWERS or op.name == "sub"
        if not known or _is_shifted(node) or not all(map(_is_never_negative, node.inputs)):
            return None
    inside = [_log(source, depth + 1) for source in node.inputs]
    if not any(inside):
        return None
    return _from_logs(node, *(log or elementwise(ps.log, n) for log, n in zip(inside, node.inputs)))


def _from_logs(node: Node, *logs: Node) -> Node:
    """Return the logarithm of a node from those of its inputs."""
    op, name, left, right = node.op, node.op.name, logs[0], logs[-1]
    if isinstance(op, _COPIES):
        return Node(op, logs, node.shape)
    if name in _POWERS:
        return _mul(_POWERS[name], left)
    if name in ("mul", "truediv"):
        return (_add if name == "mul" else _sub)(left, right)
    if name == "sub":
        return _add(left, combine(ps.log1mexp, _sub(right, left)))
    if name == "add":
        gap = combine(ps.abs, _sub(left, right))
        return _add(combine(ps.maximum, left, right), _softplus(_neg(gap)))
    top = ops.reduced(left, op.axes, ps.maximum)
    kept = [1 if k in op.axes else n for k, n in enumerate(left.shape, -left.ndim)]
    shifted = combine(ps.exp, _sub(left, ops.reshape(top, kept)))
    return _add(top, combine(ps.log, ops.reduced(shifted, op.axes)))


def _is_never_negative(node: Node, depth: int = 0) -> bool:
    if not node.sources:
        return bool(np.all(constant(node) >= 0))
    op: Any = node.op
    if op.name in _NEVER_NEGATIVE and isinstance(op, Elementwise):
        return True
    passes_on = op.name in _KEEPS_SIGN or isinstance(op, _COPIES | ops.Label)
    return (
        passes_on
        and depth < _DEEPEST
        and all(_is_never_negative(source, depth + 1) for source in node.inputs)
    )


def _is_shifted(node: Node) -> bool:
    """Whether this adds up ``exp(x - x.max())``, as `logsumexp` does, and so is safe already."""
    term = node.inputs[-1]
    if not (node.op.name in ("add", "sum") and named(term, "exp") and named(term.inputs[0], "sub")):
        return False
    shift = term.inputs[0].inputs[1]
    while isinstance(shift.op, ops.Reshape) or named(shift, "switch"):
        shift = shift.inputs[-1]
    return shift.op is not None and shift.op.name == "maximum"
