"""Ask PyMC for each variable's log density, with placeholders in place of its parameters.

Placeholders keep data out of PyMC's rewrites, which would fold and hash it, and let the density of
an ordinary distribution be built once for all variables of one type.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.timeseries import EulerMaruyamaRV
from pymc.logprob.basic import conditional_logp
from pytensor.graph.basic import Constant
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.internals import is_zero_sum_check
from pymc_lgs.graph.node import Node, UntraceableError, ordered, sources_of
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.runtime.arrays import Array


class _Derivation(NamedTuple):
    """Log densities of `values`, over `blanks` that stand for variables of the model."""

    values: list[Any]
    logps: list[Any]
    blanks: dict[Any, Any]
    settings: dict[Any, Array]
    """The sizes and the like that were built in."""
    reusable: bool
    """False where a user's function took part, which might answer differently next time."""

    def holds_for(self, tracer: Tracer) -> bool:
        nodes = {variable: tracer(variable) for variable in self.settings}
        return all(
            not node.sources and np.array_equal(constant(node), self.settings[variable])
            for variable, node in nodes.items()
        )


_DERIVATIONS: WeakKeyDictionary[Any, _Derivation] = WeakKeyDictionary()


def log_densities(
    rvs: Sequence[Any], tracer: Tracer, at: Sequence[Node] = (), sums_to_zero: bool = False
) -> list[Node]:
    """Return PyMC's log density of variables that are outputs of one operation.

    Their values are `at`, or else the tracer's. With `sums_to_zero`, those are known to pass the
    support check of a ZeroSumNormal, which is then left out.
    """
    apply = rvs[0].owner
    parameters = [tracer(variable) for variable in apply.inputs]
    plain = isinstance(apply.op, RandomVariable) and _is_built_in(apply.op)
    if plain and not (_reads_constants(apply.op) or sources_of(parameters) & RANDOM):
        types = tuple(variable.type for variable in apply.inputs)
        blanks, values, logps = _template(apply.op, types, rvs[0].type, pytensor.config.floatX)
        arguments = dict(zip(blanks, parameters))
    else:
        derivation = _DERIVATIONS.get(rvs[0])
        if derivation is None or not derivation.holds_for(tracer):
            derivation = _isolated(rvs, tracer)
            if derivation.reusable:
                _DERIVATIONS[rvs[0]] = derivation
        values, logps = derivation.values, derivation.logps
        arguments = {blank: tracer(variable) for blank, variable in derivation.blanks.items()}
    if sums_to_zero:
        checks = {v: v.owner.inputs[0] for v in ancestors(logps) if is_zero_sum_check(v)}
        logps = [graph_replace(checks.get(v, v), checks, strict=False) for v in logps]
    return tracer.call(logps, arguments | dict(zip(values, at or map(tracer, rvs))))


def draws_in(rv: Any, tracer: Tracer) -> list[Any]:
    """Return a variable and the draws that its distribution is made of, such as a walk's steps."""
    return ordered([rv], lambda v: [x for x in v.owner.inputs if _is_unnamed_draw(x, tracer)])


def _is_unnamed_draw(variable: Any, tracer: Tracer) -> bool:
    # The point mass in a zero-inflated mixture is a draw too, though it has no generator.
    point_mass = variable.owner and isinstance(variable.owner.op, DiracDeltaRV)
    return (bool(point_mass) and variable.name is None) or bool(tracer(variable).sources & RANDOM)


def _reads_constants(op: Any) -> bool:
    """Whether the density is built from the numbers in its parameters, as a spline is."""
    return isinstance(op, InterpolatedRV)


def _is_built_in(op: Any) -> bool:
    """Whether the density is fixed by the operation alone, and not by a user's function."""
    custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV | EulerMaruyamaRV)
    return not custom and type(op).__module__.startswith(("pytensor.", "pymc."))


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
    except (AttributeError, NotImplementedError, RuntimeError) as error:
        raise UntraceableError(f"PyMC cannot derive its density ({error})") from None


def _isolated(rvs: Sequence[Any], tracer: Tracer) -> _Derivation:
    """Derive from copies of the variables and of the draws in them, such as a walk's steps."""

    def inside(variable: Any) -> bool:
        return variable in rvs or _is_unnamed_draw(variable, tracer)

    copies: dict[Any, Any] = {}
    blanks, settings, reusable = {}, {}, True
    order = ordered(rvs, lambda v: v.owner.inputs if inside(v) else ())
    read = {x for v in order if inside(v) and _reads_constants(v.owner.op) for x in v.owner.inputs}
    for variable in order:
        if variable in copies:
            continue
        node = tracer(variable)
        if inside(variable):
            apply = variable.owner.clone_with_new_inputs([copies[v] for v in variable.owner.inputs])
            copies.update(zip(variable.owner.outputs, apply.outputs))
            reusable &= _is_built_in(apply.op)
        elif node.dtype == object:
            copies[variable] = variable if variable.owner is None else variable.type()
        elif isinstance(variable, Constant) and node.size == 1:
            copies[variable] = variable
        elif _is_setting(variable, node) or (variable in read and not node.sources):
            settings[variable] = np.array(constant(node), variable.dtype)
            copies[variable] = pt.constant(settings[variable])
        else:
            copies[variable] = variable.type()
            blanks[copies[variable]] = variable
    values = [rv.type() for rv in rvs]
    logps = _derived([copies[rv] for rv in rvs], values)
    return _Derivation(values, logps, blanks, settings, reusable)


def _is_setting(variable: Any, node: Node) -> bool:
    """Whether this is a size, an axis or the like, whose value a derivation may need to see."""
    small_integer = node.dtype.kind in "iub" and node.size <= 8 and not node.sources
    return small_integer and type(variable.type) is pt.TensorType
