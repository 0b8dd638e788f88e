"""Loops that are compiled by Numba when they are large, and run as plain Python otherwise."""

import inspect
import threading
import zlib
from collections.abc import Callable
from typing import Any

# Python takes this many steps in less time than Numba needs to load one function from its cache.
_INTERPRETED_STEPS = 1_000_000
# After this many in small calls, compiling from scratch would have been as quick.
_INTERPRETED_TOTAL = 30_000_000

_lock = threading.Lock()
_unregistered: list[tuple[Callable[..., Any], bool]] = []
_helpers: set[Callable[..., Any]] = set()


def helper[F: Callable[..., Any]](function: F) -> F:
    """Let kernels call a plain function that makes no arrays, and so counts no references."""
    _unregistered.append((function, False))
    return function


def allocating_helper[F: Callable[..., Any]](function: F) -> F:
    """Let kernels call a plain function that makes arrays."""
    _unregistered.append((function, True))
    return function


class Kernel:
    """A function in Numba's subset of Python. Numba is imported when it is first compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., Any] | None = None
        self._interpreted = 0.0
        self.__doc__ = function.__doc__

    def __call__(self, *arguments: Any, steps: float = float("inf")) -> Any:
        """Run the function. `steps` is roughly how many scalar operations that takes."""
        if self._compiled is None:
            self._interpreted += steps
            if steps < _INTERPRETED_STEPS and self._interpreted < _INTERPRETED_TOTAL:
                return self._function(*arguments)
            self._compiled = _compile(self._function)
        return self._compiled(*arguments)


def _helper_checksum(function: Callable[..., Any]) -> int:
    """Return a checksum of the modules whose helpers a kernel's module holds."""
    held = filter(inspect.isfunction, list(function.__globals__.values()))
    modules = {inspect.getmodule(callee) for callee in held if callee in _helpers}
    sources = sorted(inspect.getsource(module) for module in modules if module is not None)
    return zlib.crc32("".join(sources).encode())


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba
    from numba.extending import register_jitable

    with _lock:
        while _unregistered:
            callee, allocates = _unregistered.pop()
            register_jitable(error_model="numpy", _nrt=allocates)(callee)
            _helpers.add(callee)
    try:
        # Numba notices changes only to a kernel's own file, and names its cache after the kernel.
        function.__qualname__ = f"{function.__name__}_{_helper_checksum(function):x}"
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except (RuntimeError, OSError):
        # No cache directory is writable, or there is no source.
        return numba.njit(function, nogil=True, error_model="numpy")
