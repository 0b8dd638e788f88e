"""Models that share their variables with the user's, but for some that are replaced or left out."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm

from pymc_lgs.graph import value_of
from pymc_lgs.graph.distances import expanded_distances
from pymc_lgs.graph.node import UntraceableError, ordered
from pymc_lgs.model.lineage import all_inputs

_FAR = 30  # times the inputs' range; PyMC's distances lose three digits by then


def with_centred_kernels(model: Any) -> Any:
    """Return a model whose kernels keep their digits: a copy, if the model's own would not.

    They lose them where the inputs lie far from zero, as timestamps do.
    """
    copies: dict[Any, Any] = {}
    for variable in ordered(model.named_vars.values(), all_inputs):
        apply = variable.owner
        if apply and variable not in copies and any(x in copies for x in apply.inputs):
            inputs = [copies.get(x, x) for x in apply.inputs]
            copies.update(zip(apply.outputs, apply.clone_with_new_inputs(inputs).outputs))
        if (distances := expanded_distances(copies.get(variable, variable))) is not None:
            with suppress(UntraceableError):  # inputs that are unknowns have no position
                rows = value_of(distances.left)
                if len(rows) > 1 and (abs(rows[0]) > _FAR * np.ptp(rows, axis=0)).any():
                    copies[variable] = distances.exact(rows.shape[1]).astype(variable.dtype)
    return _rebuilt(model, copies) if copies else model


def leaving_out(model: Any, names: Collection[str]) -> Any:
    """Return a model without some variables, and without whatever is computed from them."""
    gone = {model.named_vars[name] for name in names}
    for variable in ordered(model.deterministics if gone else (), all_inputs):
        if not gone.isdisjoint(all_inputs(variable)):
            gone.add(variable)
    return _rebuilt(model, {}, gone) if gone else model


def _rebuilt(model: Any, copies: dict[Any, Any], gone: Collection[Any] = ()) -> Any:
    other = pm.Model(model=None, check_bounds=model.check_bounds)
    for dim, length in model.dim_lengths.items():
        other.add_coord(dim, model.coords[dim], length=length)
    for kind in ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"):
        getattr(other, kind).extend(copies.get(v, v) for v in getattr(model, kind) if v not in gone)
    for name, variable in model.named_vars.items():
        if variable in gone:
            continue
        own = copies.get(variable, variable)
        own.name = name
        other.add_named_variable(own, model.named_vars_to_dims.get(name))
        if (value := model.rvs_to_values.get(variable)) is not None:
            transform = model.rvs_to_transforms[variable]
            other.create_value_var(
                own, default_transform=None, transform=transform, value_var=value
            )
        if variable in model.rvs_to_initial_values:
            other.set_initval(own, model.rvs_to_initial_values[variable])
    return other
