"""Arithmetic on long arrays of indices, which skips those whose pattern is known unread."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pymc_lgs.arrays import Array

_COUNTS: WeakValueDictionary[int, Array] = WeakValueDictionary()
_SHARED_FROM = 2**12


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
    return not values.size or is_repeated(values) or bool((values == values.flat[0]).all())


def counting(count: int) -> Array:
    """Return ``arange(count)``. A long one is read-only, and shared by all who ask for it."""
    if count < _SHARED_FROM:
        return np.arange(count)
    numbers = _COUNTS.get(count)
    if numbers is None:
        numbers = np.arange(count)
        numbers.flags.writeable = False
        _COUNTS[count] = numbers
    return numbers


def is_counting(values: Array) -> bool:
    """Whether the array is a long one from `counting`."""
    return len(values) >= _SHARED_FROM and _COUNTS.get(len(values)) is values


def pick(values: Array, elements: Array) -> Array:
    """Return ``values.flat[elements]``."""
    if is_repeated(values):
        return repeated(values.flat[0], len(elements))
    if is_repeated(elements):
        return repeated(values.flat[elements[0]], len(elements))
    if values.size == len(elements) and is_counting(elements):
        return values.reshape(-1)
    if values.size > 4 * len(elements) and not values.flags.c_contiguous:
        return values.flat[elements]
    return values.reshape(-1).take(elements)
