"""SciPy's BLAS and LAPACK on submatrices without copies, and control of their threads."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from pymc_lgs.arrays import Array

# Below the first BLAS starts no threads. Below the second, waking them costs more than it saves.
_THREADED_FLOPS = 1e3
_WORTH_THREADS_FLOPS = 4e9


def address(routine: str) -> int:
    """Return the address of a BLAS or LAPACK routine."""
    capsule = (vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"])[routine]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def call(routine: str, *arguments: bytes | int | float | Array) -> None:
    """Call a routine with its Fortran arguments, releasing the GIL.

    An array stands for the address of its first element.
    """
    _function(routine, len(arguments))(*map(_by_reference, arguments))


@cache
def _function(routine: str, arity: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(address(routine))


def _by_reference(argument: bytes | int | float | Array) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, bytes):
        return argument
    # On a little-endian machine a 64-bit integer also serves a library that reads 32 bits.
    kind = ctypes.c_double if isinstance(argument, float) else ctypes.c_int64
    return ctypes.byref(kind(argument))  # type: ignore[arg-type]


class _ThreadLimit:
    """The thread count belongs to the process, so the last user to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._counts: list[int] = []

    @contextmanager
    def __call__(self) -> Iterator[int]:
        with self._lock:
            if not self._users:
                self._counts = [library.num_threads for library in _libraries()]
                for library in _libraries():
                    library.set_num_threads(1)
            self._users += 1
        try:
            yield max(self._counts, default=1)
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    for library, count in zip(_libraries(), self._counts):
                        library.set_num_threads(count)


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


single_threaded = _ThreadLimit()
"""A context in which BLAS uses one thread. It yields the number that BLAS had before."""


def threads_for(flops: float) -> AbstractContextManager[Any]:
    """Return a context that holds BLAS to one thread unless its calls are this large."""
    return single_threaded() if _THREADED_FLOPS < flops < _WORTH_THREADS_FLOPS else nullcontext()


def in_step[T, R](
    work: Callable[[Sequence[T]], R], items: Sequence[T], order: int, least: int
) -> list[R]:
    """Do as `in_parallel`, unless a factorisation of this `order` runs on BLAS's own threads.

    Those spin for a while after each call, and would take the cores from ours.
    """
    return in_parallel(work, items, least) if order**3 < _WORTH_THREADS_FLOPS else [work(items)]


def in_parallel[T, R](
    work: Callable[[Sequence[T]], R], items: Sequence[T], least: int = 16
) -> list[R]:
    """Share `items` among the threads that BLAS would use, at `least` that many to each.

    `work` takes one thread's share. Items are dealt in turn, which balances a growing cost. The
    calling thread takes the first share.
    """
    with single_threaded() as threads:
        count = min(threads, len(items) // least)
        if count <= 1:
            return [work(items)]
        own, *shares = (items[k::count] for k in range(count))
        with ThreadPoolExecutor(len(shares)) as pool:
            # The context carries NumPy's error state.
            futures = [pool.submit(copy_context().run, work, share) for share in shares]
            return [work(own), *(future.result() for future in futures)]
