"""Declare priors and observations in a PyMC model, the way its users write them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
from scipy import linalg, sparse

from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.newdata.labels import as_index
from pymc_lgs.problem.fixed import AffineMap
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.systems.inputs import Dimension, is_symbolic
from pymc_lgs.systems.prior import (
    CovarianceMatrix,
    Diagonal,
    PrecisionMatrix,
    Prior,
    Spread,
    form_of,
    read_spread,
    the_one_given,
)
from pymc_lgs.systems.sensor import Reduced, Sensor, is_chunked

# PyMC does not let a dimension share its name with a variable.
_VARIABLE_NAMES = ("X", "beta", "f", "weights", "x", "y", "z")


class Scale(NamedTuple):
    """A spread as PyMC takes it: `sigma` of a Normal, or `cov` or `tau` of an MvNormal."""

    keyword: str
    value: Any

    @classmethod
    def of(cls, spread: Spread) -> "Scale":
        """Convert a spread that has a density."""
        if isinstance(spread, Diagonal):
            return cls("sigma", np.sqrt(spread.variances))
        return cls("cov" if isinstance(spread, CovarianceMatrix) else "tau", spread.matrix)

    @classmethod
    def of_variable(cls, name: str, value: Any) -> "Scale":
        """Convert a PyMC variable that was given for the argument `name`."""
        form = form_of(name)
        if value.ndim > (1 if form == "sd" else 2):
            raise ValueError(f"`{name}` has too many dimensions: {value.ndim}.")
        if value.ndim == 2:
            return cls("cov" if form == "cov" else "tau", value)
        if form == "sd":
            return cls("sigma", value)
        return cls("sigma", pt.sqrt(value) if form == "cov" else 1 / pt.sqrt(value))

    def declare(self, name: str, mean: Any, **options: Any) -> Any:
        """Add a normal variable to the model."""
        distribution = pm.Normal if self.keyword == "sigma" else pm.MvNormal
        return distribution(name, mu=mean, **{self.keyword: self.value}, **options)


def enclosing_model() -> pm.Model:
    """Return the model of the enclosing ``with`` block, or a new one."""
    model = pm.Model.get_context(error_if_none=False)
    return pm.Model() if model is None else model


def check_parameters(given: Iterable[str], allowed: Iterable[str]) -> None:
    """Raise a TypeError for a keyword that `to_pymc` does not take."""
    if unknown := sorted(set(given) - set(allowed)):
        raise TypeError(f"`to_pymc` takes {quoted(allowed, 12)}, but not {quoted(unknown)}.")


def tensor_or_array(value: Any) -> Any:
    """Join a list that holds PyMC variables into one variable, and leave all else as it is."""
    if isinstance(value, list | tuple):
        items = [tensor_or_array(item) for item in value]
        if any(map(is_symbolic, items)):
            return pt.stack([pt.as_tensor(item).astype(float) for item in items])
    return value


def add_dim(axis: Dimension) -> str:
    """Add an axis to the model's coords, and return the name that it got."""
    model, dim = pm.modelcontext(None), axis.dim
    # Another system, or the user, may have taken the name for other labels.
    taken = {*_VARIABLE_NAMES, *model.named_vars}
    while dim in taken or (dim in model.coords and model.coords[dim] != tuple(axis.coords)):
        dim += "_"
    model.add_coord(dim, axis.coords)
    return dim


def hold(name: str, values: Any, dims: tuple[str | None, ...]) -> Any:
    """Add an input to the model as `pm.Data`, whose first axis alone may change its length."""
    model = pm.modelcontext(None)
    while model.name_for(name) in model.named_vars or name in model.coords:
        name += "_"
    if sparse.issparse(values):
        return pm.Data(name, sparse.csr_matrix(values), dims=dims)
    return pm.Data(name, values, dims=dims, shape=(None, *values.shape[1:]))


def _times(matrix: Any, vector: Any) -> Any:
    """Multiply a PyMC vector by a dense, sparse or symbolic matrix."""
    if sparse.issparse(matrix):
        matrix = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(matrix))
    if not hasattr(getattr(matrix, "type", None), "format"):
        return pt.dot(matrix, vector)
    return pytensor.sparse.structured_dot(matrix, vector[:, None])[:, 0]


def _declare_stated(name: str, mean: Any, spread: Spread, axis: Dimension, dims: Any) -> Any:
    """Declare latents whose mean and spread are given. `dims` is None for one scalar."""
    if isinstance(spread, Diagonal):
        if not (regular := (spread.variances > 0) & np.isfinite(spread.variances)).all():
            return _declare_irregular(name, mean, spread.variances, regular, axis, dims)
    elif isinstance(spread, CovarianceMatrix) and (rank := spread.root.shape[1]) < axis.size:
        raw = pm.Normal(f"{name}_raw", shape=rank)
        return pm.Deterministic(name, mean + pt.dot(spread.root, raw), dims=dims)
    elif isinstance(spread, PrecisionMatrix) and (
        spread.root is None or spread.root.shape[1] < axis.size
    ):
        latents = pm.Flat(name, dims=dims)
        _declare_penalty(name, latents - mean, spread.prior(np.zeros(axis.size), axis))
        return latents
    return Scale.of(spread).declare(name, mean, dims=dims)


def _declare_updated(name: str, prior: Prior, dims: Any) -> Any:
    """Declare latents whose prior is an earlier posterior."""
    size, latents = prior.size, prior.latents
    if len(prior.blocks) == 1 and _log_normalizer(prior) is not None:
        mean = latents(prior.solution.mean)
        root = latents.matrix @ prior.solution.colour(np.eye(size))
        if root.shape == (size, size) and root.any(axis=1).all():
            lower = linalg.qr(root.T, mode="r")[0].T
            lower *= np.sign(lower.diagonal())
            if dims is None:
                return pm.Normal(name, mean[0], lower[0, 0])
            return pm.MvNormal(name, mu=mean, chol=lower, dims=dims)
        value = mean + pt.dot(root, pm.Normal(f"{name}_raw", shape=size))
        return pm.Deterministic(name, value if dims else value[0], dims=dims)
    if prior.basis is None:
        free = pm.Flat(name, dims=dims)
        _declare_penalty(name, pt.atleast_1d(free), prior)
        return free
    free = pm.Flat(f"{name}_raw", shape=size)
    _declare_penalty(name, free, prior)
    return pm.Deterministic(name, _apply(latents, free), dims=dims)


def declare_observed(mean: Any, noise: Scale, values: Array | None, dims: tuple[str, ...]) -> None:
    """Declare ``"y"``. `values` has one axis for each of `dims`, and NaN where one is missing."""
    if values is None:
        noise.declare("y", mean, dims=dims or None)
        return
    seen = ~np.isnan(values)
    if not seen.any():
        return
    if seen.all():
        data = pm.Data("y_data", values, dims=dims or None)
        # The length follows the mean, so that new covariates alone can be set for a prediction.
        shape = mean.shape if mean.ndim == values.ndim > 0 else None
        noise.declare("y", mean, observed=data, dims=dims or None, shape=shape)
    elif noise.keyword == "sigma":
        # Prediction finds the whole of `y` again by this mask, and by its name.
        mask, kept = pm.Data("y_seen", seen, dims=dims), add_dim(_seen_axis(seen, dims))
        parts = mean, noise.value
        mean, sd = (pt.broadcast_to(x, mask.shape)[mask] if x.ndim else x for x in parts)
        pm.Normal("y", mean, sd, observed=pm.Data("y_data", values[seen], dims=kept), dims=kept)
    else:
        noise.declare("y", mean, observed=np.ma.masked_invalid(values), dims=dims)


def _seen_axis(seen: Array, dims: tuple[str, ...]) -> Dimension:
    """Return the axis of the values that are not missing, with their labels."""
    coords = pm.modelcontext(None).coords
    levels = [as_index(coords[dim])[at] for dim, at in zip(dims, np.nonzero(seen))]
    labels = levels[0] if len(dims) == 1 else pd.MultiIndex.from_arrays(levels)
    return Dimension(len(labels), f"{dims[0]}_seen", labels)


def _declare_irregular(
    name: str, mean: Any, variances: Array, regular: Array, axis: Dimension, dims: Any
) -> Any:
    """Declare independent latents of which some are flat or fixed."""
    if np.isinf(variances).all():
        return pm.Flat(name, dims=dims)
    variances = np.broadcast_to(variances, axis.size)
    mean, proper = pt.broadcast_to(mean, (axis.size,)), np.flatnonzero(regular)
    if variances.all():
        latents = pm.Flat(name, dims=dims)
        density = pm.Normal.dist(mean[proper], np.sqrt(variances[proper]))
        pm.Potential(f"{name}_prior", pm.logp(density, latents[proper]))
        return latents
    if (flat := np.flatnonzero(np.isinf(variances))).size:
        mean = mean[flat].set(pm.Flat(f"{name}_flat", shape=flat.size))
    if proper.size:
        raw = pm.Normal(f"{name}_raw", shape=proper.size)
        mean = mean[proper].inc(np.sqrt(variances[proper]) * raw)
    return pm.Deterministic(name, mean if dims else mean[0], dims=dims)


def _declare_penalty(name: str, free: Any, prior: Prior) -> None:
    """Add a prior's blocks as a Potential, normalised if the prior is proper."""
    log_density = -(_log_normalizer(prior) or 0.0)
    for residual, weights, partner in prior.blocks:
        left = _apply(residual, free)
        product = left**2 if partner is None else left * _apply(partner, free)
        log_density -= 0.5 * (weights * product).sum()
    pm.Potential(f"{name}_prior", log_density)


def _log_normalizer(prior: Prior) -> float | None:
    try:
        return prior.solution.log_normalizer
    except UnidentifiedError:
        return None


def _apply(view: AffineMap, vector: Any) -> Any:
    products = (
        _times(values, vector if mixing is None else _times(mixing, vector))
        for values, mixing in view.matrix.parts
    )
    return sum(products, view.offset)


def spread_in(given: dict[str, Any], role: str) -> tuple[str, Any] | None:
    """Return the spread of the prior or of the noise, if one is among the parameters."""
    found = {k: v for k, v in given.items() if k.startswith(role) and k != "prior_mean"}
    return the_one_given(**found) if found else None


def declare_latents(
    name: str, prior: Prior, stated: tuple[Array, Spread] | None, given: dict[str, Any], dims: Any
) -> Any:
    """Declare a system's latents. What is `given` replaces the mean or spread that was `stated`."""
    mean, replacement = given.get("prior_mean"), spread_in(given, "prior")
    if stated is None:
        if mean is not None or replacement is not None:
            raise ValueError("The prior of an updated system holds data, and cannot be replaced.")
        return _declare_updated(name, prior, dims)
    if not is_symbolic(mean):
        mean = stated[0] if mean is None else prior.axis.vector(mean, "prior_mean")
        mean = mean if dims else mean.reshape(())
    if replacement is not None and is_symbolic(replacement[1]):
        return Scale.of_variable(*replacement).declare(name, mean, dims=dims)
    spread = stated[1] if replacement is None else read_spread(*replacement, prior.axis)
    return _declare_stated(name, mean, spread, prior.axis, dims)


def declare_readings(
    latents: Any, sensor: Sensor, columns: Dimension, y: Any, variables: dict[str, Any]
) -> None:
    """Declare what a sensor reads. PyMC `variables` replace its arguments."""
    replacement = spread_in(variables, "noise")
    noise = Scale.of(sensor.noise) if replacement is None else Scale.of_variable(*replacement)
    if y is not None and is_chunked(sensor.weights):
        unknown = replacement is not None and noise.value.ndim == 0
        if variables.keys().isdisjoint({sensor.name, "offset"}) and (unknown or not replacement):
            unit = replace(sensor, noise=Diagonal(np.ones(()))) if unknown else sensor
            if (reduced := unit.reduce(y)) is not None:
                _declare_reduced(pt.atleast_1d(latents), reduced, noise.value if unknown else 1.0)
                return
    scalar = latents.ndim == 0 and sensor.axis.size == 1
    dims: tuple[str, ...] = () if scalar else (add_dim(sensor.axis.labelled_by(y)),)
    mean = _signal(latents, sensor, columns, variables.get(sensor.name), dims)
    if "offset" in variables or sensor.offset.any():
        mean = mean + variables.get("offset", _by_row("offset", sensor.offset, dims, variables))
    if replacement is None and noise.keyword == "sigma":
        noise = noise._replace(value=_by_row("noise_sd", noise.value, dims, variables))
    values = None if y is None else sensor.axis.readings(y)
    if values is not None:
        values = values[:, 0] if scalar else values
        if len(values) == 1:
            values = np.asarray(values[0])
        else:
            dims = (add_dim(Dimension(len(values), "reading")), *dims)
    declare_observed(mean, noise, values, dims)


def _by_row(name: str, values: Array, dims: tuple[str, ...], variables: dict[str, Any]) -> Any:
    """Hold an input in `pm.Data` if it has a value for each row and has not been replaced."""
    by_row = dims and values.ndim and name not in variables
    return hold(name, values, dims) if by_row else values


def _signal(
    latents: Any, sensor: Sensor, columns: Dimension, weights: Any, dims: tuple[str, ...]
) -> Any:
    if weights is None and not dims:
        return sensor.loaded_weights.item() * latents
    if weights is None:
        dims = (*dims, add_dim(columns))
        weights = hold(sensor.name, sensor.loaded_weights, dims)
    elif weights.ndim == 1 and sensor.weights.shape[1] == 1:
        weights = weights[:, None]
    elif weights.ndim == 0 and not sensor.intercept:
        return weights * latents
    elif weights.ndim != 2:
        raise ValueError(f"`{sensor.name}` must be a matrix.")
    if sensor.intercept:
        return latents[0] + _times(weights, latents[1:])
    return _times(weights, pt.atleast_1d(latents))


def _declare_reduced(latents: Any, reduced: Reduced, sd: Any) -> None:
    """Declare a triangle's rows as data, with the normalising terms of the rows they replace."""
    upper = reduced.upper
    pm.Normal("y", pt.dot(upper[:, :-1], latents), sd, observed=upper[:, -1])
    replaced = reduced.rows - len(upper)
    log_scale = pt.log(pt.as_tensor(sd).astype(float)) + LOG_ROOT_2PI
    pm.Potential("y_reduction", -float(replaced) * log_scale - reduced.log_sd)
