"""Split a model's variables into the largest Gaussian block, the predictive ones, and the rest.

No data depend on a predictive variable, so it can be drawn after the fit. That is right only if its
density is the one that PyMC draws from, and integrates to one whatever its parents are. Otherwise
it weighs its parents, as a Potential would.
"""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.traversal import ancestors

from pymc_lgs.analysis.priors import distribution_name, is_improper, is_normalised
from pymc_lgs.analysis.support import excluded, is_finite
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Conflict, Degrees, Obstacle
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import FLOAT, sources_of, varying
from pymc_lgs.model.densities import draws_in
from pymc_lgs.model.traced import Term, TracedModel, UnreadableModelError, Variable
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import CACHED_FLOATS

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "neq"}
_SPELLED_OUT = {"sqr": "a square", "pow": "a power (pow)"}

_FEWEST_PROBES, _MOST_PROBES = 16, 1024
_REACHES = (2.0, 10.0, 1e3, 1e6)
_KERNEL_SIZE = 10
_WITH_A_DOMAIN = ("log", "log1p", "sqrt")
_COUNTS = ("Bernoulli", "Binomial", "Categorical", "Geometric", "NegativeBinomial", "Poisson")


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
    reasons = {name: why for name, v in traced.variables.items() if (why := _by_type(v))}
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
                dropped = members(fault.sources)
                found = {name: _in_obstacle(block[name], fault, term) for name in dropped}
            reasons |= found
            for name in found:
                del block[name]
    reasons = {name: reasons[name] for name in traced.variables if name in reasons}
    if not reasons:
        return Partition("exact", [*block], {}, [])
    return Partition("conditional" if block else "none", [*block], reasons, [])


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


def predictive_names(traced: TracedModel) -> list[str]:
    """Return the free variables that leave the posterior of the others as it is, parents first."""
    model, names = traced.model, list[str]()
    data = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    read = set(ancestors([*model.observed_RVs, *data, *model.potentials]))
    for name, variable in reversed(traced.variables.items()):
        if variable.rv in read:
            continue
        # The bounds of a transform can read a variable that is no parent.
        absent = {name, *names}
        others = sources_of(term.node for term in traced.terms if term.name not in absent)
        if not variable.input.sources & others and _can_be_drawn(variable, traced):
            names.append(name)
        else:
            read.update(ancestors([variable.rv]))
    return names[::-1]


def without(traced: TracedModel, names: Collection[str]) -> TracedModel:
    """Return the traced model with some variables, and their terms, set aside as predictive."""
    fit = copy(traced)
    fit.variables = {name: v for name, v in traced.variables.items() if name not in names}
    fit.terms = [term for term in traced.terms if term.name not in names]
    fit.predictive = {
        name: (variable, [term.node for term in traced.terms if term.name == name])
        for name, variable in traced.variables.items()
        if name in names
    }
    return fit


def _can_be_drawn(variable: Variable, traced: TracedModel) -> bool:
    if isinstance(variable.rv.owner.op, PartialObservedRV):  # correlated with the data beside it
        return False
    proper = not is_improper(variable, traced) and is_normalised(variable, traced)
    return proper and not _bounds_its_parents(variable, traced)


def _bounds_its_parents(variable: Variable, traced: TracedModel) -> bool:
    """Whether a parameter can leave its domain, as a Normal does that serves as a Poisson's mean.

    The model has no density there. The parents are probed near zero and far from it.
    """
    below = varying([variable.value, *(t.node for t in traced.terms if t.name == variable.rv.name)])
    checks = [c for n in below if isinstance(n.op, ops.Check) for c in n.inputs[1:]]
    partial = [n for n in below if n.operation in _WITH_A_DOMAIN]
    checks += [ops.compare(ps.invert, ops.compare(ps.isnan, n)) for n in partial]
    # A truncated density is divided by the mass between its bounds, and there may be none.
    truncated = any(
        isinstance(v.owner.op, TruncatedRV) for v in draws_in(variable.rv, traced.tracer)
    )
    subtracted = [n.inputs[1] for n in below if truncated and n.operation == "sub"]
    log_masses = [n for n in subtracted if n.sources and not n.sources & variable.input.sources]
    plain, failures = [], [ops.compare(ps.eq, is_finite(n), 0) for n in log_masses]
    for check in checks:
        if check.sources & variable.input.sources:
            continue
        orders = [n.shape[-1] for n in varying([check]) if isinstance(n.op, Cholesky)]
        if not orders:
            plain.append(check)
        elif max(orders) < _KERNEL_SIZE:  # a kernel is positive definite, and costly to probe
            failures.append(ops.compare(ps.eq, check, 0))
    # Far out, rounding fails a factorisation or ties a comparison, which shows nothing.
    outright, rng = excluded(log_masses, plain), np.random.default_rng(0)
    for reach in _REACHES:
        outputs = [outright, *failures] if reach == _REACHES[0] else [outright]
        sources = sources_of(outputs)
        parents = [v for v in traced.variables.values() if v.input.sources & sources]
        plan = Evaluator(outputs, [v.input for v in parents])
        count = np.clip(CACHED_FLOATS // (1 + plan.width), _FEWEST_PROBES, _MOST_PROBES)
        if any(batch.any() for batch in plan(*(_probes(v, reach, count, rng) for v in parents))):
            return True
    return False


def _probes(variable: Variable, reach: float, count: int, rng: np.random.Generator) -> Array:
    name, dtype = distribution_name(variable.rv), variable.input.dtype
    least, most = 0 if name in _COUNTS else -reach, 1 if name == "Bernoulli" else reach
    values = rng.uniform(least, most, (count, *variable.input.shape))
    return values if dtype == FLOAT else values.round().astype(dtype)
