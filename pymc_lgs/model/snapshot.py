"""A model as it was at one moment."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from pytensor.tensor import TensorConstant

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import ordered
from pymc_lgs.model.copies import leaving_out
from pymc_lgs.model.lineage import all_inputs, is_shared_array
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.checksums import Checksums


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
