"""Number the distinct tuples in integer arrays."""

from collections.abc import Sequence

import numpy as np

from pymc_lgs.arrays import Array

_LARGEST_KEY = 2**62


def distinct(keys: Sequence[Array] | Array) -> tuple[Array, Array]:
    """Find the distinct tuples in equally long arrays of non-negative integers.

    Returns
    -------
    example : ndarray
        One position of each distinct tuple, in lexicographic order of the tuples.
    label : ndarray
        For each position, the number of its tuple.
    """
    combined, bound = np.zeros(len(keys[0]), np.int64), 1
    for key in keys:
        span = int(key.max(initial=0)) + 1
        if bound * span > _LARGEST_KEY:
            combined, bound = _ranks(combined, bound)
        if span > 1:
            combined, bound = combined * span + key, bound * span
    label, count = _ranks(combined, bound)
    example = np.empty(count, np.intp)
    example[label] = np.arange(len(label))
    return example, label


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
