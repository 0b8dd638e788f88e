"""A model read as a density over its data too, which is what leaving data out needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.multivariate import ICARRV
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.tensor.random.basic import LogNormalRV, normal

from pymc_lgs.analysis.partition import partition, predictive_names, without
from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import literal
from pymc_lgs.inference.prior_mass import log_mass
from pymc_lgs.model.densities import log_densities
from pymc_lgs.model.traced import Term, TracedModel
from pymc_lgs.newdata.alignment import order_of
from pymc_lgs.newdata.change import outline_of, require_observations
from pymc_lgs.newdata.labels import as_index, conformed, labels_of, loaded, transposed
from pymc_lgs.runtime.arrays import Array

_MAY_BE_WEIGHTED = (CustomDistRV, CustomSymbolicDistRV, ICARRV)
_ADVICE = "Name the Gaussian likelihoods in `var_names`, or use `az.loo`."


def observed_values(traced: TracedModel, rv: Any) -> Array:
    """Return an observed variable's data, repeated as often as the model counts it."""
    data = traced.tracer(traced.model.rvs_to_values[rv])
    if data.sources or isinstance(rv.owner.op, MinibatchRandomVariable):
        raise ValueError(f"'{rv.name}' stands for data that it does not hold. Pass the full data.")
    shape = np.broadcast_shapes(data.shape, traced.shape(rv))
    return np.broadcast_to(constant(data).astype(float, copy=False), shape)


class ObservedData:
    """Observed variables as one vector, in which the log density is quadratic.

    Those that are not among `names` stay fixed at their data.

    Attributes
    ----------
    split : SplitModel
        Its latents are the model's Gaussian variables, followed by the observed ones.
    data : dict of str to ndarray
        Each variable's data, in the variable's shape.
    values : ndarray
        All of it end to end, with the log in place of LogNormal data.
    log_jacobian : ndarray
        What turns a log density of `values` into that of the data.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        traced = TracedModel(model, unobserved=names)
        self.traced = traced = without(traced, predictive_names(traced))
        self.data = {name: self._read(name) for name in names}
        logged = self._on_log_scale()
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
        self.split = SplitModel(traced, [*latents, *names])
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
        gaps = np.full((1, *missing.shape), np.nan)
        [values] = Evaluator([self.traced.node(whole)], [missing])(gaps)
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

    def _on_log_scale(self) -> set[str]:
        """Put LogNormal data that no other density reads on the log scale, and return its names."""
        traced, read = self.traced, 0
        for term in traced.terms:
            own = traced.variables.get(term.name)
            read |= term.node.sources & ~(own.input.sources if own else 0)
        logged = {}
        for name in self.data:
            rv, free, *_ = traced.variables[name]
            if type(rv.owner.op) is LogNormalRV and not free.sources & read:
                _, log_rv = normal.make_node(*rv.owner.inputs).outputs
                traced.tracer.nodes[log_rv] = free
                logged[name] = Term(name, "likelihood", *log_densities([log_rv], traced.tracer))
        traced.terms = [logged.get(term.name, term) for term in traced.terms]
        return set(logged)

    def _require_normalised(self, name: str) -> None:
        """Refuse a weighted density: integrating a point out of it is not leaving the point out."""
        split = self.split
        names = (variable.rv.name for variable in split.hyperparameters)
        known = dict(zip(names, split.unpack(split.start[None])))
        try:
            normalised = abs(log_mass(self.traced, name, known)) < 1e-6 * self.data[name].size
        except ValueError:
            normalised = False
        if not normalised:
            raise NotConjugateError(f"The density of '{name}' does not integrate to 1. {_ADVICE}")


def group_codes(groups: Any, observations: ObservedData) -> tuple[Array, Array]:
    """Return the number of each observation's group, and the groups' labels in sorted order."""
    names = list(observations.data)
    if isinstance(groups, Mapping):
        wanted = [name if name in groups else name.removesuffix("_observed") for name in names]
        if set(wanted) != set(groups):
            raise ValueError(f"`groups` must have the keys {quoted(wanted)}, not {quoted(groups)}.")
        given = [groups[name] for name in wanted]
    elif len(names) == 1:
        given = [groups]
    else:
        raise TypeError(f"`groups` must be a dict with labels for each of {quoted(names)}.")
    each = [as_index(_spread(labels, name, observations)) for name, labels in zip(names, given)]
    every = each[0]
    for name, labels in zip(names[1:], each[1:]):
        every = every.append(conformed(labels, every.unique(), f"the groups of '{name}'"))
    codes, labels = pd.factorize(every, sort=True)
    if (codes < 0).any():
        raise ValueError("`groups` has missing labels.")
    return codes, np.asarray(labels)


def _aligned(groups: Any, name: str, observations: ObservedData) -> Array:
    """Return groups in the order of the labels of an observed variable, where both have any."""
    model, whole = observations.traced.model, observations.outline(name)
    dims = model.named_vars_to_dims.get(whole, ())
    groups = transposed(groups, dims[: getattr(groups, "ndim", 0)])
    # A list may mix 1 with '1', which NumPy would make alike.
    values = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    for axis, dim in enumerate(dims[: values.ndim]):
        own, known = labels_of(groups, axis), model.coords.get(dim)
        if own is None or known is None:
            continue
        wanted, present = as_index(known), observations.present(name)
        if present is not None and present.ndim == 1 and len(own) < len(wanted):
            wanted = wanted[present]
        order = order_of(as_index(own), wanted, "groups", f"'{dim}'")
        values = values if order is None else values.take(order, axis)
    return values


def _spread(labels: Any, name: str, observations: ObservedData) -> Array:
    """Return a label for each element of one variable, given those along its leading axes."""
    labels, present = _aligned(loaded(labels), name, observations), observations.present(name)
    shapes = [observations.data[name].shape, *([] if present is None else [present.shape])]
    # PyMC flattens what is left of a variable with gaps, so its original shape comes first.
    for shape in reversed(shapes):
        if labels.shape == shape[: labels.ndim] and (labels.ndim or not shape):
            spread = np.broadcast_to(labels.T, shape[::-1]).T
            return spread.ravel() if shape is shapes[0] else spread[present]
    raise ValueError(
        f"`groups` has shape {labels.shape}, but needs a label for each element or each row of "
        f"'{name}', which has shape {shapes[-1]}."
    )
