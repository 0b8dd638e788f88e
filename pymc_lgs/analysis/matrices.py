"""Recognise a matrix that is diagonal, or a multiple of a constant, whatever its inputs are."""

from collections.abc import Callable

import numpy as np

from pymc_lgs.analysis.coefficients import broadcast_from
from pymc_lgs.arrays import Array
from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import unpadded
from pymc_lgs.graph.node import Node, literal, ordered
from pymc_lgs.indices import pick

_MASKS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.logical_or,
    "mul": np.logical_and,
    "truediv": lambda numerator, denominator: numerator,
}


def as_multiple(matrix: Node) -> tuple[Node, Node] | None:
    """Return a scalar that varies and a constant matrix whose product is `matrix`, if any."""
    steps, rest = [], unpadded(matrix)
    while rest.sources:
        if not (named(rest, "mul") or named(rest, "truediv")):
            return None
        inner, scalar = rest.inputs
        if named(rest, "mul") and inner.size == 1:
            inner, scalar = scalar, inner
        if scalar.size != 1:
            return None
        steps.append((rest.op.scalar, ops.reshape(scalar, ())))
        rest = unpadded(inner)
    if not steps:
        return None
    factor = literal(1.0)
    for operation, scalar in steps:
        factor = elementwise(operation, factor, scalar)
    return factor, ops.reshape(rest, matrix.shape)


def diagonal_of(matrices: Node) -> Node | None:
    """Return the diagonals of a stack of square matrices, or None if more may be filled."""
    filled = _filled(matrices) if matrices.sources else constant(matrices)
    if np.diagonal(filled, -1, -2, -1).any():
        return None
    filled = filled != 0
    if np.count_nonzero(filled) > np.count_nonzero(np.diagonal(filled, 0, -2, -1)):
        return None
    size = matrices.shape[-1]
    positions = np.add.outer(np.arange(0, matrices.size, size**2), (size + 1) * np.arange(size))
    return ops.reshape(_elements(matrices, positions.ravel()), matrices.shape[:-1])


def _filled(node: Node) -> Array:
    """Return which elements may be other than zero."""
    masks: dict[Node, Array] = {}
    for each in ordered([node], lambda n: n.inputs if _keeps_zeros(n) else ()):
        if not each.sources:
            masks[each] = constant(each) != 0
        elif not _keeps_zeros(each):
            masks[each] = np.broadcast_to(True, each.shape)
        elif isinstance(each.op, Elementwise):
            operands = [masks[source] for source in each.inputs]
            masks[each] = np.broadcast_to(_MASKS[each.op.name](*operands), each.shape)
        else:
            masks[each] = each.op.run(*(masks[source][None] for source in each.inputs))[0]
    return masks[node]


def _keeps_zeros(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        return bool(node.sources) and node.op.name in _MASKS
    return bool(node.sources) and isinstance(node.op, ops.Reshape | ops.Move)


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
