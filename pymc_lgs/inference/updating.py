"""Add a batch of rows to an exact posterior, without going back to the rows already seen."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.factors.accuracy import TOLERANCE
from pymc_lgs.factors.base import Factor
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.node import Node, literal
from pymc_lgs.inference.solving import NO_THETA, Solved
from pymc_lgs.model.traced import Term, TracedModel
from pymc_lgs.newdata.batch import DATA_ROLES, NewRows
from pymc_lgs.newdata.change import Change
from pymc_lgs.newdata.merging import is_old
from pymc_lgs.precision.dense import normal_equations
from pymc_lgs.precision.products import symmetric
from pymc_lgs.precision.qr import reduced_rows, slabs_of, triangle
from pymc_lgs.problem.fixed import AffineMap, Problem, stacked_mixing
from pymc_lgs.problem.parametric import ParametricProblem
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array
from pymc_lgs.runtime.chunks import BATCH_FLOATS, row_slices

# With a few tens of entries in a row, these make one batch.
_SPARSE_CHUNK_ROWS = BATCH_FLOATS // 32
_ALWAYS_DENSE = 128
_MOST_ERROR = TOLERANCE / 10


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
    offset = sparse.csr_array(affine.offset[:, None])
    return sparse.hstack([affine.matrix.tocsr(), offset], format="csr")


def _scaled_rows(residual: AffineMap, scales: Array) -> Iterator[sparse.csr_array]:
    """Yield pieces of a matrix with the same Gram matrix as the scaled residual's."""
    matrix, offset = residual
    panels, scattered = matrix.split()
    width = 1 + sum(values.shape[1] for values, _ in panels)
    if scattered is not None or not panels or len(scales) <= width:
        for chunk in row_slices(len(scales), _SPARSE_CHUNK_ROWS):
            rows = _augmented(AffineMap(matrix.rows(chunk), offset[chunk]))
            rows.data *= np.repeat(scales[chunk], np.diff(rows.indptr))
            yield rows
        return
    mixing = sparse.block_diag([stacked_mixing(panels, matrix.shape[1]), [[1.0]]], format="csr")
    columns = [*(values for values, _ in panels), offset]
    slabs = (
        np.column_stack([values[slab] for values in columns]) * scales[slab, None]
        for slab in slabs_of(len(scales), width)
    )
    yield sparse.csr_array(triangle(slabs, width)) @ mixing


def posterior_over_prior(
    posterior: Factor, prior: Problem, constant: float
) -> tuple[PastLikelihood, float]:
    """Return the log density of `posterior`'s problem less that of `prior`, plus a constant.

    The second result estimates the relative error that rounding leaves in any later posterior,
    which can only be narrower than this one. The rows are not read again, which gains 24-fold on
    the benchmark's row "`update`, 5 x 1,000 rows after 2e6".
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


class History(NamedTuple):
    """What stands in for rows that are no longer held. `absorbed` relies on its place and order.

    `forgotten` names the variables that depend on those rows, and `error` is the relative error
    that `posterior_over_prior` has left in their `likelihood`.
    """

    likelihood: PastLikelihood
    forgotten: frozenset[str] = frozenset()
    error: float = 0.0

    @classmethod
    def of(cls, fit: Solved, earlier: "History | None") -> "History":
        """Reduce all the data of a fit, which includes any `earlier` history."""
        split, traced = fit.split, fit.split.traced
        forgotten, error = earlier[1:] if earlier else (frozenset(), 0.0)
        if _is_dense(split.problem) and not split.extraction.implied:
            terms = [term for term in split.terms if term.role not in DATA_ROLES]
            prior = SplitModel(traced, split.gaussian, terms, imply=False)
            [prior_rest], [coefficients] = prior.evaluate(NO_THETA)
            shift = split.evaluate(NO_THETA)[0][0] - prior_rest
            with blas.threads_for(10 * prior.problem.size**3):
                likelihood, loss = posterior_over_prior(
                    fit.solution, prior.problem.at(coefficients), shift
                )
            if error + loss < _MOST_ERROR:
                return cls(likelihood, forgotten, error + loss)
        terms = [term for term in split.terms if term.role in DATA_ROLES]
        return cls(_past_likelihood(traced, terms), forgotten, error)

    def split(self, traced: TracedModel, batch: Sequence[Term] = ()) -> SplitModel:
        """Return the model with this history and a batch in place of its own data."""
        terms = [term for term in traced.terms if term.role not in DATA_ROLES]
        nodes = self.likelihood.nodes(traced.inputs)
        terms += [Term("the data", "likelihood", node) for node in nodes]
        return SplitModel(traced, list(traced.variables), [*terms, *batch])


def updated(
    old: TracedModel, history: History, data: Mapping[str, Any], coords: Mapping[str, Any] | None
) -> tuple[SplitModel, History]:
    """Return the model after a batch, and the history in it. `old` must be from a `Snapshot`."""
    batch, likelihood = NewRows(Change(old, data, coords), history.forgotten), history.likelihood
    new = batch.traced
    if any(a.shape != b.shape for a, b in zip(old.inputs, new.inputs)):
        likelihood = likelihood.substituted(_embedding(old, new))
    history = History(likelihood, history.forgotten | batch.forgotten, history.error)
    return history.split(new, batch.terms), history


def _is_dense(problem: ParametricProblem) -> bool:
    """Whether a dense root would cost little more than one that follows the sparsity."""
    products = [product for block in problem.blocks for product in block.residual.products]
    widest = max((min(product.matrix.shape) for product in products), default=0)
    return 0 < problem.size <= max(_ALWAYS_DENSE, 2 * widest)


def _past_likelihood(traced: TracedModel, terms: Sequence[Term]) -> PastLikelihood:
    """Reduce terms to a function of the latents' inputs, whatever unknowns suit them best."""
    split = SplitModel(traced, list(traced.variables), terms)
    problem, extraction = split.problem, split.extraction
    [rest], [coefficients] = split.evaluate(NO_THETA)
    shift = rest - extraction.log_jacobian(coefficients)
    past = PastLikelihood.of(problem.at(coefficients), shift)
    if not all(np.isfinite(part.sum()) for part in past):
        raise split.not_finite()
    if not extraction.implied:
        return past
    every = ops.take(np.arange(problem.size), *traced.inputs)
    matrix, offset = extraction.form(every).at(coefficients, problem.size)
    to_inputs = sparse.block_array([[matrix.tocsr(), offset[:, None]], [None, [[1.0]]]])
    return past.substituted(sparse.csr_array(sparse.linalg.inv(to_inputs.tocsc())))


def _embedding(old: TracedModel, new: TracedModel) -> sparse.csr_array:
    """Return the matrix that picks the old latents, and the final 1, from the new ones."""
    masks = [is_old(a.shape, b.shape).ravel() for a, b in zip(old.inputs, new.inputs)]
    mask = np.concatenate([*masks, [True]])
    return sparse.eye_array(len(mask), format="csr")[mask]
