"""How PyTensor's dense and sparse linear algebra is restated."""

from operator import itemgetter
from typing import Any

import numpy as np
import pytensor.scalar as ps
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.sparse import math as sparse_math
from pytensor.sparse.basic import DenseFromSparse
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det
from pytensor.tensor.math import Dot
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.subtensor import Subtensor
from scipy import sparse
from scipy.linalg import block_diag

from pymc_lgs.graph import internals, linalg, ops
from pymc_lgs.graph.determinant import determinant
from pymc_lgs.graph.elementwise import cast
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, Nodes, literal, widened
from pymc_lgs.graph.scan import vectorize
from pymc_lgs.graph.trace import Tracer, opaque, translate

_ON_STACKS = (Det, Dot, Cholesky, MatrixInverse, Solve, SolveTriangular, CholeskySolve)


@translate.register
def _(op: Blockwise, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    if isinstance(op.core_op, _ON_STACKS):
        return list(translate(op.core_op, apply, inputs, tracer))
    axes = op.batch_ndim(apply)
    if isinstance(op.core_op, Subtensor) and op.core_op.idx_list == (0,):
        source, index = inputs
        if not index.sources and np.prod(source.shape[:axes]) == 1:  # as in `pt.interp`
            with ops.as_written():
                return [ops.move(itemgetter((*[0] * axes, constant(index))), source)]
    leading = np.broadcast_shapes(*(node.shape[:axes] for node in inputs))
    length = int(np.prod(leading))
    cores, stacks = [], {}
    for node in inputs:
        shape = node.shape[axes:]
        if np.prod(node.shape[:axes]) == 1:
            cores.append(ops.reshape(node, shape))
        elif node.dtype != FLOAT and not node.sources and _all_alike(constant(node), axes):
            cores.append(literal(constant(node)[(0,) * axes]))  # a shape or an index
        else:
            cores.append(tracer.input("one of a stack", shape, node.dtype))
            stacks[cores[-1]] = ops.reshape(ops.broadcast(node, leading + shape), (length, *shape))
    blanks = [v.type.clone(shape=core.shape)() for v, core in zip(apply.inputs, cores)]
    outputs = tracer.call(op.core_op.make_node(*blanks).outputs, dict(zip(blanks, cores)))
    return [ops.reshape(n, leading + n.shape[1:]) for n in vectorize(outputs, stacks, length)]


def _all_alike(stack: Any, axes: int) -> bool:
    return stack.size > 0 and bool((stack == stack[(0,) * axes]).all())


@translate.register
def _(op: Dot, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    product = linalg.matmul(inputs[0], inputs[1], internals.is_covariance_from_chol(apply))
    return [cast(product, widened(apply.outputs[0].type.dtype))]


@translate.register
def _(op: Cholesky, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    if op.lower:
        return [linalg.cholesky(inputs[0])]
    return [linalg.transpose(linalg.cholesky(linalg.transpose(inputs[0])))]


@translate.register
def _(op: MatrixInverse, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [linalg.inverse(inputs[0])]


@translate.register
def _(op: Det, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return [determinant(inputs[0])]


@translate.register(Solve | SolveTriangular | CholeskySolve)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    matrix, right = inputs
    if op.b_ndim == 1:
        right = ops.reshape(right, (*right.shape, 1))
    if isinstance(op, CholeskySolve):
        lower = matrix if op.lower else linalg.transpose(matrix)
        result = linalg.solve(linalg.transpose(lower), linalg.solve(lower, right, "lower"), "upper")
    elif isinstance(op, SolveTriangular):
        if op.unit_diagonal:
            matrix = ops.combine(ps.switch, np.eye(matrix.shape[-1], dtype=bool), 1.0, matrix)
        result = linalg.solve(matrix, right, "lower" if op.lower else "upper")
    else:
        result = linalg.solve(_as_assumed(op, matrix), right)
    return [ops.reshape(result, result.shape[:-1]) if op.b_ndim == 1 else result]


def _as_assumed(op: Any, matrix: Node) -> Node:
    """Return the matrix that SciPy reads, given what it is told to assume."""
    if op.assume_a in ("gen", "general"):
        return matrix
    below = np.subtract.outer(*[np.arange(matrix.shape[-1])] * 2)
    band = {"diagonal": below == 0, "tridiagonal": abs(below) <= 1, "banded": below == below}
    if op.assume_a in band:
        return ops.combine(ps.switch, band[op.assume_a], matrix, 0.0)
    triangle = below >= 0 if op.lower else below <= 0
    return ops.combine(ps.switch, triangle, matrix, linalg.transpose(matrix))


@translate.register
def _(op: BlockDiagonal, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    starts = np.cumsum([1, *(node.size for node in inputs)])
    blocks = [a + np.arange(node.size).reshape(node.shape) for a, node in zip(starts, inputs)]
    return [ops.take(block_diag(*blocks), literal(0.0), *inputs)]


@translate.register
def _(op: Convolve1d, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    kernel, signal = sorted(inputs[:2], key=lambda node: node.size)
    if inputs[2].sources or FLOAT not in (kernel.dtype, signal.dtype):
        return opaque(apply, inputs)
    positions = np.pad(np.arange(1, signal.size + 1), (kernel.size - 1) * int(constant(inputs[2])))
    windows = ops.take(sliding_window_view(positions, kernel.size), literal(0.0), signal)
    flipped = ops.move(itemgetter((slice(None, None, -1), None)), kernel)
    return [ops.reshape(linalg.matmul(windows, flipped), [-1])]


@translate.register
def _(op: DenseFromSparse, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    # Not evaluated until something needs the dense matrix, which may be never.
    return [Node(ops.Opaque(apply, 0), inputs, inputs[0].shape, inputs[0].dtype)]


@translate.register(sparse_math.Dot | sparse_math.StructuredDot)
def _(op: Any, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    left, right = inputs
    dense = [not hasattr(v.type, "format") for v in apply.inputs]
    if dense == [False, True] and not left.sources:
        matrix = sparse.kron(constant(left), sparse.eye_array(int(np.prod(right.shape[1:]))))
        operand, shape = right, (left.shape[0], *right.shape[1:])
    elif dense == [True, False] and not right.sources:
        matrix = sparse.kron(sparse.eye_array(int(np.prod(left.shape[:-1]))), constant(right).T)
        operand, shape = left, (*left.shape[:-1], right.shape[1])
    else:
        return opaque(apply, inputs)
    if matrix.shape[1] != operand.size:
        raise ValueError(f"the shapes {left.shape} and {right.shape} do not fit in a product")
    return [ops.linear(matrix, operand, shape)]
