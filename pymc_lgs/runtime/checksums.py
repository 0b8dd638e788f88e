"""Notice when an array that is held by reference has been overwritten."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import COPIED_ELEMENTS

# Short enough for BLAS to use one thread, so that a sum rounds alike every time.
_BLOCK = 4096
_WEIGHTS = (2 + np.cos(np.arange(_BLOCK) ** 2)) / (4 * _BLOCK)
_SLAB = 2**18


class Checksums:
    """Checksums of some named arrays. Taking or checking them is one pass over each."""

    def __init__(self, arrays: Iterable[tuple[str, Array]] = ()) -> None:
        views: dict[int, list[tuple[str, Array]]] = {}
        for name, array in arrays:
            views.setdefault(id(array if array.base is None else array.base), []).append(
                (name, array)
            )
        self._held = [(*own, _checksums(own[1])) for each in views.values() for own in _whole(each)]

    @property
    def is_finite(self) -> bool:
        """Whether every element was."""
        return all(np.isfinite(sums).all() for *_, sums in self._held)

    def check(self) -> None:
        """Raise if any array has changed."""
        for name, array, sums in self._held:
            if not np.array_equal(_checksums(array), sums, equal_nan=True):
                raise ValueError(
                    f"{name} has been overwritten since it was given. It is held by reference, so "
                    "the result would mix old and new values. Start again from a copy of it."
                )

    def for_factor(self, latents: int) -> "Checksums":
        """Return what must be checked where only the factor of so many latents is read.

        A factor keeps its rows only where they are fewer than the latents, so that of a few
        latents holds no large array.
        """
        kept, few = Checksums(), latents**2 <= COPIED_ELEMENTS
        kept._held = [item for item in self._held if not few or item[1].size <= COPIED_ELEMENTS]
        return kept

    def __or__(self, other: "Checksums") -> "Checksums":
        both = Checksums()
        both._held = self._held + other._held
        return both

    def __reduce__(self) -> tuple[Any, ...]:
        # What is loaded has arrays of its own.
        self.check()
        return Checksums, ()


def _whole(views: list[tuple[str, Array]]) -> list[tuple[str, Array]]:
    """Replace the columns of one array by that array, which takes one pass and not one for each."""
    base = views[0][1].base
    if (
        len(views) > 1
        and type(base) is np.ndarray
        and base.dtype == views[0][1].dtype
        and sum(view.size for _, view in views) == base.size
    ):
        return [(f"An array of shape {base.shape}", base)]
    return views


def _checksums(array: Array) -> Array:
    """Return a weighted mean of each block, which changes when elements change or trade places."""
    array = np.atleast_1d(array.T if array.flags.f_contiguous else array)
    rows, sums = max(1, _SLAB * len(array) // max(array.size, 1)), [np.zeros(0)]
    for start in range(0, len(array), rows):
        flat = array[start : start + rows].ravel()
        whole = len(flat) - len(flat) % _BLOCK
        sums.append(np.vecdot(flat[:whole].reshape(-1, _BLOCK), _WEIGHTS))
        sums.append(np.vecdot(flat[None, whole:], _WEIGHTS[: len(flat) - whole]))
    return np.concatenate(sums)
