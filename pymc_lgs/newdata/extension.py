"""A fitted model's graph read again on merged data, in terms of the fit's own variables."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.random.basic import MvNormalRV

from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.analysis.split import total
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import FLOAT, Node, Shape, UntraceableError, literal, ordered
from pymc_lgs.graph.trace import RANDOM, translate
from pymc_lgs.model.densities import log_densities
from pymc_lgs.model.lineage import all_inputs, factored_kernel, value_inputs
from pymc_lgs.model.restatements import restated_density
from pymc_lgs.newdata import continuation, guards
from pymc_lgs.newdata.continuation import Fresh
from pymc_lgs.newdata.merging import Merged, is_old
from pymc_lgs.runtime.arrays import Array


class ExtendedModel:
    """Traces a model on merged data, and checks as it goes that the fitted part is unchanged.

    A free variable keeps its old node, which grows where the variable has new elements. An
    observed variable is drawn anew.

    `values` is the data to read, and `point` a batch of one for each free variable's node, at which
    to compare. Without `noise`, observed variables stand for their means.

    Attributes
    ----------
    fresh : list of Fresh
        The new inputs, each after those that it depends on.
    restated : set of str
        The variables whose whole density, old elements included, is that of a fresh input.
    reads : dict
        For each variable that differs from the fit's, the merged data whose values it reads.
    """

    def __init__(
        self, merged: Merged, values: Mapping[Any, Any], point: Mapping[Node, Array], noise: bool
    ) -> None:
        self.merged, self._noise, self._probe = merged, noise, guards.Probe(merged, point)
        self._fit, self._imputed = merged.change.traced, merged.change.imputed
        self._model = self._fit.model
        self._free = set(self._model.free_RVs)
        self._wholes = {whole.rv for whole in merged.change.wholes.values()}
        self._observed = {*self._model.observed_RVs, *self._wholes}
        self._altered = {v for v, kept in merged.overwritten.items() if values[v] is not kept}
        self.tracer = self._fit.tracer.sibling()
        self.tracer.nodes |= {variable: literal(value) for variable, value in values.items()}
        self.reads: dict[Any, set[Any]] = {v: {v} & set(self._model.data_vars) for v in values}
        self.fresh: list[Fresh] = []
        self.restated: set[str] = set()

    def node(self, variable: Any) -> Node:
        """Return the node of a named variable, over old and new elements."""
        nodes = self.tracer.nodes

        def parents(v: Any) -> Sequence[Any]:
            return () if v in nodes else [self._imputed[v]] if v in self._imputed else all_inputs(v)

        for v in ordered([variable], parents):
            if v in self._imputed:
                nodes[v], self.reads[v] = nodes[self._imputed[v]], self.reads[self._imputed[v]]
            elif v not in nodes:
                self._visit(v, variable.name)
        self.merged.require(self.reads.get(variable, ()))
        if nodes[variable].sources & RANDOM:
            raise ValueError(f"'{variable.name}' depends on a draw that has no name.")
        if variable in self._model.deterministics:
            self._compare(variable, [self._fit.tracer(variable)], [nodes[variable]])
        return nodes[variable]

    def _visit(self, variable: Any, output: str) -> None:
        nodes, inputs, apply = self.tracer.nodes, all_inputs(variable), variable.owner
        free, observed = variable in self._free, variable in self._observed
        grows = free and any(axis and axis.growth for axis in self.merged.axes_of(variable))
        if not (grows or observed) and self.reads.keys().isdisjoint(inputs):
            nodes[variable] = self._fit.tracer(variable)
            return
        if (kernel := factored_kernel(variable)) is not None:
            nodes[variable] = self._continued(variable, kernel)
            self.reads[variable] = self.reads.get(kernel, set())
            return
        reads = set().union(*(self.reads.get(v, ()) for v in value_inputs(variable)))
        try:
            outputs = translate(apply.op, apply, [nodes[v] for v in inputs], self.tracer)
            node = outputs[variable.index]
            shape = self._shape(variable, node.shape) if free or observed else None
        except (ValueError, UntraceableError) as error:
            raise guards.MisfitError(
                f"'{output}' cannot be computed from the new data", error
            ) from None
        if altered := reads & self._altered:
            guards.require_covariates(variable, node, altered, free)
        before = self._fit.tracer(variable)
        # A series may get its length from its dims, and its steps are checked before it is drawn.
        nodes[variable] = node if shape is None else ops.broadcast(literal(0.0), shape)
        try:
            guards.require_same_meaning(self.merged, variable, self.tracer, self._probe)
        finally:
            del nodes[variable]
        if shape is not None:
            node = self._random(variable, shape, reads)
        elif not altered and guards.is_summary(before, node, reads):
            node = before
        nodes[variable] = node
        if node is not before:
            self.reads[variable] = reads

    def _continued(self, root: Any, kernel: Any) -> Node:
        before, matrix = self._fit.tracer(root), self.tracer(kernel)
        if altered := self.reads.get(kernel, set()) & self._altered:
            guards.require_covariates(root, before, altered, False)
        if not (growth := matrix.shape[0] - before.shape[0]):
            return before
        guards.require_old_rows(self.merged, "f", growth)
        return literal(continuation.continued_root(constant(before), constant(matrix)))

    def _shape(self, rv: Any, declared: Shape) -> Shape:
        """Return a variable's new shape, although its `size` may be that of the old data."""
        implied, support = declared, rv.ndim
        if type(rv.owner.op) is MvNormalRV:
            mean, cov = (self.tracer(v).shape for v in rv.owner.inputs[2:])
            implied, support = np.broadcast_shapes(mean, cov[:-1]), 1
        elif continuation.is_elementwise(rv, self.tracer):
            parameters = continuation.parameters_of(rv, self.tracer)
            implied, support = np.broadcast_shapes(*(node.shape for node in parameters)), 0
        implied = (1,) * (rv.ndim - len(implied)) + implied
        shape = tuple(
            axis.length if axis else size if length == 1 else length
            for axis, length, size in zip(self.merged.axes_of(rv), implied, declared)
        )
        fixed = slice(rv.ndim - support, None)
        if shape[fixed] != implied[fixed] or np.broadcast_shapes(shape, implied) != shape:
            raise ValueError(f"the size of '{rv.name}' does not follow its dims")
        return shape

    def _random(self, rv: Any, shape: Shape, reads: set[Any]) -> Node:
        old, observed = self._fit.node(rv.name), rv in self._observed
        if masked := rv in self._wholes and rv not in self._imputed.values():
            old = self._fit.tracer(rv)
        if not observed and shape == old.shape:
            return old
        self.merged.require(reads)
        if type(rv.owner.op) is MvNormalRV:
            rule, independent = self._mv_normal, rv.ndim - 1
        elif continuation.is_elementwise(rv, self.tracer):
            rule, independent = self._elementwise, rv.ndim
        else:
            rule, independent = self._by_density, 0
        for k in range(independent if observed else 0, rv.ndim):
            if shape[k] != old.shape[k]:
                guards.require_told_apart(self.merged, rv, shape[k] - old.shape[k])
        if shape[independent:] != old.shape[independent:]:
            guards.require_same_past(rv, self._altered | self._observed, self._free)
        if not observed:
            guards.require_free_to_grow(self._model, rv, rule == self._elementwise)
        node = ops.broadcast(rule(rv, old, shape), shape)
        node = Node(ops.Label(), [node], shape, node.dtype)
        if observed and not masked:
            self._probe.observe(node, old)
        return node

    def _elementwise(self, rv: Any, old: Node, shape: Shape) -> Node:
        parameters = continuation.parameters_of(rv, self.tracer)
        self._compare(rv, continuation.parameters_of(rv, self._fit.tracer), parameters)
        if rv in self._observed:
            if not self._noise:
                return continuation.elementwise_mean(rv, parameters, self.tracer)
            return self._kept(*continuation.elementwise_draw(rv, parameters, shape, self.tracer))
        new = np.flatnonzero(~is_old(old.shape, shape))
        parameters = [ops.take(new, ops.broadcast(node, shape)) for node in parameters]
        drawn = continuation.elementwise_draw(rv, parameters, new.shape, self.tracer)
        return _joined(old, self._kept(*drawn), shape)

    def _mv_normal(self, rv: Any, old: Node, shape: Shape) -> Node:
        mean, cov = parameters = [self.tracer(v) for v in rv.owner.inputs[2:]]
        self._compare(rv, [self._fit.tracer(v) for v in rv.owner.inputs[2:]], parameters)
        mean, observed = ops.broadcast(mean, shape), rv in self._observed
        if shape[-1] == old.shape[-1]:
            if observed and not self._noise:
                return mean
            drawn = self._kept(*continuation.mv_normal_draw(mean, cov, self.tracer))
            new = np.flatnonzero(~is_old(old.shape, shape))
            return drawn if observed else _joined(old, ops.take(new, drawn), shape)
        if shape[:-1] != old.shape[:-1]:
            raise ValueError(f"'{rv.name}' can grow along its last axis or the others, not both.")

        wanted, signal = np.arange(old.shape[-1], shape[-1]), cov
        if observed:
            # A known position gets new noise on the signal that it shares with its observation.
            placed = [a.placed for a in self.merged.axes.values() if a.growth == len(wanted)]
            wanted = np.unique(np.concatenate([wanted, *(p[p < shape[-1]] for p in placed)]))
            if (white := continuation.white_part(cov)) is not None:
                signal = ops.combine(ps.sub, cov, white)
            elif not self._noise:
                return mean
        covariances = [cov, signal, cov if self._noise else signal]
        drawn = self._kept(*continuation.conditioned(mean, covariances, old, wanted, self.tracer))
        return ops.move(partial(_filled, shape, wanted), old, drawn)

    def _by_density(self, rv: Any, old: Node, shape: Shape) -> Node:
        what = f"'{rv.name}', with its {distribution_name(rv)} distribution,"
        if rv in self._observed and not self._noise:
            raise ValueError(f"{what} has no mean apart from its noise. Use `noise=True`.")
        grows = shape != old.shape
        unknown = self.tracer.input(rv.name, (prod(shape) - grows * old.size,))
        value = _joined(old, unknown, shape) if grows else ops.reshape(unknown, shape)
        self.tracer.nodes[rv] = value
        try:
            density = restated_density(rv, self.tracer) or log_densities([rv], self.tracer)[0]
        finally:
            del self.tracer.nodes[rv]
        if old.dtype != FLOAT or Degrees(unknown.sources).faults(density, 2):
            raise ValueError(f"{what} is not Gaussian, so its new elements cannot be drawn.")
        source = continuation.FromDensity(density, unknown)
        if source.implied:
            raise guards.ReinterpretedError(rv.name)
        if grows:
            terms = [term.node for term in self._fit.terms if term.name == rv.name]
            [before], *needs = self._probe([total(terms), *source.fresh.needs])
            if not np.isclose(before, source.log_integral(needs), rtol=1e-9, atol=1e-7):
                raise guards.ReinterpretedError(rv.name)
            self.restated.add(rv.name)
        return self._kept(value, source.fresh)

    def _kept(self, node: Node, fresh: Fresh) -> Node:
        """Note a fresh input, and pass on the node that is made from it."""
        self._probe.draw(fresh)
        self.fresh.append(fresh)
        return node

    def _compare(self, variable: Any, before: Sequence[Node], after: Sequence[Node]) -> None:
        # Values that replace known ones are meant to change things; a reading without them checks.
        if not self._altered:
            self._probe.require_same(variable.name, before, after)


def _joined(old: Node, new: Node, shape: Shape) -> Node:
    """Return an array with `old` in its first corner, and the vector `new` in the rest."""
    positions = np.empty(shape, int)
    known = is_old(old.shape, shape)
    positions[known], positions[~known] = np.arange(old.size), old.size + np.arange(new.size)
    return ops.take(positions, old, new)


def _filled(shape: Shape, wanted: Array, old: Array, new: Array) -> Array:
    filled = np.empty(shape, old.dtype)
    filled[..., : old.shape[-1]], filled[..., wanted] = old, new
    return filled
