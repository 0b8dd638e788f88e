"""The unknowns in which a model is solved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.errors import TooLargeError, quoted
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.elementwise import named
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, literal
from pymc_lgs.graph.scan import vectorize

_LONG_WALK = 4096
_MOST_ELEMENTS = 50_000_000
# Scaling by a power of two is exact, and this one makes any offset vanish beside the slope.
_PROBE = 2.0**100


class UnplannedError(Exception):
    """An expression needs columns that the problem was not given."""


@dataclass
class Columns:
    """The unknowns: the latents, then *implied* nodes, which an equation ties to the latents.

    A running sum or a scan's state is implied: in terms of its own elements a model stays sparse.
    """

    inputs: Sequence[Node]
    imply: bool = True
    """Whether recurrences may be implied. If not, they are written out as dense matrices."""
    join_starts: bool = True
    """Whether `as_levels` may move a walk's start into its sum."""
    levels: dict[Node, Node] = field(default_factory=dict)
    starts: dict[Node, int] = field(default_factory=dict)
    written_out: dict[Node, Node] = field(default_factory=dict)
    count: int = 0
    closed: bool = False

    def __post_init__(self) -> None:
        self.latents = sum(node.sources for node in self.inputs)
        self._start_sources = 0
        for node in self.inputs:
            self.start(node)

    def start(self, node: Node) -> int:
        """Return the column of a node's first element, making room for it if need be."""
        if node not in self.starts:
            if self.closed:
                raise UnplannedError
            self.starts[node] = self.count
            self.count += node.size
        return self.starts[node]

    def inputs_of(self, node: Node) -> list[Node]:
        """Return the latents that a node may depend on."""
        return [latent for latent in self.inputs if latent.sources & node.sources]

    def depending(self, node: Node) -> int:
        """Return the number of their elements."""
        return sum(latent.size for latent in self.inputs_of(node))

    def as_levels(self, node: Node) -> Node | None:
        """Return ``start + scale * cumsum(steps)`` as one running sum, if the node is such a sum.

        Over many steps, the data tell the start from the sum so much worse than they tell the
        total that float64 would not do. The total makes the better unknown.
        """
        if node in self.levels or self.closed or not (self.imply and self.join_starts):
            return self.levels.get(node)
        if node.size < _LONG_WALK or not named(node, "add"):
            return None
        (start, walk), scale = sorted(node.inputs, key=lambda n: n.size), 1.0
        if named(walk, "mul"):
            factor, rest = sorted(walk.inputs, key=lambda n: n.size)
            if factor.size == 1 and not factor.sources:
                scale, walk = constant(factor).item(), rest
        if not isinstance(walk.op, ops.CumSum) or walk in self.starts or walk in self.written_out:
            return None
        axis, own = walk.op.axis, start.sources & self.latents
        if start.shape[axis] > 1 or walk.shape != node.shape or not (own and scale):
            return None
        # A sum must not come to be defined by itself.
        if walk.sources & (own | self._start_sources):
            return None
        self._start_sources |= own
        offset = ops.combine(ps.true_div, start, scale)
        is_first = np.eye(node.shape[axis], 1).reshape(-1, *[1] * (-1 - axis))
        first = ops.combine(ps.mul, is_first, offset)
        total = Node(walk.op, [ops.combine(ps.add, walk.inputs[0], first)], node.shape)
        self.written_out[walk] = ops.combine(ps.sub, total, offset)
        self.levels[node] = ops.combine(ps.mul, scale, total)
        return self.levels[node]


def as_matrix_product(node: Node, latents: Sequence[Node]) -> Node:
    """Return a node equal to `node`, which has been proved affine in the inputs `latents`.

    It runs the node on unit vectors. This suits a recurrence that is driven by a few latents, such
    as a regression with carry-over.
    """
    ends = np.cumsum([0, *(latent.size for latent in latents)])
    count = int(ends[-1])
    if count * max(count, node.size) > _MOST_ELEMENTS:
        raise TooLargeError(
            f"A recurrence in {quoted(latent.op.name for latent in latents)} has {node.size:,} "
            f"states that each depend on up to {count:,} latents. Give its noise a triangular "
            "loading with a shock for each state, or solve it with `StateSpaceSystem`."
        )
    probes = _PROBE * np.eye(count + 1, count, -1)
    stacks = {
        latent: literal(probes[:, a:b].reshape(count + 1, *latent.shape))
        for latent, a, b in zip(latents, ends, ends[1:])
    }
    [images] = vectorize([node], stacks, count + 1)
    images = ops.reshape(images, (count + 1, node.size))
    offset, moved = (ops.move(itemgetter(rows), images) for rows in (0, slice(1, None)))
    slopes = ops.combine(ps.true_div, ops.combine(ps.sub, moved, offset), _PROBE)
    vector = ops.take(np.arange(count)[:, None], *latents)
    product = ops.reshape(linalg.matmul(linalg.transpose(slopes), vector), [-1])
    return ops.reshape(ops.combine(ps.add, product, offset), node.shape)
