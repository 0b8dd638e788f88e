"""Split a model's variables into the largest Gaussian block and the rest."""

from dataclasses import dataclass
from typing import Any, Literal

from pymc.distributions.distribution import PartialObservedRV

from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph.degree import Conflict, Degrees, Obstacle
from pymc_lgs.graph.internals import printed_name
from pymc_lgs.graph.node import FLOAT
from pymc_lgs.model.traced import Term, TracedModel, UnreadableModelError, Variable

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "neq"}
_SPELLED_OUT = {"sqr": "a square", "pow": "a power (pow)"}


@dataclass(frozen=True)
class Partition:
    """Variables that are jointly Gaussian given the others, and why each other one is not."""

    kind: Literal["exact", "conditional", "none"]
    gaussian: list[str]
    reasons: dict[str, str]

    @property
    def remaining(self) -> list[str]:
        """The variables that are not Gaussian."""
        return list(self.reasons)

    def refusal(self, headline: str) -> NotConjugateError:
        """Return the error for a call that the remaining variables rule out."""
        lines = [f"- '{name}': {reason}" for name, reason in self.reasons.items()]
        return NotConjugateError("\n".join([headline, *lines]))


def examine(model: Any) -> tuple[Partition, TracedModel | None]:
    """Return the partition of a root model, and the traced model where it could be read."""
    try:
        traced = TracedModel(model)
    except UnreadableModelError as error:
        return Partition("none", [], {rv.name: f"{error}." for rv in model.free_RVs}), None
    return partition(traced), traced


def partition(traced: TracedModel) -> Partition:
    """Drop variables from the block until the log density is quadratic in what is left."""
    reasons = {
        name: reason for name, v in traced.variables.items() if (reason := _by_type(v)) is not None
    }
    block = {name: v for name, v in traced.variables.items() if name not in reasons}

    def members(sources: int) -> list[str]:
        return [name for name, v in block.items() if v.input.sources & sources]

    def size(names: list[str]) -> int:
        return sum(block[name].input.size for name in names)

    while True:
        degrees = Degrees(sum(v.input.sources for v in block.values()))
        faults = [(term, fault) for term in traced.terms for fault in degrees.faults(term.node, 2)]
        # A variable's own value can hold its parents: an MvNormal's is its mean plus a spread.
        for name, variable in traced.variables.items():
            term = Term(name, "prior", variable.value)
            faults += [(term, fault) for fault in degrees.faults(term.node, int(name in block))]
        if not faults:
            break
        # Obstacles leave no choice, and removing their variables may settle a conflict.
        obstacles = [(term, fault) for term, fault in faults if isinstance(fault, Obstacle)]
        for term, fault in obstacles or faults:
            if isinstance(fault, Conflict):
                left, right = members(fault.left), members(fault.right)
                both = members(fault.left & fault.right)
                dropped, other = (both, both) if both else sorted((left, right), key=size)
                found = {name: _in_product(name, other, term) for name in dropped}
            else:
                found = {
                    name: _in_obstacle(block[name], fault, term) for name in members(fault.sources)
                }
            reasons |= found
            for name in found:
                del block[name]
    reasons = {name: reasons[name] for name in traced.variables if name in reasons}
    return Partition(
        ("conditional" if block else "none") if reasons else "exact", [*block], reasons
    )


def distribution_name(rv: Any) -> str:
    """Return the name under which users know a variable's distribution."""
    op = rv.owner.op
    if isinstance(op, PartialObservedRV):
        return distribution_name(rv.owner.inputs[0])
    return printed_name(getattr(op, "core_op", op))


def _by_type(variable: Variable) -> str | None:
    prior = distribution_name(variable.rv)
    if variable.input.dtype != FLOAT:
        return f"Its {prior} prior is discrete. Fix its value, or let `lgs.sample` draw it."
    if variable.transform is not None:
        transform = getattr(variable.transform, "name", type(variable.transform).__name__)
        return (
            f"Its {prior} prior has a constrained support ({transform} transform), so it is not "
            "Gaussian. Fix its value, or let `lgs.sample` draw it."
        )
    return None


def _in_obstacle(variable: Variable, obstacle: Obstacle, term: Term) -> str:
    operation = _SPELLED_OUT.get(obstacle.operation, obstacle.operation)
    if operation in _COMPARISONS:
        operation = f"a comparison ({operation})"
    if term.name == variable.rv.name:
        return (
            f"Its {distribution_name(variable.rv)} prior is not Gaussian: it passes through "
            f"{operation}. Give it a Normal prior, or let `lgs.sample` draw it."
        )
    return (
        f"It passes through {operation} in {_place(term)}, which is not linear. "
        "Use it only in affine expressions for the mean of a Gaussian, or let `lgs.sample` draw it."
    )


def _in_product(name: str, others: list[str], term: Term) -> str:
    partner = "itself" if name in others else quoted(others)
    return (
        f"It is multiplied by {partner} (mul) in {_place(term)}, which is not linear. "
        "Fix one side of the product, or let `lgs.sample` draw it."
    )


def _place(term: Term) -> str:
    return f"the {'Potential' if term.role == 'potential' else 'density of'} '{term.name}'"
