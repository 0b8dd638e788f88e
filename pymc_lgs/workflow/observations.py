"""A model read as a density over its data too, which is what leaving data out needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.multivariate import ICARRV
from pymc.logprob.transforms import LogTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.tensor.random.basic import LogNormalRV, NormalRV, normal

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.densities import log_densities
from pymc_lgs.analysis.partition import distribution_name, partition
from pymc_lgs.analysis.traced_model import Term, TracedModel
from pymc_lgs.arrays import Array
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph.evaluate import Plan, constant
from pymc_lgs.graph.node import literal
from pymc_lgs.inference.prior_mass import log_mass
from pymc_lgs.newdata.imputation import outline_of, require_observations

_MAY_BE_WEIGHTED = (CustomDistRV, CustomSymbolicDistRV, ICARRV)
_ADVICE = "Name the Gaussian likelihoods in `var_names`, or use `az.loo`."


def observed_values(traced: TracedModel, rv: Any) -> Array:
    """Return an observed variable's data, repeated as often as the model counts it."""
    data = traced.tracer(traced.model.rvs_to_values[rv])
    if data.sources or isinstance(rv.owner.op, MinibatchRandomVariable):
        raise ValueError(f"'{rv.name}' stands for data that it does not hold. Pass the full data.")
    shape = np.broadcast_shapes(data.shape, traced.shape(rv))
    return np.broadcast_to(constant(data).astype(float, copy=False), shape)


class Observations:
    """Observed variables as one vector, in which the log density is quadratic.

    Parameters
    ----------
    model : pymc.Model
        A root model.
    names : sequence of str
        The observed variables. Any others stay fixed at their data.

    Attributes
    ----------
    conditional : Conditional
        Its latents are the model's Gaussian variables, followed by the observed ones.
    data : dict of str to ndarray
        Each variable's data, in the variable's shape.
    values : ndarray
        All of it end to end, with the log in place of LogNormal data.
    log_jacobian : ndarray
        What turns a log density of `values` into that of the data.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        self.traced = traced = TracedModel(model, unobserved=names)
        self.data = {name: self._read(name) for name in names}
        logged = self._simplify_leaves()
        values, log_jacobians = [], []
        for name, data in self.data.items():
            with np.errstate(all="ignore"):
                values.append(np.log(data.ravel()) if name in logged else data.ravel())
            if not np.isfinite(values[-1]).all():
                raise ValueError(f"The data of '{name}' is NaN, masked or outside its support.")
            log_jacobians.append(-values[-1] if name in logged else np.zeros(data.size))
        self.values, self.log_jacobian = np.concatenate(values), np.concatenate(log_jacobians)

        gaussian = partition(traced).gaussian
        if others := [name for name in names if name not in gaussian]:
            kinds = ", ".join(f"'{name}' ({distribution_name(model[name])})" for name in others)
            raise NotConjugateError(f"The model is not Gaussian in the data of {kinds}. {_ADVICE}")
        latents = [name for name in gaussian if name not in self.data]
        self.conditional = Conditional(traced, [*latents, *names])
        for name in names:
            if isinstance(model[name].owner.op, _MAY_BE_WEIGHTED):
                self._require_normalised(name)

    def outline(self, name: str) -> str:
        """Return the variable that has the dims of an observed one, with any gaps in it."""
        return outline_of(self.traced.model, name) or name

    def present(self, name: str) -> Array | None:
        """Return which elements were not missing, if `name` was split off a larger variable."""
        if (whole := self.outline(name)) == name:
            return None
        if whole.startswith(name):
            return constant(self.traced.node(whole))
        missing = self.traced.node(f"{whole}_unobserved")
        [values] = Plan([self.traced.node(whole)], [missing])(np.full((1, *missing.shape), np.nan))
        return ~np.isnan(values[0])

    def describe(self, positions: Array) -> str:
        """Return the names of some elements of `values`."""
        ends = np.cumsum([data.size for data in self.data.values()])
        names, shown = list(self.data), []
        for position, k in zip(positions, np.searchsorted(ends, positions, "right")):
            data = self.data[names[k]]
            index = np.unravel_index(position - ends[k] + data.size, data.shape)
            shown.append(f"{names[k]}[{', '.join(map(str, index))}]" if index else names[k])
        return quoted(shown)

    def _read(self, name: str) -> Array:
        require_observations(self.traced.model, name)
        rv, _, value, _ = self.traced.variables[name]
        data = observed_values(self.traced, rv)
        if data.shape != value.shape:
            raise ValueError(f"'{name}' has shape {value.shape}, but its data has {data.shape}.")
        # The density is traced by now, and whatever else reads the variable means its data.
        self.traced.tracer.nodes[rv] = literal(data)
        return data

    def _simplify_leaves(self) -> set[str]:
        """Drop missing responses, put LogNormal data on the log scale, and return its names.

        Both are valid only for a variable that no other density reads.
        """
        traced, read = self.traced, 0
        for term in traced.terms:
            own = traced.variables.get(term.name)
            read |= term.node.sources & ~(own.input.sources if own else 0)
        dropped, logged = set(), {}
        for name, (rv, free, _, transform) in traced.variables.items():
            kind = type(rv.owner.op)
            if free.sources & read or kind not in (NormalRV, LogNormalRV):
                continue
            if name in self.data and kind is LogNormalRV:
                _, log_rv = normal.make_node(*rv.owner.inputs).outputs
                traced.tracer.nodes[log_rv] = free
                logged[name] = Term(name, "likelihood", *log_densities([log_rv], traced.tracer))
            elif name not in self.data:
                unconstrained = transform is None or type(transform) is LogTransform
                if name.endswith("_unobserved") and unconstrained:
                    dropped.add(name)
        traced.terms = [logged.get(t.name, t) for t in traced.terms if t.name not in dropped]
        for name in dropped:
            del traced.variables[name]
        return set(logged)

    def _require_normalised(self, name: str) -> None:
        """Refuse a weighted density: integrating a point out of it is not leaving the point out."""
        conditional = self.conditional
        names = (variable.rv.name for variable in conditional.hyperparameters)
        known = dict(zip(names, conditional.unpack(conditional.start[None])))
        try:
            normalised = abs(log_mass(self.traced, name, known)) < 1e-6 * self.data[name].size
        except ValueError:
            normalised = False
        if not normalised:
            raise NotConjugateError(f"The density of '{name}' does not integrate to 1. {_ADVICE}")
