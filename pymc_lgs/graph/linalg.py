"""Matrix products, Cholesky factors and solves, over any leading axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from scipy.linalg import lapack
from scipy.linalg.blas import dtrsm

from pymc_lgs.factors.covariance_form import factorise
from pymc_lgs.factors.dense import semidefinite_cholesky
from pymc_lgs.graph.elementwise import cast, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, Op, UntraceableError, literal, ordered
from pymc_lgs.graph.ops import Reshape, checked, compare, move, padded, reshape
from pymc_lgs.problem.fixed import KernelRoot
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array

_LOOP_FROM = 24  # NumPy's own loop over matrices is faster below this size
_KERNEL_FROM = 250  # a smaller matrix is not worth keeping beside its root


@dataclass(eq=False)
class MatMul(Op):
    """A matrix product. `from_chol` marks the ``L @ L.T`` that PyMC makes of ``chol=L``."""

    from_chol: bool = False
    name = "matrix product"
    any_leading_axes = True

    def run(self, left: Array, right: Array) -> Array:
        """Multiply each member."""
        if left[..., 0, 0].size == 1 and len(right) > 1 and right.shape[-1] == 1:
            # One matrix on a batch of vectors is a single product.
            flat = right.reshape(-1, right.shape[-2]) @ left.reshape(left.shape[-2:]).T
            return flat.reshape(*right.shape[:-2], -1, 1)
        with blas.threads_for(left.size * right.shape[-1]):
            return left @ right

    def symbolic(self, left: Any, right: Any) -> Any:
        """Multiply."""
        return left @ right


class Outer(MatMul):
    """A column times a row, which joins the pointwise operations that read it."""

    pointwise = True

    def run(self, left: Array, right: Array) -> Array:
        """Multiply each member."""
        return left * right

    def run_into(self, out: Array, left: Array, right: Array) -> Array:
        """Multiply, writing to `out`."""
        return np.multiply(left, right, out=out)


@dataclass(eq=False)
class Cholesky(Op):
    """The lower factor of a matrix that may be singular; NaN where it is indefinite.

    `of_kernel` marks a large constant matrix, which a solver may want in place of its root. It is
    factorised once, and both are `kept`.
    """

    of_kernel: bool = False
    kept: KernelRoot | None = None
    name = "cholesky"
    any_leading_axes = reads_lower_triangle = True

    def work(self, node: Node) -> float:
        """LAPACK does some tens of operations in the time of one pass over an element."""
        return node.size * (1 + node.shape[-1] / 50)

    def run(self, value: Array) -> Array:
        """Factor each member."""
        if self.kept is not None:
            return self.kept.root.reshape(value.shape)
        if value.shape[-1] < _LOOP_FROM:
            try:
                return np.linalg.cholesky(value)
            except np.linalg.LinAlgError:
                pass
        size = value.shape[-1]
        matrices = value.reshape(-1, size, size)
        roots = np.ascontiguousarray(np.tril(matrices))

        def factor(members: Sequence[int]) -> None:
            for k in members:
                if not factorise(roots[k]):
                    roots[k] = semidefinite_cholesky(matrices[k])
                elif self.of_kernel and len(roots) == 1:
                    self.kept = KernelRoot(roots[k], matrices[k])

        if len(roots) > 1:
            blas.in_parallel(factor, range(len(roots)))
        else:
            with blas.threads_for(size**3):
                factor(range(len(roots)))
        return roots.reshape(value.shape)

    def symbolic(self, variable: Any) -> Any:
        """Factor."""
        return pt.linalg.cholesky(variable)


@dataclass(eq=False)
class Solve(Op):
    """``inv(matrix) @ right``; NaN where the matrix is singular."""

    triangle: Literal["lower", "upper"] | None
    inverts: bool = False
    name = "solve"
    any_leading_axes = True

    def run(self, matrix: Array, right: Array) -> Array:
        """Solve each member."""
        leading = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
        if self.triangle and matrix.shape[-1] < _LOOP_FROM:
            return self._substitute(matrix, np.broadcast_to(right, leading + right.shape[-2:]))
        with blas.threads_for(matrix.shape[-1] ** 2 * (matrix.shape[-1] + right.shape[-1])):
            return self._solve_each(matrix, right, leading)

    def _solve_each(self, matrix: Array, right: Array, leading: tuple[int, ...]) -> Array:
        if matrix[..., 0, 0].size == 1:
            columns = np.moveaxis(right, -2, 0)
            flat = self._solve(matrix.reshape(matrix.shape[-2:]), columns.reshape(len(columns), -1))
            return np.moveaxis(flat.reshape(columns.shape), 0, -2)
        matrix, right = (np.broadcast_to(a, leading + a.shape[-2:]) for a in (matrix, right))
        out = np.empty(right.shape)
        for index in np.ndindex(leading):
            out[index] = self._solve(matrix[index], right[index])
        return out

    def _solve(self, matrix: Array, right: Array) -> Array:
        if self.triangle:
            return dtrsm(1.0, matrix.T, right, lower=self.triangle == "upper", trans_a=True)
        *_, solution, failed = lapack.dgesv(matrix, right)
        return np.full(right.shape, np.nan) if failed else solution

    def _substitute(self, matrix: Array, right: Array) -> Array:
        out, size = np.array(right, dtype=float), matrix.shape[-1]
        for i in range(size) if self.triangle == "lower" else reversed(range(size)):
            rest = slice(i + 1, None) if self.triangle == "lower" else slice(i)
            out[..., i, :] /= matrix[..., i, i, None]
            out[..., rest, :] -= matrix[..., rest, i, None] * out[..., i, None, :]
        return out

    def symbolic(self, matrix: Any, right: Any) -> Any:
        """Solve."""
        if self.triangle is None:
            return pt.linalg.solve(matrix, right, b_ndim=2)
        return pt.linalg.solve_triangular(matrix, right, lower=self.triangle == "lower", b_ndim=2)


def matmul(left: Node, right: Node, from_chol: bool = False) -> Node:
    """Return the product of two stacks of matrices."""
    # Python reads `sd * L @ z` as `(sd * L) @ z`.
    if not from_chol and left.size > right.size and (scaled := as_multiple(left)):
        return scaled[0] * matmul(scaled[1], right)
    if not from_chol and right.size > left.size and (scaled := as_multiple(right)):
        return scaled[0] * matmul(left, scaled[1])
    return _product((Outer if left.shape[-1] == 1 else MatMul)(from_chol), left, right)


def solve(matrix: Node, right: Node, triangle: Literal["lower", "upper"] | None = None) -> Node:
    """Return ``inv(matrix) @ right``, reading only the given triangle of `matrix`."""
    return _product(Solve(triangle), matrix, right)


def _product(op: Op, left: Node, right: Node) -> Node:
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not fit in a {op.name}")
    leading = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if isinstance(op, MatMul) and not (left.size and right.size):
        return literal(np.zeros((*leading, left.shape[-2], right.shape[-1])))
    inputs = [padded(cast(node, FLOAT), len(leading) + 2) for node in (left, right)]
    return Node(op, inputs, (*leading, left.shape[-2], right.shape[-1]))


def inverse(matrix: Node, triangle: Literal["lower", "upper"] | None = None) -> Node:
    """Return the inverse of each matrix."""
    return _product(Solve(triangle, inverts=True), matrix, literal(np.eye(matrix.shape[-1])))


def transpose(matrix: Node) -> Node:
    """Swap the last two axes."""
    return move(np.matrix_transpose, matrix)


def unpadded(matrix: Node) -> Node:
    """Return the matrix from before leading axes of length 1 were added."""
    if isinstance(matrix.op, Reshape) and matrix.inputs[0].shape[-2:] == matrix.shape[-2:]:
        return matrix.inputs[0]
    return matrix


def cholesky(matrix: Node) -> Node:
    """Return the lower Cholesky factor, without factoring what is already a product of factors."""
    core = unpadded(cast(matrix, FLOAT))
    if isinstance(core.op, MatMul) and core.op.from_chol:
        root = _given_root(core.inputs[0])
    elif (scaled := as_multiple(core)) is not None:
        root = elementwise(ps.sqrt, scaled[0]) * cholesky(scaled[1])
    else:
        # The result of arithmetic is ours alone, whereas the user may yet change a given matrix.
        computed = core.op is not None and core.op.pointwise
        of_kernel = computed and not core.sources and core.shape[-1] > _KERNEL_FROM
        root = Node(Cholesky(of_kernel), [core], core.shape)
    return reshape(root, matrix.shape)


def kernel_roots(outputs: Sequence[Node]) -> tuple[KernelRoot, ...]:
    """Return the kernels that have been factorised on the way to some nodes."""
    ops = (node.op for node in ordered(outputs, lambda n: n.inputs))
    return tuple(op.kept for op in ops if isinstance(op, Cholesky) and op.kept is not None)


def as_multiple(matrix: Node) -> tuple[Node, Node] | None:
    """Return a scalar that varies and a constant matrix whose product is `matrix`, if any."""
    factor, rest = literal(1.0), unpadded(matrix)
    while rest.sources:
        if not (named(rest, "mul") or named(rest, "truediv")):
            return None
        inner, scalar = rest.inputs
        if named(rest, "mul") and inner.size == 1:
            inner, scalar = scalar, inner
        if scalar.size != 1:
            return None
        factor, rest = elementwise(rest.op.scalar, factor, reshape(scalar, ())), unpadded(inner)
    return (factor, reshape(rest, matrix.shape)) if matrix.sources else None


def _given_root(root: Node) -> Node:
    upper = itemgetter((..., *np.triu_indices(root.shape[-1], 1)))
    if root.sources:
        above = move(upper, root)
        return checked(root, "`chol` is triangular", np.nan, compare(ps.eq, above, 0.0))
    value = constant(root)
    if upper(value).any():
        raise UntraceableError(
            "its `chol` is not lower triangular, and PyMC reads such a matrix in two different "
            "ways; pass `cov=A @ A.T`, or `lower=False` for an upper factor"
        )
    return literal(value * np.where(np.diagonal(value, 0, -2, -1) < 0, -1.0, 1.0)[..., None, :])
