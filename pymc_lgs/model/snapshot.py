"""A model as it was at one moment."""

from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
from pytensor.tensor import TensorConstant

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import ordered
from pymc_lgs.model.lineage import all_inputs, is_shared_array
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.checksums import Checksums


class Snapshot:
    """Stands in for a `pm.Model`, and does not follow later changes to it.

    It shares the model's graph, which never changes, and has its own lists and data.

    Attributes
    ----------
    graph : list
        Every variable, parents first. Pickling them in this order needs no deep recursion.
    data : dict
        The value of each shared variable, each constant array, and the length of each dimension.
    """

    def __init__(self, traced: TracedModel) -> None:
        model = traced.model
        self.graph = ordered([*model.named_vars.values(), *model.dim_lengths.values()], all_inputs)
        arrays = [v for v in self.graph if is_shared_array(v) or _is_constant_array(v)]
        self.data = {v: constant(traced.tracer(v)) for v in (*arrays, *model.dim_lengths.values())}
        self.free_RVs, self.observed_RVs = list(model.free_RVs), list(model.observed_RVs)
        self.basic_RVs, self.data_vars = list(model.basic_RVs), list(model.data_vars)
        self.deterministics, self.potentials = list(model.deterministics), list(model.potentials)
        self.named_vars, self.coords = dict(model.named_vars), dict(model.coords)
        self.named_vars_to_dims = dict(model.named_vars_to_dims)
        self.dim_lengths = dict(model.dim_lengths)
        self.rvs_to_values = dict(model.rvs_to_values)
        self.rvs_to_transforms = dict(model.rvs_to_transforms)
        self.rvs_to_initial_values = dict(model.rvs_to_initial_values)

    def changed(self, data: Mapping[Any, Any], coords: Mapping[str, Any]) -> "Snapshot":
        """Return a snapshot with some other data and labels."""
        other = copy(self)
        other.data, other.coords = self.data | dict(data), self.coords | dict(coords)
        return other

    def without(self, names: Collection[str]) -> "Snapshot":
        """Return a snapshot that does not list some data, observations and Deterministics."""
        other = copy(self)
        other.data_vars, other.observed_RVs, other.deterministics = (
            [variable for variable in listed if variable.name not in names]
            for listed in (self.data_vars, self.observed_RVs, self.deterministics)
        )
        return other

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


def _is_constant_array(variable: Any) -> bool:
    return isinstance(variable, TensorConstant) and variable.data.size > 1
