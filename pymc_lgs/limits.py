"""Refuse requests that cannot fit in memory."""

from pymc_lgs.errors import TooLargeError


def available_bytes() -> int:
    """Return the memory that this process may still take."""
    import psutil

    return psutil.virtual_memory().available


def require_memory(floats: float, what: str, instead: str) -> None:
    """Raise `TooLargeError` unless `floats` float64 numbers fit in memory.

    Parameters
    ----------
    floats : float
        How many numbers the caller is about to allocate.
    what : str
        What they are for, as the subject of a sentence.
    instead : str
        A sentence that gives the alternative.
    """
    needed = 8 * floats
    if needed > 2**27 and needed > (available := available_bytes()):
        raise TooLargeError(
            f"{what} needs {needed / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB are available. "
            f"{instead}"
        )
