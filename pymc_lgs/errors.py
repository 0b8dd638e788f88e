"""The errors that this library raises."""

from collections.abc import Iterable


class NotConjugateError(ValueError):
    """The model lacks the Gaussian structure that the call needs."""


class UnidentifiedError(ValueError):
    """The posterior is improper, or too close to improper for float64 to resolve."""


class TooLargeError(MemoryError):
    """The request would not fit in memory. The message gives the size and the alternative."""


def quoted(names: Iterable[str], most: int = 8) -> str:
    """Return names as they stand in a message, cut short when there are many."""
    shown = [f"'{name}'" for name in names]
    if len(shown) > most:
        shown[most:] = [f"and {len(shown) - most} more"]
    return ", ".join(shown)
