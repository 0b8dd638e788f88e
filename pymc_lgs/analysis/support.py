"""Tell where a model declares that it has no density from where float64 merely gives out.

A bound or a check ends the support only if it fails outright. A tie, such as a scale that has
underflowed to zero, proves nothing, and nor does a comparison with NaN.

The Gaussian form multiplies each branch by zero or one, which does not silence a failed check or an
infinite coefficient. Whether such a term has a density is therefore read from the term itself.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from scipy.sparse import issparse

from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import parents
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import BOOL, FLOAT, Node, literal, ordered
from pymc_lgs.model.traced import Term, TracedModel

type Claim = tuple[Node, float]
"""That elements of a node have a value: an infinity, NaN, zero or false, or else true."""

type Rule = tuple[Sequence[Claim], Callable[..., Node]]
"""The claims that another follows from, and how their masks make its own."""

_NEVER = literal(False)
_COPIES = ops.Label | ops.Reshape | ops.Move
_EXACT_ON_INTEGERS = {"abs", "add", "cast", "mul", "neg", "sub", "sum", "switch"}
_ARITHMETIC = {"abs", "add", "mul", "neg", "reciprocal", "sqr", "sub", "truediv"}
_DOMAINS = {"log": 0.0, "log1p": -1.0, "sqrt": 0.0}  # where each begins
_IF_GREATER = {"gt": True, "ge": True, "lt": False, "le": False}
# Whether any of the operands, or all, must have a value for the result to have it.
_QUANTIFIERS = {
    (name, value): quantifier
    for value, quantifier, names in [
        (-np.inf, any, "add sum minimum min cast"),
        (-np.inf, all, "maximum max"),
        (False, any, "and all mul prod cast"),
        (False, all, "or any add sum"),
        (True, any, "or any cast"),
        (True, all, "and all mul"),
    ]
    for name in names.split()
}

_ALWAYS_DEFINED = {"add", "cast", "cos", "matrix product", "mul", "neg", "sin", "sqr", "sub", "sum"}
_REARRANGING = ops.Input | ops.Label | ops.Reshape | ops.Move | ops.Linear | ops.CumSum


def excluded(densities: Sequence[Node], conditions: Sequence[Node]) -> Node:
    """Return whether a log density is declared minus infinity, or a condition fails outright."""
    claims = [*((node, -np.inf) for node in densities), *((node, False) for node in conditions)]
    rule = cache(partial(_rule, _exact([*densities, *conditions])))
    masks: dict[Claim, Node] = {}
    for claim in ordered(claims, lambda claim: rule(*claim)[0]):
        grounds, combine = rule(*claim)
        masks[claim] = combine(*(masks[ground] for ground in grounds))
    return _any(*(_anywhere(masks[claim]) for claim in claims))


def _exact(outputs: Sequence[Node]) -> set[Node]:
    """Return the nodes that only count: they vary with discrete variables, and cannot saturate."""
    exact: set[Node] = set()
    for node in ordered(outputs, lambda n: n.inputs if n.sources else ()):
        copies = isinstance(node.op, _COPIES)
        keeps_integers = copies or node.dtype != FLOAT or node.operation in _EXACT_ON_INTEGERS
        if not node.sources or (keeps_integers and exact.issuperset(node.inputs)):
            exact.add(node)
    return exact


def _rule(exact: set[Node], node: Node, value: float) -> Rule:
    """Say how to find the elements of a node that have the value beyond doubt."""
    if node in exact:
        mask = _equal(node, value)
        return (), lambda: mask if mask.sources or constant(mask).any() else _NEVER
    op, inputs = node.op, node.inputs
    if not inputs:
        return (), _any
    alike = [(source, value) for source in inputs]
    if isinstance(op, _COPIES):
        return alike, partial(_copied, node)
    if isinstance(op, ops.Check):
        failures = [(condition, False) for condition in inputs[1:] if op.otherwise == value]
        return [alike[0], *failures], lambda own, *failed: _any(own, *map(_anywhere, failed))
    if op.name == "switch":
        grounds = [(inputs[0], True), alike[1], (inputs[0], False), alike[2]]
        return grounds, partial(_switched, node)
    if (quantifier := _QUANTIFIERS.get((op.name, value))) is not None:
        if isinstance(op, ops.Reduce):
            return alike, partial(_along, node, ps.or_ if quantifier is any else ps.and_)
        return alike, _any if quantifier is any else _all
    if value is np.nan:
        return _undefined(node)
    if np.isinf(value):
        return _infinite(op.name, inputs, value)
    if op.name == "exp" and not value:
        return [(inputs[0], -np.inf)], _any
    return _logical(op.name, inputs, value)


def _equal(node: Node, value: float) -> Node:
    if value is np.nan:
        return ops.compare(ps.isnan, node)
    return ops.compare(ps.neq, node, 0) if value is True else ops.compare(ps.eq, node, value)


def _switched(node: Node, yes: Node, first: Node, no: Node, second: Node) -> Node:
    """A branch that is a constant needs its condition beyond doubt. Others have their own proof."""
    condition, *branches = node.inputs
    if branches[0].sources:
        yes = ops.compare(ps.neq, condition, 0)
    if branches[1].sources:
        no = ops.compare(ps.eq, condition, 0)
    return _any(_all(yes, first), _all(no, second))


def _logical(name: str, inputs: Sequence[Node], truth: float) -> Rule:
    if name == "isnan" and truth:
        return [(inputs[0], np.nan)], _any
    if name == "invert":
        return [(inputs[0], not truth)], _any
    if name in _IF_GREATER:
        return (), partial(ops.compare, ps.gt if _IF_GREATER[name] == truth else ps.lt, *inputs)
    if name == ("neq" if truth else "eq"):
        return (), partial(_any, ops.compare(ps.gt, *inputs), ops.compare(ps.lt, *inputs))
    return (), _any


def _undefined(node: Node) -> Rule:
    """PyMC bounds the function of a draw by asking where its inverse is NaN."""
    grounds = [(source, np.nan) for source in node.inputs]
    if node.op.name in _DOMAINS:
        return grounds, partial(_any, ops.compare(ps.lt, node.inputs[0], _DOMAINS[node.op.name]))
    return grounds if node.op.name in _ARITHMETIC else (), _any


def _infinite(name: str, inputs: Sequence[Node], value: float) -> Rule:
    if name == "log" and value < 0:
        return [(inputs[0], False)], _any
    if name in ("neg", "sub"):
        return [*((node, value) for node in inputs[:-1]), (inputs[-1], -value)], _any
    if name == "mul":
        weight, other = sorted(inputs, key=lambda node: node.sources > 0)
        return [(other, value)], partial(_all, ops.compare(ps.gt, weight, 0.0))
    return (), _any


def _any(*masks: Node) -> Node:
    possible = [mask for mask in masks if mask is not _NEVER]
    return reduce(partial(ops.compare, ps.or_), possible) if possible else _NEVER


def _all(*masks: Node) -> Node:
    return _NEVER if _NEVER in masks else reduce(partial(ops.compare, ps.and_), masks)


def _anywhere(mask: Node) -> Node:
    return ops.reduced(mask, None, ps.or_, BOOL)


def _along(node: Node, scalar: Any, mask: Node) -> Node:
    if mask is _NEVER:
        return mask
    return ops.reduced(ops.broadcast(mask, node.inputs[0].shape), node.op.axes, scalar, BOOL)


def _copied(node: Node, *masks: Node) -> Node:
    if all(mask is _NEVER for mask in masks):
        return _NEVER
    whole = [ops.broadcast(mask, source.shape) for mask, source in zip(masks, node.inputs)]
    return Node(node.op, whole, node.shape, BOOL)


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
    computed = node.sources and node.dtype == FLOAT and not isinstance(node.op, ops.Label)
    return node.inputs if computed else ()


def _can_fail(node: Node) -> bool:
    if node.dtype != FLOAT or node.operation == "switch":
        return False
    if not node.sources:
        return bool(np.isinf(constant(node)).any())
    if node.operation == "truediv":
        return bool(node.inputs[1].sources)
    return not (node.operation in _ALWAYS_DEFINED or isinstance(node.op, _REARRANGING))


def is_finite(node: Node) -> Node:
    """Return which elements are finite."""
    return ops.compare(ps.lt, ops.combine(ps.abs, node), np.inf)


def not_finite(traced: TracedModel, terms: Sequence[Term], latents: int) -> ValueError | None:
    """Return an error for the first term whose fixed numbers are not all finite, if any."""
    inputs = [v.input for v in traced.variables.values() if v.input.sources & latents]
    for term in terms:
        if (cause := _cause(traced, term.node, inputs)) is not None:
            return ValueError(f"'{term.name}' is not valid: {cause}.")
    return None


def _cause(traced: TracedModel, term: Node, latents: list[Node]) -> str | None:
    with np.errstate(all="ignore"):
        try:
            parametric = Extraction([term], latents).problem
        except FloatingPointError as error:
            return f"its density inverts {error}"
        problem = parametric.at(np.ones(parametric.coefficient_count))
        if np.isfinite(problem.log_density(np.ones(problem.size))):
            return None
    names = {traced.tracer(data): f"the data '{data.name}'" for data in traced.model.data_vars}
    for node in ordered([term], parents):
        if node.sources or node.dtype != FLOAT or not isinstance(node.op, Cholesky | None):
            continue
        value = constant(node)
        if np.isfinite(value.data if issparse(value) else value).all():
            continue
        if isinstance(node.op, Cholesky):
            return "its covariance is not positive semi-definite"
        if node.size > 1 or node in names or np.isnan(node.value):
            return f"{names.get(node, 'its data or a covariate')} holds NaN or infinite values"
    return (
        "its log density is not finite; check that the data is in its support and no scale is zero"
    )
