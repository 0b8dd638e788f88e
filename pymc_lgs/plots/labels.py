"""Names for the elements of a variable, as ArviZ writes them."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr


def labelled(values: Any, name: str | None = None) -> xr.DataArray:
    """Return an array as a DataArray, keeping whatever labels it has."""
    array = values if isinstance(values, xr.DataArray) else xr.DataArray(np.asarray(values))
    return array.rename(name or array.name or "z")


def element_labels(variable: xr.DataArray) -> list[str]:
    """Return one label for each element in C order, such as ``beta[age]``."""
    if not variable.ndim:
        return [str(variable.name)]
    axes = (map(str, variable.get_index(dim)) for dim in variable.dims)
    return [f"{variable.name}[{', '.join(position)}]" for position in product(*axes)]
