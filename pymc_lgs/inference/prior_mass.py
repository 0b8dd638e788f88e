"""What separates a model's normaliser from its evidence: priors that do not integrate to one."""

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.multivariate import CARRV, ICARRV

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.degree import Degrees
from pymc_lgs.analysis.traced_model import TracedModel, Variable
from pymc_lgs.arrays import Array
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.graph.node import ordered
from pymc_lgs.graph.trace import RANDOM
from pymc_lgs.solvers.choose import solve

_MAY_LACK_A_CONSTANT = (CARRV, ICARRV, CustomDistRV, CustomSymbolicDistRV)


def log_prior_mass(conditional: Conditional, theta: Array) -> float:
    """Return the log integral of the prior, given any point `theta` of positive density.

    Potentials count as part of the likelihood, as they do for `pm.sample_smc`.
    """
    traced = conditional.traced
    if flat := [name for name, v in traced.variables.items() if _is_flat(v, traced)]:
        raise _improper(flat)
    known = dict(
        zip((v.rv.name for v in conditional.hyperparameters), conditional.unpack(theta[None]))
    )
    return sum(
        log_mass(traced, name, known)
        for name, variable in traced.variables.items()
        if isinstance(variable.rv.owner.op, _MAY_LACK_A_CONSTANT)
    )


def _improper(names: list[str]) -> ValueError:
    return ValueError(
        f"The prior of {quoted(names)} is improper, so the model has no evidence. "
        "Give it a proper prior, or use `log_normalizer` to compare models that share it."
    )


def _is_flat(variable: Variable, traced: TracedModel) -> bool:
    """Look into unregistered draws too: a walk may start from a flat distribution."""
    parts = ordered(
        [variable.rv],
        lambda v: [i for i in v.owner.inputs if traced.tracer(i).sources & RANDOM],
    )
    ops = [getattr(v.owner.op, "core_op", v.owner.op) for v in parts]
    return any(isinstance(op, FlatRV | HalfFlatRV) for op in ops)


def log_mass(traced: TracedModel, name: str, known: dict[str, Array]) -> float:
    """Integrate one prior over its own variable, at two values of the variables above it."""
    terms = [term for term in traced.terms if term.name == name]
    degrees = Degrees(traced.variables[name].input.sources)
    if any(degrees.faults(term.node, 2) for term in terms):
        return 0.0  # a user's own density that is not Gaussian is taken to be normalised
    own = Conditional(traced, [name], terms)
    values = [known.get(v.rv.name, np.zeros(v.input.size)).ravel() for v in own.hyperparameters]
    theta = np.concatenate([[], *values])
    rests, coefficients = own.evaluate(np.stack([theta, theta + 1e-3 * ~own.discrete]))
    try:
        masses = [solve(own.family.at(c)).log_normalizer + r for r, c in zip(rests, coefficients)]
    except UnidentifiedError:
        raise _improper([name]) from None
    if abs(masses[1] - masses[0]) > 1e-7 + 1e-12 * abs(masses[0]):
        raise ValueError(
            f"The density of '{name}' leaves out a factor that depends on its parameters, as "
            "ICAR's does with a random `sigma`, so the model has no evidence. "
            "Give it a fixed scale and multiply it by the random one."
        )
    return float(masses[0])
