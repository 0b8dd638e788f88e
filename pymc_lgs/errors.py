"""The errors that this library raises."""

from collections.abc import Iterable


class NotConjugateError(ValueError):
    """The model lacks the Gaussian structure that the call needs."""


class UnidentifiedError(ValueError):
    """The posterior is improper, or too close to improper for float64 to resolve."""


class TooLargeError(MemoryError):
    """The request would not fit in memory. The message gives the size and the alternative."""


class SamplerFailed(RuntimeError):
    """The sampler's own checks show that it cannot do the job. The message is the reason."""


class Funnel(SamplerFailed):
    """The density rises without bound as a scale shrinks, and has no other peak."""

    def __init__(self) -> None:
        super().__init__("the density peaks only in the neck of a funnel")


def quoted(names: Iterable[str], most: int = 8) -> str:
    """Return names as they stand in a message, cut short when there are many."""
    shown = [f"'{name}'" for name in names]
    if len(shown) > most:
        shown[most:] = [f"and {len(shown) - most} more"]
    return ", ".join(shown)
