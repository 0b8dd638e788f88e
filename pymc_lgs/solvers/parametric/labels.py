"""Number the distinct tuples in arrays."""

from collections.abc import Sequence

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.indices import counting, is_repeated, repeated

_LARGEST_KEY = 2**62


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
