"""What can be told of a prior and its mass from its distribution and its transform."""

from typing import Any

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.transforms import Ordered
from pytensor.tensor.random.op import RandomVariable

from pymc_lgs.graph import internals, ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.internals import printed_name
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.model import coordinates
from pymc_lgs.model.densities import draws_in
from pymc_lgs.model.traced import TracedModel, Variable


def is_improper(variable: Variable, traced: TracedModel) -> bool:
    """Look into unregistered draws too: a walk may start from a flat distribution."""
    draws = draws_in(variable.rv, traced.tracer)
    kinds = [getattr(draw.owner.op, "core_op", draw.owner.op) for draw in draws]
    # An angle that is a function of other coordinates comes round without end.
    *inner, _ = coordinates.steps(variable.transform)
    repeats = any(map(coordinates.is_circular, inner))
    return repeats or any(isinstance(op, FlatRV | HalfFlatRV) for op in kinds)


def is_normalised(variable: Variable, traced: TracedModel) -> bool:
    """Whether the density is PyMC's own, has its constant, and is cut by no transform."""
    rv = variable.rv
    kinds = [draw.owner.op for draw in draws_in(rv, traced.tracer)]
    if any(isinstance(op, CARRV | ICARRV) or internals.has_users_density(op) for op in kinds):
        return False
    transform = traced.model.rvs_to_transforms[rv]
    if coordinates.zero_sum_axes(rv, transform):
        return distribution_name(rv) == "ZeroSumNormal"
    if coordinates.is_packed_factor(transform, variable.value.shape):
        # Only the positive values of `sd_dist` count.
        return internals.default_transform_name(rv.owner.inputs[-1]) in ("log", "logodds")
    return transform is None or internals.is_default_transform(transform, rv)


def is_sorted_sample(variable: Variable, traced: TracedModel) -> bool:
    """Whether the transform orders exchangeable elements, so that one order in n! is left."""
    rv, (*inner, last) = variable.rv, coordinates.steps(variable.transform)
    op = rv.owner.op
    if type(last) is not Ordered or not isinstance(op, RandomVariable):
        return False
    if last.positive:
        covers = not inner and internals.default_transform_name(rv) == "log"
    else:
        covers = len(inner) < 2 and all(internals.is_default_transform(t, rv) for t in inner)
    scalar = not any([*op.ndims_params, op.ndim_supp, internals.has_users_density(op)])
    return covers and scalar and all(_is_shared(traced.tracer(x)) for x in rv.owner.inputs[2:])


def _is_shared(parameter: Node) -> bool:
    """Whether a parameter is the same all along the last axis."""
    if parameter.shape[-1:] in ((), (1,)):
        return True
    return not parameter.sources and not np.diff(constant(parameter)).any()


def parameter_checks(density: Node, variable: Variable) -> list[Node]:
    """Return the conditions on a variable's parents without which it has no density at all."""

    def summands(node: Node) -> tuple[Node, ...]:
        passes = isinstance(node.op, ops.Check | ops.Reshape) or node.operation in ("add", "sum")
        return node.inputs if passes and node.sources else ()

    checks = [node for node in ordered([density], summands) if isinstance(node.op, ops.Check)]
    return [c for node in checks for c in node.inputs[1:] if not c.sources & variable.input.sources]


def distribution_name(rv: Any) -> str:
    """Return the name under which users know a variable's distribution."""
    op = rv.owner.op
    if isinstance(op, PartialObservedRV):
        return distribution_name(rv.owner.inputs[0])
    return printed_name(getattr(op, "core_op", op))
