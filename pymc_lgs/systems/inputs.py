"""Turn input as people bring it into float64 arrays, matched by label where there are labels."""

import sys
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Layout
from pymc_lgs.newdata.labels import as_index, labels_of, positions
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import slices
from pymc_lgs.runtime.memory import COPIED_ELEMENTS


def is_symbolic(value: Any) -> bool:
    """Tell whether this is a PyMC or PyTensor variable, without importing either."""
    graphs = sys.modules.get("pytensor.graph.basic")
    return graphs is not None and isinstance(value, graphs.Variable)


def floats(value: Any, name: str) -> Array:
    """Return a dense float64 array in which NaN stands for every kind of missing value.

    A large one may share its memory with `value`.
    """
    if isinstance(value, pd.Series | pd.DataFrame):
        return _pandas_floats(value, name)
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value[:1])):
        value = np.ma.stack(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, floats(value.data, name))
    if is_symbolic(value):
        raise ValueError(f"`{name}` is a PyMC variable. Give a number here, and it to `to_pymc`.")
    try:
        array = value.toarray() if sparse.issparse(value) else np.asarray(value)
        if array.dtype.kind == "O":
            array = np.where(pd.isna(array), np.nan, array)
        elif array.dtype.kind not in "biuf":
            raise TypeError(f"its type is {array.dtype}")
        return array.astype(float, copy=array.size <= COPIED_ELEMENTS)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of real numbers: {error}") from None


def _pandas_floats(value: pd.Series | pd.DataFrame, name: str) -> Array:
    types = list(value.dtypes.items()) if value.ndim == 2 else [(value.name, value.dtype)]
    for k, (column, dtype) in enumerate(types):
        if dtype.kind not in "biuf" and (
            not pd.api.types.is_object_dtype(dtype)
            or pd.api.types.infer_dtype(pd.DataFrame(value).iloc[:, k]) == "string"
        ):
            where = f"Column '{column}' of `{name}`" if value.ndim == 2 else f"`{name}`"
            raise ValueError(f"{where} has type {dtype}. Encode it as real numbers.")
    if any(pd.api.types.is_object_dtype(dtype) for _, dtype in types) or not value.size:
        return floats(value.to_numpy(object), name)
    return floats(value.to_numpy(na_value=np.nan, dtype=float), name)


def require_finite(values: Array, name: str) -> Array:
    """Return `values`, or raise if any is NaN or infinite."""
    slabs = slices(len(values), values[0].size) if values.size > COPIED_ELEMENTS else [...]
    if not all(np.isfinite(values[slab]).all() for slab in slabs):
        raise ValueError(f"`{name}` holds a missing or infinite value. Only `y` may have gaps.")
    return values


def finite(value: Any, name: str) -> Array:
    """Return a new float64 array with no missing or infinite element."""
    values = require_finite(floats(value, name), name)
    return values.copy() if values.size > COPIED_ELEMENTS else values


def responses(y: Any) -> Array:
    """Return observations as float64, with NaN where one is missing."""
    values = floats(y, "y")
    if np.isinf(values).any():
        raise ValueError("`y` holds an infinite value. Use NaN for a missing one.")
    return values


def _is_chosen(name: Any) -> bool:
    """Tell a dimension's name from one that xarray made up, which means nothing."""
    return isinstance(name, str) and not name.startswith("dim_")


class Dimension(NamedTuple):
    """One dimension of a system, against which arguments are checked and aligned.

    `dim` is its name in results and in PyMC models.
    """

    size: int
    dim: str
    labels: pd.Index | None = None

    @classmethod
    def of(cls, size: int, dim: str, *sources: tuple[Any, int]) -> "Dimension":
        """Take labels and a name from the first fitting ``(argument, position)`` with labels."""
        for value, position in sources:
            labels = labels_of(value, position)
            if labels is not None and len(labels) == size:
                return cls(size, labels.name if _is_chosen(labels.name) else dim, labels)
        value, position = sources[0] if sources else (None, 0)
        if isinstance(value, xr.DataArray) and -value.ndim <= position < value.ndim:
            name = value.dims[position]
            dim = str(name) if _is_chosen(name) else dim
        return cls(size, dim)

    def labelled_by(self, y: Any) -> "Dimension":
        """Return the axis with the labels of one vector of readings, if it has none itself."""
        unlabelled = self.labels is None and getattr(y, "ndim", None) == 1
        return Dimension.of(self.size, self.dim, (y, 0)) if unlabelled else self

    def align(self, values: Any, source: Any, position: int, name: str) -> Any:
        """Put one axis of `values`, which were read from `source`, in the order of the labels."""
        theirs = labels_of(source, position)
        if self.labels is None or theirs is None or theirs.equals(self.labels):
            return values
        advice = "Pass a plain array to match by position."
        if not (theirs.is_unique and self.labels.is_unique):
            raise ValueError(
                f"`{name}` cannot be matched to the '{self.dim}' labels, because they differ in "
                f"order and some repeat. {advice}"
            )
        order = positions(as_index(self.labels), as_index(theirs), f"`{name}`")
        if (order < 0).any():
            absent = quoted(self.labels[order < 0][:100].map(str))
            raise ValueError(f"`{name}` lacks the '{self.dim}' labels {absent}. {advice}")
        return values[(slice(None),) * (position % values.ndim) + (order,)]

    def arrange(self, values: Array, source: Any, name: str) -> Array:
        """Return one number as it is, or a vector or column in the order of the labels."""
        if values.ndim == 0:
            return values
        if values.shape not in ((self.size,), (self.size, 1)):
            raise ValueError(
                f"`{name}` has shape {values.shape}. It must be one number, or {self.size}: one "
                f"for each '{self.dim}'."
            )
        return self.align(values.reshape(-1), source, 0, name)

    def vector(self, value: Any, name: str) -> Array:
        """Read one finite number, or one for each element."""
        return self.arrange(finite(value, name), value, name)

    def readings(self, y: Any) -> Array:
        """Read one vector of observations or many, as the rows of a matrix."""
        if isinstance(y, xr.DataArray) and y.ndim == 2 and self.dim in y.dims:
            y = y.transpose(..., self.dim)
        values = responses(y)
        if self.size == 1 and values.ndim <= 1:
            return values.reshape(-1, 1)
        if values.ndim == 2 and values.shape[1] == self.size:
            return self.align(values, y, 1, "y") if self.size > 1 else values
        if values.shape in ((self.size,), (self.size, 1)):
            return self.arrange(values, y, "y")[None]
        if values.shape == (0,):
            return values.reshape(0, self.size)
        raise ValueError(
            f"`y` has shape {values.shape}. It must be ({self.size},), one for each "
            f"'{self.dim}', or (readings, {self.size})."
        )

    @property
    def coords(self) -> Any:
        """The labels as xarray and PyMC take them."""
        if self.labels is None:
            return range(self.size)
        if isinstance(self.labels, pd.MultiIndex):
            return pd.Index([", ".join(map(str, label)) for label in self.labels])
        return self.labels.rename(None)

    def names(self, which: Array) -> list[str]:
        """Return what some elements are called in a message."""
        if self.labels is None:
            return [f"{self.dim} {position}" for position in which]
        return [str(label) for label in self.labels[which]]


def layout_of(*axes: Dimension) -> Layout:
    """Return the layout of a result, which is labelled if any of its axes is."""
    shape = tuple(axis.size for axis in axes)
    coords = {axis.dim: axis.coords for axis in axes if axis.labels is not None}
    return Layout(shape, tuple(axis.dim for axis in axes), coords) if coords else Layout(shape)
