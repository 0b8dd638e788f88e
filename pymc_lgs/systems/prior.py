"""A prior in the form that the solvers read, and the ways to state its spread or that of noise."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import linalg, sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import BreakdownError, Factor
from pymc_lgs.factors.choose import solve, sparse_factor
from pymc_lgs.factors.dense import pivoted_root
from pymc_lgs.gaussian import Gaussian, Layout, SolvedGaussian
from pymc_lgs.precision.dense import normal_equations
from pymc_lgs.precision.products import Pairs, symmetric
from pymc_lgs.precision.qr import folded
from pymc_lgs.precision.sparse import SparseMatrix
from pymc_lgs.problem.fixed import AffineMap, Block, LinearMap, Part, Problem
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.systems.inputs import Dimension, finite, floats, require_finite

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

    Without a basis and an origin, ``v`` is ``z`` itself. `blocks` are the log density of ``v``, up
    to a constant. Only the first may have a partner, which is then a sparse precision.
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
            instead = "Give the prior as a diagonal or a sparse precision."
            require_memory(prod(shape), "The product of the weights and the prior's root", instead)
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


class Diagonal(NamedTuple):
    """One variance, or one for each element. Zero fixes an element and infinity leaves it flat."""

    variances: Array

    def prior(self, mean: Array, axis: Dimension) -> Prior:
        """Return the Gaussian with this spread."""
        if self.variances.all():
            return Prior(axis, (Block(AffineMap(identity(axis.size), -mean), 1 / self.variances),))
        free = np.broadcast_to(self.variances > 0, axis.size)
        weights = 1 / np.where(free, self.variances, 1.0)
        basis = sparse.diags_array(free.astype(float), format="csr")
        return Prior(axis, (_centred(axis.size, weights),), basis, mean)


class CovarianceMatrix(NamedTuple):
    """A covariance matrix and its root, which has as many columns as the rank."""

    matrix: Array
    root: Array

    def prior(self, mean: Array, axis: Dimension) -> Prior:
        """Return the Gaussian with this spread."""
        return Prior(axis, (_centred(self.root.shape[1]),), self.root, mean)

    def whiten(self, columns: Array, seen: Array) -> tuple[Array, float]:
        """Decorrelate the rows that were seen, and return the log determinant of doing so."""
        lower = linalg.cholesky(self.matrix[seen][:, seen], lower=True, check_finite=False)
        # SciPy's `solve_triangular` wakes every BLAS thread, however small the matrix.
        whitened = linalg.blas.dtrsm(1.0, lower, columns[seen], lower=True)
        return whitened, -np.log(lower.diagonal()).sum()


class PrecisionMatrix(NamedTuple):
    """A precision matrix and its root. A sparse matrix has no root."""

    matrix: Any
    root: Array | None

    def prior(self, mean: Array, axis: Dimension) -> Prior:
        """Return the Gaussian with this spread."""
        if self.root is not None:
            return Prior(axis, (Block(AffineMap(LinearMap.of(self.root.T), -mean @ self.root)),))
        partner = AffineMap(LinearMap.of(self.matrix), -(self.matrix @ mean))
        return Prior(axis, (Block(AffineMap(identity(axis.size), -mean), partner=partner),))

    def whiten(self, columns: Array, seen: Array) -> tuple[Array, float]:
        """Decorrelate the rows that were seen, and return the log determinant of doing so."""
        # With the missing elements first, the trailing factor is that of the others' marginal.
        order, missing = np.argsort(seen, kind="stable"), np.count_nonzero(~seen)
        upper = linalg.cholesky(self.matrix[np.ix_(order, order)])[missing:, missing:]
        return upper @ columns[seen], np.log(upper.diagonal()).sum()


type Correlated = CovarianceMatrix | PrecisionMatrix
type Spread = Diagonal | Correlated


def _centred(size: int, weights: float | Array = 1.0) -> Block:
    return Block(AffineMap(identity(size), np.zeros(size)), weights)


def form_of(name: str) -> Literal["sd", "cov", "precision"]:
    """Return how an argument such as ``prior_sd`` or ``noise_precision`` states a spread."""
    return "sd" if name.endswith("_sd") else "precision" if name.endswith("_precision") else "cov"


def the_one_given(**arguments: Any) -> tuple[str, Any]:
    """Return the name and value of the only argument that is not None."""
    given = [(name, value) for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"Give exactly one of {' and '.join(f'`{n}`' for n in arguments)}.")
    return given[0]


def read_spread(name: str, value: Any, axis: Dimension) -> Spread:
    """Check a spread and align it with an axis. It may be singular or improper."""
    form = form_of(name)
    values = sparse.csr_array(value, dtype=float, copy=True) if sparse.issparse(value) else None
    values = floats(value, name) if values is None else values
    if values.shape != (axis.size, axis.size) or (form == "sd" and axis.size > 1):
        if values.ndim > 1 and values.shape != (axis.size, 1) and form != "sd":
            raise ValueError(
                f"`{name}` has shape {values.shape}. As a matrix it must be {(axis.size,) * 2}, "
                f"with a row and a column for each '{axis.dim}'."
            )
        return _diagonal(axis.arrange(values, value, name), name)
    values = axis.align(axis.align(values, value, 0, name), value, 1, name)
    diagonal = values.diagonal()
    if (values != 0).sum() == np.count_nonzero(diagonal):
        return _diagonal(diagonal, name)
    # What rounding does to a valid matrix depends on the type that it came in.
    tolerance = 1e-5 if getattr(value, "dtype", None) == np.float32 else 1e-9
    if sparse.issparse(values):
        if form == "precision":
            return PrecisionMatrix(_checked_sparse(values, name, tolerance), None)
        values = _densified(values, name)
    matrix, root = checked_root(require_finite(values, name), name, tolerance)
    return PrecisionMatrix(matrix, root) if form == "precision" else CovarianceMatrix(matrix, root)


def read_noise(name: str, value: Any, axis: Dimension) -> Spread:
    """Check the spread of noise, which must have a density."""
    if sparse.issparse(value) and sparse.triu(value, 1).count_nonzero():
        value = _densified(value, name)
    noise = read_spread(name, value, axis)
    if isinstance(noise, Diagonal):
        if not (noise.variances.all() and np.isfinite(noise.variances).all()):
            raise ValueError(f"`{name}` must be positive and finite.")
    elif noise.root is None or noise.root.shape[1] < axis.size:
        raise ValueError(f"`{name}` is singular. Noise must be positive definite.")
    return noise


def checked_root(matrix: Array, name: str, tolerance: float = 1e-9) -> tuple[Array, Array]:
    """Return a matrix and its root, or raise unless it is symmetric and positive semidefinite."""
    scale = np.sqrt(np.abs(matrix.diagonal()))
    slack = tolerance * scale * scale[:, None]
    if (np.abs(matrix - matrix.T) > slack).any():
        raise ValueError(f"`{name}` is not symmetric.")
    matrix = (matrix + matrix.T) / 2
    root = pivoted_root(matrix)
    if root.shape[1] < len(matrix) and (np.abs(matrix - root @ root.T) > slack).any():
        raise ValueError(f"`{name}` is not positive semidefinite.")
    return matrix, root


def _diagonal(values: Array, name: str) -> Diagonal:
    if not (values >= 0).all():
        raise ValueError(f"`{name}` holds a negative or missing value.")
    form = form_of(name)
    if form == "precision":
        with np.errstate(divide="ignore"):
            return Diagonal(np.asarray(1 / np.abs(values)))
    if form == "sd" and not values.all():
        raise ValueError(f"`{name}` must be positive.")
    return Diagonal(np.asarray(values**2) if form == "sd" else values)


def _densified(matrix: Any, name: str) -> Array:
    instead = "Only a prior precision or a diagonal stays sparse."
    require_memory(6 * matrix.shape[0] ** 2, f"`{name}` as a dense matrix", instead)
    return matrix.toarray()


def _checked_sparse(matrix: Any, name: str, tolerance: float) -> sparse.csr_array:
    finite(matrix.data, name)
    diagonal = matrix.diagonal()
    scale = sparse.diags_array(np.where(diagonal == 0, 1.0, np.abs(diagonal)) ** -0.5)
    if abs(scale @ (matrix - matrix.T) @ scale).max() > tolerance:
        raise ValueError(f"`{name}` is not symmetric.")
    matrix = (matrix + matrix.T) / 2
    if (abs(matrix).sum(axis=1) > (2 + 1e-14) * diagonal).any():
        # Without diagonal dominance it takes a factorisation to tell.
        below = sparse.tril(scale @ matrix @ scale, -1, "coo")
        pairs = Pairs(below.row, below.col, below.data)
        try:
            sparse_factor(SparseMatrix(np.sign(diagonal) + tolerance, pairs))
        except BreakdownError:
            raise ValueError(f"`{name}` is not positive semidefinite.") from None
    return sparse.csr_array(matrix)
