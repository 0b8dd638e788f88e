"""The dense arithmetic of one supernode. Importing this module imports Numba.

A `panel` holds its `width` columns of `height` rows one after another, and `square` the lower
triangle among its rows below. Most supernodes are tiny. There LAPACK's overhead, and the lock on
its buffers, outweigh the arithmetic, so they use plain loops and `gemm`, which has a quick path.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.blas import address
from pymc_lgs.runtime.jit import helper

_NARROW = 32
_SHORT = 160

LEFT, RIGHT, LOWER, PLAIN, TRANSPOSED = b"LRLNT"


@helper
def _subtract_multiple(values: Array, target: int, source: int, count: int, factor: float) -> None:
    # Unsigned indices spare the loop a test for wrapping around.
    for k in range(np.uintp(count)):
        values[np.uintp(target) + k] -= factor * values[np.uintp(source) + k]


@helper
def eliminate_front(panel: Array, width: int, height: int, square: Array, failed: Array) -> bool:
    """Factorise a panel, put its update in `square`, and say whether its pivots were positive."""
    below, tail = height - width, panel[width:]
    if width > _NARROW or height > _SHORT:
        potrf(LOWER, width, panel, height, failed)
        if below and not failed[0]:
            trsm(RIGHT, LOWER, TRANSPOSED, PLAIN, below, width, 1.0, panel, height, tail, height)
            syrk(LOWER, PLAIN, below, width, 1.0, tail, height, 0.0, square, below)
        return not failed[0]
    for j in range(width):
        pivot = j * (height + 1)
        for earlier in range(j, pivot, height):
            _subtract_multiple(panel, pivot, earlier, height - j, panel[earlier])
        if not panel[pivot] > 0:
            return False
        scale = 1 / np.sqrt(panel[pivot])
        for k in range(np.uintp(pivot), np.uintp(pivot + height - j)):
            panel[k] *= scale
    if below:
        gemm(
            PLAIN, TRANSPOSED, below, below, width,
            1.0, tail, height, tail, height, 0.0, square, below,
        )  # fmt: skip
    return True


@helper
def invert_front(
    lower: Array, panel: Array, width: int, height: int, square: Array, work: Array, failed: Array
) -> None:
    """Fill a panel of the inverse from the factor's and from the inverse below it, in `square`."""
    below, tail, slopes = height - width, panel[width:], work[width:]
    if width > _NARROW or height > _SHORT:
        for k in range(np.uintp(width * height)):
            panel[k] = work[k] = lower[k]
        potri(LOWER, width, panel, height, failed)
        if below:
            trsm(RIGHT, LOWER, PLAIN, PLAIN, below, width, -1.0, lower, height, slopes, height)
            symm(LEFT, LOWER, below, width, 1.0, square, below, slopes, height, 0.0, tail, height)
    else:
        _divide_by_corner(lower, width, height, work)
        gemm(
            TRANSPOSED, PLAIN, width, width, width,
            1.0, work, height, work, height, 0.0, panel, height,
        )  # fmt: skip
        if below:
            _mirror(square, below)
            gemm(
                PLAIN, PLAIN, below, width, below,
                1.0, square, below, slopes, height, 0.0, tail, height,
            )  # fmt: skip
    if below:
        gemm(
            TRANSPOSED, PLAIN, width, width, below,
            1.0, slopes, height, tail, height, 1.0, panel, height,
        )  # fmt: skip


@helper
def _divide_by_corner(lower: Array, width: int, height: int, work: Array) -> None:
    """Write the identity over minus the rows below, times the inverse of the diagonal block."""
    for j in range(width - 1, -1, -1):
        start = j * height
        for k in range(np.uintp(start), np.uintp(start + width)):
            work[k] = 0.0
        work[start + j] = 1.0
        for k in range(np.uintp(start + width), np.uintp(start + height)):
            work[k] = -lower[k]
        for i in range(j + 1, width):
            _subtract_multiple(work, start + i, i * height + i, height - i, lower[start + i])
        scale = 1 / lower[start + j]
        for k in range(np.uintp(start + j), np.uintp(start + height)):
            work[k] *= scale


@helper
def _mirror(square: Array, order: int) -> None:
    for a in range(order):
        for b in range(a):
            square[np.uintp(a * order + b)] = square[np.uintp(b * order + a)]


def _routine(name: str) -> Any:
    """Return a function for kernels that takes the routine's Fortran arguments.

    Arrays stand for the address of their first element, and characters are given by their codes.
    """
    # A named symbol, unlike an address, is still valid when the kernel comes from the disk cache.
    symbol = f"pymc_lgs_{name}"
    binding.add_symbol(symbol, address(name))

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        pointers = []
        for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0])):
            if isinstance(kind, types.Array):
                pointer = context.make_array(kind)(context, builder, value).data
            else:
                wide = types.float64 if isinstance(kind, types.Float) else types.int64
                widened = context.cast(builder, value, kind, wide)
                pointer = cgutils.alloca_once_value(builder, widened)
            pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers)
        return context.get_dummy_value()

    def signature(typing_context: Any, *arguments: Any) -> Any:
        return types.none(types.StarArgTuple.from_types(arguments)), generate

    signature.__name__ = name
    return intrinsic(signature)


gemm, symm, syrk, trsm = map(_routine, ("dgemm", "dsymm", "dsyrk", "dtrsm"))
potrf, potri = map(_routine, ("dpotrf", "dpotri"))
