"""New values for `pm.Data`, put in the order of the labels that they go with."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_lgs.errors import quoted
from pymc_lgs.newdata.labels import (
    as_index,
    is_numbering,
    kind_of,
    labels_of,
    loaded,
    positions,
    transposed,
)
from pymc_lgs.runtime.arrays import Array

_ADVICE = "Pass a plain array to match by position."


class Alignment:
    """The arguments `data` and `coords`, as arrays that can be read by position.

    `arrays` has a copy of each new value, by variable and in its type. `labels` has `coords`, and
    the labels that rows bring with them. The dimensions in `observed` are those of the responses,
    and in `latent` those of the free variables.
    """

    def __init__(
        self, model: Any, data: Any, coords: Any, observed: Collection[Any], latent: Collection[Any]
    ) -> None:
        self._model, self._observed, self._latent = model, observed, latent
        self._coords = {} if coords is None else {k: loaded(v) for k, v in coords.items()}
        if unknown := [dim for dim in self._coords if dim not in model.dim_lengths]:
            raise ValueError(
                f"`coords` has {quoted(unknown)}, but the model's dimensions are "
                f"{quoted(model.dim_lengths) or 'unnamed'}."
            )
        self.labels = {dim: as_index(labels) for dim, labels in self._coords.items()}
        self.arrays: dict[Any, Any] = {}
        self._unplaced: list[tuple[Any, int, pd.Index]] = []
        for name, value in () if data is None else loaded(data).items():
            self._read(_data_variable(model, name), loaded(value))

    def match_rows(self, keys: Mapping[Any, list[Any]]) -> None:
        """Give data whose labels the model does not know the order of the first along each axis."""
        first: dict[Any, tuple[Any, pd.Index]] = {}
        for data, axis, own in self._unplaced:
            if (key := keys[data][axis]) is None:
                continue
            other, wanted = first.setdefault(key, (data, own))
            if own.equals(wanted) or (_is_default(wanted) and not own.isin(wanted).all()):
                continue
            if (order := order_of(own, wanted, data.name, f"'{other.name}'")) is not None:
                self.arrays[data] = self.arrays[data].take(order, axis)

    def _read(self, data: Any, value: Any) -> None:
        dims = dims_of(self._model, data)
        value = transposed(value, dims)
        self.arrays[data] = _typed(data, value)
        for axis, dim in enumerate(dims):
            if (own := labels_of(value, axis)) is None or sparse.issparse(self.arrays[data]):
                continue
            own = as_index(own)
            if (order := self._order(data, axis, dim or self._dim_with(own), own)) is not None:
                self.arrays[data] = self.arrays[data].take(order, axis)
            elif axis == 0 or dim is not None:
                self._unplaced.append((data, axis, own))

    def _dim_with(self, own: pd.Index) -> str | None:
        """Return the dimension that has just these labels, for an axis without a name."""
        if _is_row_numbers(own) or not own.is_unique:
            return None
        fitting = []
        for dim, labels in {**self._model.coords, **self.labels}.items():
            if labels is not None and len(labels) == len(own):
                known = as_index(labels)
                if kind_of(known) == kind_of(own) and own.isin(known).all():
                    fitting.append((dim, known))
        alike = all(known.equals(fitting[0][1]) for _, known in fitting)
        return fitting[0][0] if fitting and alike else None

    def _order(self, data: Any, axis: int, dim: str | None, own: pd.Index) -> Array | None:
        """Return the positions to take along one axis, or None if no dimension's labels say."""
        if dim is None:
            return None
        if dim in self.labels:
            source = self._coords.get(dim)
            if isinstance(source, pd.Series) and source.index.equals(own):
                return np.arange(len(own))  # columns of one table
            certain = source is None or isinstance(source, pd.Index)
            return order_of(own, self.labels[dim], data.name, f"'{dim}'", certain)
        if (labels := self._model.coords.get(dim)) is None:
            return None
        is_rows = dim in self._observed or (axis == 0 and dim not in self._latent)
        if is_rows and _is_default(own):
            return None
        known = as_index(labels)
        if is_rows:
            if not (own.is_unique and known.is_unique) or _are_unrelated(own, known):
                return None
            same = len(own) == len(known) and (positions(own, known, f"'{dim}'") >= 0).all()
            if axis == 0 or not same:
                self.labels[dim] = own
                return np.arange(len(own))
        order = order_of(own, known, data.name, f"'{dim}'", certain=False)
        if order is not None and len(own) > len(known):
            raise ValueError(
                f"'{data.name}' has the labels {quoted(map(str, own.delete(order)[:100]))}, which "
                f"'{dim}' has not. Drop them, or pass the labels that you mean in `coords`."
            )
        return order


def dims_of(model: Any, variable: Any) -> list[Any]:
    """Return the dimension of each axis of a named variable, or None where it has none."""
    named = model.named_vars_to_dims.get(variable.name, ())
    return [*named, *[None] * variable.ndim][: variable.ndim]


def _is_row_numbers(labels: pd.Index) -> bool:
    """Whether these may be what is left of the numbers that pandas gave the rows of a table."""
    return labels.dtype.kind == "i" and labels.name is None


def _is_default(labels: pd.Index) -> bool:
    return labels.name is None and is_numbering(labels)


def _are_unrelated(own: pd.Index, wanted: pd.Index) -> bool:
    """Whether one side only numbers what the other names."""
    if kind_of(own) == kind_of(wanted):
        return False
    spelt = kind_of(own) == "strings" and own.str.fullmatch(r"\d+").all()
    return _is_row_numbers(own) or (is_numbering(wanted) and not spelt)


def order_of(
    own: pd.Index, wanted: pd.Index, name: str, what: str, certain: bool = True
) -> Array | None:
    """Return where `own` has each wanted label, or None if it only numbers the positions.

    Unless it is `certain` that `wanted` is an index of the same table, a default index may mean
    either.
    """
    if own.equals(wanted):
        return np.arange(len(own))
    if _are_unrelated(own, wanted):
        return None
    if not own.is_unique and _is_row_numbers(own) and not wanted.isin(own).all():
        return None
    order = positions(wanted, own, f"'{name}'")
    absent = order < 0
    only_numbers = absent.all() or is_numbering(own) or is_numbering(wanted) or not certain
    if _is_row_numbers(own) and len(own) == len(wanted) and absent.any() and only_numbers:
        return None
    if absent.any():
        raise ValueError(
            f"'{name}' lacks the labels {quoted(map(str, wanted[absent][:100]))} of {what}. "
            + _ADVICE
        )
    if _is_default(own) and not certain and not is_numbering(wanted):
        raise ValueError(
            f"The index of '{name}' may be the labels of {what} in another order, or only number "
            f"its rows. Name the index to match by label. {_ADVICE}"
        )
    return order


def _data_variable(model: Any, name: str) -> Any:
    variables = {data.name: data for data in model.data_vars}
    if name not in variables:
        raise ValueError(
            f"'{name}' is no `pm.Data` of the model, which has {quoted(variables) or 'none'}. "
            "Only values that the model holds in `pm.Data` can be replaced."
        )
    return variables[name]


def _typed(data: Any, value: Any) -> Any:
    """Return a copy of a new value, in its variable's type."""
    if hasattr(data.type, "format"):
        return sparse.csr_array(value, dtype=float, copy=True)
    array = value.toarray() if sparse.issparse(value) else value
    array = np.ma.filled(array.astype(float), np.nan) if np.ma.isMA(array) else np.asarray(array)
    if array.ndim == 1 and set(data.type.shape[1:]) == {1}:
        array = array.reshape(-1, *data.type.shape[1:])
    if array.ndim != data.ndim:
        raise ValueError(f"'{data.name}' must have {data.ndim} axes, not {array.ndim}.")
    try:
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array).astype(float)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"their type is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise ValueError(f"The new values of '{data.name}' must be numbers: {error}.") from None
    with np.errstate(invalid="ignore"):
        typed = array.astype(float if np.dtype(data.dtype).kind == "f" else data.dtype)
    if typed.dtype != float and not np.array_equal(typed, array):
        raise ValueError(
            f"'{data.name}' holds {data.dtype} in the model, and its new values do not."
        )
    return typed
