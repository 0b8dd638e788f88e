"""Whether draws come from a model as it is now, and not from before `pm.set_data`."""

import numpy as np
import xarray as xr

from pymc_lgs.analysis.traced_model import TracedModel
from pymc_lgs.arrays import Array
from pymc_lgs.graph.evaluate import constant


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
        if model.coords.get(dim) is not None and not labels.isin(model.coords[dim]).all():
            raise ValueError(f"`idata` has other labels for '{dim}' than the model holds now.")


def _is_same(held: Array, recorded: Array) -> bool:
    held, recorded = np.atleast_1d(held, recorded)
    if held.size > recorded.size and held.strides.count(0):  # data that a variable repeats
        held = held[tuple(slice(None if stride else 1) for stride in held.strides)].squeeze()
        held, recorded = np.atleast_1d(held, recorded.squeeze())
    return held.shape == recorded.shape and (
        np.array_equal(held, recorded)
        or np.allclose(held, recorded, rtol=1e-7, atol=0, equal_nan=True)
    )
