"""Models whose density in PyMC leaves out something that they state, under any sampler."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.multivariate import ICARRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from scipy.sparse.csgraph import connected_components

from pymc_lgs.analysis.split import total, unpacked
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.model.densities import draws_in
from pymc_lgs.model.traced import TracedModel, starting_point
from pymc_lgs.runtime.arrays import Array

_STEPS = np.array([-1.0, -0.01, 0.01, 1.0])
_FLAT_IN_PLACES = (ps.Clip, ps.Maximum, ps.Minimum, ps.Floor, ps.Ceil, ps.RoundHalfToEven)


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
    sizes, islands = np.transpose([_size_and_islands(traced, rv) for rv in scales])
    with np.errstate(all="ignore"):
        growth = np.log(values[: len(scales), 1:] / values[: len(scales), :1])
        gains = values[len(scales) :, 1:] - values[len(scales) :, :1]
        # People differ on how to count the constraints, and may fold a prior into the Potential.
        slack = (islands + 0.5 + 0.1 * sizes) @ abs(growth) + 1e-9
        misses = abs(np.vstack([gains, gains.sum(axis=0)]) + (sizes - islands) @ growth)
    telling = np.isfinite(slack) & growth.any(axis=0)
    return bool((misses <= slack)[:, telling].all(axis=1).any())


def _size_and_islands(traced: TracedModel, field: Any) -> tuple[int, int]:
    neighbours: Array = constant(traced.tracer(field.owner.inputs[2]))
    return len(neighbours), connected_components(neighbours)[0]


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
