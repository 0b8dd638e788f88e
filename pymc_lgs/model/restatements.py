"""The few distributions whose density, as PyMC writes it, is right but cannot be solved well.

Each function here states the same density in other terms.
"""

from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.multivariate import CARRV, MatrixNormalRV
from pytensor.tensor.random.basic import MvNormalRV
from scipy import sparse

from pymc_lgs.graph import linalg, matrices
from pymc_lgs.graph.determinant import sparse_log_determinant
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, Shape, literal
from pymc_lgs.graph.ops import checked, combine, compare, linear, log, move, reduced, reshape
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.model.coordinates import Coordinates
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI
from pymc_lgs.runtime.memory import SMALLER_MATRIX, require_memory

_KERNEL_SIZE = 10


def whitened(rv: Any, shape: Shape, tracer: Tracer) -> Coordinates | None:
    """Write a latent MvNormal as ``mu + root @ v`` where its covariance is unsafe to invert."""
    parameters = _mv_normal_parameters(rv, tracer)
    if parameters is None or _precision(parameters[1]) is not None:
        return None
    mean, cov = parameters
    scales, mixing = root = _root(cov)
    pivots = [scales, mixing and move(np.linalg.diagonal, mixing)]
    if any(part and not part.sources and np.isnan(constant(part)).any() for part in pivots):
        raise ValueError("its covariance is not positive semi-definite")
    # A small covariance that inverts well keeps a chain of such variables sparse.
    if shape[-1] < _KERNEL_SIZE and not _is_nearly_singular(root):
        return None
    spread = free = tracer.input(rv.name, shape)
    if mixing is not None:
        spread = reshape(linalg.matmul(mixing, reshape(free, (*shape, 1))), shape)
    if scales is not None:
        spread = scales * spread
    return Coordinates(free, mean + spread, _bounded(_standard_normal(free), cov))


def _bounded(density: Node, cov: Node) -> Node:
    """End the support where PyMC does: at a negative diagonal, of a given factor too."""
    given = _precision(cov) or _as_given(cov)
    # A kernel's diagonal is costly to single out, and its factor is NaN where that is negative.
    if not given.sources or (given is linalg.unpadded(cov) and _root(cov).scales is None):
        return density
    return checked(density, "posdef covariance", -np.inf, matrices.has_positive_diagonal(given))


def _as_given(cov: Node) -> Node:
    """Return the covariance, or its factor where that was given."""
    core = linalg.unpadded(cov)
    return core.inputs[0] if getattr(core.op, "from_chol", False) else core


class _Root(NamedTuple):
    """The lower factor ``scales[..., None] * mixing`` of a covariance. None stands for 1."""

    scales: Node | None
    mixing: Node | None


def _root(cov: Node) -> _Root:
    """Keep what scales a covariance apart, so that no matrix changes with it."""
    given = _as_given(cov)
    from_chol = given is not linalg.unpadded(cov)
    to_sd = ps.abs if from_chol else ps.sqrt
    if (diagonal := matrices.diagonal_of(given)) is not None:
        return _Root(combine(to_sd, diagonal), None)
    if (multiple := linalg.as_multiple(given)) is None:
        return _Root(None, linalg.cholesky(cov))
    scalar, rest = multiple
    if from_chol:
        rest = linalg.matmul(rest, linalg.transpose(rest), from_chol=True)
    return _Root(combine(to_sd, scalar), linalg.cholesky(rest))


def _is_nearly_singular(root: _Root) -> bool:
    """Whether a constant part of the root is."""
    scales, mixing = (None if not part or part.sources else constant(part) for part in root)
    if mixing is not None:
        return not (np.linalg.diagonal(mixing) ** 2 > 1e-6 * (mixing**2).sum(axis=-1)).all()
    return scales is not None and not scales.all()


def restated_density(rv: Any, tracer: Tracer) -> Node | None:
    """Return the density of a CAR, a MatrixNormal or some MvNormals; otherwise None.

    Those are given by their precision, or have a covariance that is diagonal or a multiple of a
    constant.
    """
    if type(rv.owner.op) is CARRV:
        return _car(tracer(rv), *(tracer(v) for v in rv.owner.inputs[2:6]))
    if type(rv.owner.op) is MatrixNormalRV:
        return _matrix_normal(tracer(rv), *(tracer(v) for v in rv.owner.inputs[2:]))
    if (parameters := _mv_normal_parameters(rv, tracer)) is None:
        return None
    delta, cov = tracer(rv) - parameters[0], parameters[1]
    if (precision := _precision(cov)) is None:
        scales, mixing = _root(cov)
        return None if scales is None else _bounded(_by_root(delta, scales, mixing), cov)
    if (terms := matrices.sparse_terms(precision)) and _suits_sparse_factor(terms):
        return _by_sparse_precision(delta, terms)
    if (diagonal := matrices.diagonal_of(precision)) is not None:
        density = _by_root(delta, combine(ps.reciprocal, combine(ps.sqrt, diagonal)), None)
    else:
        density = _by_precision(delta, precision)
    return _bounded(density, cov)


def _by_root(delta: Node, scales: Node, mixing: Node | None) -> Node:
    pivots = scales
    if mixing is not None:
        column = linalg.solve(mixing, reshape(delta, (*delta.shape, 1)), "lower")
        delta = reshape(column, column.shape[:-1])
        pivots = scales * move(np.linalg.diagonal, mixing)
    white = _standard_normal(delta / scales)
    density = reduced(white - log(pivots), [-1])
    return checked(density, "posdef covariance", -np.inf, compare(ps.gt, pivots, 0.0))


def _by_precision(delta: Node, precision: Node) -> Node:
    scalar, matrix = linalg.as_multiple(precision) or (literal(1.0), precision)
    column = reshape(delta, (*delta.shape, 1))
    form = reduced(column * linalg.matmul(matrix, column), [-2, -1])
    pivots = combine(ps.sqrt, scalar) * move(np.linalg.diagonal, linalg.cholesky(matrix))
    scale = reduced(log(pivots) - LOG_ROOT_2PI, [-1])
    density = scale - 0.5 * scalar * form
    return checked(density, "posdef precision", -np.inf, compare(ps.gt, pivots, 0.0))


def _suits_sparse_factor(terms: matrices.SparseTerms) -> bool:
    if not any(sparse.tril(part, -1).count_nonzero() for _, part in terms):
        return False
    # Whether a singular matrix passes is down to rounding, and PyMC's is that of a dense factor.
    unit = [(literal(1.0), terms[0][1])]
    return len(terms) > 1 or bool(np.isfinite(constant(sparse_log_determinant(unit))))


def _by_sparse_precision(delta: Node, terms: matrices.SparseTerms) -> Node:
    forms = [scalar * reduced(delta * _times(part, delta), [-1]) for scalar, part in terms]
    scale = sparse_log_determinant(terms) - 2 * LOG_ROOT_2PI * delta.shape[-1]
    density = 0.5 * (scale - combine(ps.add, *forms))
    return checked(density, "posdef precision", -np.inf, compare(ps.gt, scale, -np.inf))


def _times(matrix: sparse.csr_array, vectors: Node) -> Node:
    """Multiply each vector, along the last axis, by a sparse matrix."""
    stacked = sparse.kron(sparse.eye_array(vectors.size // vectors.shape[-1]), matrix, "csr")
    return linear(stacked, vectors, (*vectors.shape[:-1], matrix.shape[0]))


def _standard_normal(value: Node) -> Node:
    return -0.5 * combine(ps.sqr, value) - LOG_ROOT_2PI


def _matrix_normal(value: Node, mean: Node, row_root: Node, column_root: Node) -> Node:
    """A sum of squares, where PyMC takes the trace of a matrix of products."""
    white = linalg.solve(row_root, value - mean, "lower")
    white = linalg.solve(column_root, linalg.transpose(white), "lower")
    rows, columns = (log(move(np.linalg.diagonal, root)) for root in (row_root, column_root))
    scales = reshape(rows, (*rows.shape[:-1], 1, -1)) + reshape(columns, (*columns.shape, 1))
    return _standard_normal(white) - scales


def _mv_normal_parameters(rv: Any, tracer: Tracer) -> tuple[Node, Node] | None:
    if type(rv.owner.op) is not MvNormalRV:
        return None
    mean, cov = (tracer(variable) for variable in rv.owner.inputs[2:])
    if (mean.sources | cov.sources) & RANDOM:
        return None
    given = _precision(cov) or linalg.unpadded(cov)
    if not given.sources and not getattr(given.op, "from_chol", False):
        _require_symmetric(given)
    return mean, cov


def _precision(cov: Node) -> Node | None:
    core = linalg.unpadded(cov)
    return core.inputs[0] if isinstance(core.op, linalg.Solve) and core.op.inverts else None


def _require_symmetric(given: Node) -> None:
    if matrices.diagonal_of(given) is not None:
        return
    require_memory(3 * given.size, f"A covariance of shape {given.shape}", SMALLER_MATRIX)
    values = constant(given)
    scale = np.sqrt(abs(np.linalg.diagonal(values)))
    # Wide enough for a matrix that was computed in float32.
    if (abs(values - values.mT) > 1e-6 * scale[..., None] * scale[..., None, :]).any():
        raise ValueError("its covariance or precision is not symmetric")


def _car(value: Node, mean: Node, neighbours: Node, alpha: Node, tau: Node) -> Node | None:
    """PyMC's density without its dense matrices, including the constant that it leaves out."""
    size = value.shape[-1]
    if neighbours.sources or neighbours.size != size**2 or alpha.size != 1 or tau.size != 1:
        return None
    weights, alpha, tau = matrices.sparse_constant(neighbours), reshape(alpha, ()), reshape(tau, ())
    degrees = weights.sum(axis=0)
    if abs(weights - weights.T).max() > 1e-8 or (degrees <= 0).any():
        raise ValueError("its `W` must be symmetric and give every node a neighbour")
    scaling, eye = sparse.diags_array(degrees**-0.5), sparse.eye_array(size, format="csr")
    log_det = sparse_log_determinant([(literal(1.0), eye), (alpha, -scaling @ weights @ scaling)])
    limits = [compare(ps.lt, combine(ps.abs, alpha), 1.0), compare(ps.gt, tau, 0.0)]
    tau = checked(tau, "-1 < alpha < 1, tau > 0", np.nan, *limits)

    # `D - alpha W` is `(1 - alpha) D + alpha (D - W)`: squares of values, and of their differences.
    delta, edges = value - mean, sparse.tril(weights, -1, "coo")
    differences = _times(eye[edges.row] - eye[edges.col], delta)
    own = reduced(degrees * combine(ps.sqr, delta), [-1])
    shared = reduced(edges.data * combine(ps.sqr, differences), [-1])
    density = 0.5 * (size * log(tau) + log_det - tau * ((1 - alpha) * own + alpha * shared))
    return checked(density, "-1 < alpha < 1, tau > 0", -np.inf, *limits)
