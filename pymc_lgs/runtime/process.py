"""Keep public calls independent of the process's settings, and those unchanged by the calls."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, wraps
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numpy as np

from pymc_lgs.errors import TooLargeError

# The flags that PyTensor changes while it builds or compiles a graph, and how to tell that it has.
_TEMPORARY: dict[str, Callable[[Any], bool]] = {
    "cxx": lambda value: value == "",
    "mode": lambda value: not isinstance(value, str),
    "optdb__max_use_ratio": lambda value: value == 10,
    "traceback__limit": lambda value: value == 0,
    "warn_float64": lambda value: value == "ignore",
}
_read_flags = attrgetter(*_TEMPORARY)

# What `warnings.catch_warnings` replaces.
_WARNING_STATE = ("filters", "showwarning", "_showwarnmsg_impl")
_read_warning_state = attrgetter(*_WARNING_STATE)


class _Calls:
    """The calls in progress. If they overlapped, the last to return undoes what they left behind.

    While PyTensor and Numba compile, they use `change_flags` and `catch_warnings`. Each puts back
    what it found, which in overlapping threads is another's temporary value. They do so inside
    `pm.sample` too, so a lock would make every thread wait for the longest run of NUTS.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0

    def __enter__(self) -> None:
        with self._lock:
            self._overlapped = self._count > 0
            self._count += 1
            if not self._overlapped:
                # The builders do not import PyTensor.
                self._config = getattr(sys.modules.get("pytensor"), "config", None)
                self._flags = () if self._config is None else _read_flags(self._config)
                self._warning_state = _read_warning_state(warnings)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._count -= 1
            if self._overlapped and not self._count:
                self._restore()

    def _restore(self) -> None:
        """Undo temporary values only: what was saved may itself have been another thread's."""
        for (name, is_temporary), saved in zip(_TEMPORARY.items(), self._flags):
            if is_temporary(getattr(self._config, name)):
                setattr(self._config, name, saved)
        if all(saved in warnings.filters for saved in self._warning_state[0]):
            vars(warnings).update(zip(_WARNING_STATE, self._warning_state))


_calls = _Calls()
_inside = ContextVar("inside", default=False)


def public[T: Callable[..., Any]](target: T) -> T:
    """Mark a function that users call, or a class whose methods and properties they do.

    It runs with NumPy's floating-point errors ignored, whatever the user has set, and so do its
    worker threads: densities overflow and underflow by design, and results are checked for it.
    An allocation that fails raises `TooLargeError`, as one that is foreseen does.
    """
    if isinstance(target, type):
        _mark_members(target)
        return target

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _inside.get():
            return target(*args, **kwargs)
        token = _inside.set(True)
        try:
            with _calls, np.errstate(all="ignore"):
                return target(*args, **kwargs)
        except TooLargeError:
            raise
        except MemoryError as error:  # many small arrays, each too small to be checked
            raise TooLargeError(f"The memory ran out. {error}") from error
        finally:
            _inside.reset(token)

    return cast(T, call)


def _mark_members(cls: type) -> None:
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and not name.endswith("_"):
            continue
        if isinstance(member, FunctionType):
            setattr(cls, name, public(member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(cls, name, type(member)(public(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(public(member.fget)))
        elif isinstance(member, cached_property):
            member.func = public(member.func)


def warn(message: str) -> None:
    """Warn at the line that called the library."""
    warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",))
