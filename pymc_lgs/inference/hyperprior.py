"""What the search for modes is told about the hyperparameters before it sees the data."""

from collections.abc import Callable

import numpy as np
from pymc.distributions.transforms import CholeskyCorrTransform, CholeskyCovPacked, LogExpM1
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform

from pymc_lgs.analysis.conditional import Conditional, side_by_side, total
from pymc_lgs.analysis.coordinates import is_packed_factor
from pymc_lgs.arrays import Array
from pymc_lgs.graph.evaluate import Plan
from pymc_lgs.graph.node import Node
from pymc_lgs.samplers.target import Prior

_ELEMENTWISE = (LogTransform, LogOddsTransform, IntervalTransform, LogExpM1)
_OF_SCALES = (LogTransform, CholeskyCorrTransform, CholeskyCovPacked)


def hyperprior(conditional: Conditional) -> Prior:
    """Return the prior of ``theta``, with any Gaussian variable above it at zero."""
    variables = conditional.hyperparameters
    names = {v.rv.name for v in variables}
    terms = [t.node for t in conditional.terms if t.name in names]
    values = [v.value if isinstance(v.transform, _ELEMENTWISE) else v.input for v in variables]
    inputs = [v.input for v in (*variables, *conditional.latents)]
    zeros = [np.broadcast_to(0.0, (1, *v.input.shape)) for v in conditional.latents]

    def function(outputs: list[Node]) -> Callable[[Array], Array]:
        plan = Plan(outputs, inputs)
        return lambda theta: side_by_side(plan(*conditional.unpack(theta), *zeros), len(theta))

    density = function([total(terms)])
    return Prior(
        lambda theta: density(theta)[:, 0],
        function(values),
        tuple(v.input.shape for v in variables),
        _only_scales(conditional),
    )


def _only_scales(conditional: Conditional) -> bool:
    """Whether ``theta`` only weighs whole Gaussian terms, and shapes no kernel or design."""
    size = len(conditional.start)
    elsewhere = any(
        term.role in ("likelihood", "potential") and not term.node.sources & conditional.latent_bits
        for term in conditional.terms
    )
    scales = all(
        isinstance(v.transform, _OF_SCALES) or is_packed_factor(v.transform, v.value.shape)
        for v in conditional.hyperparameters
    )
    coefficients = sum(node.size for node in conditional.coefficient_nodes)
    return scales and not elsewhere and coefficients <= 2 * (size + 1) ** 2
