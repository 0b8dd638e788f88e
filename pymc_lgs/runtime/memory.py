"""Refuse requests that cannot fit in memory."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pymc_lgs.errors import TooLargeError

COPIED_ELEMENTS = 2**20
"""Users' arrays up to this size are copied. Larger ones are held by reference."""

SMALLER_MATRIX = "Use fewer rows, or a form without the dense matrix, such as `pm.gp.HSGP`."
"""The alternative to a model whose own arrays do not fit."""

# Asking what is free takes as long as filling a megabyte or two.
_UNCHECKED_BYTES = 2**25

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

# By controller (none in version 2): the limit, the usage, and the cache that can be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes() -> int:
    """Return the memory that this process may still take.

    It is the least that the machine, the process's own limits and any control group allow.
    """
    import psutil

    room = [psutil.virtual_memory().available, *_cgroup_room()]
    if sys.platform != "win32":
        import resource

        used = psutil.Process().memory_info()._asdict()
        for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY and field in used:
                room.append(limit - used[field])
    return max(min(room), 0)


def _cgroup_room() -> Iterator[int]:
    """Yield what is left under the cap of each control group that holds this process."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controller, path in memberships:
        if controller not in _CGROUP_FILES:
            continue
        *files, cache = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controller / group
            # A group that is hidden has no files, and one without a cap holds the word "max".
            with suppress(OSError, ValueError):
                limit, usage = (int((folder / name).read_text()) for name in files)
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - usage + int(counts.get(cache, 0))


def fits(floats: float) -> bool:
    """Say whether so many float64 numbers fit in memory."""
    needed = 8 * float(floats)
    return needed <= _UNCHECKED_BYTES or needed <= available_bytes()


def require_memory(floats: float, what: str, instead: str, available: int | None = None) -> None:
    """Raise `TooLargeError` unless `floats` float64 numbers fit in memory.

    Parameters
    ----------
    floats : float
        How many numbers the caller is about to allocate.
    what : str
        What they are for, as the subject of a sentence.
    instead : str
        A sentence that gives the alternative.
    available : int, optional
        The result of `available_bytes`, if the caller has already acted on it.
    """
    if available is None:
        if fits(floats):
            return
        available = available_bytes()
    needed = 8 * float(floats)
    if needed > available:
        digits = 1 if needed - available > 1e8 else 3
        sizes = [f"{size / 1e9:,.{digits}f} GB" for size in (needed, available)]
        raise TooLargeError(f"{what} needs {sizes[0]}, and {sizes[1]} are available. {instead}")
