"""Index arithmetic on sparse entries that keeps repeated values as broadcast views."""

from collections.abc import Callable
from math import prod

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.indices import counting, is_counting, is_repeated, repeated
from pymc_lgs.limits import require_memory
from pymc_lgs.solvers.parametric.form import Entries


def shifted(values: Array, by: int) -> Array:
    """Return ``values + by``."""
    if not by:
        return values
    return repeated(values[0] + by, len(values)) if is_repeated(values) else values + by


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


def times(left: Array, right: Array) -> Array:
    """Return the elementwise product."""
    if is_repeated(right):
        left, right = right, left
    if not is_repeated(left):
        return left * right
    if is_repeated(right):
        return repeated(left[0] * right[0], len(right))
    return right if left[0] == 1 else left[0] * right


def every(count: int, row: Array | None = None, value: float = 1.0) -> Entries:
    """Return entries that select each of `count` elements, into a row each or the given rows."""
    elements = counting(count)
    return Entries(elements if row is None else row, elements, repeated(value, count))


def _mapped(entries: Entries, function: Callable[[Array], Array]) -> Entries:
    row, column, value, ids = entries
    return Entries(
        function(row), function(column), function(value), ids if ids is None else function(ids)
    )


def select(entries: Entries, which: Array) -> Entries:
    """Return the entries at the positions `which`."""
    return _mapped(entries, lambda a: pick(a, which))


def where(entries: Entries, mask: Array) -> Entries:
    """Return the entries at which `mask` is true."""
    return entries if mask.all() else select(entries, np.flatnonzero(mask))


def nonzero(entries: Entries) -> Entries:
    """Return the entries whose value is not zero."""
    if is_repeated(entries.value) and entries.value[0] != 0:
        return entries
    return where(entries, entries.value != 0)


def copies(entries: Entries, counts: Array | int) -> Entries:
    """Return each entry as many times as `counts` says."""
    total = counts * len(entries.row) if isinstance(counts, int) else int(counts.sum())
    require_memory(
        24 * total,
        f"Writing out the model's {total:,} dependencies",
        "Its terms mix too many latents for an exact solution; `pm.sample` does not store them.",
    )
    return _mapped(
        entries, lambda a: repeated(a[0], total) if is_repeated(a) else np.repeat(a, counts)
    )


def spans(starts: Array, counts: Array) -> Array:
    """Return ``starts[i], starts[i] + 1, ...``, `counts[i]` numbers for each ``i`` in turn."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + counts, counts)


def distinct(*keys: Array) -> tuple[Array, Array]:
    """Return where each distinct combination of keys first stands, and each one's number."""
    varying = _packed([key for key in keys if not is_repeated(key)])
    if not varying:
        return np.zeros(min(1, len(keys[0])), int), repeated(0, len(keys[0]))
    order = np.lexsort(varying[::-1])
    new = np.zeros(len(order), bool)
    new[:1] = True
    for key in varying:
        in_order = key[order]
        new[1:] |= in_order[1:] != in_order[:-1]
    if new.all():
        return counting(len(order)), counting(len(order))
    numbers = np.empty(len(order), int)
    numbers[order] = np.cumsum(new) - 1
    return order[new], numbers


def _packed(keys: list[Array]) -> list[Array]:
    """Return integer keys as a single one where they fit, which sorts much faster."""
    if len(keys) < 2 or not len(keys[0]) or any(key.dtype.kind != "i" for key in keys):
        return keys
    spreads = [int(key.max()) - int(key.min()) + 1 for key in keys]
    if prod(spreads) > 2**61:
        return keys
    packed = keys[0] - keys[0].min()
    for key, spread in zip(keys[1:], spreads[1:]):
        packed = packed * spread + key
    return [packed]


def coalesced(entries: Entries) -> Entries:
    """Return the same matrix with repeats added up and zeros dropped."""
    keys = [key for key in (entries.row, entries.column, entries.coefficient) if key is not None]
    first, numbers = distinct(*keys)
    if len(first) == len(numbers):
        return nonzero(entries)
    if len(first) == 1:
        totals = entries.value.sum(keepdims=True)
    else:
        totals = np.bincount(numbers, entries.value, len(first))
    return nonzero(select(entries, first)._replace(value=totals))
