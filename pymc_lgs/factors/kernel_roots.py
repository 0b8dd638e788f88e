"""Pass a kernel matrix from where it is factorised to the solver that meets its root.

A problem holds only the root, and multiplying that out again costs as much as a factorisation.
"""

import weakref

from pymc_lgs.runtime.arrays import Array

_KERNELS: dict[int, Array] = {}


def remember(root: Array, kernel: Array) -> None:
    """Keep the lower triangle of ``root @ root.T`` until it is taken, or the root is freed.

    Neither may change afterwards.
    """
    key = id(owner := _owner(root))
    _KERNELS[key] = kernel
    weakref.finalize(owner, _KERNELS.pop, key, None)


def take(root: Array) -> Array | None:
    """Return the kernel of a root, once. A part or a transpose of a root has none."""
    kernel = _KERNELS.pop(id(_owner(root)), None)
    if kernel is not None and root.shape == kernel.shape and root.flags.c_contiguous:
        return kernel
    return None


def _owner(array: Array) -> object:
    return array if array.base is None else array.base
