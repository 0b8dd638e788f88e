"""The integral over the latents as a PyTensor operation."""

from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch import numba_funcify

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.integrator import Integrator


class LogNormalizer(Op):
    """Maps a vector of coefficients to the log integral and its gradient."""

    def __init__(self, integrator: Integrator) -> None:
        self.integrator = integrator

    def make_node(self, coefficients: Any) -> Apply:
        """Declare the two outputs."""
        return Apply(self, [coefficients], [pt.dscalar(), coefficients.type()])

    def compute(self, coefficients: Array) -> tuple[Array, Array]:
        """Return both outputs. Where the integral fails the density is zero, as in PyMC."""
        value, gradient = self.integrator.gradient(coefficients)
        if not np.isfinite(value):
            return np.array(-np.inf), np.zeros(len(coefficients))
        return np.array(value), np.ascontiguousarray(gradient)

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Compute both outputs."""
        outputs[0][0], outputs[1][0] = self.compute(inputs[0])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        """Use the second output. Second derivatives are not available."""
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [grad_not_implemented(self, 0, inputs[0])]
        return [cotangents[0] * outputs[1]]


@numba_funcify.register(LogNormalizer)
def _(op: LogNormalizer, **kwargs: Any) -> Any:
    # The solvers are Python, so compiled code calls back. Saying so here spares users a warning.
    def compute(coefficients: Array) -> tuple[Array, Array]:
        return op.compute(coefficients)

    scalar = numba.types.Array(numba.float64, 0, "C")

    @numba.njit
    def log_normalizer(coefficients: Array) -> tuple[Array, Array]:
        with numba.objmode(value=scalar, gradient="float64[::1]"):
            value, gradient = compute(coefficients)
        return value, gradient

    return log_normalizer
