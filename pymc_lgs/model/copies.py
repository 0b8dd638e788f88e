"""Models that share the user's variables: as they were at one moment, or with some changed."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pymc as pm
from pytensor.tensor import TensorConstant

from pymc_lgs.graph import value_of
from pymc_lgs.graph.distances import expanded_distances
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import UntraceableError, ordered
from pymc_lgs.model.lineage import all_inputs, is_shared_array
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.checksums import Checksums

_FAR = 30  # times the inputs' range; PyMC's distances lose three digits by then


@dataclass(eq=False, repr=False)
class Snapshot:
    """Stands in for a `pm.Model`, and does not follow later changes to it.

    It shares the model's graph, which never changes, and has its own lists and data. The fields
    are what a stored posterior holds of its model, so a change to them is one of that format.

    Attributes
    ----------
    graph : list
        Every variable, parents first. Pickling them in this order needs no deep recursion.
    data : dict
        The value of each shared variable, each constant array, and the length of each dimension.
    """

    graph: list[Any]
    data: dict[Any, Any]
    free_RVs: list[Any]
    observed_RVs: list[Any]
    basic_RVs: list[Any]
    data_vars: list[Any]
    deterministics: list[Any]
    potentials: list[Any]
    named_vars: dict[str, Any]
    coords: dict[str, Any]
    named_vars_to_dims: dict[str, Any]
    dim_lengths: dict[str, Any]
    rvs_to_values: dict[Any, Any]
    rvs_to_transforms: dict[Any, Any]
    rvs_to_initial_values: dict[Any, Any]

    @classmethod
    def of(cls, traced: TracedModel) -> Self:
        """Return the model with the data that it had when it was traced."""
        model = traced.model
        graph = ordered([*model.named_vars.values(), *model.dim_lengths.values()], all_inputs)
        arrays = [v for v in graph if is_shared_array(v) or _is_constant_array(v)]
        data = {v: constant(traced.tracer(v)) for v in (*arrays, *model.dim_lengths.values())}
        listed = (getattr(model, field.name) for field in fields(cls)[2:])
        copies: list[Any] = [dict(v) if isinstance(v, Mapping) else list(v) for v in listed]
        return cls(graph, data, *copies)

    def changed(self, data: Mapping[Any, Any], coords: Mapping[str, Any]) -> Self:
        """Return a snapshot with some other data and labels."""
        return replace(self, data=self.data | dict(data), coords=self.coords | dict(coords))

    def without(self, names: Collection[str]) -> Self:
        """Return a snapshot that does not list some data, observations and Deterministics."""
        data_vars, observed, deterministics = (
            [variable for variable in listed if variable.name not in names]
            for listed in (self.data_vars, self.observed_RVs, self.deterministics)
        )
        return replace(
            self, data_vars=data_vars, observed_RVs=observed, deterministics=deterministics
        )

    def checksums(self) -> Checksums:
        """Return checksums of the arrays that the user can still write to."""
        arrays = []
        for variable, value in self.data.items():
            # `pm.Data` has made a copy, which nobody else refers to.
            if variable in self.data_vars:
                continue
            shared = is_shared_array(variable)
            source = variable.get_value(borrow=True) if shared else getattr(variable, "data", None)
            if type(value) is type(source) is np.ndarray and np.may_share_memory(value, source):
                unnamed = f"An array of shape {value.shape} in the model"
                arrays.append((repr(variable.name) if variable.name else unnamed, value))
        return Checksums(arrays)

    def traced(self) -> TracedModel:
        """Read the model with the snapshot's data."""
        return TracedModel(self, self.data)


def frozen(traced: TracedModel) -> TracedModel:
    """Return the same nodes over a `Snapshot`, for a result that outlives the call.

    It lacks the predictive variables that were kept out of the fit.
    """
    other = copy(traced)
    other.model, other.predictive = leaving_out(traced.model, traced.predictive), {}
    other.model = Snapshot.of(other)
    return other


def _is_constant_array(variable: Any) -> bool:
    return isinstance(variable, TensorConstant) and variable.data.size > 1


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
