"""The new elements of a random variable, given its old ones and its parents."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.moments.means import mean as mean_of
from pytensor.compile.mode import Mode
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable
from scipy.linalg import solve_triangular

from pymc_lgs.analysis.extract.coefficients import Coefficients
from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.analysis.split import side_by_side
from pymc_lgs.factors.choose import solve
from pymc_lgs.graph import linalg, ops
from pymc_lgs.graph.elementwise import named
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node, Shape, varying
from pymc_lgs.graph.scan import Loop
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.model.lineage import operation
from pymc_lgs.problem.parametric import (
    CONSTANT,
    ParametricBlock,
    ParametricMap,
    ParametricProblem,
    block_rows,
)
from pymc_lgs.runtime import chunks, costs
from pymc_lgs.runtime.arrays import Array

_LOST_VARIANCE = 1e-6
_FEWEST_DRAWS = 32

type Draw = Callable[[np.random.Generator, Shape, Sequence[Array]], Array]


class Fresh(NamedTuple):
    """An input that the fit knows nothing about.

    Attributes
    ----------
    input : Node
        What is drawn.
    needs : list of Node
        What its distribution depends on.
    draw : callable
        Takes a generator, the shape of the batch to draw, and a batch for each of `needs`.
    density : Node or None
        Its log density, up to a constant, if that is Gaussian.
    is_threadsafe : bool
        Whether `draw` keeps no state and leaves PyTensor's settings alone.
    """

    input: Node
    needs: list[Node]
    draw: Draw
    density: Node | None = None
    is_threadsafe: bool = False


class FreshDraws:
    """Draws `fresh` in turn, and evaluates `outputs`, for batches of the nodes in `given`."""

    def __init__(
        self, outputs: Sequence[Node], fresh: Sequence[Fresh], given: Sequence[Node]
    ) -> None:
        self._outputs, self._steps, known = outputs, [], list(given)
        for item in fresh:
            self._steps.append((item, Evaluator(item.needs, known)))
            known.append(item.input)
        self._last = Evaluator(outputs, known)
        plans = [self._last, *(plan for _, plan in self._steps)]
        self._width = 1 + sum(plan.width for plan in plans)
        self._work = sum(node.size for node in outputs) + sum(plan.work for plan in plans)
        # A user's operation might keep state.
        read = [*outputs, *(node for item in fresh for node in item.needs)]
        foreign = any(isinstance(node.op, ops.Opaque | Loop) for node in varying(read))
        self._is_threadsafe = not foreign and all(item.is_threadsafe for item in fresh)

    def __call__(self, given: Sequence[Array], count: int, rng: np.random.Generator) -> list[Array]:
        """Return `count` draws of each output."""
        drawn = [np.empty((count, *node.shape), node.dtype) for node in self._outputs]

        def fill(rows: slice, rng: np.random.Generator) -> None:
            batches = [batch[rows] for batch in given]
            for item, plan in self._steps:
                size = (rows.stop - rows.start, *item.input.shape)
                batches.append(item.draw(rng, size, plan(*batches)))
            for store, batch in zip(drawn, self._last(*batches)):
                store[rows] = batch

        most = chunks.BATCH_FLOATS // self._width
        if self._is_threadsafe:
            jobs = chunks.slices(count, self._width / 8, min(_FEWEST_DRAWS, most))
            chunks.run_random(fill, jobs, 2 * costs.ELEMENT * count * self._work, rng)
        else:
            chunks.run_random(fill, chunks.row_slices(count, most), 0.0, rng)
        return drawn


def is_elementwise(rv: Any, tracer: Tracer) -> bool:
    """Whether the elements are independent draws from one of PyMC's own distributions."""
    op = operation(rv)
    known = isinstance(op, RandomVariable | SymbolicRandomVariable) and op.ndim_supp == 0
    if not known or isinstance(op, CustomDistRV | CustomSymbolicDistRV):
        return False
    has_signature = isinstance(op, RandomVariable) or op.extended_signature is not None
    return (
        has_signature
        and not any(op.ndims_params)
        and not any(tracer(v).sources & RANDOM for v in rv.owner.op.dist_params(rv.owner))
    )


def parameters_of(rv: Any, tracer: Tracer) -> list[Node]:
    """Return the parameters of an elementwise variable, with the variable's axes."""
    nodes = []
    for parameter in rv.owner.op.dist_params(rv.owner):
        node = tracer(parameter)
        if (own := getattr(parameter.type, "dims", None)) is not None:
            dims = [dim for dim in rv.type.dims if dim not in own] + list(own)
            order = [dims.index(dim) for dim in rv.type.dims]
            node = ops.move(partial(np.transpose, axes=order), ops.padded(node, rv.ndim))
        nodes.append(ops.padded(node, rv.ndim))
    return nodes


def standard_normal(shape: Shape, tracer: Tracer) -> Fresh:
    """Return independent noise."""
    noise = tracer.input("noise", shape)
    density = ops.combine(ps.mul, -0.5, ops.combine(ps.sqr, noise))
    return Fresh(noise, [], lambda rng, size, _: rng.standard_normal(size), density, True)


def elementwise_draw(
    rv: Any, parameters: list[Node], shape: Shape, tracer: Tracer
) -> tuple[Node, Fresh]:
    """Return independent elements of `rv`'s kind."""
    op = operation(rv)
    if type(op) is NormalRV:
        mean, sd = parameters
        sd = ops.checked(sd, "sigma >= 0", np.nan, ops.compare(ps.ge, sd, 0.0))
        noise = standard_normal(shape, tracer)
        return ops.combine(ps.add, mean, ops.combine(ps.mul, sd, noise.input)), noise

    def draw(rng: np.random.Generator, size: Shape, batches: Sequence[Array]) -> Array:
        if isinstance(op, RandomVariable):
            return op.rng_fn(rng, *batches, size)
        with pytensor.config.change_flags(cxx=""):
            mode = Mode(linker="py", optimizer=None)
            rebuilt = op.rebuild_rv(*map(pytensor.tensor.as_tensor, batches), size=size)
            return pm.draw(rebuilt, random_seed=rng, mode=mode)

    value = tracer.input(rv.name, shape, rv.dtype)
    return value, Fresh(value, parameters, draw, is_threadsafe=isinstance(op, RandomVariable))


def elementwise_mean(rv: Any, parameters: list[Node], tracer: Tracer) -> Node:
    """Return the mean of `rv`'s distribution."""
    op = operation(rv)
    if type(op) is NormalRV:
        return parameters[0]
    blanks = [pytensor.tensor.tensor(dtype=n.dtype.name, shape=n.shape) for n in parameters]
    if isinstance(op, RandomVariable):
        copy = op.make_node(rv.owner.inputs[0], None, *blanks).outputs[1]
    else:
        copy = op.rebuild_rv(*blanks)
    return tracer.call([mean_of(copy)], dict(zip(blanks, parameters)))[0]


def _times(matrix: Node, vectors: Node) -> Node:
    column = linalg.matmul(matrix, ops.reshape(vectors, (*vectors.shape, 1)))
    return ops.reshape(column, column.shape[:-1])


def mv_normal_draw(mean: Node, cov: Node, tracer: Tracer) -> tuple[Node, Fresh]:
    """Return independent vectors, one for each of those in `mean`."""
    noise = standard_normal(mean.shape, tracer)
    return ops.combine(ps.add, mean, _times(linalg.cholesky(cov), noise.input)), noise


def white_part(cov: Node) -> Node | None:
    """Return the sum of the diagonal terms of a covariance, if it has any."""
    cov = linalg.unpadded(cov)
    while isinstance(cov.op, ops.Check):
        cov = cov.inputs[0]
    if named(cov, "add"):
        parts = [part for part in map(white_part, cov.inputs) if part is not None]
        return ops.combine(ps.add, *parts) if parts else None
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2] or cov.shape[-1] == 1:
        return None
    pattern = Coefficients().factored(cov).scale.reshape(cov.shape)
    return None if pattern[..., ~np.eye(cov.shape[-1], dtype=bool)].any() else cov


def conditioned(
    mean: Node, covariances: Sequence[Node], old: Node, wanted: Array, tracer: Tracer
) -> tuple[Node, Fresh]:
    """Return the `wanted` positions of an MvNormal whose first positions hold `old`.

    `covariances` are the three matrices from which to read the covariance among old elements,
    between wanted and old ones, and among wanted ones.
    """
    count, known = old.shape[-1], np.arange(old.shape[-1])
    first, cross, last = (
        ops.move(itemgetter((..., rows[:, None], columns)), matrix)
        for matrix, rows, columns in zip(
            covariances, (known, wanted, wanted), (known, known, wanted)
        )
    )
    # One factorisation of the whole judges rounding by the prior variances, not by what is left.
    root = linalg.cholesky(ops.move(_symmetric_blocks, first, cross, last))
    head, tail = slice(count), slice(count, None)
    old_root, link, new_root = (
        ops.move(itemgetter((..., *block)), root)
        for block in ((head, head), (tail, head), (tail, tail))
    )
    old_mean, new_mean = (ops.move(itemgetter((..., at)), mean) for at in (head, wanted))
    deviation = ops.combine(ps.sub, old, old_mean)
    if root.sources:
        whitened = linalg.solve(old_root, ops.reshape(deviation, (*old.shape, 1)), "lower")
        shift = _times(link, ops.reshape(whitened, whitened.shape[:-1]))
    else:
        gain = linalg.solve(linalg.transpose(old_root), linalg.transpose(link), "upper")
        shift = _times(linalg.transpose(gain), deviation)
    noise = standard_normal((*old.shape[:-1], len(wanted)), tracer)
    return ops.combine(ps.add, new_mean, shift, _times(new_root, noise.input)), noise


def continued_root(root: Array, kernel: Array) -> Array:
    """Go on with a pivoted Cholesky factorisation, for the rows that a kernel matrix has gained.

    Each new row gets a column. Factored afresh, the matrix would have another root, under which
    the fitted latents mean something else.
    """
    count, rank = root.shape
    # A column's pivot is the row that it completes, and to which it gives the largest share.
    ends = rank - 1 - (root[:, ::-1] != 0).argmax(axis=1)
    shares = np.nan_to_num(abs(root) / np.linalg.norm(root, axis=1)[:, None])
    pivots = np.where(ends[:, None] == np.arange(rank), shares, 0).argmax(axis=0)
    link = solve_triangular(root[pivots], kernel[pivots, count:], lower=True).T
    variances, axes = np.linalg.eigh(kernel[count:, count:] - link @ link.T)
    if variances[0] < -_LOST_VARIANCE * kernel.diagonal().max():
        raise ValueError(
            "The kernel is too smooth for float64 to extend 'f' to these inputs. Write the model "
            "with `marginal=True`, or call the builder's own `predict`."
        )
    rest = axes * np.sqrt(variances.clip(0))
    return np.block([[root, np.zeros((count, len(rest)))], [link, rest]])


def _symmetric_blocks(first: Array, cross: Array, last: Array) -> Array:
    return np.block([[first, cross.mT], [cross, last]])


class FromDensity:
    """Draws an input from any log density that is quadratic in it, such as that of a walk.

    `fresh` is of no use if the density is `implied`: in other unknowns than the input.
    """

    def __init__(self, density: Node, unknown: Node) -> None:
        extraction = Extraction([density], [unknown])
        self.fresh = Fresh(unknown, list(extraction.table.nodes), self._draw, density)
        self.implied, self._whole = bool(extraction.implied), extraction.problem
        self._problem, self._used = _without_constants(extraction.problem)
        self._integrator: Any = None

    def log_integral(self, needs: Sequence[Array]) -> float:
        """Return the log integral over the input, given a batch of one for what it needs."""
        return solve(self._whole.at(side_by_side(needs, 1)[0])).log_normalizer

    def _draw(self, rng: np.random.Generator, size: Shape, batches: Sequence[Array]) -> Array:
        coefficients = side_by_side(batches, size[0])[:, self._used]
        self._integrator = self._integrator or Integrator(self._problem, coefficients[0])
        return self._integrator.draw(coefficients, np.ones(size[0], int), rng).reshape(size)


def _without_constants(problem: ParametricProblem) -> tuple[ParametricProblem, Array]:
    """Drop what only old elements enter, and return which coefficients are still in use.

    That gains twofold on the benchmark's row "`predict`, 50 steps after 10,000".
    """
    if any(block.partner or block.residual.products for block in problem.blocks):
        return problem, np.arange(problem.coefficient_count)
    blocks = []
    for block in problem.blocks:
        (row, column, *_), unknown = block.residual.entries, np.zeros(block.residual.rows, bool)
        unknown[row[column != CONSTANT]] = True
        if unknown.any():
            blocks.append(block_rows(block, unknown))
    linear = problem.remainder.entries.take(problem.remainder.entries.column != CONSTANT)
    ids = [linear.coefficient_ids(), *(b.residual.entries.coefficient_ids() for b in blocks)]
    used = np.unique(np.hstack([0, *ids, *(b.coefficient for b in blocks)]))

    def renumbered(form: ParametricMap) -> ParametricMap:
        ids = np.searchsorted(used, form.entries.coefficient_ids())
        return ParametricMap(form.rows, form.entries._replace(coefficient=ids))

    kept = tuple(
        ParametricBlock(renumbered(residual), weights, np.searchsorted(used, coefficient))
        for residual, weights, coefficient, _ in blocks
    )
    remainder = renumbered(ParametricMap(1, linear))
    return replace(problem, coefficient_count=len(used), blocks=kept, remainder=remainder), used
