"""The likelihoods that PyMC splits in two when their data has gaps, put together again."""

from typing import Any

from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_lgs.analysis.traced_model import TracedModel
from pymc_lgs.newdata.lineage import operation, unwrapped


def rejoined(traced: TracedModel) -> dict[Any, Any]:
    """Return an unsplit variable for each Deterministic that joins observed and imputed values.

    Only a variable with independent elements is found.
    """
    model, found = traced.model, {}
    for joined in model.deterministics:
        part = model.named_vars.get(f"{joined.name}_observed")
        if part not in model.observed_RVs or f"{joined.name}_unobserved" not in model.named_vars:
            continue
        op, (rng, *_) = part.owner.op, part.owner.inputs
        if not isinstance(op, RandomVariable) or any((op.ndim_supp, *op.ndims_params)):
            continue
        masked = [unwrapped(parameter) for parameter in op.dist_params(part.owner)]
        if all(isinstance(operation(v), Subtensor | AdvancedSubtensor) for v in masked):
            parameters = [v.owner.inputs[0] for v in masked]
            found[joined] = op.make_node(rng, traced.tracer(joined).shape, *parameters).outputs[1]
            found[joined].name = joined.name
    return found
