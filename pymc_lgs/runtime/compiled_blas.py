"""BLAS and LAPACK calls from compiled kernels. Importing this module imports Numba."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_lgs.runtime.blas import address

LEFT, RIGHT, LOWER, PLAIN, TRANSPOSED = b"LRLNT"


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
