"""Affine operations of linear algebra: products, solves and convolutions."""

import operator

import numpy as np
import pytensor.sparse as pts
import pytensor.tensor as pt

from tests.fuzz.parameters import cholesky_factor, coefficient, design, positive_definite
from tests.fuzz.shaping import as_matrix, as_vector, at_most, broadcast, sparse_matrix
from tests.fuzz.twin import Twin, contract, derived, product


def _operand(draft, x):
    """Return a vector or matrix, and the subscript of its second axis."""
    x = as_vector(x) if x.ndim != 2 and not draft.one_in(4) else as_matrix(draft, x)
    return x, "k" * (x.ndim - 1)


def _new_length(draft, x, replaced):
    return draft.length(min(draft.size.most_elements * replaced // x.size, 200_000 // replaced))


def matrix_times(draft, x):
    x, k = _operand(draft, x)
    matrix = design(draft, (_new_length(draft, x, x.shape[0]), x.shape[0]))
    return product(f"ij,j{k}->i{k}", draft.pick(operator.matmul, pt.dot), matrix, x)


def times_matrix(draft, x):
    x, k = _operand(draft, x)
    matrix = design(draft, (x.shape[-1], _new_length(draft, x, x.shape[-1])))
    return product(f"{k}j,ji->{k}i", draft.pick(operator.matmul, pt.dot), x, matrix)


def stacked_product(draft, x):
    x = as_matrix(draft, x)
    if draft.one_in(2):
        matrices = design(draft, (2, draft.integer(1, 3), x.shape[0]))
        return product("bij,jk->bik", operator.matmul, matrices, x)
    matrices = design(draft, (x.shape[0], draft.integer(1, 3), x.shape[1]))
    return product("bij,bj->bi", pt.matvec, matrices, x)


def row_sums(draft, x):
    x = as_vector(at_most(draft, x, 70))
    matrix = design(draft, (draft.length(draft.size.most_elements), x.size))
    return product("ij,j->i", lambda a, x: (a * x).sum(axis=-1), matrix, x)


def einsum(draft, x):
    x = as_matrix(draft, x)
    subscripts = draft.step(["nij,ij->n", "ij,ij->i", "ni,ij->jn", "j,ij->ji", "in,ij->n"])
    lengths = {"i": x.shape[0], "j": x.shape[1], "n": draft.integer(1, 4)}
    weights = design(draft, tuple(lengths[axis] for axis in subscripts.split(",")[0]))
    return product(subscripts, lambda a, x: pt.einsum(subscripts, a, x), weights, x)


def tensordot(draft, x):
    x = as_matrix(draft, x)
    return product("nij,ij->n", pt.tensordot, design(draft, (3, *x.shape)), x)


def kron(draft, x):
    return derived(
        pt.linalg.kron,
        lambda a, x: contract("ab,ij->aibj", a, x).reshape(2 * len(x), 2 * x.shape[1], -1),
        design(draft, (2, 2)),
        as_matrix(draft, x),
    )


def sparse_product(draft, x):
    x, k = _operand(draft, x)
    if draft.one_in(3):
        matrix = sparse_matrix(draft, x.shape[-1], _new_length(draft, x, x.shape[-1]))
        return product(f"{k}j,ji->{k}i", pts.dot, x, matrix)
    matrix = sparse_matrix(draft, _new_length(draft, x, x.shape[0]), x.shape[0])
    return product(f"ij,j{k}->i{k}", pts.structured_dot if k else pts.dot, matrix, x)


def correlate(draft, x):
    x, k = _operand(draft, at_most(draft, x, 140))
    return product(f"ij,j{k}->i{k}", operator.matmul, cholesky_factor(draft, x.shape[0]), x)


def solve(draft, x):
    x, _ = _operand(draft, at_most(draft, x, 140))
    size, linalg = x.shape[0], pt.linalg
    kind = draft.step(["general", "positive", "inverse", "lower", "upper", "cho_solve"])
    if kind in ("lower", "upper", "cho_solve"):
        matrix = cholesky_factor(draft, size)
    else:
        skew = draft.rng.standard_normal((size, size)) * (kind != "positive") / size
        matrix = draft.data(positive_definite(draft.rng, size) + skew - skew.T)
    # (the call, the matrix that it inverts)
    call, inverted = {
        "general": (linalg.solve, np.asarray),
        "positive": (lambda a, x: linalg.solve(a, x, assume_a="pos"), np.asarray),
        "inverse": (lambda a, x: linalg.inv(a) @ x, np.asarray),
        "lower": (lambda a, x: linalg.solve_triangular(a, x, lower=True), np.asarray),
        "upper": (lambda a, x: linalg.solve_triangular(a.T, x, lower=False), np.transpose),
        "cho_solve": (lambda a, x: linalg.cho_solve((a, True), x), lambda a: a @ a.T),
    }[kind]

    def compute(points):
        right = x(points)
        solved = np.linalg.solve(inverted(matrix(points)[..., 0]), right.reshape(size, -1))
        return solved.reshape(right.shape)

    return Twin(call(matrix.symbolic, x.symbolic), compute, x.shape)


def convolve(draft, x):
    x, width, mode = as_vector(x), draft.integer(1, 4), draft.step(["full", "valid"])
    kernel = broadcast(coefficient(draft, (width,)), (width,))
    overhang = min(width, x.size) - 1 if mode == "valid" else 0

    def numeric(signal, kernel):
        full = sum(
            np.pad(signal * kernel[lag], [(lag, width - 1 - lag), (0, 0)]) for lag in range(width)
        )
        return full[overhang : len(full) - overhang]

    order = draft.pick(1, -1)
    return derived(lambda *v: pt.signal.convolve1d(*v[::order], mode=mode), numeric, x, kernel)


PRODUCTS = [matrix_times, times_matrix, stacked_product, row_sums, einsum, tensordot, kron]
PRODUCTS += [sparse_product, correlate, solve, convolve]
