"""A model without its Gaussian variables, and the way to get them back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable

from pymc_lgs.analysis.omissions import require_icar_factors
from pymc_lgs.analysis.partition import examine, fitted
from pymc_lgs.analysis.split import SplitModel, total
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.graph.trace import restate
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.provenance import (
    is_sampled,
    marginal_near,
    require_posterior,
    require_same_fit,
    variable_draws,
)
from pymc_lgs.inference.results import Labels, reported
from pymc_lgs.model.copies import with_centred_kernels
from pymc_lgs.model.traced import PyMCModel, TracedModel, root_model
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public


@public
def marginalize(model: PyMCModel | None = None) -> pm.Model:
    """Return a model over the remaining variables, with the Gaussian ones integrated out.

    Parameters
    ----------
    model : pymc.Model, optional
        Defaults to the enclosing ``with pm.Model()``. It is not altered.

    Returns
    -------
    pymc.Model
        An ordinary model for `pm.sample`, nutpie or `pm.find_MAP`. It holds the data as it is now.
        The integral is its Potential ``"marginal_likelihood"``. Variables that no data depend on
        are left out too, and `recover` draws them.

    Raises
    ------
    NotConjugateError
        If no variable is Gaussian.

    See Also
    --------
    recover : Adds the Gaussian variables to a trace of this model.
    """
    return with_centred_kernels(marginal_model(Marginal(split_model(model))))


@public
def recover(
    idata: xr.DataTree,
    model: PyMCModel | None = None,
    random_seed: Seed = None,
    var_names: Sequence[str] | None = None,
) -> xr.DataTree:
    """Draw the Gaussian variables exactly, given each draw of the others.

    Parameters
    ----------
    idata : xarray.DataTree
        A trace of ``marginalize(model)``. It is not altered.
    model : pymc.Model, optional
        The original model. Defaults to the enclosing ``with pm.Model()``.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same draws.
    var_names : sequence of str, optional
        What to store. Defaults to all free variables and Deterministics.

    Returns
    -------
    xarray.DataTree
        A copy of `idata` with the original model's variables and data.
    """
    split = split_model(model)
    require_same_fit(idata, split.traced, "Sample again.")
    if is_sampled(idata):
        require_posterior(idata, split, hyperparameter_draws(idata, split))
    names = reported(split.traced.model, var_names)
    return recovered(idata, split, names, np.random.default_rng(random_seed))


def split_model(model: Any) -> SplitModel:
    """Return a model's `SplitModel`, or raise if that would leave out no variable."""
    analysis, traced = examine(root_model(model))
    if traced is None or not (analysis.gaussian or traced.predictive):
        raise analysis.refusal("No variable of this model can be integrated exactly.")
    require_icar_factors(traced)
    return SplitModel(traced, analysis.gaussian)


def fitted_split(traced: TracedModel) -> SplitModel:
    """Return the `SplitModel` of what `sample` fits of a whole model."""
    found, fit = fitted(traced)
    return SplitModel(fit, found.gaussian)


def hyperparameter_draws(idata: xr.DataTree, split: SplitModel) -> dict[Node, Array]:
    """Return a trace's draws of each hyperparameter's value, chain after chain."""
    return variable_draws(idata, split.traced, split.hyperparameters)


def recovered(
    idata: xr.DataTree, split: SplitModel, names: list[str], rng: np.random.Generator
) -> xr.DataTree:
    """Return a copy of a trace of the hyperparameters, with the named variables."""
    source, given = idata["posterior"], hyperparameter_draws(idata, split)
    chains, draws = source.sizes["chain"], source.sizes["draw"]
    recorder = Recorder(split, names, chains * draws, rng)
    marginal_near(split, given).record(recorder, given, chains * draws, rng)
    whole = Labels(split.traced).tree(recorder.result(chains, draws), {})
    whole["posterior"].attrs.update(source.attrs)
    groups = {name: node.to_dataset() for name, node in idata.children.items()}
    groups |= {
        name: node.to_dataset() for name, node in whole.children.items() if name != "sample_stats"
    }
    groups["posterior"] = groups["posterior"].assign_coords(
        chain=source["chain"], draw=source["draw"]
    )
    return xr.DataTree.from_dict(groups)


def marginal_model(marginal: Marginal) -> pm.Model:
    """Build the PyMC model of a `Marginal`."""
    from pymc_lgs.inference.marginal_op import log_normalizer  # loads Numba

    split = marginal.split
    model, integrated = split.traced.model, set(split.gaussian)
    split.verify(split.start)
    mixed = {t.name for t in split.terms if t.node.sources & split.latent_bits}
    observed = [rv for rv in model.observed_RVs if rv.name not in mixed]
    potentials = [potential for potential in model.potentials if potential.name not in mixed]
    free = [variable.rv for variable in split.hyperparameters]
    copies = _frozen_copies(split, [*free, *observed, *potentials])

    given = {v.value: _as_tensor(copies[v.rv]) for v in split.hyperparameters}
    given |= {v.value: pt.zeros(v.value.shape) for v in split.latents}
    own = [
        t.node
        for t in split.terms
        if t.name in integrated and not t.node.sources & split.latent_bits
    ]
    # A remaining variable with a Gaussian parent keeps its prior with that parent at zero, and
    # this cancels it: the true prior is inside the integral.
    stand_ins = [t.node for t in split.terms if t.role == "prior" and t.name in mixed - integrated]
    added = ops.checked(total(own), "", -np.inf, *split.conditions)
    plus, minus, *parts = restate([added, total(stand_ins), *split.coefficient_nodes], given)
    coefficients = pt.concatenate([part.ravel().astype("float64") for part in parts])
    integral = log_normalizer(marginal.integrator, coefficients)

    with pm.Model(model=None) as reduced:
        for dim, length in model.dim_lengths.items():
            size = int(constant(split.traced.tracer(length)))
            reduced.add_coord(dim, model.coords.get(dim), length=size)
        for rv in free:
            reduced.register_rv(
                copies[rv],
                rv.name,
                dims=model.named_vars_to_dims.get(rv.name),
                default_transform=None,
                transform=model.rvs_to_transforms.get(rv),
                initval=model.rvs_to_initial_values.get(rv),
            )
        for rv in observed:
            data = _frozen(rv, split.traced.tracer(rv))
            reduced.register_rv(
                copies[rv], rv.name, observed=data, dims=model.named_vars_to_dims.get(rv.name)
            )
        for potential in potentials:
            pm.Potential(potential.name, _as_tensor(copies[potential]).copy())
        name = "marginal_likelihood"
        while name in reduced.named_vars:
            name += "_"
        pm.Potential(name, integral + plus - minus)
    return reduced


def _as_tensor(variable: Any) -> Any:
    return pt.as_tensor(variable, allow_xtensor_conversion=True)


def _frozen(variable: Any, node: Node, value: Any = None) -> Any:
    data = constant(node) if value is None else value
    kind = (
        variable.type.clone(shape=node.shape)
        if isinstance(data, np.ndarray) and node.ndim
        else variable.type
    )
    return kind.make_constant(data.astype(variable.type.dtype))


def _frozen_copies(split: SplitModel, outputs: list[Any]) -> dict[Any, Any]:
    """Copy part of the model's graph, with constants for its data and zeros for its latents."""
    traced = split.traced
    copies = {v.rv: _frozen(v.rv, v.value, np.zeros(v.value.shape)) for v in split.latents}
    data = {rv: _frozen(rv, traced.tracer(rv)) for rv in traced.model.observed_RVs}

    def parents(variable: Any) -> list[Any]:
        if variable.owner is None or variable in copies:
            return []
        return [v for v in variable.owner.inputs if v not in data]

    for variable in ordered(outputs, parents):
        if variable in copies:
            continue
        if variable.owner is not None:
            inputs = [data[v] if v in data else copies[v] for v in variable.owner.inputs]
            apply = variable.owner.clone_with_new_inputs(inputs)
            copies = dict(zip(variable.owner.outputs, apply.outputs)) | copies
        elif isinstance(variable, SharedVariable) and hasattr(variable.type, "dtype"):
            copies[variable] = _frozen(variable, traced.tracer(variable))
        else:
            copies[variable] = (
                variable.clone() if isinstance(variable, SharedVariable) else variable
            )
    return copies
