"""Variables that no data depend on, which can be left out of a fit and drawn afterwards.

That is right only if a variable's density is the one that PyMC draws from, and integrates to one
whatever its parents are. Otherwise it weighs its parents, as a Potential would.
"""

from collections.abc import Collection, Sequence
from copy import copy

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.traversal import ancestors

from pymc_lgs.analysis.priors import distribution_name, is_improper, is_normalised
from pymc_lgs.analysis.support import excluded
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import FLOAT, Node, sources_of, varying
from pymc_lgs.model.traced import TracedModel, Variable
from pymc_lgs.runtime.arrays import Array

_PROBES = 16
_REACHES = (2.0, 10.0, 1e3, 1e6)
_KERNEL_SIZE = 10
_WITH_A_DOMAIN = ("log", "log1p", "sqrt")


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
    if is_improper(variable, traced) or not is_normalised(variable, traced):
        return False
    own = [term.node for term in traced.terms if term.name == variable.rv.name]
    return not _bounds_its_parents([variable.value, *own], variable, traced)


def _bounds_its_parents(nodes: Sequence[Node], variable: Variable, traced: TracedModel) -> bool:
    """Whether a parameter can leave its domain, as a Normal does that serves as a Poisson's mean.

    The model has no density there. The parents are probed near zero and far from it.
    """
    below = varying(nodes)
    checks = [c for n in below if isinstance(n.op, ops.Check) for c in n.inputs[1:]]
    partial = [n for n in below if n.operation in _WITH_A_DOMAIN]
    checks += [ops.compare(ps.invert, ops.compare(ps.isnan, n)) for n in partial]
    plain, failures = [], []
    for check in checks:
        if check.sources & variable.input.sources:
            continue
        orders = [n.shape[-1] for n in varying([check]) if isinstance(n.op, Cholesky)]
        if not orders:
            plain.append(check)
        elif max(orders) < _KERNEL_SIZE:  # a kernel is positive definite, and costly to probe
            failures.append(ops.compare(ps.eq, check, 0))
    # Far out, rounding fails a factorisation or ties a comparison, which shows nothing.
    outright, rng = excluded([], plain), np.random.default_rng(0)
    for reach in _REACHES:
        outputs = [outright, *failures] if reach == _REACHES[0] else [outright]
        sources = sources_of(outputs)
        parents = [v for v in traced.variables.values() if v.input.sources & sources]
        plan = Evaluator(outputs, [v.input for v in parents])
        if any(batch.any() for batch in plan(*(_probes(v, reach, rng) for v in parents))):
            return True
    return False


def _probes(variable: Variable, reach: float, rng: np.random.Generator) -> Array:
    shape, dtype = (_PROBES, *variable.input.shape), variable.input.dtype
    if dtype == FLOAT:
        return rng.uniform(-reach, reach, shape)
    most = 1 if distribution_name(variable.rv) == "Bernoulli" else reach
    return rng.uniform(0, most, shape).round().astype(dtype)
