"""The likelihood of any number of rows, in a size that depends only on the latents."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.factors.base import Factor
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.node import Node, literal
from pymc_lgs.precision.dense import normal_equations
from pymc_lgs.precision.products import symmetric
from pymc_lgs.precision.qr import reduced_rows, slabs_of, triangle
from pymc_lgs.problem.fixed import AffineMap, Problem
from pymc_lgs.problem.linear_map import Part, stacked_mixing
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array
from pymc_lgs.runtime.chunks import row_slices

_SPARSE_CHUNK_ROWS = 2**17


class PastLikelihood(NamedTuple):
    """A log density in ``x = append(z, 1)``.

    It is ``linear @ x - (|root @ x|**2 + x @ form @ x) / 2``. Squares are reduced by orthogonal
    transformations, which lose no digits to cancellation; `form` holds what is not a square.
    """

    root: Array | sparse.csr_array
    form: sparse.csr_array
    linear: Array

    @classmethod
    def of(cls, problem: Problem, constant: float) -> Self:
        """Reduce a problem, plus a constant."""
        width = problem.size + 1
        pieces, form = [sparse.csr_array((0, width))], sparse.csr_array((width, width))
        with blas.single_threaded():
            for residual, weight, partner in problem.blocks:
                weights = np.broadcast_to(weight, residual.offset.shape)
                if partner is None and (weights >= 0).all():
                    for rows in _scaled_rows(residual, np.sqrt(weights)):
                        pieces.append(rows)
                        if sum(piece.shape[0] for piece in pieces[1:]) >= _SPARSE_CHUNK_ROWS:
                            pieces = [reduced_rows(pieces)]
                else:
                    right = sparse.diags_array(weights) @ _augmented(partner or residual)
                    form = form + _augmented(residual).T @ right
            root = reduced_rows(pieces)
        slope = np.zeros(problem.size) if problem.linear is None else problem.linear
        return cls(root, form, np.append(slope, problem.constant + constant))

    def substituted(self, matrix: sparse.csr_array) -> "PastLikelihood":
        """Return the same density as a function of ``y``, where ``x = matrix @ y``."""
        form = sparse.csr_array(matrix.T @ self.form @ matrix)
        return PastLikelihood(self.root @ matrix, form, self.linear @ matrix)

    def nodes(self, latents: Sequence[Node]) -> list[Node]:
        """Return terms that add up to the density, with the latents end to end as ``z``."""
        x = ops.take(np.arange(self.root.shape[1]), *latents, literal(1.0))
        squares = [ops.combine(ps.sqr, _product(self.root, x))] if self.root.size else []
        squares += [ops.combine(ps.mul, x, _product(self.form, x))] if self.form.nnz else []
        return [
            ops.combine(ps.mul, literal(self.linear), x),
            *(ops.combine(ps.mul, -0.5, s) for s in squares),
        ]


def _product(matrix: Array | sparse.csr_array, x: Node) -> Node:
    if not isinstance(matrix, np.ndarray):
        if 4 * matrix.nnz <= np.prod(matrix.shape) or matrix.shape[0] == 1:
            return ops.linear(matrix, x, matrix.shape[:1])
        matrix = matrix.toarray()
    column = linalg.matmul(literal(matrix), ops.reshape(x, (x.size, 1)))
    return ops.reshape(column, matrix.shape[:1])


def _augmented(affine: AffineMap) -> sparse.csr_array:
    """Return the matrix with the offset as one more column."""
    (panels, scattered), (rows, size) = affine.matrix.split(), affine.matrix.shape
    dense = np.column_stack([*(values for values, _ in panels), affine.offset])
    # Listing every element is far quicker than letting SciPy look for those that are not zero.
    columns, pointers = np.tile(np.arange(dense.shape[1]), rows), np.arange(rows + 1)
    listed = sparse.csr_array((dense.ravel(), columns, pointers * dense.shape[1]), dense.shape)
    total = listed @ _mixing(panels, size)
    if scattered is None:
        return total
    return total + sparse.csr_array(
        (scattered.data, scattered.indices, scattered.indptr), total.shape
    )


def _mixing(panels: list[Part], size: int) -> sparse.csr_array:
    """Return where the columns of dense parts, and then the offset, go."""
    own = stacked_mixing(panels, size) if panels else sparse.csr_array((0, size))
    parts = (
        np.append(own.data, 1.0),
        np.append(own.indices, size),
        np.append(own.indptr, own.nnz + 1),
    )
    return sparse.csr_array(parts, (own.shape[0] + 1, size + 1))


def _scaled_rows(residual: AffineMap, scales: Array) -> Iterator[sparse.csr_array]:
    """Yield pieces of a matrix with the same Gram matrix as the scaled residual's."""
    matrix, offset = residual
    panels, scattered = matrix.split()
    if scattered is not None or not panels:
        for chunk in row_slices(len(scales), _SPARSE_CHUNK_ROWS):
            rows = _augmented(AffineMap(matrix.rows(chunk), offset[chunk]))
            rows.data *= np.repeat(scales[chunk], np.diff(rows.indptr))
            yield rows
        return
    mixing = _mixing(panels, matrix.shape[1])
    width = mixing.shape[0]
    columns = [*(values for values, _ in panels), offset]
    slabs = (
        np.column_stack([values[slab] for values in columns]) * scales[slab, None]
        for slab in slabs_of(len(scales), width)
    )
    # Beside a triangle, fewer rows than columns take less room as they are.
    upper = (
        triangle(slabs, width) if len(scales) > width else np.vstack([np.empty((0, width)), *slabs])
    )
    yield sparse.csr_array(sparse.csr_array(upper) @ mixing)


def posterior_over_prior(
    posterior: Factor, prior: Problem, constant: float
) -> tuple[PastLikelihood, float]:
    """Return the log density of `posterior`'s problem less that of `prior`, plus a constant.

    The second result estimates the relative error that rounding leaves in any later posterior,
    which can only be narrower than this one.
    """
    mean, size = posterior.mean, prior.size
    colour = posterior.colour(np.eye(size))
    root, own = np.linalg.inv(colour), normal_equations(prior)
    precision, prior_precision = root.T @ root, symmetric(np.tril(own.precision))
    scale = np.sqrt(np.maximum(precision.diagonal(), own.rounding.magnitude))
    curvatures, axes = np.linalg.eigh((precision - prior_precision) / scale / scale[:, None])
    rows = (axes * np.sqrt(curvatures.clip(0))).T * scale

    # At the mean, the likelihood's slope balances the prior's.
    slope = prior_precision @ mean - own.shift - (0.0 if prior.linear is None else prior.linear)
    peak = posterior.log_normalizer - size * np.log(2 * np.pi) / 2 - np.linalg.slogdet(colour)[1]
    constant += peak - prior.log_density(mean) - slope @ mean
    likelihood = PastLikelihood(
        np.column_stack([rows, -rows @ mean]),
        sparse.csr_array((size + 1, size + 1)),
        np.append(slope, constant),
    )

    inflation, reach = ((scale[:, None] * colour) ** 2).sum(), np.linalg.norm(scale * mean)
    in_covariance = (EPSILON * max(1, curvatures[-1]) - min(0, curvatures[0])) * inflation
    in_mean = EPSILON * np.sqrt(inflation) * reach
    in_constant = EPSILON * reach**2 / max(1, abs(posterior.log_normalizer))
    return likelihood, float(in_covariance + in_mean + in_constant)
