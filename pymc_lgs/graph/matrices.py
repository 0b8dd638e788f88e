"""Recognise a matrix that is diagonal whatever its inputs are."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise, broadcast_from, elementwise, named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import Node, literal, ordered
from pymc_lgs.runtime.arrays import Array, pick

_MASKS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.logical_or,
    "mul": np.logical_and,
    "truediv": lambda numerator, denominator: numerator,
}


def diagonal_of(matrices: Node) -> Node | None:
    """Return the diagonals of a stack of square matrices, or None if more may be filled."""
    if not _is_diagonal(_filled(matrices) if matrices.sources else constant(matrices)):
        return None
    return diagonals(matrices)


def diagonals(matrices: Node) -> Node:
    """Return the diagonals of any stack of square matrices, computing nothing else if possible."""
    size = matrices.shape[-1]
    positions = np.add.outer(np.arange(0, matrices.size, size**2), (size + 1) * np.arange(size))
    return ops.reshape(_elements(matrices, positions.ravel()), matrices.shape[:-1])


def has_positive_diagonal(matrices: Node) -> Node:
    """Return whether each diagonal element is positive, or else zero whatever the inputs are."""
    varying = np.diagonal(_filled(matrices), 0, -2, -1)
    return ops.compare(ps.or_, ops.compare(ps.gt, diagonals(matrices), 0.0), ~varying)


def _is_diagonal(values: Array) -> bool:
    if np.diagonal(values, -1, -2, -1).any():
        return False
    return np.count_nonzero(values != 0) == np.count_nonzero(np.diagonal(values, 0, -2, -1))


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
