"""What follows from the draws of a fit: predictive variables, and whatever cannot be traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pytensor
import xarray as xr
from pymc.distributions.continuous import InterpolatedRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.multivariate import StickBreakingWeightsRV
from pymc.pytensorf import collect_default_updates
from pytensor.compile.mode import Mode
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_lgs.analysis.split import total
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, Shape, UntraceableError, ordered, sources_of
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.inference.results import Labels
from pymc_lgs.model.lineage import all_inputs, is_shared_array
from pymc_lgs.model.traced import TracedModel, UnreadableModelError, Variable
from pymc_lgs.newdata import continuation
from pymc_lgs.newdata.continuation import Draw, Fresh, FreshDraws
from pymc_lgs.runtime.arrays import Array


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

    Attributes
    ----------
    parents : list of Variable
        The variables of the fit whose values `draw` must be given.
    """

    def __init__(self, traced: TracedModel, names: Sequence[str]) -> None:
        model, self._traced, self._names = traced.model, traced, names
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

    def added_to(self, posterior: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        """Return a sampler's draws of `parents`, and of anything else, with the named variables."""
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        given = [
            posterior[rv.name].to_numpy().astype(value.dtype).reshape(prod(shape), *value.shape)
            for rv, _, value, _ in self.parents
        ]
        variables = self._traced.model.named_vars
        arrays = {
            name: batch.reshape(*shape, *batch.shape[1:]).astype(variables[name].dtype, copy=False)
            for name, batch in zip(self._names, self.draw(given, prod(shape), rng))
        }
        added = Labels(self._traced).dataset(arrays, True)
        return posterior.assign(
            added.drop_vars(list(added.coords.keys() & posterior.coords.keys()))
        )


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
    gaussian = (
        transform is None and free.dtype == FLOAT and not Degrees(free.sources).faults(density, 2)
    )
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
            tracer.nodes.update(
                zip(apply.outputs, _inlined(op.inner_outputs, arguments, outer, steps))
            )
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
