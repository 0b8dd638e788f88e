"""The time axis of a series, and what is matched to it."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_lgs.arrays import Array
from pymc_lgs.systems.inputs import Axis, finite, labels_of
from pymc_lgs.systems.state_space.parameters import require_ordered


def read_series(y: Any, series: Axis) -> tuple[Array, Axis]:
    """Return observations with a row for each step, and their time axis."""
    values = series.readings(y)
    if series.size > 1 and values.shape == (1, series.size) and np.shape(y) != values.shape:
        return values, Axis(1, "time")
    position = int(isinstance(y, xr.DataArray) and y.ndim == 2 and y.dims[0] == series.dim)
    time = Axis.of(len(values), "time", (y, position))
    require_ordered(time.labels, "y")
    return values, time


def read_controls(controls: Any, inputs: Axis, time: Axis, steps: int, moves: int) -> Array:
    """Return a row of control inputs for each of `moves` transitions among `steps` steps."""
    if controls is None:
        if inputs.size and moves:
            raise ValueError("The system has a `control` matrix, so `controls` must be given.")
        return np.zeros((0, inputs.size))
    if not inputs.size:
        raise ValueError("`controls` were given, but the system has no `control` matrix.")
    values, times = finite(controls, "controls"), labels_of(controls, 0)
    if values.shape == (inputs.size,) and inputs.size > 1:
        values, times = inputs.arrange(values, controls, "controls")[None], None
    elif values.ndim < 2:
        values = values.reshape(-1, 1)
    if values.shape not in ((steps, inputs.size), (moves, inputs.size)):
        raise ValueError(f"`controls` has shape {values.shape}, not {(steps, inputs.size)}.")
    if inputs.size > 1:
        values = inputs.align(values, controls, 1, "controls")
    if times is not None and time.labels is not None and len(values) == steps == time.size:
        return time.align(values, controls, 0, "controls")[:moves]
    require_ordered(times, "controls")
    shared = min(len(values), time.size)
    if not (times is None or time.labels is None or times[:shared].equals(time.labels[:shared])):
        raise ValueError("The index of `controls` must begin like that of `y`.")
    return values[:moves]


def future_of(time: Axis, steps: int) -> Axis:
    """Return the axis of the next steps, labelled if the past ones are evenly spaced."""
    past, labels = time.labels, None
    if past is None or len(past) < 2:
        return Axis(steps, time.dim)
    if isinstance(past, pd.DatetimeIndex) and (frequency := past.freq or past.inferred_freq):
        labels = pd.date_range(past[-1], periods=steps + 1, freq=frequency)[1:]
    elif isinstance(past, pd.PeriodIndex) or past.dtype.kind == "i":
        strides = np.unique(np.diff(past.astype("int64")))
        if len(strides) == 1:
            labels = past[-1:].repeat(steps) + strides[0] * np.arange(1, steps + 1)
    return Axis(steps, time.dim, labels)
