"""Read draws that the user brings, if they record the data and labels that the model holds."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from pymc_lgs.analysis.traced_model import TracedModel, Variable
from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node
from pymc_lgs.inference.results import Labels
from pymc_lgs.newdata.labels import as_index, positions


def require_same_fit(idata: xr.DataTree, traced: TracedModel, advice: str) -> None:
    """Raise if `idata` records other data or labels than the model holds."""
    model = traced.model
    for group in {"constant_data", "observed_data"} & idata.children.keys():
        for name, array in idata[group].data_vars.items():
            if name not in model.named_vars or array.dtype == object:
                continue
            if not _is_same(constant(traced.node(str(name))), array.to_numpy()):
                raise ValueError(
                    f"`idata` was fitted to other values of '{name}' than the model holds now. "
                    + advice
                )
    for dim, labels in idata["posterior"].indexes.items():
        if (
            model.coords.get(dim) is not None
            and (_places(labels, model.coords[dim], dim) < 0).any()
        ):
            raise ValueError(f"`idata` has other labels for '{dim}' than the model holds now.")


def _places(labels: Sequence, known: Sequence, dim: object) -> Array:
    """Return where each label stands among the known ones, which may repeat if they are equal."""
    ours, theirs = as_index(known), as_index(labels)
    # NumPy has made text of labels of mixed types.
    if ours.equals(theirs) or (ours.dtype == object and list(map(str, ours)) == list(theirs)):
        return np.arange(len(ours))
    return positions(theirs, ours.unique(), f"'{dim}' in `idata`")


def _is_same(held: Array, recorded: Array) -> bool:
    held, recorded = np.atleast_1d(held, recorded)
    if held.size > recorded.size and held.strides.count(0):  # data that a variable repeats
        held = held[tuple(slice(None if stride else 1) for stride in held.strides)].squeeze()
        held, recorded = np.atleast_1d(held, recorded.squeeze())
    return held.shape == recorded.shape and (
        np.array_equal(held, recorded)
        or np.allclose(held, recorded, rtol=1e-7, atol=0, equal_nan=True)
    )


def variable_draws(
    idata: xr.DataTree, traced: TracedModel, variables: Sequence[Variable]
) -> dict[Node, Array]:
    """Return a trace's draws of each variable's value, chain after chain."""
    posterior, labels = idata["posterior"].to_dataset(), Labels(traced)
    if absent := [v.rv.name for v in variables if v.rv.name not in posterior]:
        raise ValueError(f"`idata` has no draws of {quoted(absent)}.")
    given = {}
    for variable in variables:
        name, node = variable.rv.name, variable.value
        draws = posterior[name].transpose("chain", "draw", ...)
        layout = labels.layout(name, node.shape)
        if named := set(draws.dims[2:]) == set(layout.dims or ()):
            draws = draws.transpose(..., *(layout.dims or ()))
        if draws.shape[2:] != node.shape:
            raise ValueError(f"'{name}' has shape {draws.shape[2:]} in `idata`, not {node.shape}.")
        for dim in draws.indexes.keys() & (layout.coords or {}).keys() if named else ():
            if (wanted := traced.model.coords.get(dim)) is not None:
                order = _places(draws.indexes[dim], wanted, dim)
                if (np.diff(order) < 0).any():
                    draws = draws.isel({dim: order.argsort()})
        given[node] = draws.to_numpy().astype(node.dtype, copy=False).reshape(-1, *node.shape)
    return given
