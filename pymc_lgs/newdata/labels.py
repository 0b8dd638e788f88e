"""Labels and labelled tables of any library, and when two labels are the same."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_lgs.runtime.arrays import Array

_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)
_DOUBLE_ROUNDING = 1e-13

# Names the index that stands in where a library has none.
_UNLABELLED = "__position__"


def as_index(labels: Any) -> pd.Index:
    """Return labels as a flat index, with dates as a `DatetimeIndex` whatever they came as."""
    labels = loaded([labels] if pd.api.types.is_scalar(labels) else labels)
    labels = labels.to_index() if isinstance(labels, xr.DataArray) else labels
    if isinstance(labels, pd.MultiIndex):
        return labels.to_flat_index()
    if isinstance(labels, range | pd.Index | pd.Series | np.ndarray):
        index = pd.Index(labels)
    else:
        index = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) or index.dtype in (np.int64, float):
        return index
    index = pd.Index(index.tolist(), name=index.name, tupleize_cols=False)
    if index.dtype == object and index.inferred_type in ("date", "datetime", "datetime64"):
        return pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    return index.str.decode("utf-8") if index.inferred_type == "bytes" else index


def kind_of(labels: pd.Index) -> str:
    """Return what sort of thing the labels are, in words."""
    if isinstance(labels, pd.DatetimeIndex | pd.PeriodIndex):
        return "dates"
    if isinstance(labels, pd.TimedeltaIndex):
        return "durations"
    if labels.dtype.kind in "biuf":
        return "numbers"
    if labels.inferred_type == "string":
        return "strings"
    return "tuples" if all(isinstance(label, tuple) for label in labels) else "objects"


def is_numbering(labels: pd.Index) -> bool:
    """Whether these are the 0, 1, 2, ... that stand in where there are no labels."""
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def positions(labels: pd.Index, known: pd.Index, what: str) -> Array:
    """Return where each label stands among the `known` ones, with -1 for a new one."""
    if not known.is_unique:
        raise ValueError(f"The labels of {what} repeat, so they cannot be matched.")
    return known.get_indexer(conformed(labels, known, what))


def conformed(labels: pd.Index, known: pd.Index, what: str) -> pd.Index:
    """Return labels in the type of the `known` ones, or raise where that would take a guess."""
    if not len(labels) or not len(known):
        return labels
    kinds = kind_of(labels), kind_of(known)
    if kinds == ("numbers", "numbers"):
        return _as_numbers(labels, known)
    if kinds == ("tuples", "tuples") and len({*map(len, labels), *map(len, known)}) == 1:
        levels = zip(*(map(as_index, zip(*side)) for side in (labels, known)))
        return as_index(zip(*(conformed(new, old, what) for new, old in levels)))
    if kinds[1] == "dates" and (dates := _as_dates(labels, known)) is not None:
        return dates
    if kinds[0] == kinds[1] == "strings" or kinds[0] == kinds[1] == "durations":
        return labels
    timed = not {"dates", "durations"}.isdisjoint(kinds)
    if timed or _text(labels[~labels.isin(known)]).isin(_text(known)).any():
        raise ValueError(
            f"The labels of {what} are of another type than the known ones: {labels[0]!r} against "
            f"{known[0]!r}. Convert them, so that it is certain which are the same."
        )
    return labels


def _text(labels: pd.Index) -> pd.Index:
    """Return labels as text in which 1, 1.0 and '01' are alike."""
    text = pd.Index([str(label) for label in labels], dtype=object)
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    return text.where(numbers.isna(), numbers.astype(str))


def _as_numbers(labels: pd.Index, known: pd.Index) -> pd.Index:
    """Replace a number that differs from a known one only by rounding."""
    if "f" not in (labels.dtype.kind, known.dtype.kind):
        return labels.astype(known.dtype) if labels.isin(known).all() else labels
    new, old = labels.to_numpy(float), np.unique(known.to_numpy(float))
    nearest = old[np.searchsorted((old[1:] + old[:-1]) / 2, new)]
    slack = _DOUBLE_ROUNDING * np.nanmax(abs(old))
    # A model's coords have lost their dtype, so float32 shows only in the digits.
    if _is_single(new) or _is_single(old):
        slack = np.maximum(slack, _SINGLE_ROUNDING * abs(new))
    slack = np.minimum(slack, np.nanmin(np.diff(old), initial=np.inf) / 10)
    new = np.where(abs(new - nearest) <= slack, nearest, new)
    return pd.Index(new.astype(int) if known.dtype.kind != "f" and _is_whole(new) else new)


def _is_whole(numbers: Array) -> bool:
    return bool(np.isfinite(numbers).all() and (numbers == numbers.round()).all())


def _is_single(numbers: Array) -> bool:
    with np.errstate(all="ignore"):
        return not _is_whole(numbers) and np.array_equal(numbers.astype(np.float32), numbers)


def _as_dates(labels: pd.Index, known: pd.Index) -> pd.Index | None:
    """Return dates in the form of the known ones, if there is only one way to."""
    if kind_of(labels) == "strings":
        try:
            if isinstance(known, pd.PeriodIndex):
                return pd.PeriodIndex(labels, freq=known.freq)
            labels = pd.to_datetime(labels, format="ISO8601")
        except ValueError:
            return None
    if kind_of(labels) != "dates":
        return None
    if isinstance(labels, pd.PeriodIndex):
        if isinstance(known, pd.PeriodIndex):
            return labels if labels.freq == known.freq else None
        clock = known.tz_localize(None)
        edges = (
            e for e in ("start", "end") if _edge(clock.to_period(labels.freq), e).equals(clock)
        )
        return next((_edge(labels, edge).tz_localize(known.tz) for edge in edges), None)
    if isinstance(known, pd.PeriodIndex):
        periods = labels.to_period(known.freq) if labels.tz is None else None
        on_edge = periods is not None and any(
            (_edge(periods, edge) == labels).all() for edge in ("start", "end")
        )
        return periods if on_edge else None
    if (labels.tz is None) != (known.tz is None):
        return None
    return labels if known.tz is None else labels.tz_convert(known.tz)


def _edge(periods: pd.PeriodIndex, edge: str) -> pd.DatetimeIndex:
    """Return the first instant or the last day of each period."""
    return periods.start_time if edge == "start" else periods.end_time.normalize()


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
