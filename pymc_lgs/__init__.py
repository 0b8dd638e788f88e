"""Exact posteriors for the linear Gaussian part of any PyMC model."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `import pymc_lgs` costs nothing.
_HOMES = {
    "Gaussian": "gaussian",
    "NotConjugateError": "errors",
    "TooLargeError": "errors",
    "UnidentifiedError": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
