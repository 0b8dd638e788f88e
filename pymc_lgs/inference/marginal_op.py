"""The integral over the latents as a PyTensor operation."""

import secrets
from hashlib import sha256
from pathlib import Path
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

from pymc_lgs.factors import program
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.integration.method import TOLERANCE
from pymc_lgs.runtime.arrays import Array

_INTEGRATORS: WeakValueDictionary[int, Integrator] = WeakValueDictionary()
_SCALAR = numba.types.Array(numba.float64, 0, "C")


def log_normalizer(integrator: Integrator, coefficients: Any) -> Any:
    """Return the log integral as a function of a PyTensor vector of coefficients."""
    if arrays := integrator.program():
        # Equal programs stand for equal integrals, and so may share a key and compiled code.
        key = int.from_bytes(sha256(b"".join(a.tobytes() for a in arrays)).digest()[:7])
        variable = pt.constant(np.int64(key))
    else:
        # A shared key keeps the code cached, though nutpie takes longer to set it up.
        key, arrays = secrets.randbits(62), program.NO_PROGRAM
        variable = pytensor.shared(np.int64(key))
    return LogNormalizer(integrator, key)(variable, coefficients, *map(pt.constant, arrays))[0]


def _compute(key: Array, coefficients: Array) -> tuple[Array, Array]:
    """Return both outputs. Where the integral fails the density is zero, as in PyMC."""
    [value], [gradient] = _INTEGRATORS[int(key)].gradient(coefficients[None])
    if not np.isfinite(value):
        return np.array(-np.inf), np.zeros(len(coefficients))
    return np.array(value), np.ascontiguousarray(gradient)


class LogNormalizer(Op):
    """Maps a key, coefficients and a `Program` to the log integral and its gradient.

    Compiled code runs the program. Where that is absent or has lost digits, it calls back to the
    integrator that has the key.
    """

    def __init__(self, integrator: Integrator, key: int) -> None:
        self.integrator, self.key = _INTEGRATORS.setdefault(key, integrator), key

    def __reduce__(self) -> tuple:
        return LogNormalizer, (self.integrator, self.key)

    def make_node(self, key: Any, coefficients: Any, *arrays: Any) -> Apply:
        """Declare the two outputs."""
        return Apply(self, [key, coefficients, *arrays], [pt.dscalar(), coefficients.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Compute both outputs."""
        outputs[0][0], outputs[1][0] = _compute(*inputs[:2])

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        """Use the second output. Second derivatives are not available."""
        derivatives = [DisconnectedType()() for _ in inputs]
        if isinstance(cotangents[1].type, DisconnectedType):
            derivatives[1] = cotangents[0] * outputs[1]
        else:
            derivatives[1] = grad_not_implemented(self, 1, inputs[1])
        return derivatives

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the coefficients have derivatives."""
        return [[k == 1] * 2 for k in range(len(node.inputs))]


@register_funcify_and_cache_key(LogNormalizer)
def _(op: LogNormalizer, **kwargs: Any) -> tuple[Any, str]:
    run = numba.njit(program.run, error_model="numpy")

    @numba.njit
    def integrate(key: Array, coefficients: Array, *arrays: Array) -> tuple[Array, Array]:
        found, error, slopes = run(coefficients, *arrays)
        if np.isfinite(found) and error < TOLERANCE:
            return np.array(found), slopes
        with numba.objmode(value=_SCALAR, gradient="float64[::1]"):
            value, gradient = _compute(key, coefficients)
        return value, gradient

    source = Path(__file__).read_bytes() + Path(program.__file__).read_bytes()
    return integrate, sha256(source).hexdigest()
