"""A Gaussian posterior as the prior of another model."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pymc_lgs.errors import quoted
from pymc_lgs.factors.dense import pivoted_root
from pymc_lgs.gaussian import Gaussian
from pymc_lgs.newdata.labels import as_index, positions


def declare(
    means: Sequence[xr.DataArray], joint: Gaussian, labelled: Container[str], name: str
) -> dict[str, Any]:
    """Add ``mean + root @ z`` to the enclosing model, as one Deterministic for each mean.

    `labelled` lists the dims that the source model named, and `name` is that of ``z``.
    """
    model = pm.modelcontext(None)
    ends = np.cumsum([mean.size for mean in means])
    places = [
        _in_order_of(model, mean.copy(data=np.arange(end - mean.size, end).reshape(mean.shape)))
        for mean, end in zip(means, ends)
    ]
    # A root that does not go through the covariance keeps twice the digits.
    root = pivoted_root(joint.cov) if (lower := joint._cholesky()) is None else lower
    vector = joint.mean.to_numpy() + pt.dot(root, pm.Normal(name, shape=root.shape[1]))
    variables = {}
    for where in places:
        dims = [dim if dim in labelled else None for dim in where.dims]
        for dim in filter(None, dims):
            if dim not in model.dim_lengths:
                model.add_coord(dim, where.indexes[dim])
        variables[str(where.name)] = pm.Deterministic(
            where.name, vector[where.to_numpy()], dims=dims if any(dims) else None
        )
    return variables


def _in_order_of(model: Any, array: xr.DataArray) -> xr.DataArray:
    """Return the elements that have the model's labels, where it already has the dimension."""
    for dim in array.dims:
        if (labels := model.coords.get(dim)) is not None:
            found = positions(as_index(labels), as_index(array.indexes[dim]), f"'{dim}'")
            if unknown := [str(label) for label, at in zip(labels, found) if at < 0]:
                raise ValueError(
                    f"The posterior of '{array.name}' has no '{dim}' labelled {quoted(unknown)}. "
                    "`Posterior.update` adds new labels."
                )
            array = array.isel({dim: found})
    return array
