"""Ask PyMC for each variable's log density, with placeholders in place of its parameters.

Placeholders keep data out of PyMC's rewrites, which would fold and hash it, and let the density of
an ordinary distribution be built once for all variables of one type.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.logprob.basic import conditional_logp
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, UntraceableError, ordered
from pymc_lgs.graph.trace import RANDOM, Tracer

ZERO_SUM_CHECK = "mean(value, axis=n_zerosum_axes) = 0"


def log_densities(rvs: Sequence[Any], tracer: Tracer, sums_to_zero: bool = False) -> list[Node]:
    """Return PyMC's log density of variables that are outputs of one operation.

    The tracer must already give each variable its value. With `sums_to_zero`, that value is known
    to pass the support check of a ZeroSumNormal, which is then left out.
    """
    apply = rvs[0].owner
    parameters = [tracer(variable) for variable in apply.inputs]
    if _is_plain(apply.op) and not any(node.sources & RANDOM for node in parameters):
        types = tuple(variable.type for variable in apply.inputs)
        blanks, values, logps = _template(apply.op, types, rvs[0].type, pytensor.config.floatX)
        arguments = dict(zip(blanks, parameters))
    else:
        copies, arguments = _isolated(rvs, tracer)
        values = [rv.type() for rv in rvs]
        logps = _derived(copies, values)
    if sums_to_zero:
        logps = _without_zero_sum_check(logps)
    return tracer.call(logps, arguments | {value: tracer(rv) for value, rv in zip(values, rvs)})


def _is_plain(op: Any) -> bool:
    """Whether the density is fixed by the operation alone, and not by a user's function."""
    built_in = type(op).__module__.startswith(("pytensor.", "pymc."))
    return built_in and isinstance(op, RandomVariable) and not isinstance(op, CustomDistRV)


@lru_cache(maxsize=512)
def _template(op: Any, types: tuple, value_type: Any, float_type: str) -> tuple[list, list, list]:
    blanks, value = [kind() for kind in types], value_type()
    _, rv = pytensor.graph.Apply(op, blanks, [types[0](), value_type()]).outputs
    return blanks, [value], _derived([rv], [value])


def _derived(rvs: list[Any], values: list[Any]) -> list[Any]:
    try:
        if len(rvs) == 1:
            return [pm.logp(rvs[0], values[0], warn_rvs=False)]
        return list(conditional_logp(dict(zip(rvs, values)), warn_rvs=False).values())
    except (NotImplementedError, RuntimeError) as error:
        raise UntraceableError(f"PyMC cannot derive its density ({error})") from None


def _isolated(rvs: Sequence[Any], tracer: Tracer) -> tuple[list[Any], dict[Any, Node]]:
    """Copy the variables with the unregistered draws inside them, such as a walk's steps."""

    def inside(variable: Any) -> bool:
        return variable in rvs or bool(tracer(variable).sources & RANDOM)

    copies, arguments = {}, {}
    for variable in ordered(rvs, lambda v: v.owner.inputs if inside(v) else ()):
        if variable in copies:
            continue
        node = tracer(variable)
        if inside(variable):
            apply = variable.owner.clone_with_new_inputs([copies[v] for v in variable.owner.inputs])
            copies.update(zip(variable.owner.outputs, apply.outputs))
        elif node.dtype == object:
            copies[variable] = variable if variable.owner is None else variable.type()
        elif _is_setting(variable, node):
            copies[variable] = pt.constant(np.asarray(constant(node), variable.dtype))
        else:
            copies[variable] = variable.type()
            arguments[copies[variable]] = node
    return [copies[rv] for rv in rvs], arguments


def _is_setting(variable: Any, node: Node) -> bool:
    """Whether this is a size, an axis or the like, whose value a derivation may need to see."""
    small_integer = node.dtype.kind in "iub" and node.size <= 8 and not node.sources
    return small_integer and type(variable.type) is pt.TensorType


def _without_zero_sum_check(logps: list[Any]) -> list[Any]:
    checks = {
        variable: variable.owner.inputs[0]
        for variable in ancestors(logps)
        if variable.owner is not None
        and isinstance(variable.owner.op, CheckAndRaise)
        and variable.owner.op.msg == ZERO_SUM_CHECK
    }
    return [checks[v] if v in checks else graph_replace(v, checks, strict=False) for v in logps]
