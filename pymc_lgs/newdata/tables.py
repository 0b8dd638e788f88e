"""Tables and labelled arrays of any library, read as pandas and xarray hold them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import pandas as pd
import xarray as xr

# Names the index that stands in where a library has none.
_UNLABELLED = "__position__"


def loaded(value: Any) -> Any:
    """Return a table of Dask, polars or Arrow as one of pandas, and anything else as it is."""
    module = type(value).__module__
    if module.startswith("dask.dataframe"):
        # Labels and values must come from one computation, since a shuffle may order rows anew.
        return value.compute()
    if not module.startswith(("polars.", "pyarrow.")):
        return value
    value = value.collect() if hasattr(value, "collect") else value
    if not hasattr(value, "columns"):
        return value
    names = value.column_names if module.startswith("pyarrow.") else value.columns
    rows = pd.RangeIndex(len(value), name=_UNLABELLED)
    return pd.DataFrame({name: value[name].to_numpy() for name in names}, rows)


def loading[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Pass each argument of a function through `loaded`."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call: Callable[..., R] = function
        return call(*map(loaded, args), **{key: loaded(value) for key, value in kwargs.items()})

    return wrapper


def labels_of(value: Any, axis: int) -> pd.Index | None:
    """Return the labels along one axis of a pandas or xarray object."""
    labelled = isinstance(value, pd.Series | pd.DataFrame | xr.DataArray)
    if not labelled or not -value.ndim <= axis < value.ndim:
        return None
    if isinstance(value, xr.DataArray):
        return value.indexes.get(value.dims[axis])
    return None if value.axes[axis].name == _UNLABELLED else value.axes[axis]


def transposed(value: Any, dims: Any) -> Any:
    """Move each axis of a DataArray that is named in `dims` to where its name stands there."""
    if not isinstance(value, xr.DataArray) or value.ndim != len(dims):
        return value
    shared = set(dims) & set(value.dims)
    others = iter(dim for dim in value.dims if dim not in shared)
    if sum(dim in shared for dim in dims) > len(shared):  # a name that stands twice says nothing
        return value
    return value.transpose(*(dim if dim in shared else next(others) for dim in dims))
