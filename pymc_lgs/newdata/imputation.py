"""Observed variables that are not the whole response: it has gaps, or has been reduced."""

from typing import Any, NamedTuple

from pymc.distributions.distribution import PartialObservedRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_lgs.analysis.traced_model import TracedModel
from pymc_lgs.newdata.lineage import lineage, operation, unwrapped


class Whole(NamedTuple):
    """A response with its gaps.

    Attributes
    ----------
    rv : TensorVariable
        Its distribution, under its name. This is no variable of the model.
    outline : TensorVariable
        The model's variable that has its shape and dims: the Deterministic in which PyMC joins
        observed and imputed values, or the mask of the values that a builder has seen.
    """

    rv: Any
    outline: Any


def outline_of(model: Any, name: str) -> str | None:
    """Return the name of `Whole.outline`, if an observed variable is a part of a response."""
    whole = name.removesuffix("_observed")
    if whole != name and f"{whole}_unobserved" in model.named_vars:
        return whole
    mask = model.named_vars.get(f"{name}_seen")
    return mask.name if mask in model.data_vars and mask.dtype == "bool" else None


def rejoined(traced: TracedModel) -> dict[Any, Whole]:
    """Return the whole response for each observed variable that is a part of one."""
    model, found = traced.model, {}
    for part in model.observed_RVs:
        if (name := outline_of(model, part.name)) is None:
            continue
        outline, imputed = model.named_vars[name], not name.startswith(part.name)
        if (rv := _unsplit(part, outline, imputed, traced)) is not None:
            rv.name = name if imputed else part.name
            found[part] = Whole(rv, outline)
    return found


def require_observations(model: Any, name: str) -> None:
    """Refuse the variable in which a builder has reduced chunked rows to a few others."""
    if any(potential.name == f"{name}_reduction" for potential in model.potentials):
        raise ValueError(
            f"The rows of '{name}' are a reduction of chunked data, and no observations. Build the "
            "model from arrays in memory, or call the builder's own `predict`."
        )


def _unsplit(part: Any, outline: Any, imputed: bool, traced: TracedModel) -> Any:
    op, (first, *_) = part.owner.op, part.owner.inputs
    if isinstance(op, PartialObservedRV):
        return first.owner.clone().outputs[first.index]
    if not isinstance(op, RandomVariable):
        return None
    parameters = []
    for parameter, ndim in zip(map(unwrapped, op.dist_params(part.owner)), op.ndims_params):
        selects = isinstance(operation(parameter), Subtensor | AdvancedSubtensor)
        if selects and (imputed or outline in lineage(parameter.owner.inputs[1:])):
            parameters.append(parameter.owner.inputs[0])
        elif parameter.ndim <= ndim:
            parameters.append(parameter)
        else:
            return None
    size = traced.tracer(outline).shape[: outline.ndim - op.ndim_supp]
    return op.make_node(first, size, *parameters).outputs[1]
