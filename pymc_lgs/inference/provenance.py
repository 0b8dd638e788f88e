"""Read draws that the user brings, if they belong to the model's data and follow its posterior."""

from collections.abc import Callable, Mapping, Sequence
from math import isqrt, prod

import numpy as np
import xarray as xr

from pymc_lgs.analysis.partition import fitted
from pymc_lgs.analysis.split import SplitModel, side_by_side, total
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import Node, sources_of
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.results import Labels
from pymc_lgs.model.traced import TracedModel, Variable
from pymc_lgs.newdata.labels import as_index, positions
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import batches

type Draws = Mapping[Node, Array]

_RECORDED_DRAWS = 16
# Log densities that differ by a constant and this much more describe much the same posterior.
_LOG_DENSITY_SLACK = 0.1
_FEWEST_DRAWS, _MOST_DRAWS, _BATCHES = 100, 2000, 20
_MOST_DIRECTIONS = 6
_TEST_SECONDS = 0.2
_STANDARD_ERRORS, _LEAST_BIAS = 6, 0.1


def require_same_fit(idata: xr.DataTree, traced: TracedModel, advice: str) -> None:
    """Raise if `idata` records other data or labels than the model holds."""
    model = traced.model
    for group in {"constant_data", "observed_data"} & idata.children.keys():
        for name, array in idata[group].data_vars.items():
            if name not in model.named_vars or array.dtype == object:
                continue
            if not _is_same(constant(traced.node(str(name))), array.to_numpy()):
                raise ValueError(
                    f"`idata` was fitted to other values of '{name}' than the model holds now. "
                    + advice
                )
    for dim, labels in idata["posterior"].indexes.items():
        if (known := model.coords.get(dim)) is not None and (_places(labels, known, dim) < 0).any():
            raise ValueError(f"`idata` has other labels for '{dim}' than the model holds now.")


def _places(labels: Sequence, known: Sequence, dim: object) -> Array:
    """Return where each label stands among the known ones, which may repeat if they are equal."""
    ours, theirs = as_index(known), as_index(labels)
    # NumPy has made text of labels of mixed types.
    if ours.equals(theirs) or (ours.dtype == object and list(map(str, ours)) == list(theirs)):
        return np.arange(len(ours))
    return positions(theirs, ours.unique(), f"'{dim}' in `idata`")


def _is_same(held: Array, recorded: Array) -> bool:
    held, recorded = np.atleast_1d(held, recorded)
    if held.size > recorded.size and held.strides.count(0):  # data that a variable repeats
        held = held[tuple(slice(None if stride else 1) for stride in held.strides)].squeeze()
        held, recorded = np.atleast_1d(held, recorded.squeeze())
    return held.shape == recorded.shape and (
        np.array_equal(held, recorded)
        or np.allclose(held, recorded, rtol=1e-7, atol=0, equal_nan=True)
    )


def variable_draws(
    idata: xr.DataTree, traced: TracedModel, variables: Sequence[Variable]
) -> dict[Node, Array]:
    """Return a trace's draws of each variable's value, chain after chain."""
    posterior, labels = idata["posterior"].to_dataset(), Labels(traced)
    if absent := [v.rv.name for v in variables if v.rv.name not in posterior]:
        raise ValueError(f"`idata` has no draws of {quoted(absent)}.")
    given = {}
    for variable in variables:
        name, node = variable.rv.name, variable.value
        draws = posterior[name].transpose("chain", "draw", ...)
        layout = labels.layout(name, node.shape)
        if named := set(draws.dims[2:]) == set(layout.dims or ()):
            draws = draws.transpose(..., *(layout.dims or ()))
        if draws.shape[2:] != node.shape:
            raise ValueError(f"'{name}' has shape {draws.shape[2:]} in `idata`, not {node.shape}.")
        for dim in draws.indexes.keys() & (layout.coords or {}).keys() if named else ():
            if (wanted := traced.model.coords.get(dim)) is not None:
                order = _places(draws.indexes[dim], wanted, dim)
                if (np.diff(order) < 0).any():
                    draws = draws.isel({dim: order.argsort()})
        given[node] = np.asarray(draws, node.dtype).reshape(prod(draws.shape[:2]), *node.shape)
    return given


def is_sampled(idata: xr.DataTree) -> bool:
    """Whether a sampler made these draws, and not a user who wants to try some values."""
    return "sample_stats" in idata.children or "sampling_time" in idata["posterior"].attrs


def marginal_near(split: SplitModel, given: Draws) -> Marginal:
    """Return a `Marginal` that is tuned to draws of the hyperparameters."""
    last = Evaluator(split.coefficient_nodes, list(given))(*(b[-1:] for b in given.values()))
    return Marginal(split, side_by_side(last, 1)[0])


def require_posterior(idata: xr.DataTree, split: SplitModel, given: Draws) -> bool:
    """Raise unless `given`, the hyperparameters in `idata`, follow this model's posterior.

    The log densities that a sampler has recorded settle it from a few draws. Without them it takes
    a statistical test. The result says whether the latents in `idata` have been confirmed too.
    """
    variables, traced = split.hyperparameters, split.traced
    if not variables or (inputs := _coordinates(traced, variables, given)) is None:
        return False
    count = len(inputs[0])
    theta, names = side_by_side(inputs, count), [v.rv.name for v in variables]
    if not np.isfinite(theta).all():
        raise _another_model(names)
    recorded, joint = _recorded(idata), None
    some = evenly(count, _RECORDED_DRAWS)
    if recorded is not None:
        joint = _joint_density(idata, traced, some)
        if joint is not None and _agree(recorded[some], joint):
            return True
    marginal = marginal_near(split, given)
    with marginal.threads():
        if recorded is not None:
            if _agree(recorded[some], marginal.log_density(theta[some])):
                return False
            if _is_conclusive(idata, split, joint is not None):
                raise _another_model(names)
        if count >= _FEWEST_DRAWS and _is_biased(_imbalance(marginal, theta)).any():
            raise _another_model(names)
    return False


def require_same_latents(
    idata: xr.DataTree, split: SplitModel, redrawn: Callable[[xr.DataTree], xr.DataTree]
) -> None:
    """Raise unless the latents in `idata` are like others that are drawn given the same rest."""
    posterior, traced = idata["posterior"].to_dataset(), split.traced
    latents = [v for v in split.latents if v.rv.name in posterior and v.value.size]
    size = sum(v.value.size for v in split.latents)
    wanted = np.clip(10**6 // max(size, 1), _FEWEST_DRAWS, _MOST_DRAWS)
    if split.hyperparameters:  # each draw then takes a factorisation
        wanted = max(wanted // 4, _FEWEST_DRAWS)
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    if not latents or chains * draws < _FEWEST_DRAWS:
        return
    kept = posterior.isel(draw=evenly(draws, -(-wanted // chains)))
    thinned = xr.DataTree.from_dict({"posterior": kept})
    pair = [variable_draws(tree, traced, latents) for tree in (thinned, redrawn(thinned))]
    for variable in latents:
        a, b = (np.reshape(side[variable.value], (-1, variable.value.size)) for side in pair)
        centre, differ = b.mean(axis=0), abs(a - b) > 1e-6 * abs(b).max(initial=0)
        signs = np.sign([a - b, abs(a - centre) - abs(b - centre)]) * differ
        if _is_biased(np.hstack(list(signs))).any():
            raise _another_model([variable.rv.name])


def _another_model(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"The draws of {quoted(names)} in `idata` do not follow this model's posterior. They are "
        "of another model, or have not converged. Sample again, or leave `idata` out."
    )


def evenly(count: int, most: int) -> Array:
    """Return at `most` so many positions below `count`, evenly spaced."""
    kept = min(count, most)
    return np.arange(kept) * count // kept


def _coordinates(
    traced: TracedModel, variables: Sequence[Variable], given: Draws
) -> list[Array] | None:
    """Return the draws of each variable's input, unless one cannot be read from its value."""
    inputs = []
    for variable in variables:
        rv, _, value, transform = variable
        if variable.has_own_coordinates and transform is None:
            return None
        if variable.has_own_coordinates:
            inputs.append(_packed_coordinates(given[value]))
            continue
        node = traced.tracer(transform.forward(rv, *rv.owner.inputs)) if transform else value
        if node.sources & ~sources_of(given):
            return None
        inputs += Evaluator([node], list(given))(*given.values())
    return inputs


def _packed_coordinates(packed: Array) -> Array:
    """Undo `coordinates.packed_factor`."""
    row, column = np.tril_indices(isqrt(2 * packed.shape[1]))
    same_row = row[:, None] == row
    room = np.sqrt(packed**2 @ (same_row & (column[:, None] >= column)))
    return np.where(row == column, np.log(packed**2 @ same_row) / 2, np.arctanh(packed / room))


def _recorded(idata: xr.DataTree) -> Array | None:
    """Return the log density that the sampler recorded for each draw."""
    stats = idata["sample_stats"].to_dataset() if "sample_stats" in idata.children else {}
    density, posterior = stats.get("lp", stats.get("logp")), idata["posterior"].to_dataset()
    if density is None or set(density.dims) != {"chain", "draw"}:
        return None
    if {"chain", "draw"} - (density.indexes.keys() & posterior.indexes.keys()):
        return None
    wanted = {dim: posterior.indexes[dim] for dim in ("chain", "draw")}
    if not all(density.indexes[dim].is_unique for dim in wanted):
        return None
    values = density.reindex(wanted).transpose("chain", "draw").to_numpy().ravel()
    return values if np.isfinite(values).all() else None


def _joint_density(idata: xr.DataTree, traced: TracedModel, some: Array) -> Array | None:
    variables = list(traced.variables.values())
    if any(v.rv.name not in idata["posterior"] or v.has_own_coordinates for v in variables):
        return None
    given = {node: batch[some] for node, batch in variable_draws(idata, traced, variables).items()}
    if (inputs := _coordinates(traced, variables, given)) is None:
        return None
    plan = Evaluator([total([term.node for term in traced.terms])], traced.inputs)
    parts = [plan(*(x[rows] for x in inputs))[0] for rows in batches(len(some), plan.width)]
    return np.concatenate(parts)


def _agree(recorded: Array, computed: Array) -> bool:
    differences = recorded - computed
    slack = _LOG_DENSITY_SLACK + 1e-6 * abs(recorded).max()
    return bool(np.mean(abs(differences - np.median(differences)) <= slack) > 0.75)


def _is_conclusive(idata: xr.DataTree, split: SplitModel, has_joint: bool) -> bool:
    """Whether the recorded log density must be one of those that have been tried."""
    if split.traced.predictive:  # a sampler may have had them in its density
        return False
    library = idata["posterior"].attrs.get("inference_library")
    if library == "pymc_lgs":
        return True
    # After a compound step, PyMC's is that of a state in between.
    compound = split.discrete.any() or {"accept", "nstep_in"} & set(idata["sample_stats"])
    return library in ("pymc", "nutpie") and has_joint and not compound


def _imbalance(marginal: Marginal, theta: Array) -> Array:
    """Return statistics of each draw whose means are zero under the marginal posterior.

    Metropolis moves by a step and by its opposite balance each other, as seen from their midpoints.
    That holds for bounded and discrete variables too, and takes no gradient.
    """
    discrete = marginal.split.discrete
    steps = np.diag(np.maximum(theta.std(axis=0).round(), 1))[discrete]
    if not discrete.all():
        centred = np.where(discrete, 0, theta - theta.mean(axis=0))
        scales = np.where(centred.any(axis=0), centred.std(axis=0), 1)
        _, lengths, axes = np.linalg.svd(centred / scales / len(theta) ** 0.5, full_matrices=False)
        steps = np.vstack([steps, (lengths[:, None] * axes * scales * ~discrete)[lengths > 1e-6]])
    if len(steps) > _MOST_DIRECTIONS:  # sums of several, so that each coordinate moves in one
        groups = np.array_split(steps, _MOST_DIRECTIONS)
        steps = np.array([group.sum(axis=0) / len(group) ** 0.5 for group in groups])
        steps = np.where(discrete, steps.round(), steps)
    each = marginal.integrator.cost * (1 + 2 * len(steps))
    affordable = np.clip(_TEST_SECONDS / max(each, 1e-9), 4 * _FEWEST_DRAWS, _MOST_DRAWS)
    theta = theta[evenly(len(theta), int(affordable))]
    here = marginal.log_density(theta)
    columns = [np.isneginf(here).astype(float)]
    for step in steps:
        forth, back = (
            np.nan_to_num(np.exp(np.minimum(marginal.log_density(theta + move) - here, 0)))
            for move in (step, -step)
        )
        direction = step / np.maximum(theta.var(axis=0), 1e-300)
        along, half = (theta - theta.mean(axis=0)) @ direction, step @ direction / 2
        ahead, behind = (np.tanh((along + shift) / along.std()) for shift in (half, -half))
        columns += [forth - back, forth * ahead - back * behind]
    return np.transpose(columns)


def _is_biased(statistics: Array) -> Array:
    """Mark each column whose mean is clearly, and more than slightly, off zero."""
    batches = np.array([part.mean(axis=0) for part in np.array_split(statistics, _BATCHES)])
    variance = np.maximum(batches.var(axis=0) / (_BATCHES - 1), statistics.var(0) / len(statistics))
    bias = abs(statistics.mean(axis=0))
    return (bias > _LEAST_BIAS) & (bias > _STANDARD_ERRORS * np.sqrt(variance))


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
    groups |= {name: whole[name].to_dataset() for name in whole.children if name != "sample_stats"}
    indexes = {dim: source[dim] for dim in ("chain", "draw")}
    groups["posterior"] = groups["posterior"].assign_coords(indexes)
    return xr.DataTree.from_dict(groups)
