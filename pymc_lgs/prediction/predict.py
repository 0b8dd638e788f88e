"""Prediction for new rows, groups, time steps and GP inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
import xarray as xr

from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import NotConjugateError
from pymc_lgs.factors.choose import solve
from pymc_lgs.gaussian import Gaussian, Layout, NoisyGaussian, SolvedGaussian
from pymc_lgs.graph import ops
from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.inference.draws import require_counts
from pymc_lgs.inference.exact import posterior
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.provenance import (
    fitted_split,
    hyperparameter_draws,
    is_sampled,
    recovered,
    require_posterior,
    require_same_fit,
    require_same_latents,
    variable_draws,
)
from pymc_lgs.inference.sample import sample
from pymc_lgs.model.lineage import all_inputs
from pymc_lgs.model.traced import PyMCModel, TracedModel, root_model
from pymc_lgs.newdata.change import Change
from pymc_lgs.prediction.forecast import PredictedNodes, requested, require_finite
from pymc_lgs.problem.fixed import AffineMap, Block, LinearMap
from pymc_lgs.problem.parametric import ParametricMap, forms_of
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public


@public
def predict(
    model: PyMCModel | Posterior | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    idata: xr.DataTree | None = None,
    *,
    noise: bool = True,
    var_names: Sequence[str] | None = None,
    draws: int | None = None,
    chains: int | None = None,
    random_seed: Seed = None,
) -> xr.DataTree:
    """Draw predictions for new rows, groups, time steps or GP inputs.

    A known label keeps its posterior, wherever it stands in `coords`. A new label is drawn once
    from its prior, given the known elements and the posterior of its parents.

    Parameters
    ----------
    model : pymc.Model or Posterior, optional
        With the data that it was fitted to. Defaults to the enclosing ``with pm.Model()``.
        It is not altered.
    data : mapping, optional
        New values for `pm.Data`, by name. Indices refer to the new `coords`. The response needs
        no stand-in.
    coords : mapping, optional
        The labels to predict for, by dimension.
    idata : xarray.DataTree, optional
        Draws from `lgs.sample` or `pm.sample`; prediction ``i`` goes with draw ``i``. Without
        them the model is fitted first.
    noise : bool
        False gives the mean of each likelihood, and the latent function of a `pm.gp.Marginal`.
    var_names : sequence of str, optional
        Observed variables, free ones and Deterministics. Defaults to the observed variables and
        the Deterministics that follow the new data.
    draws, chains : int, optional
        Default to all those of `idata`, or to 1000 and 4.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same draws.

    Returns
    -------
    xarray.DataTree
        With the groups ``predictions`` and ``predictions_constant_data``.

    Raises
    ------
    ValueError
        If the new data would change what a fitted variable means, or `idata` is of another model.
        The message says how.
    """
    rng = np.random.default_rng(random_seed)
    counts = {"draws": draws, "chains": chains}
    require_counts(**{name: count for name, count in counts.items() if count is not None})
    with _fit(model) as (source, traced, forgotten, own):
        change = Change(traced, data, coords)
        required, optional = requested(change, var_names)
        above = set(ordered([*required, *optional], all_inputs))
        variables = [variable for variable in traced.variables.values() if variable.rv in above]
        names = [variable.rv.name for variable in variables]
        if idata is None:
            idata = _drawn(source, draws or 1000, chains or 4, names, rng)
        else:
            idata = _completed(_first(idata, draws, chains), traced, own, names, rng)
        given = variable_draws(idata, traced, variables)
        point = {node: batch[:1] for node, batch in given.items()}
        forecast = PredictedNodes(change, var_names, point, noise, forgotten)

    sampled = {dim: idata["posterior"].dataset[dim].to_numpy() for dim in ("chain", "draw")}
    shape = tuple(map(len, sampled.values()))
    drawn = forecast.draw(given, shape[0] * shape[1], rng)
    arrays = {name: batch.reshape(*shape, *batch.shape[1:]) for name, batch in drawn.items()}
    groups = {"predictions": forecast.labels.dataset(arrays, True).assign_coords(sampled)}
    if constants := forecast.constants():
        groups["predictions_constant_data"] = forecast.labels.dataset(constants, False)
    return xr.DataTree.from_dict(groups)


@public
def predictive(
    model: PyMCModel | Posterior | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    *,
    noise: bool = True,
    var_names: Sequence[str] | None = None,
) -> dict[str, Gaussian[xr.DataArray]]:
    """Return the exact predictive distributions of a model that is Gaussian throughout.

    Parameters
    ----------
    model, data, coords, noise, var_names
        As in `predict`.

    Returns
    -------
    dict of str to Gaussian
        What `predict` draws from. By default, nonlinear Deterministics are left out.

    Raises
    ------
    NotConjugateError
        If the posterior or a requested variable is not Gaussian.
    """
    fit = model if isinstance(model, Posterior) else posterior(model)
    with fit.opened() as (split, forgotten):
        checksums, traced, rng = fit._checksums, split.traced, np.random.default_rng(0)
        inputs, values = traced.inputs, [variable.value for variable in traced.variables.values()]
        point = Evaluator(values, inputs)(*(rng.standard_normal((1, *x.shape)) for x in inputs))
        change = Change(traced, data, coords)
        forecast = PredictedNodes(change, var_names, dict(zip(values, point)), noise, forgotten)

        inputs += [fresh.input for fresh in forecast.fresh]
        bits = sum(node.sources for node in inputs)
        densities = [fresh.density for fresh in forecast.fresh if fresh.density is not None]
        nodes = {k: n for k, n in forecast.nodes.items() if not Degrees(bits).faults(n, 1)}
        for variable in requested(change, var_names)[0]:
            if variable.name not in nodes or len(densities) < len(forecast.fresh):
                raise NotConjugateError(
                    f"The prediction of '{variable.name}' is not Gaussian. `lgs.predict` draws it."
                )
        # A fresh density that includes the old elements takes the place of theirs.
        terms = [t.node for t in split.terms if t.name not in forecast.restated]
        absent = forecast.restated - {term.name for term in split.terms}
        terms += [ops.combine(ps.neg, t.node) for t in traced.terms if t.name in absent]
        terms = [node for node in (*terms, *densities) if node.sources]
        extraction = Extraction(terms, inputs, list(nodes.values()))
        forms = {name: extraction.form(node) for name, node in nodes.items()}
        normals = [fresh.input for fresh in forecast.fresh if not fresh.needs]
        isolated = _isolated_columns(extraction, normals)

    gaussian = _solved_apart(extraction, isolated)
    gaussians: dict[str, Gaussian] = {}
    for name, form in forms.items():
        layout = forecast.labels.layout(name, nodes[name].shape)
        gaussians[name] = gaussian(form, layout)._checking(checksums)
        require_finite(name, gaussians[name].mean.to_numpy())
    return gaussians


@contextmanager
def _fit(model: Any) -> Iterator[tuple[Any, TracedModel, frozenset[str], SplitModel | None]]:
    """Yield what to draw from, its traced model, what it has forgotten, and any own density."""
    if isinstance(model, Posterior):
        with model.opened() as (split, forgotten):
            yield model, split.traced, forgotten, split
        return
    analysis, traced = examine(root_model(model), whole=True)
    if traced is None:
        raise analysis.refusal("This model cannot be read.")
    yield traced.model, traced, frozenset(), None


def _drawn(
    source: Any, draws: int, chains: int, names: list[str], rng: np.random.Generator
) -> xr.DataTree:
    if not names:
        empty = xr.Dataset(coords={"chain": np.arange(chains), "draw": np.arange(draws)})
        return xr.DataTree.from_dict({"posterior": empty})
    if isinstance(source, Posterior):
        return source.sample(draws, chains, rng, names)
    return sample(draws, chains=chains, model=source, random_seed=rng, var_names=names)


def _first(idata: xr.DataTree, draws: int | None, chains: int | None) -> xr.DataTree:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("`idata` must be a DataTree with a posterior, as `lgs.sample` returns.")
    groups = {name: group.to_dataset() for name, group in idata.children.items()}
    for dim, count in (("draw", draws), ("chain", chains)):
        if (count or 0) > (held := groups["posterior"].sizes[dim]):
            raise ValueError(f"`idata` has {held} {dim}s, not the {count} that are asked for.")
        groups["posterior"] = groups["posterior"].isel({dim: slice(count)})
    return xr.DataTree.from_dict(groups)


def _completed(
    idata: xr.DataTree,
    traced: TracedModel,
    own: SplitModel | None,
    names: list[str],
    rng: np.random.Generator,
) -> xr.DataTree:
    """Check that draws are of this fit, and add the Gaussian variables if they lack any."""
    advice = "Leave the model with the data of the fit, and pass the new data in `data`."
    require_same_fit(idata, traced, advice)
    complete, sampled = all(name in idata["posterior"] for name in names), is_sampled(idata)
    if complete and not sampled:
        return idata
    split = own or fitted_split(traced)
    if sampled and all(v.rv.name in idata["posterior"] for v in split.hyperparameters):
        confirmed = require_posterior(idata, split, hyperparameter_draws(idata, split))
        if complete and not confirmed:
            redraw = partial(recovered, split=split, names=split.gaussian)
            require_same_latents(idata, split, partial(redraw, rng=np.random.default_rng(0)))
    return idata if complete else recovered(idata, split, names, rng)


def _isolated_columns(extraction: Extraction, normals: Sequence[Node]) -> Array:
    """Mark the unknowns that are elements of standard `normals` and that no other density reads."""
    problem = extraction.problem
    forms = [problem.remainder, *(form for block in problem.blocks for form in forms_of(block))]
    uses = np.sum([_uses(form, problem.size) for form in forms], axis=0)
    isolated = np.zeros(problem.size + 1, bool)
    for normal in normals:
        form = extraction.form(normal)
        _, column, value, _ = form.entries
        if len(column) == normal.size and not form.products and (value == 1).all():
            isolated[column] = uses[column] == 1
    return isolated[:-1]


def _solved_apart(
    extraction: Extraction, isolated: Array
) -> Callable[[ParametricMap, Layout], Gaussian]:
    """Solve without the `isolated` unknowns, and return what gives the distribution of a form.

    They are the noise of new observations. In the problem they would multiply its size, and each
    prediction's variance would take a solve. Keeping them out gains over a hundredfold on the
    benchmark's row "`predictive`, 500,000 rows".
    """
    ones, kept = np.ones(len(extraction.table)), np.flatnonzero(~isolated)
    problem = extraction.problem.at(ones)

    def over_kept(affine: AffineMap) -> AffineMap:
        return affine._replace(matrix=affine.matrix.columns(kept)) if isolated.any() else affine

    blocks = (Block(over_kept(r), weights, p and over_kept(p)) for r, weights, p in problem.blocks)
    smaller = replace(
        problem,
        size=len(kept),
        blocks=tuple(b for b in blocks if b.partner or b.residual.matrix.parts),
        name_columns=lambda positions: problem.name_columns(kept[positions]),
        linear=None if problem.linear is None else problem.linear[kept],
    )
    solution = solve(smaller)

    def gaussian(form: ParametricMap, layout: Layout) -> Gaussian:
        view = form.at(ones, len(isolated))
        signal = SolvedGaussian(solution, over_kept(view), layout)
        loadings = view.matrix.columns(np.flatnonzero(isolated))
        return NoisyGaussian(signal, _Noise(loadings)) if loadings.parts else signal

    return gaussian


class _Noise(Gaussian):
    """A matrix times standard normals."""

    def __init__(self, loadings: LinearMap) -> None:
        super().__init__(np.zeros(loadings.shape[0]))
        self._matrix = loadings.toarray() if loadings.split()[0] else loadings.tocsr()

    def _variances(self) -> Array:
        return (self._matrix * self._matrix).sum(axis=1)

    def _covariance(self) -> Array:
        product = self._matrix @ self._matrix.T
        return product if isinstance(product, np.ndarray) else product.toarray()

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return (self._matrix @ rng.standard_normal((self._matrix.shape[1], count))).T


def _uses(form: ParametricMap, size: int) -> Array:
    own = np.bincount(form.entries.column % (size + 1), minlength=size + 1)
    return sum((_uses(product.inner, size) for product in form.products), own)
