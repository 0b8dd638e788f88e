"""Index arithmetic on sparse entries that keeps repeated values as broadcast views."""

import numpy as np

from pymc_lgs.problem.parametric import CONSTANT, Entries
from pymc_lgs.runtime.arrays import (
    EPSILON,
    Array,
    counting,
    distinct,
    is_repeated,
    is_uniform,
    repeated,
)
from pymc_lgs.runtime.memory import require_memory


def shifted(values: Array, by: int) -> Array:
    """Return ``values + by``."""
    if not by:
        return values
    return repeated(values[0] + by, len(values)) if is_repeated(values) else values + by


def times(left: Array, right: Array) -> Array:
    """Return the elementwise product."""
    if is_repeated(right):
        left, right = right, left
    if not is_repeated(left):
        return left * right
    if is_repeated(right):
        return repeated(left[0] * right[0], len(right))
    return right if left[0] == 1 else left[0] * right


def negated(values: Array) -> Array:
    """Return ``-values``."""
    return repeated(-values[0], len(values)) if is_repeated(values) else -values


def every(count: int, row: Array | None = None, value: float = 1.0) -> Entries:
    """Return entries that select each of `count` elements, into a row each or the given rows."""
    elements = counting(count)
    return Entries(elements if row is None else row, elements, repeated(value, count))


def nonzero(entries: Entries) -> Entries:
    """Return the entries whose value is not zero."""
    if is_repeated(entries.value) and entries.value[0] != 0:
        return entries
    return entries.take(entries.value != 0)


def copies(entries: Entries, counts: Array | int) -> Entries:
    """Return each entry as many times as `counts` says."""
    if is_uniform(counts) and np.all(np.ravel(counts)[:1] == 1):
        return entries
    total = counts * len(entries.row) if isinstance(counts, int) else int(counts.sum())
    require_memory(
        24 * total,
        f"Writing out the model's {total:,} dependencies",
        "Its terms mix too many latents for an exact solution; `pm.sample` does not store them.",
    )
    return entries.mapped(
        lambda a: repeated(a[0], total) if is_repeated(a) else np.repeat(a, counts)
    )


def spans(starts: Array, counts: Array) -> Array:
    """Return ``starts[i], starts[i] + 1, ...``, `counts[i]` numbers for each ``i`` in turn."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + counts, counts)


def coalesced(entries: Entries) -> Entries:
    """Return the same matrix with repeats added up and zeros dropped."""
    keys = [key for key in (entries.row, entries.column, entries.coefficient) if key is not None]
    first, numbers = distinct(keys)
    if len(first) == len(numbers):
        return nonzero(entries)
    if len(first) == 1:
        totals = entries.value.sum(keepdims=True)
    else:
        totals = np.bincount(numbers, entries.value, len(first))
    # What rounding leaves of terms that cancel, as in the mean of a centred vector, could become a
    # pivot. Offsets are spared: data far from zero do differ in their last digits.
    entries, sizes = entries.take(first), np.bincount(numbers, abs(entries.value), len(first))
    totals[(abs(totals) < 16 * EPSILON * sizes) & (entries.column != CONSTANT)] = 0
    return nonzero(entries._replace(value=totals))
