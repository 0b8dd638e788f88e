"""Array types, and arithmetic on long arrays of indices that skips those of a known pattern."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Seed = int | Sequence[int] | Array | np.random.Generator | np.random.SeedSequence | None


_LARGEST_KEY = 2**62


_COUNTS: WeakValueDictionary[int, Array] = WeakValueDictionary()
_LONG = 2**12
EPSILON = float(np.finfo(float).eps)
LOG_ROOT_2PI = 0.5 * float(np.log(2 * np.pi))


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


def distinct(keys: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Find the distinct tuples in equally long arrays.

    Returns
    -------
    example : ndarray
        One position of each distinct tuple, in lexicographic order of the tuples.
    label : ndarray
        For each position, the number of its tuple. It may be broadcast.
    """
    length = len(keys[0])
    packed, bound = repeated(0, length), 1
    for key in keys:
        digits, base = _digits(key)
        if bound * base > _LARGEST_KEY:
            (packed, bound), (digits, base) = _ranks(packed, bound), _ranks(digits, base)
        if base > 1:
            packed, bound = packed * base + digits if bound > 1 else digits, bound * base
    if bound == 1:
        return np.zeros(min(1, length), np.intp), packed
    label, count = _ranks(packed, bound)
    example = np.empty(count, np.intp)
    example[label] = counting(length)
    return example, label


def _digits(key: Array) -> tuple[Array, int]:
    """Return integers from 0 that are ordered as `key` is, and a bound on them."""
    if not len(key) or is_repeated(key):
        return repeated(0, len(key)), 1
    if key.dtype.kind != "i":
        return _ranks(key, _LARGEST_KEY)
    least, key = int(key.min()), key.astype(np.intp, copy=False)
    return key - least if least else key, int(key.max()) - least + 1


def _ranks(key: Array, bound: int) -> tuple[Array, int]:
    if bound > 16 * len(key) + 1024:
        values, label = np.unique(key, return_inverse=True)
        return label, len(values)
    present = np.zeros(bound, bool)
    present[key] = True
    values = np.flatnonzero(present)
    rank = np.empty(bound, np.intp)
    rank[values] = np.arange(len(values))
    return rank[key], len(values)


def pairs_in_rows(pointers: Array) -> tuple[Array, Array]:
    """Pair each entry of a CSR matrix with itself and with those before it in its row."""
    first, every = np.repeat(pointers[:-1], np.diff(pointers)), np.arange(pointers[-1])
    partners = every - first + 1
    left = np.repeat(every, partners)
    return left, np.arange(len(left)) - (np.cumsum(partners) - partners - first)[left]
