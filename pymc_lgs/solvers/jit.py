"""Loops that are compiled by Numba when they are large, and run as plain Python otherwise."""

import threading
from collections.abc import Callable
from typing import Any

# Python takes this many steps in less time than Numba needs to load one function from its cache.
_INTERPRETED_STEPS = 1_000_000
# After this many in small calls, compiling from scratch would have been as quick.
_INTERPRETED_TOTAL = 30_000_000

_lock = threading.Lock()
_unregistered: list[tuple[Callable[..., Any], bool]] = []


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


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba
    from numba.extending import register_jitable

    with _lock:
        while _unregistered:
            callee, allocates = _unregistered.pop()
            register_jitable(error_model="numpy", _nrt=allocates)(callee)
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:
        # Neither the install directory nor the user's cache directory is writable.
        return numba.njit(function, nogil=True, error_model="numpy")
