"""New inputs at which a model gives a number, but no longer means what it was written to mean."""

from collections.abc import Callable, Sequence
from typing import Any

import pytensor.scalar as ps
from pytensor.tensor.basic import Join
from pytensor.tensor.subtensor import Subtensor

from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node
from pymc_lgs.graph.trace import Tracer
from pymc_lgs.newdata.change import Change
from pymc_lgs.newdata.lineage import all_inputs, indices, lineage, operation, unwrapped


def require_known_codes(change: Change, variable: Any, tracer: Tracer) -> None:
    """Refuse a negative code, which pandas gives an unseen level and NumPy reads as the last."""
    codes, inputs = [index for _, index in indices(variable)], all_inputs(variable)
    if codes and isinstance(operation(unwrapped(inputs[0])), Join):
        return  # a table may be given a last entry for just this purpose
    if isinstance(operation(variable), ps.EQ) and all(tracer(v).size > 1 for v in inputs):
        codes = list(inputs)
    for code in codes:
        before, after = change.traced.tracer(code), tracer(code)
        if after.sources or not (names := _given_in(change, code)):
            continue
        if (lowest := constant(after).min(initial=0)) < 0 <= constant(before).min(initial=0):
            raise ValueError(
                f"{names} gives the code {lowest:g}, which stands for no level of the model. List "
                "a new level in `coords`, and give its rows its position there."
            )


def require_within_boundary(
    change: Change, variable: Any, tracer: Tracer, evaluate: Callable[[Sequence[Node]], list[Array]]
) -> None:
    """Refuse inputs beyond the boundary of an HSGP, where its basis mirrors what lies inside."""
    if (found := _hsgp_input(variable)) is None or not (names := _given_in(change, found[0])):
        return
    before, after, boundary = evaluate([change.traced.tracer(found[0]), *map(tracer, found)])
    farthest = abs(after).max(initial=0)
    if farthest > max(boundary.max(), abs(before).max(initial=0)) * (1 + 1e-12):
        raise ValueError(
            f"{names} reaches {farthest:g} from the centre of an HSGP, beyond its boundary at "
            f"{boundary.max():g}. Fit the model with an `L` or `c` that covers the new inputs."
        )


def _hsgp_input(variable: Any) -> list[Any] | None:
    """Return ``x`` and ``L``, if this is PyMC's ``sin(sqrt(eigenvalues[:, d]) * (x + L))``."""
    if not isinstance(operation(variable), ps.Sin | ps.Cos):
        return None
    factors = _operands(all_inputs(variable)[0], ps.Mul)
    if len(factors) != 2 or not (roots := _operands(factors[0], ps.Sqrt)):
        return None
    terms = _operands(factors[1], ps.Add)
    return terms if len(terms) == 2 and _operands(roots[0], Subtensor) else None


def _operands(variable: Any, kind: type) -> list[Any]:
    variable = unwrapped(variable)
    return list(all_inputs(variable)) if isinstance(operation(variable), kind) else []


def _given_in(change: Change, variable: Any) -> str:
    return quoted(sorted(data.name for data in lineage([variable]) & change.given.keys()))
