"""Affine ways to bring an expression to the shape that the next step needs."""

from math import prod

import numpy as np
import pytensor.sparse as pts
import pytensor.tensor as pt
from scipy import sparse

from tests.fuzz.parameters import design
from tests.fuzz.twin import derived, fixed, product


def as_vector(x):
    return x if x.ndim == 1 else x.ravel()


def as_matrix(draft, x):
    if x.ndim == 2:
        return x
    rows = draft.pick(*(n for n in range(1, x.size + 1) if x.size % n == 0))
    return x.reshape(rows, x.size // rows)


def with_axis(draft, x):
    """Return `x` with at least one axis, and one of its axes."""
    x = x if x.ndim else x[None]
    return x, draft.integer(0, x.ndim - 1)


def broadcast(x, shape):
    return derived(
        lambda x: pt.broadcast_to(x, shape), lambda x: np.broadcast_to(x, (*shape, x.shape[-1])), x
    )


def sparse_matrix(draft, rows, columns):
    places = (np.repeat(np.arange(rows), 2), draft.rng.integers(columns, size=2 * rows))
    matrix = sparse.coo_matrix((draft.rng.standard_normal(2 * rows), places), (rows, columns))
    matrix = matrix.asformat(draft.pick("csr", "csc"))
    return fixed(matrix.toarray(), pts.as_sparse_variable(matrix))


def fitted(draft, x, shape):
    if x.shape == shape:
        return x
    size = prod(shape)
    if x.size == size:
        return x.reshape(*shape)
    if not x.ndim:
        return broadcast(x, shape)
    x = as_vector(x)
    way = draft.step(["by index", "by matrix", "by sparse matrix"])
    if way == "by index" or x.size * size > 200_000:
        return x[draft.rng.integers(x.size, size=shape)]
    if way == "by matrix":
        x = product("ij,j->i", lambda a, x: a @ x, design(draft, (size, x.size)), x)
    else:
        x = product("ij,j->i", pts.dot, sparse_matrix(draft, size, x.size), x)
    return x if len(shape) == 1 else x.reshape(*shape)


def at_most(draft, x, most):
    return x if x.size <= most else fitted(draft, x, draft.shape(most))


def companion(draft, shape):
    """Return another expression in the latents, of the given shape."""
    return fitted(draft, draft.pick(*draft.pool), shape)
