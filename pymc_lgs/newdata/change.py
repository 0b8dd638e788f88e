"""New values for a model's data, and which axes of its variables they concern."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd
import pytensor.scalar as ps
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Shape, ordered
from pymc_lgs.model.lineage import all_inputs, indices, lineage, operation, unwrapped
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.newdata.alignment import Alignment, dims_of
from pymc_lgs.newdata.labels import as_index

type Key = str | tuple[int, int]
"""Names an axis: a dimension, or the old and new lengths of one that has no name."""


class Change:
    """The arguments of `pm.set_data`, checked against a model but not applied to it.

    Attributes
    ----------
    given, labels : dict
        The `arrays` and `labels` of `Alignment`.
    keys : dict
        For each named variable, the key of each axis, or None where nothing is known.
    old_lengths, new_lengths : dict
        By key. Only an axis that takes new positions or labels has a new length.
    responses : set
        The data variables that are observed.
    wholes : dict
        The `Whole` for each observed variable that is a part of one.
    imputed : dict
        The distribution behind each Deterministic that joins observed and imputed values.
    graph : list
        All variables of the model, parents first.
    """

    def __init__(
        self, traced: TracedModel, data: Mapping[str, Any] | None, coords: Mapping[str, Any] | None
    ) -> None:
        self.traced, model = traced, traced.model
        self._known: dict[Key, pd.Index | None] = {}
        self.graph = ordered(model.named_vars.values(), all_inputs)
        self.old_lengths: dict[Key, int] = {
            dim: int(constant(traced.tracer(length))) for dim, length in model.dim_lengths.items()
        }
        self.keys = {v: dims_of(model, v) for v in model.named_vars.values()}
        self.wholes = _rejoined(traced)
        self.imputed = {
            w.outline: w.rv for w in self.wholes.values() if w.rv.name == w.outline.name
        }
        self.keys |= {rv: self.keys[outline] for rv, outline in self.wholes.values()}
        self.keys |= {length: [dim] for dim, length in model.dim_lengths.items()}
        self.latent_keys = {key for rv in model.free_RVs for key in self.keys[rv]}
        self.responses = lineage(model.rvs_to_values[rv] for rv in model.observed_RVs)
        free = set(model.free_RVs)
        self._feeding = {
            rv: lineage([rv, model.rvs_to_values[rv]], free) for rv in model.observed_RVs
        }
        self._feeding |= {rv: lineage([rv], free) for rv, _ in self.wholes.values()}

        observed = {key for rv in self._feeding for key in self.keys[rv]}
        alignment = Alignment(model, data, coords, observed, self.latent_keys)
        self.given, self.labels = alignment.arrays, alignment.labels
        self.new_lengths: dict[Key, int] = {
            dim: len(labels)
            for dim, labels in self.labels.items()
            if (known := self.known_labels(dim)) is None or not labels.equals(known)
        }
        self._find_resized()
        self._find_same_sized()
        self._find_companions()
        alignment.match_rows(self.keys)

    def known_labels(self, key: Key) -> pd.Index | None:
        """Return the labels that an axis had in the fit."""
        if key not in self._known:
            labels = self.traced.model.coords.get(key)
            self._known[key] = None if labels is None else as_index(labels)
        return self._known[key]

    def shape(self, variable: Any) -> Shape:
        """Return the shape that a variable had in the fit."""
        return self.traced.tracer(variable).shape

    def keys_along(self, variable: Any, axis: int) -> set[Key]:
        """Return what an axis of any variable may be, judging by its nearest named ancestors."""
        if variable in self.keys and (own := self.keys[variable][axis]) is not None:
            return {own}

        def sources(v: Any) -> Any:
            if v is not variable and any(self.keys.get(v, ())):
                return ()
            gathers = isinstance(operation(v), AdvancedSubtensor) and v.owner.inputs[0].ndim == 1
            return all_inputs(v)[gathers:]

        keys = {key for v in ordered([variable], sources) for key in self.keys.get(v, ())}
        length = self.shape(variable)[axis]
        return {key for key in keys if key is not None and self.old_lengths[key] == length}

    def targets(self, data: Any) -> set[Key | None]:
        """Return the axes that data points into. None marks a use that is not plain."""
        plain: set[Key | None] = set()
        doubtful: set[Key | None] = set()
        free = set(self.traced.model.free_RVs)
        for variable in self.graph:
            for axis, index in indices(variable):
                if not _is_coded_by(index, data):
                    continue
                table = variable.owner.inputs[0]
                keys = self.keys_along(table, axis)
                (plain if unwrapped(index) is data else doubtful).update(keys)
                if not keys and free.isdisjoint(lineage([table])):
                    length = self.shape(table)[axis]
                    doubtful.update(k for k in self.new_lengths if self.old_lengths[k] == length)
            if self._may_decode(variable, data):
                doubtful.update(self.latent_keys - set(self.keys[data]))
        doubtful &= self.new_lengths.keys()
        return plain or (doubtful and {None, *doubtful})

    def _may_decode(self, variable: Any, data: Any) -> bool:
        """Whether this may turn codes into levels in a way that cannot be followed."""
        inputs = all_inputs(variable)
        if not any(unwrapped(v) is data for v in inputs):
            return False
        if isinstance(operation(variable), ps.EQ):
            return all(self.traced.tracer(v).size > 1 for v in inputs)
        as_integers = any(unwrapped(v) is data and "int" in v.dtype for v in inputs)
        return as_integers and isinstance(operation(variable), HasInnerGraph)

    def _resize(self, data: Any, axis: int, key: Key) -> None:
        length = self.given[data].shape[axis]
        self.keys[data][axis] = key
        self.old_lengths.setdefault(key, self.shape(data)[axis])
        wanted = len(self.labels[key]) if key in self.labels else length
        if (other := self.new_lengths.setdefault(key, wanted)) != length:
            raise ValueError(
                f"'{data.name}' has length {length} along '{key}', where the labels or the other "
                f"data have length {other}."
            )

    def _find_resized(self) -> None:
        axes = [(data, k) for data in self.given for k in range(data.ndim)]
        for data, k in sorted(axes, key=lambda pair: self.keys[pair[0]][pair[1]] is None):
            key, resized = self.keys[data][k], self.given[data].shape[k] != self.shape(data)[k]
            if resized or key in self.new_lengths:
                self._resize(data, k, key or self._guessed_key(data, k))

    def _find_same_sized(self) -> None:
        """Take data of unchanged shape to be new rows, if it is as long as a response."""
        for data, value in self.given.items():
            keys, shape = self.keys[data], self.shape(data)
            moving = self.new_lengths.keys() - self.latent_keys
            if value.shape == shape and moving.isdisjoint(keys):
                rows = self._response_axes(data)
                for k, (key, length) in enumerate(zip(keys, shape)):
                    unnamed = [n for name, n in rows if key is None or name is None]
                    if (key, length) in rows or (k == 0 and length in unnamed):
                        self._resize(data, k, key or self._guessed_key(data, k))
                        break
            for key, length in zip(keys, value.shape):
                for dim in self.labels.keys() & self.new_lengths.keys() if key is None else ():
                    if self.old_lengths[dim] == self.new_lengths[dim] == length:
                        raise ValueError(
                            f"'{data.name}' has an axis of length {length} that may or may not "
                            f"follow the new labels of '{dim}'. Give it `dims`."
                        )

    def _find_companions(self) -> None:
        """Give other data without dims the rows of the data that feeds the same response."""
        for data in self.traced.model.data_vars:
            if data in self.given or self.keys[data][:1] != [None]:
                continue
            beside = set().union(*(fed for fed in self._feeding.values() if data in fed))
            for key in (key for v in beside if v in self.keys for key in self.keys[v]):
                if key in self.new_lengths and self.old_lengths[key] == self.shape(data)[0]:
                    self.keys[data][0] = key

    def _response_axes(self, data: Any) -> list[tuple[Key | None, int]]:
        fed = [rv for rv, feeding in self._feeding.items() if data in feeding]
        if not fed:  # it may reach a response through a latent, as the inputs of a GP do
            fed = [rv for rv in self._feeding if data in ordered([rv], all_inputs)]
        return [pair for rv in fed for pair in zip(self.keys[rv], self.shape(rv))]

    def _guessed_key(self, data: Any, axis: int) -> Key:
        """Return the dimension that an axis without a name must be, judging by its lengths."""
        lengths = old, new = self.shape(data)[axis], self.given[data].shape[axis]
        named = {key for key, length in self._response_axes(data) if key and length == old}
        fitting = {key for key in named if self.new_lengths.get(key, new) == new} or {
            key
            for key, length in self.new_lengths.items()
            if isinstance(key, str) and (self.old_lengths[key], length) == lengths
        }
        if len(fitting) > 1:
            raise ValueError(
                f"'{data.name}' may run along any of {quoted(sorted(map(str, fitting)))}. "
                "Give it `dims`."
            )
        return fitting.pop() if fitting else lengths


def _is_coded_by(index: Any, data: Any) -> bool:
    """Whether data enters an index as codes. Floats do so only where they are cast to integers."""
    above = lineage([index])
    if "float" not in data.dtype or data not in above:
        return data in above
    casts = [v for v in above if isinstance(operation(v), ps.Cast) and "int" in v.dtype]
    return data in lineage(v for v in casts if "float" in v.owner.inputs[0].dtype)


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


def _rejoined(traced: TracedModel) -> dict[Any, Whole]:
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
