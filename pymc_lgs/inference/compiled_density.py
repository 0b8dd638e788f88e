"""PyMC's own compiled density, which settles whatever our evaluation leaves in doubt."""

from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lgs.analysis.split import SplitModel, total
from pymc_lgs.errors import SamplerFailed, quoted
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node
from pymc_lgs.model.traced import Variable
from pymc_lgs.runtime.arrays import Array

_ABSOLUTE = 1e-3
_RELATIVE = {"float64": 1e-6, "float32": 1e-3}  # PyMC takes the logs of some constants in float32


class CompiledDensity:
    """Compares a `SplitModel` with PyMC's density, term by term, with the latents at zero.

    Nothing is compiled until a method is given a point. That takes seconds, and each point then
    takes one evaluation of the whole model.
    """

    def __init__(self, split: SplitModel) -> None:
        self._split, self._traced = split, split.traced
        self._names = list(dict.fromkeys(term.name for term in split.terms))

    def confirm(self, theta: Array) -> None:
        """Raise `SamplerFailed` unless PyMC's density is ours at each row."""
        for point in theta:
            ours, theirs = self._ours(point), self._theirs(point)
            if np.isfinite(self._split.evaluate(point[None])[0][0]):
                tolerance = _RELATIVE[self._density.outputs[0].variable.dtype]
                wrong = ~np.isclose(ours, theirs, tolerance, _ABSOLUTE) & self._comparable
                if wrong.any():
                    raise SamplerFailed(f"PyMC gives {self._named(wrong)} another density")
            elif np.isfinite(theirs).all():
                raise self._cut_off(point)

    def confirm_impossible(self, theta: Array) -> None:
        """Raise `SamplerFailed` if PyMC has a density at any row."""
        for point in theta:
            if np.isfinite(self._theirs(point)).all():
                raise self._cut_off(point)

    def _cut_off(self, point: Array) -> SamplerFailed:
        failed = ~np.isfinite(self._ours(point))
        part = f"the density of {self._named(failed)}" if failed.any() else "the integral"
        return SamplerFailed(f"{part} cannot be evaluated at points where PyMC has a density")

    def _named(self, marked: Array) -> str:
        return quoted(name for name, mark in zip(self._names, marked) if mark)

    @cached_property
    def _restated(self) -> set[str]:
        """The variables in coordinates of our own, whose Jacobians are left out on both sides."""
        return {name for name, v in self._traced.variables.items() if v.has_own_coordinates}

    @cached_property
    def _comparable(self) -> Array:
        """Which terms are densities of the same thing. That of a whitened variable is not."""
        model = self._traced.model
        whitened = {n for n in self._restated if model.rvs_to_transforms[model[n]] is None}
        return np.array([name not in whitened for name in self._names])

    def _ours(self, point: Array) -> Array:
        return np.concatenate(self._terms(*self._inputs(point)))

    def _theirs(self, point: Array) -> Array:
        # A value that we failed to compute must not make PyMC fail too.
        values = [
            np.where(np.isnan(batch[0]), 0, batch[0]).astype(variable.dtype)
            for batch, variable in zip(self._values(*self._inputs(point)), self._value_variables)
        ]
        try:
            with np.errstate(all="ignore"):
                return self._density(*values)
        except (ArithmeticError, AssertionError, IndexError, ValueError):
            return np.full(len(self._names), np.nan)  # a failed assertion or factorisation

    def _inputs(self, point: Array) -> list[Array]:
        zeros = [np.zeros((1, *v.input.shape)) for v in self._split.latents]
        return [*self._split.unpack(point[None]), *zeros]

    @property
    def _variables(self) -> list[Variable]:
        return [*self._split.hyperparameters, *self._split.latents]

    @property
    def _value_variables(self) -> list[Any]:
        return [self._traced.model.rvs_to_values[v.rv] for v in self._variables]

    @cached_property
    def _terms(self) -> Evaluator:
        nodes: dict[str, list[Node]] = {name: [] for name in self._names}
        for name, role, node in self._split.terms:
            if role != "jacobian" or name not in self._restated:
                nodes[name].append(node)
        return Evaluator([total(own) for own in nodes.values()], [v.input for v in self._variables])

    @cached_property
    def _values(self) -> Evaluator:
        """From our coordinates to PyMC's."""
        traced, nodes = self._traced, []
        for variable in self._variables:
            rv, transform = variable.rv, traced.model.rvs_to_transforms[variable.rv]
            if not variable.has_own_coordinates:
                nodes.append(variable.input)
            else:
                forward = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
                nodes.append(traced.tracer(forward))
        return Evaluator(nodes, [v.input for v in self._variables])

    @cached_property
    def _density(self) -> Any:
        model, logps = self._traced.model, dict[str, Any]()
        for jacobian in (True, False):
            if names := [name for name in self._names if (name in self._restated) != jacobian]:
                terms = model.logp([model[name] for name in names], jacobian, sum=False)
                logps.update(zip(names, terms))
        sums = [pt.as_tensor(logps[n].sum(), allow_xtensor_conversion=True) for n in self._names]
        with model:  # which says whether bounds are checked
            return pm.compile(self._value_variables, pt.stack(sums), on_unused_input="ignore")
