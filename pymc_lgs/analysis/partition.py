"""Split a model's variables into the largest Gaussian block and the rest."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pymc_lgs.analysis.predictive import predictive_names, without
from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph.degree import Conflict, Degrees, Obstacle
from pymc_lgs.graph.node import FLOAT
from pymc_lgs.model.traced import Term, TracedModel, UnreadableModelError, Variable

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "neq"}
_SPELLED_OUT = {"sqr": "a square", "pow": "a power (pow)"}


@dataclass(frozen=True)
class Partition:
    """Variables that are jointly Gaussian given the others, and why each other one is not.

    Its attributes are those of `Analysis`.
    """

    kind: Literal["exact", "conditional", "none"]
    gaussian: list[str]
    reasons: dict[str, str]
    predictive: list[str]

    @property
    def remaining(self) -> list[str]:
        """The variables that are not Gaussian."""
        return list(self.reasons)

    def refusal(self, headline: str) -> NotConjugateError:
        """Return the error for a call that the remaining variables rule out."""
        lines = [f"- '{name}': {reason}" for name, reason in self.reasons.items()]
        return NotConjugateError("\n".join([headline, *lines]))


def examine(model: Any, whole: bool = False) -> tuple[Partition, TracedModel | None]:
    """Return what `fitted` does for a root model, with None in place of one that cannot be read.

    With `whole`, the predictive variables stay in.
    """
    try:
        traced = TracedModel(model)
    except UnreadableModelError as error:
        return Partition("none", [], {rv.name: f"{error}." for rv in model.free_RVs}, []), None
    return (partition(traced), traced) if whole else fitted(traced)


def fitted(traced: TracedModel) -> tuple[Partition, TracedModel]:
    """Return the part of a model that is to be fitted, and its partition.

    That is all but the predictive variables. An exact posterior keeps those that are Gaussian with
    it, and a model without data is analyzed whole.
    """
    names = predictive_names(traced)
    if len(names) in (0, len(traced.variables)):
        return replace(partition(traced), predictive=names), traced
    found = partition(fit := without(traced, names))
    if found.kind == "exact":
        names = _not_gaussian(fit)
        found = partition(fit := without(traced, names))
    return replace(found, predictive=names), fit


def _not_gaussian(fit: TracedModel) -> list[str]:
    """Return the predictive variables that are not jointly Gaussian with all those of the fit."""
    names, bits = [], sum(v.input.sources for v in fit.variables.values())
    for name, (variable, terms) in fit.predictive.items():
        joint = bits | variable.input.sources
        degrees, nodes = Degrees(joint), [(variable.value, 1), *((term, 2) for term in terms)]
        if _by_type(variable) or any(n.sources & ~joint or degrees.faults(n, k) for n, k in nodes):
            names.append(name)
        else:
            bits = joint
    return names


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
        ("conditional" if block else "none") if reasons else "exact", [*block], reasons, []
    )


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
