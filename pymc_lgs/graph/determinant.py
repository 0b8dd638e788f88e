"""Determinants, kept as a sign and a logarithm because a large one overflows."""

from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from pymc_lgs.graph.elementwise import cast
from pymc_lgs.graph.linalg import as_multiple
from pymc_lgs.graph.node import FLOAT, Node, Op
from pymc_lgs.graph.ops import combine
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array


class _DeterminantPart(Op):
    name = "a determinant"
    any_leading_axes = True

    def work(self, node: Node) -> float:
        """Count twice the work of a Cholesky factor."""
        return 2 * node.inputs[0].size * (1 + node.inputs[0].shape[-1] / 50)

    def _both(self, matrices: Array) -> Any:
        with blas.threads_for(matrices.shape[-1] ** 3):
            return np.linalg.slogdet(matrices)


class Sign(_DeterminantPart):
    """The sign of a determinant."""

    def run(self, matrices: Array) -> Array:
        """Factor each member."""
        return self._both(matrices).sign.astype(np.int8)

    def symbolic(self, matrices: Any) -> Any:
        """Take the sign."""
        return pt.linalg.slogdet(matrices)[0].astype("int8")


class LogSize(_DeterminantPart):
    """The logarithm of the absolute value of a determinant."""

    def run(self, matrices: Array) -> Array:
        """Factor each member."""
        return self._both(matrices).logabsdet

    def symbolic(self, matrices: Any) -> Any:
        """Take the logarithm."""
        return pt.linalg.slogdet(matrices)[1]


def determinant(matrices: Node) -> Node:
    """Return ``sign * exp(log size)``, from which `stabilised` can take either part."""
    matrices, shape = cast(matrices, FLOAT), matrices.shape[:-2]
    sign = Node(Sign(), [matrices], shape, np.dtype(np.int8))
    scalar, rest = as_multiple(matrices) or (None, matrices)
    log_size = Node(LogSize(), [rest], shape)
    if scalar is not None:
        volume = combine(ps.mul, matrices.shape[-1], combine(ps.log, combine(ps.abs, scalar)))
        log_size = combine(ps.add, log_size, volume)
    return combine(ps.mul, sign, combine(ps.exp, log_size))
