"""Write a linear Gaussian system or a regression as a PyMC model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.systems import declare
from pymc_lgs.systems.declare import Scale
from pymc_lgs.systems.inputs import Dimension, is_symbolic
from pymc_lgs.systems.out_of_core import Reduced, is_chunked
from pymc_lgs.systems.prior import Diagonal, Prior, Spread, read_spread, the_one_given
from pymc_lgs.systems.sensor import Sensor, read_rows, read_weights


def write_model(
    name: str,
    prior: Prior,
    stated: tuple[Array, Spread] | None,
    sensor: Sensor,
    y: Any,
    parameters: dict[str, Any],
    spreads: tuple[str, ...],
    scalar: bool = False,
) -> pm.Model:
    """Write the latents `name` and ``"y"`` into the enclosing model or a new one.

    `parameters` replace arguments of the system, and `spreads` names those that state a spread.
    A `scalar` system has variables without dimensions.
    """
    declare.check_parameters(parameters, ("prior_mean", sensor.name, "offset", *spreads))
    given = {key: declare.tensor_or_array(value) for key, value in parameters.items()}
    variables = {key: value for key, value in given.items() if is_symbolic(value)}
    numbers = {key: value for key, value in given.items() if key not in variables}
    _spread_in(given, "noise")
    columns = prior.axis
    if sensor.intercept:
        labels = None if columns.labels is None else columns.labels[1:]
        columns = Dimension(columns.size - 1, "covariate", labels)
    sensor = _with_numbers(sensor, columns, numbers)
    with declare.enclosing_model() as model:
        dims = None if scalar else declare.add_dim(prior.axis)
        latents = _declare_latents(name, prior, stated, given, dims)
        _declare_y(latents, sensor, columns, y, variables)
    return model


def _spread_in(given: dict[str, Any], role: str) -> tuple[str, Any] | None:
    """Return the spread of the prior or of the noise, if one is among the parameters."""
    found = {k: v for k, v in given.items() if k.startswith(role) and k != "prior_mean"}
    return the_one_given(**found) if found else None


def _with_numbers(sensor: Sensor, columns: Dimension, numbers: dict[str, Any]) -> Sensor:
    matrix, rows = sensor.weights, sensor.axis
    if (source := numbers.get(sensor.name)) is not None:
        matrix, rows = read_rows(columns, read_weights(source, sensor.name), source, sensor.name)
    return sensor.moved_to(matrix, rows, numbers.get("offset"), _spread_in(numbers, "noise"))


def _declare_latents(
    name: str, prior: Prior, stated: tuple[Array, Spread] | None, given: dict[str, Any], dims: Any
) -> Any:
    mean, replacement = given.get("prior_mean"), _spread_in(given, "prior")
    if stated is None:
        if mean is not None or replacement is not None:
            raise ValueError("The prior of an updated system holds data, and cannot be replaced.")
        return declare.declare_updated(name, prior, dims)
    spread: Spread | Scale = stated[1]
    if replacement is not None and is_symbolic(replacement[1]):
        spread = Scale.of_variable(*replacement)
    elif replacement is not None:
        spread = read_spread(*replacement, prior.axis)
    if not is_symbolic(mean):
        mean = stated[0] if mean is None else prior.axis.vector(mean, "prior_mean")
        mean = mean if dims else mean.reshape(())
    return declare.declare_stated(name, mean, spread, prior.axis, dims)


def _declare_y(
    latents: Any, sensor: Sensor, columns: Dimension, y: Any, variables: dict[str, Any]
) -> None:
    replacement = _spread_in(variables, "noise")
    noise = Scale.of(sensor.noise) if replacement is None else Scale.of_variable(*replacement)
    if y is not None and is_chunked(sensor.weights):
        unknown = replacement is not None and noise.value.ndim == 0
        if variables.keys().isdisjoint({sensor.name, "offset"}) and (unknown or not replacement):
            unit = replace(sensor, noise=Diagonal(np.ones(()))) if unknown else sensor
            if (reduced := unit.reduce(y)) is not None:
                _declare_reduced(pt.atleast_1d(latents), reduced, noise.value if unknown else 1.0)
                return
    scalar = latents.ndim == 0 and sensor.axis.size == 1
    dims: tuple[str, ...] = () if scalar else (declare.add_dim(sensor.axis.labelled_by(y)),)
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
            dims = (declare.add_dim(Dimension(len(values), "reading")), *dims)
    declare.declare_observed(mean, noise, values, dims)


def _by_row(name: str, values: Array, dims: tuple[str, ...], variables: dict[str, Any]) -> Any:
    """Hold an input in `pm.Data` if it has a value for each row and has not been replaced."""
    by_row = dims and values.ndim and name not in variables
    return declare.hold(name, values, dims) if by_row else values


def _signal(
    latents: Any, sensor: Sensor, columns: Dimension, weights: Any, dims: tuple[str, ...]
) -> Any:
    if weights is None and not dims:
        return sensor.loaded_weights.item() * latents
    if weights is None:
        dims = (*dims, declare.add_dim(columns))
        weights = declare.hold(sensor.name, sensor.loaded_weights, dims)
    elif weights.ndim == 1 and sensor.weights.shape[1] == 1:
        weights = weights[:, None]
    elif weights.ndim == 0 and not sensor.intercept:
        return weights * latents
    elif weights.ndim != 2:
        raise ValueError(f"`{sensor.name}` must be a matrix.")
    if sensor.intercept:
        return latents[0] + declare.times(weights, latents[1:])
    return declare.times(weights, pt.atleast_1d(latents))


def _declare_reduced(latents: Any, reduced: Reduced, sd: Any) -> None:
    """Declare a triangle's rows as data, with the normalising terms of the rows they replace."""
    upper = reduced.upper
    pm.Normal("y", pt.dot(upper[:, :-1], latents), sd, observed=upper[:, -1])
    replaced = reduced.rows - len(upper)
    log_scale = pt.log(pt.as_tensor(sd).astype(float)) + LOG_ROOT_2PI
    pm.Potential("y_reduction", -float(replaced) * log_scale - reduced.log_sd)
