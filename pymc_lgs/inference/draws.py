"""From draws of a problem's unknowns to draws of the model's named variables."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pytensor
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pymc.pytensorf import collect_default_updates
from pytensor.compile.mode import Mode
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel, side_by_side, total
from pymc_lgs.factors.base import Factor
from pymc_lgs.factors.batch import with_constant
from pymc_lgs.gaussian import deviations
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import FLOAT, Node, Shape, UntraceableError, ordered, sources_of
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.model.lineage import all_inputs, is_shared_array
from pymc_lgs.model.traced import TracedModel, UnreadableModelError, Variable
from pymc_lgs.newdata import continuation
from pymc_lgs.newdata.continuation import Draw, Fresh, FreshDraws
from pymc_lgs.problem.fixed import LinearMap
from pymc_lgs.problem.parametric import ParametricMap
from pymc_lgs.runtime.arrays import Array, run_of
from pymc_lgs.runtime.chunks import batches
from pymc_lgs.runtime.memory import fits, require_memory

_MOST_ALONE = 400  # the QR of more takes as long as the usual number of draws


def require_counts(**counts: object) -> None:
    """Raise unless each argument is a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"`{name}` must be a positive integer, not {count!r}.")


class Recorder:
    """Computes named variables, Deterministics included, for batches of draws, and stores them.

    `record` must be given the unknowns at the positions `wanted`, and `needs`, which are functions
    of the hyperparameters. One draw takes up `width` elements on the way, and `filled` of the
    `count` draws have been recorded. The predictive variables are drawn with `rng`.
    """

    def __init__(
        self, split: SplitModel, names: Sequence[str], count: int, rng: np.random.Generator
    ) -> None:
        traced, self._names, self._count, self._rng = split.traced, names, count, rng
        nodes = traceable(traced, names)
        stored = sum(node.size for node in nodes.values())
        require_memory(
            1.1 * count * stored,
            f"Storing {count:,} draws of {stored:,} values",
            "Ask for fewer draws, choose `var_names`, or read means and sds from `lgs.posterior`.",
        )
        fitted = sum(variable.input.sources for variable in traced.variables.values())
        self._direct = [name for name, node in nodes.items() if not node.sources & ~fitted]
        outputs = [nodes[name] for name in self._direct]
        self._later = [name for name in names if name not in self._direct]
        if self._later:
            self._forward = Forward(traced, self._later)
            outputs += [variable.value for variable in self._forward.parents]

        implied, bits = split.extraction.implied, split.latent_bits
        known: dict[Node, Any] = split.recovered if implied else _selections(split, outputs)
        below = ordered(outputs, lambda n: n.inputs if n.sources & bits and n not in known else ())
        self._read = read = {node: known[node] for node in below if node in known}
        self._table = split.table_nodes if read and implied else []
        used = np.zeros(split.problem.size + 1, bool)  # the last is the constant's
        for source in read.values():
            used[source.entries.column if self._table else source] = True
        self.wanted, self._places = np.flatnonzero(used[:-1]), used.cumsum() - 1
        self._places[-1] = len(self.wanted)

        self.needs = [*self._table, *(n for n in below if n.sources and not n.sources & bits)]
        self._plan = Evaluator(outputs, [*self.needs[len(self._table) :], *read])
        held = [*self.needs, *(nodes[name] for name in nodes.keys() & self._later)]
        self.width = 1 + len(self.wanted) + self._plan.width + sum(node.size for node in held)
        self._values: dict[str, Array] = {}
        self.filled = 0

    def record(self, rows: slice, z: Array, needed: Sequence[Array]) -> None:
        """Record the next draws: the rows of `z`, with a batch for each of `needs`."""
        table, others = needed[: len(self._table)], needed[len(self._table) :]
        if table:
            coefficients = side_by_side(table, len(z))
            flat = [_apply(form, self._places, coefficients, z) for form in self._read.values()]
        else:
            places = [self._places[positions] for positions in self._read.values()]
            flat = [z[:, run_of(own) or own] for own in places]
        latents = [batch.reshape(len(z), *node.shape) for node, batch in zip(self._read, flat)]
        values, first = self._plan(*others, *latents), len(self._direct)
        if self._later:
            values[first:] = self._forward.draw(values[first:], len(z), self._rng)
        for name, batch in zip([*self._direct, *self._later], values):
            if name not in self._values:
                self._values[name] = np.empty((self._count, *batch.shape[1:]), batch.dtype)
            self._values[name][rows] = batch
        self.filled = rows.stop

    def result(self, chains: int, draws: int) -> dict[str, Array]:
        """Return the first draws, with the axes chain and draw."""
        stores = {name: self._values[name][: chains * draws] for name in self._names}
        return {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in stores.items()}


def record_exact(
    recorder: Recorder,
    solution: Factor,
    needed: Sequence[Array],
    count: int,
    rng: np.random.Generator,
) -> None:
    """Record `count` draws of a model that is Gaussian throughout."""
    wanted, size = recorder.wanted, len(solution.mean)
    few, selection, root = len(wanted), None, np.empty((0, 0))
    if few < size:
        picks = sparse.csr_array((np.ones(few), wanted, np.arange(few + 1)), (few, size))
        selection = LinearMap.of(picks)
    # A few unknowns take one solve each for their own covariance, in place of one for each draw.
    alone = few <= min(size / 2, count / 4, _MOST_ALONE) and fits(3 * few * size)
    if alone and few:
        root = np.linalg.qr(solution.roots(picks.T.toarray()), mode="r")
    for rows in batches(count, recorder.width):
        if alone:
            z = rng.standard_normal((rows.stop - rows.start, len(root))) @ root
        else:
            z = deviations(solution, rows.stop - rows.start, rng, selection)
        z += solution.mean[wanted]
        recorder.record(rows, z, needed)


def _selections(split: SplitModel, outputs: Sequence[Node]) -> dict[Node, Array]:
    """Return the positions of the unknowns in each latent, and in each part that is read of one."""
    ends = np.cumsum([variable.input.size for variable in split.latents], dtype=int)
    found = {v.input: np.arange(end - v.input.size, end) for v, end in zip(split.latents, ends)}
    for node in ordered(outputs, lambda n: n.inputs if n.sources & split.latent_bits else ()):
        if len(node.inputs) == 1 and (whole := found.get(node.inputs[0])) is not None:
            if isinstance(node.op, ops.Label | ops.Reshape):
                found[node] = whole
            elif isinstance(node.op, ops.Move) and node.size < len(whole):
                found[node] = whole[node.op.positions.ravel()]
    return found


def _apply(form: ParametricMap, places: Array, coefficients: Array, z: Array) -> Array:
    """Evaluate a form without dense products, at each row of `coefficients` and `z`."""
    row, column, value, ids = form.entries
    terms = with_constant(z.T, 1.0)[places[column]]
    if ids is not None:
        terms *= np.ascontiguousarray(coefficients.T)[ids]
    adder = sparse.csr_array((value, (row, np.arange(len(row)))), (form.rows, len(row)))
    return (adder @ terms).T


class UndrawableError(ValueError):
    """A predictive variable has no distribution at some draws of its parents."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"'{name}' is not defined at some draws of its parents. Keep its parameters in their "
            "domain, or leave it out of `var_names`."
        )


def traceable(traced: TracedModel, names: Sequence[str]) -> dict[str, Node]:
    """Return the nodes of those named variables that have one, unlike ``z[z > 0].sum()``."""
    nodes = {}
    for name in names:
        with suppress(UnreadableModelError):
            nodes[name] = traced.node(name)
    return nodes


class Forward:
    """Computes named variables from draws of a fit, drawing the predictive ones that they read.

    `parents` are the variables of the fit whose values `draw` must be given.
    """

    def __init__(self, traced: TracedModel, names: Sequence[str]) -> None:
        model, self._names = traced.model, names
        fitted = [variable.rv for variable in traced.variables.values()]
        outputs = [model.named_vars[name] for name in names]
        above = set(ancestors(outputs, [*fitted, *model.observed_RVs]))
        self.parents = [v for v in traced.variables.values() if v.rv in above]
        fresh = [
            item
            for variable, terms in traced.predictive.values()
            if variable.rv in above
            for item in _drawn(variable, terms, traced)
        ]
        self._nodes = {k: n for k, n in traceable(traced, names).items() if not n.sources & RANDOM}
        self._others = [model.named_vars[name] for name in names if name not in self._nodes]
        needs, self._compute = _in_pytensor(traced, self._others, set(model.basic_RVs))
        given = [variable.value for variable in self.parents]
        self._draws = FreshDraws([*self._nodes.values(), *needs], fresh, given)

    def draw(self, given: Sequence[Array], count: int, rng: np.random.Generator) -> list[Array]:
        """Return `count` draws of each name, given a batch for each of `parents`."""
        given = [np.broadcast_to(batch, (count, *batch.shape[1:])) for batch in given]
        batches = self._draws(given, count, rng)
        values = dict(zip(self._nodes, batches))
        if self._others:
            computed = self._compute(batches[len(values) :], count, rng)
            values |= {variable.name: batch for variable, batch in zip(self._others, computed)}
        return [values[name] for name in self._names]


def _drawn(variable: Variable, terms: list[Node], traced: TracedModel) -> Iterator[Fresh]:
    """Yield the steps that draw a variable's value, or raise `UndrawableError` as they run."""
    name, (node, steps) = variable.rv.name, _steps(variable, terms, traced)

    def guarded(draw: Draw, rng: np.random.Generator, size: Shape, given: Sequence[Array]) -> Array:
        try:
            return draw(rng, size, given)
        except (ValueError, RuntimeError) as error:
            raise UndrawableError(name) from error

    def checked(rng: np.random.Generator, size: Shape, given: Sequence[Array]) -> Array:
        if np.isnan(given[0]).any():
            raise UndrawableError(name)
        return given[0]

    yield from (step._replace(draw=partial(guarded, step.draw)) for step in steps)
    yield Fresh(variable.value, [node], checked, is_threadsafe=True)


def _steps(variable: Variable, terms: list[Node], traced: TracedModel) -> tuple[Node, list[Fresh]]:
    """Return a draw of a variable and the noise in it, in batches wherever that is possible."""
    (rv, free, value, transform), tracer = variable, traced.tracer
    if continuation.is_elementwise(rv, tracer):
        parameters = continuation.parameters_of(rv, tracer)
        node, step = continuation.elementwise_draw(rv, parameters, value.shape, tracer)
        return node, [step]
    density = total(terms)
    unconstrained = transform is None and free.dtype == FLOAT
    gaussian = unconstrained and not Degrees(free.sources).faults(density, 2)
    if gaussian and not (source := continuation.FromDensity(density, free)).implied:
        return value, [source.fresh]
    unnamed, steps = rv.owner.clone().outputs[rv.index], list[Fresh]()
    unnamed.name = None
    parents = set(traced.model.basic_RVs) - {rv}
    with suppress(UntraceableError):
        [node] = _inlined([unnamed], {v: tracer(v) for v in parents}, tracer, steps)
        if not sources_of([node, *(n for s in steps for n in s.needs)]) & RANDOM:
            return node, steps
    # What is left, such as a loop that draws as it goes, takes one draw at a time.
    needs, compute = _in_pytensor(traced, [rv], parents)
    node = tracer.input(rv.name, value.shape, value.dtype)
    return node, [Fresh(node, needs, lambda rng, size, given: compute(given, size[0], rng)[0])]


def _inlined(
    outputs: Sequence[Any], known: dict[Any, Node], outer: Tracer, steps: list[Fresh]
) -> list[Node]:
    """Trace draws down to PyTensor's own, such as a mixture's parts, and add those to `steps`."""
    tracer = Tracer(outer)
    tracer.nodes |= known
    for variable in ordered(outputs, lambda v: () if v in known else all_inputs(v)):
        if variable in tracer.nodes or (apply := variable.owner) is None:
            continue
        if isinstance(op := apply.op, SymbolicRandomVariable):
            arguments = dict(zip(op.inner_inputs, map(tracer, apply.inputs)))
            inner = _inlined(op.inner_outputs, arguments, outer, steps)
            tracer.nodes.update(zip(apply.outputs, inner))
        elif isinstance(op, InterpolatedRV | StickBreakingWeightsRV):
            raise UntraceableError(f"{op.name} takes no batch of parameters")
        elif isinstance(op, RandomVariable):
            draw = tracer(apply.outputs[1])
            batch = draw.shape[: draw.ndim - op.ndim_supp]
            needs = [
                ops.broadcast(node, (*batch, *node.shape[node.ndim - core :]))
                for node, core in zip(map(tracer, op.dist_params(apply)), op.ndims_params)
            ]
            node = tracer.nodes[apply.outputs[1]] = tracer.input(op.name, draw.shape, draw.dtype)
            steps.append(Fresh(node, needs, partial(_batch_of, op), is_threadsafe=True))
    return list(map(tracer, outputs))


def _batch_of(op: Any, rng: np.random.Generator, size: Shape, given: Sequence[Array]) -> Array:
    parameters = (np.broadcast_to(batch, (size[0], *batch.shape[1:])) for batch in given)
    return np.reshape(op.rng_fn(rng, *parameters, size[: len(size) - op.ndim_supp]), size)


def _in_pytensor(
    traced: TracedModel, outputs: list[Any], known: set[Any]
) -> tuple[list[Node], Callable[[Sequence[Array], int, np.random.Generator], list[Array]]]:
    """Return the values of `known` that `outputs` read, and a function of batches of those.

    The function runs PyTensor on one draw at a time. Any other variable in the graph is drawn.
    """
    above = list(ancestors(outputs, known))
    # The data is given as it was traced, because the model may have changed since.
    blanks = {v: v.type() for v in above if v in known or is_shared_array(v)}
    nodes = [traced.tracer(v) for v in blanks]
    generators = [v for v in above if v.owner is None and isinstance(v.type, RandomType)]

    def compute(given: Sequence[Array], count: int, rng: np.random.Generator) -> list[Array]:
        seeds = map(np.random.default_rng, rng.integers(2**63, size=(len(generators), 2)))
        seeded = dict(zip(generators, map(pytensor.shared, seeds)))
        batches = iter(given)
        arguments = [
            next(batches).astype(v.dtype) if n.sources else [constant(n).astype(v.dtype)] * count
            for v, n in zip(blanks, nodes)
        ]
        with pytensor.config.change_flags(cxx=""):
            copies = clone_replace(outputs, blanks | seeded)
            function = pytensor.function(
                list(blanks.values()),
                copies,
                updates=collect_default_updates(copies),
                mode=Mode(linker="py", optimizer=None),
                on_unused_input="ignore",
            )
            computed = [function(*(batch[k] for batch in arguments)) for k in range(count)]
        return [np.array(column) for column in zip(*computed)]

    return [node for node in nodes if node.sources], compute
