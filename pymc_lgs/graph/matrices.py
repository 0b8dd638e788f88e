"""Recognise a matrix that is diagonal, or sparse, whatever its inputs are."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod

import numpy as np
import pytensor.scalar as ps
from pytensor.sparse.basic import DenseFromSparse
from scipy import sparse

from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise, broadcast_from, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import Cholesky, unpadded
from pymc_lgs.graph.node import FLOAT, Node, literal, ordered
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array, pick
from pymc_lgs.runtime.chunks import CACHED_FLOATS, row_slices

type SparseTerms = list[tuple[Node, sparse.csr_array]]
"""The matrix that is a sum of scalars times constant matrices."""

type _Polynomial = dict[tuple[Node, ...], sparse.csr_array]

_SPARSE_BELOW = 0.1
_MOST_TERMS = 16
_MASKS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.logical_or,
    "mul": np.logical_and,
    "truediv": lambda numerator, denominator: numerator,
}


def diagonal_of(matrices: Node) -> Node | None:
    """Return the diagonals of a stack of square matrices, or None if more may be filled."""
    filled = _filled(matrices) if matrices.sources else constant(matrices)
    return diagonals(matrices) if _is_diagonal(filled) else None


def diagonals(matrices: Node) -> Node:
    """Return the diagonals of any stack of square matrices, computing nothing else if possible."""
    size = matrices.shape[-1]
    positions = np.add.outer(np.arange(0, matrices.size, size**2), (size + 1) * np.arange(size))
    return ops.reshape(_elements(matrices, positions.ravel()), matrices.shape[:-1])


def has_positive_diagonal(matrices: Node) -> Node:
    """Return whether each diagonal element is positive, or else zero whatever the inputs are."""
    varying = np.linalg.diagonal(_filled(matrices))
    return ops.compare(ps.or_, ops.compare(ps.gt, diagonals(matrices), 0.0), ~varying)


def _is_diagonal(values: Array) -> bool:
    if np.diagonal(values, -1, -2, -1).any():
        return False
    return np.count_nonzero(values != 0) == np.count_nonzero(np.linalg.diagonal(values))


def _filled(node: Node) -> Array:
    """Return which elements may be other than zero."""
    masks: dict[Node, Array] = {}
    for each in ordered([node], _zeros_come_from):
        operands, mask = [masks[source] for source in _zeros_come_from(each)], np.array(True)
        match each.op:
            case _ if not each.sources:
                mask = constant(each) != 0
            case Elementwise(name=name) if operands:
                mask = _MASKS[name](*operands)
            case ops.Reshape() | ops.Move():
                mask = each.op.run(*(operand[None] for operand in operands))[0]
            case ops.Check():
                mask = operands[0]
            case Cholesky() if _is_diagonal(operands[0]):
                mask = np.eye(each.shape[-1], dtype=bool)
        masks[each] = np.broadcast_to(mask, each.shape)
    return masks[node]


def _zeros_come_from(node: Node) -> Sequence[Node]:
    if not node.sources:
        return ()
    if isinstance(node.op, ops.Check | Cholesky):
        return node.inputs[:1]
    keeps_zeros = isinstance(node.op, ops.Reshape | ops.Move)
    return node.inputs if keeps_zeros or any(named(node, name) for name in _MASKS) else ()


def _elements(node: Node, positions: Array) -> Node:
    """Return some elements of a node, computing no others where that can be helped."""
    if not node.sources:
        return literal(pick(constant(node), positions))
    if isinstance(op := node.op, ops.Reshape):
        return _elements(node.inputs[0], positions)
    if isinstance(op, Elementwise) and node.size > len(positions):
        operands = (_elements(n, broadcast_from(n, node, positions)) for n in node.inputs)
        return elementwise(op.scalar, *operands, dtype=node.dtype)
    if isinstance(op, ops.Move):
        moved = pick(op.positions, positions)
        first, last = np.searchsorted(op.starts, [moved.min(), moved.max()], "right") - 1
        if first == last:
            return _elements(node.inputs[first], moved - op.starts[first])
    return ops.take(positions, node)


def sparse_constant(node: Node) -> sparse.csr_array:
    """Return one constant matrix as a sparse array, without making it dense on the way."""
    if (given := _given_sparse(node)) is not None:
        return given
    matrix = _stored(node)
    return _compressed(matrix.T).T.tocsr() if matrix.flags.f_contiguous else _compressed(matrix)


def if_mostly_zeros(node: Node) -> sparse.csr_array | None:
    """Return a constant matrix as a sparse array, or None if a sample of it is well filled."""
    if _given_sparse(node) is None:
        sample = _stored(node)[:: 1 + node.shape[-2] // 64]
        if np.count_nonzero(sample) >= _SPARSE_BELOW * sample.size:
            return None
    return sparse_constant(node)


def _given_sparse(node: Node) -> sparse.csr_array | None:
    node = unpadded(node)
    if isinstance(node.op, ops.Opaque) and isinstance(node.op.apply.op, DenseFromSparse):
        node = node.inputs[0]
    return sparse.csr_array(node.value, dtype=float) if sparse.issparse(node.value) else None


def _stored(node: Node) -> Array:
    """Return a matrix as it is stored: indicators often take an eighth of the memory."""
    shape = node.shape[-2:]
    while isinstance(node.op, ops.Reshape) or (named(node, "cast") and node.dtype == FLOAT):
        node = node.inputs[0]
    return constant(node).reshape(shape)


def _compressed(matrix: Array) -> sparse.csr_array:
    """Return ``csr_array(matrix)`` as floats, several times faster than SciPy does."""
    width, found = matrix.shape[1], {}

    def read(chunks: Sequence[slice]) -> None:
        for rows in chunks:
            places = np.flatnonzero(matrix[rows] != matrix.dtype.type(0))
            found[rows.start] = places + rows.start * width

    blas.in_parallel(read, row_slices(len(matrix), 4 * CACHED_FLOATS // width), least=4)
    places = np.concatenate([found[start] for start in sorted(found)])
    row = places // width
    column, pointers = places - row * width, np.zeros(len(matrix) + 1, int)
    np.cumsum(np.bincount(row, minlength=len(matrix)), out=pointers[1:])
    return sparse.csr_array((matrix[row, column].astype(float), column, pointers), matrix.shape)


def sparse_terms(matrix: Node) -> SparseTerms | None:
    """Write one square matrix as a sum of scalars times sparse symmetric constants, if it is one.

    Sums, multiples and products are followed, as in ``tau * (I - rho * W).T @ (I - rho * W)``.
    """
    shape, found = matrix.shape[-2:], dict[Node, _Polynomial]()

    def operands(node: Node) -> list[Node]:
        return [n for n in node.inputs if n.size > 1] if node.sources else []

    for node in ordered([matrix], operands):
        if node.shape[-2:] != shape or node.size != prod(shape):
            return None
        terms = _polynomial(node, [found[n] for n in operands(node)])
        if terms is None or len(terms) > _MOST_TERMS:
            return None
        found[node] = terms
    if not all(map(_is_symmetric, found[matrix].values())):
        return None
    return [(prod(key, start=literal(1.0)), part) for key, part in found[matrix].items()]


def _is_symmetric(matrix: sparse.csr_array) -> bool:
    return bool((abs(matrix - matrix.T) - 1e-12 * abs(matrix)).max() <= 0)


def _polynomial(node: Node, operands: list[_Polynomial]) -> _Polynomial | None:
    """Return the constant matrix that each product of scalars multiplies."""
    if not node.sources:
        return None if (matrix := if_mostly_zeros(node)) is None else {(): matrix}
    scalars = [ops.reshape(n, ()) for n in node.inputs if n.size == 1]
    match node.operation, operands, scalars:
        case "reshape", [same], []:
            terms = list(same.items())
        case "indexing", [mirror], [] if getattr(node.op.function, "func", None) is np.transpose:
            terms = [(key, part.T.tocsr()) for key, part in mirror.items()]
        case "neg", [right], []:
            terms = [(key, -part) for key, part in right.items()]
        case "add" | "sub" as name, [left, right], []:
            sign = 1 if name == "add" else -1
            terms = [*left.items(), *((key, sign * part) for key, part in right.items())]
        case "mul", [rest], [scalar]:
            terms = [((*key, scalar), part) for key, part in rest.items()]
        case "truediv", [rest], [scalar] if node.inputs[1].size == 1:
            scalar = ops.combine(ps.reciprocal, scalar)
            terms = [((*key, scalar), part) for key, part in rest.items()]
        case "matrix product", [left, right], []:
            terms = [(a + b, left[a] @ right[b]) for a, b in product(left, right)]
        case _:
            return None
    total: _Polynomial = {}
    for key, part in terms:
        key = tuple(sorted(key, key=lambda scalar: scalar.serial))
        total[key] = total[key] + part if key in total else part
    return total
