"""SciPy's BLAS and LAPACK on submatrices without copies, and control of their threads."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack
from threadpoolctl import OpenBLASController, ThreadpoolController

from pymc_lgs.runtime.arrays import Array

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


class _Limit:
    """The thread count of one library, which the last of overlapping users restores."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._requests: list[int] = []
        self._own = self._applied = 0

    def request(self, most: int) -> int:
        """Hold the library to `most` threads, and return how many it has of its own."""
        self._requests.append(most)
        if self._requests.count(most) == 1:
            self._apply()
        return self._own

    def withdraw(self, most: int) -> None:
        """Undo a `request`."""
        self._requests.remove(most)
        if most not in self._requests:
            self._apply()

    def _apply(self) -> None:
        # A count that we did not set is the user's, who may have changed it meanwhile.
        if (current := self._library.num_threads) != self._applied:
            self._own = current
        self._applied = min([self._own, *self._requests])
        if self._applied != current:
            # threadpoolctl obeys only the first thread that sets a count, until it is told to
            # forget that thread. Ours may be restored by another, and must not block the user's.
            OpenBLASController.clear_controlling_thread(force=True)
            self._library.set_num_threads(self._applied)
            OpenBLASController.clear_controlling_thread(force=True)


class _Limits(threading.local):
    """A thread's view of the libraries. Some count threads for each caller, others for all."""

    def __init__(self) -> None:
        self.each = [shared or _Limit(library) for library, shared in _libraries()]


@cache
def _libraries() -> list[tuple[Any, _Limit | None]]:
    """Return each BLAS library, with its limit where that is one for the whole process."""

    def by_caller(library: Any) -> bool:
        kind = library.internal_api
        return kind == "mkl" or (kind == "openblas" and library.threading_layer == "openmp")

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [(library, None if by_caller(library) else _Limit(library)) for library in libraries]


_lock = threading.Lock()
_limits = _Limits()
_most_threads = ContextVar("most_threads", default=sys.maxsize)


@contextmanager
def _held_to(most: int) -> Iterator[int]:
    with _lock:
        own = max([limit.request(most) for limit in _limits.each], default=1)
    try:
        yield min(own, _most_threads.get())
    finally:
        with _lock:
            for limit in _limits.each:
                limit.withdraw(most)


def single_threaded() -> AbstractContextManager[int]:
    """Return a context in which BLAS uses one thread. It yields the number that BLAS had before."""
    return _held_to(1)


@contextmanager
def at_most(threads: int | None) -> Iterator[None]:
    """Hold BLAS, and the work that `in_parallel` shares, to so many threads."""
    most = threads or sys.maxsize
    token = _most_threads.set(most)
    try:
        with _held_to(most):
            yield
    finally:
        _most_threads.reset(token)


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

        def work_elsewhere(share: Sequence[T]) -> R:
            with single_threaded():
                return work(share)

        own, *shares = (items[k::count] for k in range(count))
        with ThreadPoolExecutor(len(shares)) as pool:
            # The context carries NumPy's error state.
            futures = [pool.submit(copy_context().run, work_elsewhere, share) for share in shares]
            return [work(own), *(future.result() for future in futures)]
