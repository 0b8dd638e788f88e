"""The integral over the latents as a PyTensor operation."""

import secrets
from typing import Any
from weakref import WeakValueDictionary

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.integrator import Integrator

_INTEGRATORS: WeakValueDictionary[int, Integrator] = WeakValueDictionary()
_SCALAR = numba.types.Array(numba.float64, 0, "C")


def log_normalizer(integrator: Integrator, coefficients: Any) -> Any:
    """Return the log integral as a function of a PyTensor vector of coefficients."""
    op = LogNormalizer(integrator, secrets.randbits(62))
    return op(pytensor.shared(np.int64(op.key)), coefficients)[0]


def _compute(key: Array, coefficients: Array) -> tuple[Array, Array]:
    """Return both outputs. Where the integral fails the density is zero, as in PyMC."""
    [value], [gradient] = _INTEGRATORS[int(key)].gradient(coefficients[None])
    if not np.isfinite(value):
        return np.array(-np.inf), np.zeros(len(coefficients))
    return np.array(value), np.ascontiguousarray(gradient)


class LogNormalizer(Op):
    """Maps a key and a vector of coefficients to the log integral and its gradient.

    Compiled code finds the integrator by its key at run time. It then holds no data, so PyTensor
    can cache it.
    """

    def __init__(self, integrator: Integrator, key: int) -> None:
        self.integrator, self.key = _INTEGRATORS.setdefault(key, integrator), key

    def __reduce__(self) -> tuple:
        return LogNormalizer, (self.integrator, self.key)

    def make_node(self, key: Any, coefficients: Any) -> Apply:
        """Declare the two outputs."""
        return Apply(self, [key, coefficients], [pt.dscalar(), coefficients.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Compute both outputs."""
        outputs[0][0], outputs[1][0] = _compute(*inputs)

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        """Use the second output. Second derivatives are not available."""
        if not isinstance(cotangents[1].type, DisconnectedType):
            return [DisconnectedType()(), grad_not_implemented(self, 1, inputs[1])]
        return [DisconnectedType()(), cotangents[0] * outputs[1]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Nothing is differentiable in the key."""
        return [[False, False], [True, True]]


@register_funcify_and_cache_key(LogNormalizer)
def _(op: LogNormalizer, **kwargs: Any) -> tuple[Any, str]:
    @numba.njit
    def call_back(key: Array, coefficients: Array) -> tuple[Array, Array]:
        with numba.objmode(value=_SCALAR, gradient="float64[::1]"):
            value, gradient = _compute(key, coefficients)
        return value, gradient

    return call_back, "pymc_lgs_log_normalizer"
