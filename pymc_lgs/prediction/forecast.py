"""What is to be predicted, as nodes in the fit's variables and in fresh noise."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from pymc_lgs.errors import quoted
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, UntraceableError, sources_of
from pymc_lgs.inference.results import Labels, names_among
from pymc_lgs.model.copies import Snapshot
from pymc_lgs.model.lineage import lineage
from pymc_lgs.newdata.change import Change, require_observations
from pymc_lgs.newdata.continuation import Fresh, FreshDraws
from pymc_lgs.newdata.extension import ExtendedModel
from pymc_lgs.newdata.guards import joined
from pymc_lgs.newdata.merging import Axis, Merged
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory


def requested(change: Change, var_names: Sequence[str] | None) -> tuple[list[Any], list[Any]]:
    """Return the variables that must be predicted, and those that are if they can be."""
    model = change.traced.model
    wholes = {
        part: whole.outline if whole.outline in change.imputed else whole.rv
        for part, whole in change.wholes.items()
        if whole.outline not in change.given
    }
    if var_names is None:
        return [wholes.get(rv, rv) for rv in model.observed_RVs], list(model.deterministics)
    known = {v.name: v for v in (*model.basic_RVs, *model.deterministics)}
    known |= {v.name: v for v in wholes.values()}
    return [known[name] for name in names_among(known, var_names)], []


class PredictedNodes:
    """The requested variables at the new rows and labels.

    `nodes` holds them by name, `fresh` lists the inputs that they need besides the fit's, and
    `labels` has the new labels. `point`, `noise` and `restated` are as in `ExtendedModel`.
    `forgotten` names the variables whose old rows an updated posterior no longer holds.
    """

    def __init__(
        self,
        change: Change,
        var_names: Sequence[str] | None,
        point: Mapping[Node, Array],
        noise: bool,
        forgotten: Collection[str] = (),
    ) -> None:
        self._change, self._point, self._noise, self._forgotten = change, point, noise, forgotten
        required, optional = requested(change, var_names)
        for variable in required:
            require_observations(change.traced.model, variable.name)
        extensions = joined(change, partial(self._extended, required), reuse=not forgotten)
        self.nodes = {v.name: self._selected(v, extensions) for v in required}
        for variable in optional:
            with suppress(ValueError, UntraceableError):
                node = self._selected(variable, extensions)
                if variable in extensions[-1].reads or any(_axes(extensions[-1], variable)):
                    self.nodes[variable.name] = node
        if not self.nodes:
            raise ValueError("There is nothing to predict: name some variables in `var_names`.")
        self._merged = extensions[-1].merged
        self._require_used(extensions[-1], required)
        self._require_labels_used(extensions[-1], required)
        self.fresh = _needed(extensions[-1].fresh, list(self.nodes.values()))
        self.restated = extensions[-1].restated & {fresh.input.op.name for fresh in self.fresh}

        old = change.traced.model.coords
        coords = {
            dim: old[dim] if axis.kind == "labelled" else None
            for dim, axis in self._merged.axes.items()
            if isinstance(dim, str)
        }
        coords |= {dim: tuple(labels) for dim, labels in change.labels.items() if dim in coords}
        shown = Snapshot.of(change.traced).changed({}, coords)
        wholes = {whole.rv for whole in change.wholes.values()}
        shown.named_vars_to_dims |= {v.name: change.keys[v] for v in required if v in wholes}
        self.labels = Labels(change.traced, shown)

    def constants(self) -> dict[str, Array]:
        """Return the data that the predictions go with."""
        change = self._change
        values = {
            data: change.given.get(data, constant(change.traced.tracer(data)))
            for data in change.traced.model.data_vars
            if data in change.given
            or not (any(self._merged.axes_of(data)) or data.name in self._forgotten)
        }
        return {
            data.name: value if data in change.given else value.copy()
            for data, value in values.items()
            if data not in change.responses and isinstance(value, np.ndarray)
        }

    def draw(
        self, given: Mapping[Node, Array], count: int, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Return a draw of each prediction for each of `count` draws of the fit's variables."""
        stored = sum(node.size for node in self.nodes.values())
        require_memory(
            1.1 * count * stored,
            f"Storing {count:,} draws of {stored:,} values",
            "Ask for fewer draws, choose `var_names`, or read means and sds from `lgs.predictive`.",
        )
        draws = FreshDraws(list(self.nodes.values()), self.fresh, list(given))
        drawn = draws(list(given.values()), count, rng)
        return {name: require_finite(name, batch) for name, batch in zip(self.nodes, drawn)}

    def _extended(self, variables: list[Any], merged: Merged) -> list[ExtendedModel]:
        extensions = [ExtendedModel(merged, v, self._point, self._noise) for v in _readings(merged)]
        for extension in extensions:
            for variable in variables:
                extension.node(variable)
        return extensions

    def _selected(self, variable: Any, extensions: list[ExtendedModel]) -> Node:
        *_, node = (extension.node(variable) for extension in extensions)
        axes = _axes(extensions[-1], variable)
        if variable.name in self._forgotten and not (any(axes) and self._has_data(variable)):
            raise ValueError(f"An updated posterior holds no rows: '{variable.name}' needs `data`.")
        for k, axis in enumerate(axes):
            if axis is not None:
                at = slice(len(axis.kept), None) if axis.kind != "labelled" else axis.placed
                node = ops.move(itemgetter((*[slice(None)] * k, at)), node)
        return node

    def _has_data(self, variable: Any) -> bool:
        """Whether there are new values for all the forgotten data that a variable reads."""
        change = self._change
        read = lineage([variable], change.traced.model.free_RVs) - change.given.keys()
        return not any(v.name in self._forgotten for v in read & {*change.traced.model.data_vars})

    def _require_labels_used(self, extension: ExtendedModel, required: list[Any]) -> None:
        """Refuse new labels that leave the predictions of the responses at the old rows."""
        change, model = self._change, self._change.traced.model
        dims = [dim for dim in change.labels if dim in change.new_lengths]
        if not dims or change.given or {*required}.isdisjoint(model.observed_RVs):
            return
        shown = [*required, *(v for v in model.deterministics if v.name in self.nodes)]
        if not any(any(_axes(extension, variable)) for variable in shown):
            raise ValueError(
                f"No prediction follows the new labels of {quoted(dims)}. Give the response "
                "`dims`, hold its covariates and indices in `pm.Data`, and pass their new values."
            )

    def _require_used(self, extension: ExtendedModel, variables: list[Any]) -> None:
        """Refuse where holding a summary at its old value would ignore the new data altogether."""
        change, model = self._change, self._change.traced.model
        observed = [v for v in variables if v in model.observed_RVs]
        feeding = lineage(observed, set(model.free_RVs)) & extension.merged.values.keys()
        read = set().union(*(extension.reads[rv] for rv in observed))
        if ignored := [v.name for v in feeding - read - change.responses if v in change.given]:
            raise ValueError(
                f"The model uses {quoted(sorted(ignored))} only through a summary over its rows, "
                "so new rows of it have no prediction."
            )


def require_finite(name: str, values: Array) -> Array:
    """Return the values of a prediction, unless some are NaN."""
    if np.isnan(values).any():
        raise ValueError(
            f"'{name}' is not defined at the new data: check that it is in the model's domain, "
            "with no negative scale."
        )
    return values


def _axes(extension: ExtendedModel, variable: Any) -> list[Axis | None]:
    """Return the `Axis` along which each axis of a traced variable runs, where there is one."""
    merged, found = extension.merged, []
    shapes = merged.change.shape(variable), extension.tracer(variable).shape
    for k, (old, new) in enumerate(zip(*shapes)):
        fitting = {key for key, a in merged.axes.items() if (a.old, a.length) == (old, new)}
        keys = merged.change.keys_along(variable, k)
        if (own := merged.change.keys[variable][k]) in merged.axes and own not in fitting:
            raise ValueError(
                f"'{variable.name}' does not follow the new positions of {merged.axes[own].name}. "
                "Hold all that has one value for each row or label in `pm.Data`."
            )
        if old != new:
            keys = keys & fitting or fitting
        axes = [merged.axes[key] for key in keys & fitting]
        if (len(keys) > 1 and axes) or (old != new and not axes):
            raise ValueError(
                f"It is not clear which elements of '{variable.name}' the new data asks for. "
                "Give it `dims`."
            )
        found.append(axes[0] if axes else None)
    return found


def _readings(merged: Merged) -> list[dict[Any, Any]]:
    """Return the data with which to check the model, and last that with which to predict."""
    responses = {v: kept for v, kept in merged.overwritten.items() if v in merged.change.responses}
    readings = [merged.values | merged.overwritten, merged.values | responses]
    return readings[: 1 + (len(responses) < len(merged.overwritten))]


def _needed(fresh: list[Fresh], nodes: list[Node]) -> list[Fresh]:
    sources, needed = sources_of(nodes), []
    for item in reversed(fresh):
        if item.input.sources & sources:
            needed.append(item)
            sources |= sources_of(item.needs)
    return needed[::-1]
