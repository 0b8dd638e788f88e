"""The one representation that builders and the analyzer produce and every solver reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_lgs.problem.linear_map import LinearMap
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array


class AffineMap(NamedTuple):
    """The vector ``matrix @ z + offset``."""

    matrix: LinearMap
    offset: Array

    def __call__(self, z: Array) -> Array:
        """Evaluate at one point."""
        return self.matrix @ z + self.offset


class Block(NamedTuple):
    """The log density ``-sum(weights * residual(z) * partner(z)) / 2``.

    Without a `partner` the residual is squared, which is the usual case. A partner expresses
    forms such as ``x @ P @ x`` without a root of ``P``. `weights` is one number or one per row,
    and may be negative: only the whole problem must be positive definite.
    """

    residual: AffineMap
    weights: float | Array = 1.0
    partner: AffineMap | None = None

    def log_density(self, z: Array) -> float:
        """Evaluate at one point."""
        left = self.residual(z)
        right = left if self.partner is None else self.partner(z)
        return -0.5 * float(np.dot(self.weights * left, right))


class KernelRoot(NamedTuple):
    """A lower triangular array, and the lower triangle of ``root @ root.T``. Neither may change."""

    root: Array
    kernel: Array


@dataclass(frozen=True)
class Problem:
    """A log density of degree two in a vector ``z``: blocks, a linear term and a constant.

    Attributes
    ----------
    size : int
        The length of ``z``.
    blocks : tuple of Block
        The terms of degree two.
    name_columns : callable
        Takes positions in ``z`` and returns the names of the variables that they belong to.
    linear : ndarray or None
        The log density includes ``linear @ z``.
    constant : float
        The rest of the log density.
    kernels : tuple of KernelRoot
        Arrays in the blocks whose product with their transpose a solver need not multiply out.
    """

    size: int
    blocks: tuple[Block, ...]
    name_columns: Callable[[Array], list[str]]
    linear: Array | None = None
    constant: float = 0.0
    kernels: tuple[KernelRoot, ...] = ()

    def log_density(self, z: Array) -> float:
        """Evaluate at one point, from the residuals."""
        with blas.single_threaded():
            linear = 0.0 if self.linear is None else float(self.linear @ z)
            return self.constant + linear + sum(block.log_density(z) for block in self.blocks)
