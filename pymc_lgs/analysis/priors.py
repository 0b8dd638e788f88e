"""What can be told of a prior from its distribution, and priors that PyMC's density gets wrong."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV, PartialObservedRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.transforms import Ordered
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy.sparse.csgraph import connected_components

from pymc_lgs.analysis.split import total, unpacked
from pymc_lgs.errors import quoted
from pymc_lgs.graph import internals, ops
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.internals import printed_name
from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.model import coordinates
from pymc_lgs.model.densities import draws_in
from pymc_lgs.model.traced import TracedModel, Variable, starting_point

_STEPS = np.array([-1.0, -0.01, 0.01, 1.0])
_FLAT_IN_PLACES = (ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil, ps.RoundHalfToEven)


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


def require_icar_factors(traced: TracedModel) -> None:
    """Refuse an ICAR with a random `sigma`, unless Potentials supply ``sigma ** -rank``."""
    fields = [rv for rv in traced.model.basic_RVs if isinstance(rv.owner.op, ICARRV)]
    scales = {rv: node for rv in fields if (node := traced.tracer(rv.owner.inputs[3])).sources}
    for rv, scale in scales.items():
        sharing = {other: node for other, node in scales.items() if node.sources & scale.sources}
        if not _is_supplied(traced, sharing, scale.sources):
            raise ValueError(
                f"The ICAR '{rv.name}' has a random `sigma`. PyMC's density leaves out the factor "
                "that normalises it, which inflates `sigma` under any sampler. Write "
                f"`sigma * pm.ICAR('{rv.name}', W=W)` instead."
            )


def _is_supplied(traced: TracedModel, scales: dict[Any, Node], sources: int) -> bool:
    """Whether one Potential, or all together, fall as they should when each source moves."""
    potentials = [t.node for t in traced.terms if t.role == "potential"]
    if not (candidates := [total([node]) for node in potentials if node.sources & sources]):
        return False
    variables = list(traced.variables.values())
    inputs = [v.input for v in variables]
    start = starting_point(traced, variables)
    moved = np.flatnonzero(np.concatenate([[n.sources & sources > 0] * n.size for n in inputs]))
    points = np.tile(start, (1 + len(moved) * len(_STEPS), 1))
    points[np.arange(1, len(points)), moved.repeat(len(_STEPS))] += np.tile(_STEPS, len(moved))
    batches = Evaluator([*scales.values(), *candidates], inputs)(*unpacked(points, inputs))
    values = np.array([batch.reshape(len(points), -1)[:, 0] for batch in batches], float)
    graphs = [constant(traced.tracer(rv.owner.inputs[2])) for rv in scales]
    sizes, islands = np.transpose([(len(g), connected_components(g)[0]) for g in graphs])
    with np.errstate(all="ignore"):
        growth = np.log(values[: len(scales), 1:] / values[: len(scales), :1])
        gains = values[len(scales) :, 1:] - values[len(scales) :, :1]
        # People differ on how to count the constraints, and may fold a prior into the Potential.
        slack = (islands + 0.5 + 0.1 * sizes) @ abs(growth) + 1e-9
        misses = abs(np.vstack([gains, gains.sum(axis=0)]) + (sizes - islands) @ growth)
    telling = np.isfinite(slack) & growth.any(axis=0)
    return bool((misses <= slack)[:, telling].all(axis=1).any())


def require_no_point_masses(traced: TracedModel) -> None:
    """Refuse a free continuous variable that has a probability at single values as well."""
    continuous = {name: v.rv for name, v in traced.variables.items() if v.input.dtype == FLOAT}
    if names := [name for name, rv in continuous.items() if _has_point_mass(rv, traced)]:
        raise ValueError(
            f"The prior of {quoted(names)} has a point mass, as a censored or hurdle one does, "
            "which no sampler of a density visits. Make the variable a Deterministic: "
            "`pt.clip(x, lower, upper)` of the uncensored one, or a Bernoulli times the other part."
        )


def _has_point_mass(rv: Any, traced: TracedModel) -> bool:
    return any(
        isinstance(op, CensoredRV | DiracDeltaRV)
        or (isinstance(op, CustomSymbolicDistRV) and _flattens_a_draw(op.inner_outputs))
        for op in (draw.owner.op for draw in draws_in(rv, traced.tracer) if draw.dtype[0] == "f")
    )


def _flattens_a_draw(outputs: list[Any]) -> bool:
    def operands(variable: Any) -> list[Any]:
        """Stop at a draw: what is done to its parameters does not matter."""
        inputs = variable.owner.inputs if variable.owner else []
        return [] if any(isinstance(x.type, RandomType) for x in inputs) else inputs

    return any(
        isinstance(getattr(v.owner and v.owner.op, "scalar_op", None), _FLAT_IN_PLACES)
        and any(isinstance(source.type, RandomType) for source in ancestors([v]))
        for v in ordered(outputs, operands)
    )
