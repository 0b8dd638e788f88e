"""What is believed about the latents, in the form that the solvers read."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import Factor
from pymc_lgs.factors.choose import solve
from pymc_lgs.gaussian import Gaussian, Layout, SolvedGaussian
from pymc_lgs.precision.dense import normal_equations
from pymc_lgs.precision.products import symmetric
from pymc_lgs.precision.qr import folded
from pymc_lgs.problem.fixed import AffineMap, Block, Problem
from pymc_lgs.problem.linear_map import LinearMap, Part
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.systems.inputs import Dimension

# Up to this many latents, an update is folded into one dense triangle.
_LARGEST_TRIANGLE = 1000


class Likelihood(NamedTuple):
    """The log density of some observations, as a function of the latents."""

    blocks: tuple[Block, ...]
    constant: float


def identity(size: int) -> LinearMap:
    """Return the identity, dense where making a sparse one would cost more than the solve."""
    return _dense_identity(size) if size <= 32 else LinearMap.identity(size)


@cache
def _dense_identity(size: int) -> LinearMap:
    return LinearMap.of(np.eye(size))


@dataclass(frozen=True)
class Prior:
    """A Gaussian over ``z = origin + basis @ v``, which may be singular or improper.

    Attributes
    ----------
    axis : Dimension
        The elements of ``z``.
    blocks : tuple of Block
        The log density of ``v``, up to a constant. Only the first may have a partner, which is
        then a sparse precision.
    basis : ndarray, sparse array or None
        None means that ``v`` is ``z`` itself.
    origin : ndarray or None
        Given with `basis`.
    """

    axis: Dimension
    blocks: tuple[Block, ...]
    basis: Array | sparse.csr_array | None = None
    origin: Array | None = None

    @property
    def size(self) -> int:
        """The length of ``v``."""
        return self.axis.size if self.basis is None else self.basis.shape[1]

    @property
    def latents(self) -> AffineMap:
        """``z`` as a function of ``v``."""
        if self.basis is None or self.origin is None:
            return AffineMap(identity(self.size), np.zeros(self.size))
        return AffineMap(LinearMap.of(self.basis), self.origin)

    def compose(self, view: AffineMap) -> AffineMap:
        """Turn a function of ``z`` into a function of ``v``."""
        if self.basis is None or self.origin is None:
            return view
        shape = (view.matrix.shape[0], self.size)
        if isinstance(self.basis, np.ndarray):
            require_memory(
                shape[0] * shape[1],
                "The product of the weights and the prior's root",
                "Give the prior as a diagonal or a sparse precision.",
            )
            return AffineMap(LinearMap.of(view.matrix @ self.basis), view(self.origin))
        parts = tuple(
            Part(values, self.basis if mixing is None else mixing @ self.basis)
            for values, mixing in view.matrix.parts
        )
        return AffineMap(LinearMap(shape, parts), view(self.origin))

    def condition(self, likelihood: Likelihood) -> Factor:
        """Return the posterior of ``v``."""
        blocks = self.blocks + self._blocks_of(likelihood)
        return solve(Problem(self.size, blocks, self._name_columns, None, likelihood.constant))

    @cached_property
    def solution(self) -> Factor:
        """The distribution of ``v``. An improper one raises `UnidentifiedError`."""
        try:
            return self.condition(Likelihood((), 0.0))
        except UnidentifiedError as error:
            raise UnidentifiedError(
                "The prior is improper, so the data have no marginal distribution and no "
                f"evidence. Give a finite prior variance, or `update` first. {error}"
            ) from None

    def precision(self) -> Array:
        """Return the dense precision of ``v``."""
        equations = normal_equations(Problem(self.size, self.blocks, self._name_columns))
        return symmetric(np.tril(equations.precision))

    def gaussian(self, layout: Layout | None = None) -> Gaussian:
        """Return the distribution of ``z``."""
        return SolvedGaussian(self.solution, self.latents, layout)

    def absorb(self, likelihood: Likelihood) -> "Prior":
        """Return the posterior as a prior. It may still be improper."""
        fresh = self._blocks_of(likelihood)
        if self.size > _LARGEST_TRIANGLE:
            return replace(self, blocks=self.blocks + deepcopy(fresh))
        squares = [block for block in self.blocks + fresh if block.partner is None]
        others = [block for block in self.blocks if block.partner is not None]
        return replace(self, blocks=(*others, folded(squares, self.size)))

    def _blocks_of(self, likelihood: Likelihood) -> tuple[Block, ...]:
        return tuple(Block(self.compose(b.residual), b.weights) for b in likelihood.blocks)

    def _name_columns(self, columns: Array) -> list[str]:
        if self.basis is None:
            return self.axis.names(columns)
        return self.axis.names(np.unique(self.basis[:, columns].nonzero()[0]))
