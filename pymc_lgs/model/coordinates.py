"""Coordinates of our own, for variables whose coordinates in PyMC would be costly or hard."""

from functools import reduce
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
from pymc.distributions.transforms import CholeskyCovPacked, ZeroSumTransform
from scipy import sparse

from pymc_lgs.graph.node import Node, Shape, literal
from pymc_lgs.graph.ops import combine, linear
from pymc_lgs.graph.trace import Tracer


class Coordinates(NamedTuple):
    """A variable as a function of other coordinates, and a log density that goes with them."""

    input: Node
    value: Node
    log_density: Node


def zero_sum_axes(rv: Any, transform: Any) -> list[int]:
    """Return the axes over which a variable's transform makes it sum to zero."""
    if type(transform) is ZeroSumTransform:
        return sorted(axis % rv.ndim for axis in transform.zerosum_axes)
    if type(transform).__module__.startswith("pymc.dims") and transform.name == "zerosum":
        return sorted(rv.type.dims.index(dim) for dim in transform.dims)
    return []


def zero_sum(name: str, shape: Shape, axes: list[int], tracer: Tracer) -> Coordinates:
    """Span the arrays that sum to zero with a sparse basis; the log density is its Jacobian.

    PyMC's orthonormal basis is dense. Here each coordinate moves mass along one edge of a binary
    tree over the elements, and the tree's Gram determinant is its number of nodes.
    """
    bases = [_tree_edges(n) if k in axes else sparse.eye_array(n) for k, n in enumerate(shape)]
    free = tracer.input(name, tuple(basis.shape[1] for basis in bases))
    volume = sum(free.size / (shape[k] - 1) * np.log(shape[k]) / 2 for k in axes if shape[k] > 1)
    return Coordinates(free, linear(reduce(sparse.kron, bases), free, shape), literal(volume))


def _tree_edges(nodes: int) -> sparse.coo_array:
    edges = np.arange(nodes - 1)
    places = (np.concatenate([edges + 1, edges // 2]), np.tile(edges, 2))
    return sparse.coo_array((np.repeat([1.0, -1.0], nodes - 1), places), (nodes, nodes - 1))


def steps(transform: Any) -> list[Any]:
    """Return the transforms that a chain applies in turn, from the value to its coordinates."""
    if not hasattr(transform, "transform_list"):
        return [transform]
    return [step for part in transform.transform_list for step in steps(part)]


def is_circular(transform: Any) -> bool:
    """Whether a transform reads its coordinates as angles."""
    return getattr(steps(transform)[-1], "name", None) == "circular"


def is_packed_factor(transform: Any, shape: Shape) -> bool:
    """Whether a variable is the packed Cholesky factor of one covariance matrix."""
    return type(transform) is CholeskyCovPacked and len(shape) == 1


def packed_factor(name: str, shape: Shape, tracer: Tracer) -> Coordinates:
    """Give each row by its log sd and its partial correlations; the log density is the Jacobian.

    PyMC leaves the entries below the diagonal as they are. They must shrink with their row's sd,
    which makes a funnel wherever the data allow that sd to be zero.
    """
    row, column = np.tril_indices(isqrt(2 * shape[0]))
    diagonal, same_row = row == column, row[:, None] == row
    free = tracer.input(name, shape)
    log_sech = np.log(2) - free - combine(ps.softplus, -2 * free)
    log_sd = linear(same_row & diagonal, free, shape)
    # What the entries before it have left of its row's length.
    log_room = log_sd + linear(same_row & (column < column[:, None]), log_sech, shape)
    share = combine(ps.switch, diagonal, 1.0, combine(ps.tanh, free))
    jacobian = combine(ps.switch, diagonal, (row + 1.0) * free, (row - column) * log_sech)
    return Coordinates(free, share * combine(ps.exp, log_room), jacobian)
