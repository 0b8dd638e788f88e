"""The memory that a run of a sampler takes, checked before it starts.

The factors lie a little under measured peaks, so that a run which fits is not refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.inference.forward import traceable
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.memory import SMALLER_MATRIX, fits, require_memory

_STATISTICS = 12  # for each draw, with the weights of proposals
_COPIES_OF_THETA = 2
_COPIES_OF_DATA, _COPIES_IN_A_GRADIENT, _COPIES_OF_A_FACTOR = 1.5, 2, 10
_SHORTEST_WARM_UP = 400


def has_room_to_integrate(
    traced: TracedModel, theta: int, names: Sequence[str], count: int
) -> bool:
    """Say whether our samplers can hold `count` draws of `names` and of `theta` coordinates."""
    return fits(count * (_size(traced, names) + _STATISTICS + _COPIES_OF_THETA * theta))


def require_room_for_pymc(
    traced: TracedModel, names: Sequence[str], settings: Mapping[str, Any]
) -> None:
    """Raise `TooLargeError` unless `pm.sample` fits: nutpie ends the process where it does not."""
    nodes = ordered([term.node for term in traced.terms], lambda node: node.inputs)
    if largest := max(nodes, key=_working_floats, default=None):
        what = f"`pm.sample` on a density with an array of shape {largest.shape}"
        require_memory(_working_floats(largest), what, SMALLER_MATRIX)
    if settings.get("trace") is None:  # another backend may keep its draws on disk
        draws, chains, stored = settings["draws"], settings["chains"], _size(traced, names)
        tune = _SHORTEST_WARM_UP if settings.get("tune") is None else settings["tune"]
        # PyMC holds the warm-up too, and copies the draws at the end.
        require_memory(
            chains * (tune + 2 * draws) * (stored + _STATISTICS),
            f"Sampling {chains * draws:,} draws of {stored:,} values by `pm.sample`",
            "Ask for fewer draws, or choose `var_names`.",
        )


def _working_floats(node: Node) -> float:
    if node.op is None:
        return _COPIES_OF_DATA * getattr(node.value, "nbytes", 0) / 8
    if node.op.may_be_view:
        return 0
    is_factor = node.sources and isinstance(node.op, Cholesky)
    return node.size * (_COPIES_OF_A_FACTOR if is_factor else _COPIES_IN_A_GRADIENT)


def _size(traced: TracedModel, names: Sequence[str]) -> int:
    """Return the number of elements in those of the variables whose shape can be traced."""
    return sum(node.size for node in traceable(traced, names).values())
