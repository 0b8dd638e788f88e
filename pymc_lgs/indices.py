"""Arithmetic on long arrays of indices, which skips those whose pattern is known unread."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pymc_lgs.arrays import Array

_COUNTS: WeakValueDictionary[int, Array] = WeakValueDictionary()
_LONG = 2**12


def repeated(value: Any, count: int) -> Array:
    """Return `count` copies of one number, in the memory of one."""
    single = np.array(value)
    return np.ndarray((count,), single.dtype, single, strides=(0,))


def is_repeated(values: Array) -> bool:
    """Whether the array is one number, or was made by broadcasting one."""
    return values.size == 1 or (values.size > 0 and not any(values.strides))


def is_uniform(values: Any) -> bool:
    """Whether a number or an array holds a single value, however it is stored."""
    values = np.asarray(values)
    if not values.size or is_repeated(values):
        return True
    return bool(values.flat[-1] == values.flat[0] and (values == values.flat[0]).all())


def is_same(one: Array, other: Array) -> bool:
    """Whether two vectors are equal."""
    if len(one) != len(other) or (one[:1] != other[:1]).any():
        return False
    return one is other or (is_repeated(one) and is_repeated(other)) or np.array_equal(one, other)


def counting(count: int) -> Array:
    """Return ``arange(count)``. A long one is read-only, and shared by all who ask for it."""
    if count < _LONG:
        return np.arange(count)
    numbers = _COUNTS.get(count)
    if numbers is None:
        numbers = np.arange(count)
        numbers.flags.writeable = False
        _COUNTS[count] = numbers
    return numbers


def run_of(indices: Array) -> slice | None:
    """Return the slice that selects the same elements, if the indices are consecutive."""
    count = len(indices)
    if not count or (first := int(indices[0])) < 0 or indices[-1] != first + count - 1:
        return None
    rising = _COUNTS.get(count) is indices or (indices[1:] > indices[:-1]).all()
    return slice(first, first + count) if rising else None


def pick(values: Array, elements: Array) -> Array:
    """Return ``values.flat[elements]``, as a view where that is possible."""
    if is_repeated(values):
        return repeated(values.flat[0], len(elements))
    if is_repeated(elements):
        return repeated(values.flat[elements[0]], len(elements))
    if values.ndim > 1 and values.size > 4 * len(elements) and not values.flags.c_contiguous:
        return values.flat[elements]
    flat = values if values.ndim == 1 else values.reshape(-1)
    if len(elements) < _LONG or (run := run_of(elements)) is None:
        return flat[elements]
    return flat if len(flat) == len(elements) else flat[run]


def tally(totals: Array, indices: Array, values: Array | int = 1) -> None:
    """Add the values to `totals` at the indices. Repeats add up."""
    if len(indices) >= _LONG and (run := run_of(indices)) is not None:
        totals[run] += values
    else:
        np.add.at(totals, indices, values)


def groups(labels: Array) -> list[Array]:
    """Return the positions of each distinct label in turn. Labels are not negative."""
    # Narrow integers are sorted by radix, in linear time.
    narrow = labels.astype(np.min_scalar_type(labels.max()))
    order = np.argsort(narrow, kind="stable")
    ranked = narrow[order]
    return np.split(order, np.flatnonzero(ranked[1:] != ranked[:-1]) + 1)
