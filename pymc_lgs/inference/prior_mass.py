"""What separates a model's normaliser from its evidence: priors that do not integrate to one.

The prior is the product of the free variables' densities, on the values that their transforms
reach and their checks allow. Potentials count as part of the likelihood, as for `pm.sample_smc`.
"""

from collections.abc import Sequence
from copy import copy
from math import lgamma

import numpy as np
from pymc.distributions.multivariate import ICARRV

from pymc_lgs.analysis.priors import is_improper, is_normalised, is_sorted_sample, parameter_checks
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.factors.choose import solve
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.node import FLOAT, Node, literal, ordered, sources_of
from pymc_lgs.model.traced import Term, TracedModel, Variable
from pymc_lgs.runtime.arrays import Array

_PROBES, _REACH = 64, 8.0


def log_prior_mass(split: SplitModel, theta: Array) -> float:
    """Return the log integral of the prior, given any point `theta` of positive density.

    The part that `unsolved_prior` returns is left out.
    """
    traced = split.traced
    if improper := [name for name, v in traced.variables.items() if is_improper(v, traced)]:
        raise improper_prior(improper)
    known = dict(zip((v.rv.name for v in split.hyperparameters), split.unpack(theta[None])))
    unsolved, mass = _unsolved(traced, _failing_checks(split)), 0.0
    for name, variable in traced.variables.items():
        if name in unsolved or is_normalised(variable, traced):
            continue
        if is_sorted_sample(variable, traced):
            length = variable.value.shape[-1]
            mass -= variable.value.size // length * lgamma(length + 1)
        else:
            mass += log_mass(traced, name, known)
    return mass


def unsolved_prior(split: SplitModel) -> SplitModel | None:
    """Return the priors whose mass has no closed form, with their ancestors', as a model."""
    checks = _failing_checks(split)
    if not (names := _unsolved(split.traced, checks)):
        return None
    part = copy(split.traced)
    part.variables = {name: v for name, v in part.variables.items() if name in names}
    part.terms = list(dict.fromkeys(t for n in part.variables for t in _own_terms(part, n)))
    if checks:
        part.terms.append(Term(names[-1], "prior", ops.checked(literal(0.0), "", -np.inf, *checks)))
    return SplitModel(part, [name for name in split.gaussian if name in names])


def improper_prior(names: Sequence[str]) -> ValueError:
    """Return the error for priors that have no finite integral."""
    return ValueError(
        f"The prior of {quoted(names)} is improper, so the model has no evidence. "
        "Give it a proper prior, or use `log_normalizer` to compare models that share it."
    )


def _failing_checks(split: SplitModel) -> list[Node]:
    """Return the priors' checks that a parent can fail, as a Normal does that serves as a scale."""
    variables = split.traced.variables
    priors = [t for t in split.terms if t.role == "prior" and t.name in variables]
    if not (checks := [c for t in priors for c in parameter_checks(t.node, variables[t.name])]):
        return []
    start = split.start
    spread = np.random.default_rng(0).uniform(-_REACH, _REACH, (_PROBES, len(start)))
    holds = split.plan(checks)(*split.unpack(start + spread * np.fmax(1, abs(start))))
    return [check for check, batch in zip(checks, holds) if not batch.all()]


def _unsolved(traced: TracedModel, checks: Sequence[Node]) -> list[str]:
    def read_by(nodes: Sequence[Node]) -> list[str]:
        sources = sources_of(nodes)
        return [name for name, v in traced.variables.items() if v.input.sources & sources]

    def parents(name: str) -> list[str]:
        return read_by([term.node for term in _own_terms(traced, name)])

    def has_closed_form(name: str, variable: Variable) -> bool:
        plain = is_normalised(variable, traced) or is_sorted_sample(variable, traced)
        return plain or _is_gaussian(traced, name)

    cut = [name for name, v in traced.variables.items() if not has_closed_form(name, v)]
    return ordered([*cut, *read_by(checks)], parents)


def _own_terms(traced: TracedModel, name: str) -> list[Term]:
    """Return a variable's terms, with the Potentials that normalise an ICAR."""
    apply = traced.variables[name].rv.owner
    scale = traced.tracer(apply.inputs[3]).sources if isinstance(apply.op, ICARRV) else 0
    return [
        term
        for term in traced.terms
        if term.name == name
        or (term.role == "potential" and term.node.sources and not term.node.sources & ~scale)
    ]


def _is_gaussian(traced: TracedModel, name: str) -> bool:
    free = traced.variables[name].input
    degrees = Degrees(free.sources)
    faults = (degrees.faults(term.node, 2) for term in _own_terms(traced, name))
    return free.dtype == FLOAT and not traced.variables[name].is_periodic and not any(faults)


def log_mass(traced: TracedModel, name: str, known: dict[str, Array]) -> float:
    """Integrate a Gaussian density over its variable, at two values of the variables above it."""
    own = SplitModel(traced, [name], _own_terms(traced, name))
    values = [known.get(v.rv.name, np.zeros(v.input.size)).ravel() for v in own.hyperparameters]
    theta = np.concatenate([[], *values])
    # Unequal steps, so that a ratio of two parameters changes too.
    steps = 1e-3 * (2 + np.cos(np.arange(len(theta)))) * ~own.discrete
    rests, coefficients = own.evaluate(own.periods.wrapped(np.stack([theta, theta + steps])))
    try:
        masses = [solve(own.problem.at(c)).log_normalizer + r for r, c in zip(rests, coefficients)]
    except UnidentifiedError:
        raise improper_prior([name]) from None
    if not abs(masses[1] - masses[0]) <= 1e-7 + 1e-12 * abs(masses[0]):
        raise ValueError(
            f"The density of '{name}' leaves out a factor that depends on its parameters, so the "
            "model has no evidence. Give it a fixed scale and multiply it by the random one."
        )
    return float(masses[0])
