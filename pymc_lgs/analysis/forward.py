"""Write an affine node as a dense matrix times its latents, by running it on unit vectors.

This suits a recurrence that is driven by a few latents, such as a regression with carry-over.
"""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import pytensor.scalar as ps

from pymc_lgs.errors import TooLargeError, quoted
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.node import Node, literal
from pymc_lgs.graph.vectorize import vectorize

_MOST_ELEMENTS = 50_000_000
# Scaling by a power of two is exact, and this one makes any offset vanish beside the slope.
_LEVER = 2.0**100


def as_matrix_product(node: Node, latents: Sequence[Node]) -> Node:
    """Return a node equal to `node`, which has been proved affine in the inputs `latents`."""
    ends = np.cumsum([0, *(latent.size for latent in latents)])
    count = int(ends[-1])
    if count * max(count, node.size) > _MOST_ELEMENTS:
        raise TooLargeError(
            f"A recurrence in {quoted(latent.op.name for latent in latents)} has {node.size:,} "
            f"states that each depend on up to {count:,} latents. Give its noise a triangular "
            "loading with a shock for each state, or solve it with `StateSpaceSystem`."
        )
    probes = _LEVER * np.eye(count + 1, count, -1)
    stacks = {
        latent: literal(probes[:, a:b].reshape(count + 1, *latent.shape))
        for latent, a, b in zip(latents, ends, ends[1:])
    }
    [images] = vectorize([node], stacks, count + 1)
    images = ops.reshape(images, (count + 1, node.size))
    offset, moved = (ops.move(itemgetter(rows), images) for rows in (0, slice(1, None)))
    slopes = ops.combine(ps.true_div, ops.combine(ps.sub, moved, offset), _LEVER)
    vector = ops.take(np.arange(count)[:, None], *latents)
    product = ops.reshape(linalg.matmul(linalg.transpose(slopes), vector), [-1])
    return ops.reshape(ops.combine(ps.add, product, offset), node.shape)
