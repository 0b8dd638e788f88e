"""PyTensor graphs restated in a dozen operations that NumPy evaluates without compiling."""

from typing import Any

# Importing the rules registers them with our own `translate`; no table of PyTensor's changes.
from pymc_lgs.graph import rules_linalg, rules_nested, rules_tensor  # noqa: F401
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.trace import Tracer


def value_of(variable: Any) -> Any:
    """Return the value of a PyTensor variable that depends only on constants and shared data."""
    return constant(Tracer()(variable))
