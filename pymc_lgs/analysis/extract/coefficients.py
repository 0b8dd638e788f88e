"""The functions of the hyperparameters that multiply a model's latents, each numbered once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.analysis.extract.entries import nonzero, times
from pymc_lgs.graph import ops
from pymc_lgs.graph.elementwise import Elementwise, broadcast_from, cast, elementwise
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import FLOAT, Node, literal, ordered
from pymc_lgs.problem.parametric import Entries
from pymc_lgs.runtime.arrays import Array, distinct, is_repeated, pick, repeated

SMALL = 64
"""Arrays of up to this many elements are evaluated as they stand."""

_DEEPEST = 16
_ROUNDINGS = {"ceil", "floor", "intdiv", "roundhalfawayfromzero", "roundhalftoeven", "trunc"}
_STEPS = {"clip", "max", "maximum", "min", "minimum", *_ROUNDINGS}
# f(s * x) == f(s) * f(x) for positive s
_MULTIPLICATIVE = {"abs", "mul", "pow", "reciprocal", "sign", "sqr", "sqrt", "truediv"}


class Scaled(NamedTuple):
    """The flat array ``scale * coefficients[ids]``."""

    scale: Array
    ids: Array

    def at(self, elements: Array) -> "Scaled":
        """Return some of the elements."""
        return Scaled(pick(self.scale, elements), pick(self.ids, elements))


class Coefficients:
    """A growing table of coefficients.

    An array such as ``sigma[group] / sqrt(n)`` enters as a constant scale times one coefficient
    for each group, so that evaluating the table costs nothing for each row of data.
    The coefficients are the elements of `nodes`, end to end. The first is the number 1.
    """

    def __init__(self) -> None:
        self.nodes = [literal(np.ones(1))]
        self._starts = [0, 1]
        self._registered: dict[Node, int] = {}
        self._factored: dict[Node, Scaled] = {}
        self._scalars: dict[tuple, int] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def register(self, node: Node) -> int:
        """Return the number of a node's first element. The others follow in C order."""
        if node not in self._registered:
            self._registered[node] = len(self)
            self.nodes.append(cast(node, FLOAT))
            self._starts.append(len(self) + node.size)
        return self._registered[node]

    def multiply(self, entries: Entries, factor: Scaled) -> Entries:
        """Return the entries, each times its element of `factor`, without those that vanish."""
        ids = entries.coefficient
        if factor.ids.any() if not is_repeated(factor.ids) else factor.ids[0]:
            ids = factor.ids if ids is None else self._product(ids, factor.ids)
        return nonzero(entries._replace(value=times(entries.value, factor.scale), coefficient=ids))

    def _product(self, left: Array, right: Array) -> Array:
        both = (left != 0) & (right != 0)
        if both.all():
            return self.apply(ps.mul, left, right)
        ids = left + right
        ids[both] = self.apply(ps.mul, left[both], right[both])
        return ids

    def reciprocal(self, factor: Scaled) -> Scaled:
        """Return one over each element."""
        scale, ids = factor
        inverse = repeated(1 / scale[0], len(scale)) if is_repeated(scale) else 1 / scale
        return Scaled(inverse, self.apply(ps.reciprocal, ids) if ids.any() else ids)

    def apply(self, scalar: Any, *ids: Array) -> Array:
        """Return the numbers of an elementwise function of numbered coefficients."""
        first, numbers = distinct(ids)

        def registered() -> int:
            return self.register(elementwise(scalar, *(self._gather(a[first]) for a in ids)))

        if len(first) != 1:
            return numbers + registered() if len(first) else numbers
        key = (scalar, *(int(a[0]) for a in ids))
        if key not in self._scalars:
            self._scalars[key] = registered()
        return repeated(self._scalars[key], len(numbers))

    def _gather(self, ids: Array) -> Node:
        starts = np.array(self._starts)
        holder = np.searchsorted(starts, ids, side="right") - 1
        used, slot = np.unique(holder, return_inverse=True)
        nodes = [self.nodes[k] for k in used]
        positions = ids - starts[holder] + np.cumsum([0, *(node.size for node in nodes)])[slot]
        if len(nodes) == 1 and np.array_equal(positions, np.arange(nodes[0].size)):
            return ops.reshape(nodes[0], ids.shape)
        return ops.take(positions, *nodes)

    def never_zero(self, ids: Array) -> Array:
        """Return which coefficients are safe to divide by: zero at isolated values at most."""
        safe = np.ones(len(self), bool)
        for k in np.unique(np.searchsorted(self._starts, np.unique(ids), side="right") - 1):
            node = self.nodes[k]
            below = ordered([node], lambda n: n.inputs if n.sources else ())
            inputs = [n for n in below if n.sources and not n.inputs]
            generic = (0.3 + 0.1 * np.cos(np.arange(n.size) + n.size) for n in inputs)
            batches = [x.reshape(1, *n.shape).astype(n.dtype) for x, n in zip(generic, inputs)]
            values = Evaluator([node], inputs)(*batches)[0].ravel()
            safe[self._starts[k] : self._starts[k + 1]] = (values != 0) & _is_analytic(node)
        return safe[ids]

    def factored(self, node: Node, depth: int = 0) -> Scaled:
        """Return a node that is free of latents as constants times coefficients."""
        if not node.sources:
            return Scaled(constant(node).astype(float, copy=False), repeated(0, node.size))
        if node not in self._factored:
            found = self._look_inside(node, depth + 1) if depth < _DEEPEST else None
            self._factored[node] = found or self._whole(node, repeated(1.0, node.size))
        return self._factored[node]

    def _whole(self, node: Node, scale: Array) -> Scaled:
        return Scaled(scale, self.register(node) + np.arange(node.size))

    def _look_inside(self, node: Node, depth: int) -> Scaled | None:
        op = node.op
        if isinstance(op, ops.Reshape):
            return self.factored(node.inputs[0], depth)
        if isinstance(op, ops.Move):
            first, *others = parts = [self.factored(source, depth) for source in node.inputs]
            if others:
                first = Scaled(*(np.concatenate([a.ravel() for a in both]) for both in zip(*parts)))
            return first.at(op.positions.reshape(-1))
        # Known zeros keep a triangular factor triangular.
        if isinstance(op, Cholesky):
            return self._whole(node, np.tril(np.ones(node.shape)))
        if isinstance(op, ops.Check):
            return self._whole(node, 1.0 * (self.factored(node.inputs[0], depth).scale != 0))
        if node.dtype != FLOAT or (operands := self._operands(node, depth)) is None:
            return None
        if op.name in _MULTIPLICATIVE and (scale := _scale_of(op, operands)) is not None:
            if op.name != "pow":
                return Scaled(scale, self.apply(op.scalar, *(x.ids for x in operands)))
            exponent = repeated(self.register(literal(operands[1].scale[0])), node.size)
            return Scaled(scale, self.apply(op.scalar, operands[0].ids, exponent))
        shortened, numbers = self._shortened(node, operands)
        return Scaled(repeated(1.0, node.size), self.register(shortened) + numbers)

    def _operands(self, node: Node, depth: int) -> list[Scaled] | None:
        """Return the factored operands of a large elementwise operation on floats."""
        if not isinstance(node.op, Elementwise) or node.size <= SMALL:
            return None
        if any(source.sources and source.dtype != FLOAT for source in node.inputs):
            return None
        elements = np.arange(node.size)
        return [self.factored(n, depth).at(broadcast_from(n, node, elements)) for n in node.inputs]

    def _shortened(self, node: Node, operands: list[Scaled]) -> tuple[Node, Array]:
        """Apply the node's operation to each distinct combination of operands only."""
        first, numbers = distinct([array for operand in operands for array in operand])
        inputs = [
            elementwise(ps.mul, literal(scale[first]), self._gather(ids[first]))
            for scale, ids in operands
        ]
        return elementwise(node.op.scalar, *inputs, dtype=node.dtype), numbers

    def condition(self, node: Node) -> Node:
        """Return a short array that is true throughout exactly when `node` is."""
        if (operands := self._operands(node, 0)) is None:
            return node
        if node.op.name in ("gt", "ge") and not operands[1].scale.any():
            operands[0] = operands[0]._replace(scale=np.sign(operands[0].scale))
        return self._shortened(node, operands)[0]


def _is_analytic(node: Node) -> bool:
    """Whether a node has no branch or step in it, so that it cannot be zero on a whole region."""

    def parents(n: Node) -> Sequence[Node]:
        if not n.sources or isinstance(n.op, ops.Label):
            return ()
        return n.inputs[:1] if isinstance(n.op, ops.Check) else n.inputs

    return not any(
        n.sources and (n.dtype != FLOAT or n.operation in _STEPS or isinstance(n.op, ops.Opaque))
        for n in ordered([node], parents)
    )


def _scale_of(op: Elementwise, operands: list[Scaled]) -> Array | None:
    """Return the constant factor of a multiplicative operation, where it can be taken out."""
    if op.name == "pow" and (operands[1].ids.any() or not is_repeated(operands[1].scale)):
        return None
    if op.name in ("pow", "sqrt") and not (operands[0].scale > 0).all():
        return None
    if all(is_repeated(x.scale) for x in operands):
        return repeated(op.run(*(x.scale[:1] for x in operands))[0], len(operands[0].ids))
    scale = op.run(*(x.scale for x in operands))
    return scale if np.isfinite(scale).all() else None
