"""The time axis of a series, and what is matched to it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_lgs.errors import quoted
from pymc_lgs.newdata.calendar import Calendar, as_times, calendars, spelt
from pymc_lgs.newdata.labels import as_index, conformed, is_numbering, kind_of, labels_of, positions
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems.inputs import Dimension, finite

# Through these a caller can give each move its own length.
_LENGTHS = ("transition", "transition_cov", "selection")
_REMEMBERED = 100


class Schedule(NamedTuple):
    """How many entries a parameter that varies in time has, and their labels."""

    length: int
    labels: pd.Index | None = None


class Past(NamedTuple):
    """The last times that a system has been updated with, and the steps between them."""

    times: pd.Index
    moves: Array


class Timeline:
    """A series with a row for every step, those that its labels skip included.

    Earlier batches had `elapsed` rows and left `past`, as this one leaves `recent` for the next.
    `values` has NaN where an observation is missing, and `rows` is the step of each row of `y`.
    `axis` holds the steps, and `future` those `ahead`.
    """

    def __init__(
        self,
        y: Any,
        series: Dimension,
        schedules: Mapping[str, Schedule],
        elapsed: int,
        past: Past | None,
        ahead: int = 0,
    ) -> None:
        self._schedules, self._elapsed, self._ahead = schedules, elapsed, ahead
        self.values, self.axis = _read_series(time_first(y), series)
        self.rows, self.future = np.arange(self.axis.size), Dimension(ahead, self.axis.dim)
        self.recent = None if self.axis.size else past
        labels = self.axis.labels
        if labels is None or not len(labels) or (times := ordered_times(labels, "y")) is None:
            return
        joined = _after(past and past.times, times)
        known = len(joined) - len(times)
        earlier = past.moves if past and known else np.zeros(0, int)
        self._remember(joined, np.append(earlier, np.ones(len(times) - (not known), int)))
        if _is_even(joined) and (earlier == 1).all():
            for even in calendars(joined[-_REMEMBERED:])[:1] if ahead else ():
                coming = even.ticks(even.length + np.arange(ahead))
                coming = spelt(joined[-1:].append(coming), np.zeros(1, int), as_index(labels[-1:]))
                self.future = self.future._replace(labels=coming[1:])
            return
        calendar = _calendar(joined, past and past.times) if joined.is_unique else None
        length = np.inf if calendar is None else calendar.length - _first(calendar, known)
        if length > len(times) and self._gives_lengths(length):
            return
        if calendar is None:
            raise ValueError(
                "The index of `y` repeats or lies on no regular calendar, so its steps cannot be "
                "counted. Resample it, let `transition_cov` vary with the time between rows, or "
                "pass a plain array to take each row as one step."
            )
        if not np.array_equal(np.diff(calendar.steps[:known]), earlier):
            raise ValueError(
                "The index of `y` shows another calendar than earlier batches suggested. Give "
                "those batches a row for every step, with NaN where there is no observation."
            )
        self._remember(joined, np.diff(calendar.steps))
        self._follow(calendar, known, as_index(labels))

    def _remember(self, times: pd.Index, moves: Array) -> None:
        self.recent = Past(times[-1 - _REMEMBERED :], moves[-_REMEMBERED:].copy())

    def _follow(self, calendar: Calendar, known: int, labels: pd.Index) -> None:
        first = _first(calendar, known)
        steps = np.arange(first, calendar.length + self._ahead)
        self.rows, length = calendar.steps[known:] - first, calendar.length - first
        every = spelt(calendar.ticks(steps), self.rows, labels)
        self.future = self.future._replace(labels=every[length:])
        if length > len(labels):
            values = np.full((length, self.values.shape[1]), np.nan)
            values[self.rows] = self.values
            self.values, self.axis = values, Dimension(length, self.axis.dim, every[:length])

    def _gives_lengths(self, steps: float) -> bool:
        """Whether a transition has an entry for each row, and too few for so many steps."""
        return any(
            self._schedules[name].length - self._elapsed < steps + self._ahead - 1
            for name in self._schedules.keys() & _LENGTHS
        )

    def entries(self, name: str) -> Array | slice:
        """Return the index after which entry ``elapsed + k`` of a parameter is that of step k."""
        if name not in self._schedules or not self.axis.size:
            return slice(None)
        (length, labels), moves = self._schedules[name], not name.startswith("observation")
        needed = np.ones(self.axis.size + self._ahead, bool)
        if not moves:
            needed[: self.axis.size] = False
            needed[self.rows] = True
        if (found := self._by_label(labels, name, needed, moves)) is None:
            if len(self.rows) == self.axis.size:
                return slice(None)
            if moves or length - self._elapsed >= len(needed):
                raise ValueError(
                    f"The index of `y` skips steps, and `{name}` has no labels to say which its "
                    "entries belong to. Give `y` a row of NaN for each skipped step."
                )
            found = self._elapsed + np.maximum(np.cumsum(needed) - 1, 0)
            found = found[found < length]
        later = np.arange(found.max(initial=-1) + 1, length)
        return np.concatenate([np.zeros(self._elapsed, int), found, later])

    def controls(self, controls: Any, inputs: Dimension, moves: int) -> Array:
        """Return a row of control inputs for each of `moves` moves, and the next if it is given."""
        if controls is None:
            if inputs.size and moves:
                raise ValueError("The system has a `control` matrix, so `controls` must be given.")
            return np.zeros((0, inputs.size))
        if not inputs.size:
            raise ValueError("`controls` were given, but the system has no `control` matrix.")
        controls, steps = time_first(controls), self.axis.size + self._ahead
        values, labels = finite(controls, "controls"), labels_of(controls, 0)
        if values.shape == (inputs.size,) and inputs.size > 1:
            values, labels = inputs.arrange(values, controls, "controls")[None], None
        elif values.ndim < 2:
            values = values.reshape(-1, 1)
        if (found := self._by_label(labels, "controls", np.ones(steps, bool), True)) is not None:
            values = values[found]
        else:
            ordered_times(labels, "controls")
        if values.shape not in ((steps, inputs.size), (moves, inputs.size)):
            raise ValueError(
                f"`controls` has shape {values.shape}, not {(steps, inputs.size)}: a row for each "
                "step, with those that the index of `y` skips."
            )
        return inputs.align(values, controls, 1, "controls") if inputs.size > 1 else values

    def _by_label(
        self, labels: pd.Index | None, name: str, needed: Array, moves: bool
    ) -> Array | None:
        """Return where each step stands in `labels`, or None unless both sides have labels."""
        if labels is None or self.axis.labels is None:
            return None
        own, steps = as_index(labels), as_index(self.axis.labels)
        if self.future.labels is not None:
            steps = steps.append(self.future.labels)
        if name != "controls" and (
            any(side.name is None and is_numbering(side) for side in (own, steps))
            or (moves and own[: len(steps) - 1].equals(steps[1:]))  # labelled by where they end
        ):
            return None
        if own[: len(steps)].equals(steps):
            return np.arange(min(len(own), len(needed)))
        found = positions(steps, own, f"`{name}`")
        # Steps ahead that have no labels follow by position.
        further = found[-1] + np.arange(1, 1 + len(needed) - len(found))
        found = np.concatenate([found, further[further < len(own)]])
        if moves and len(found) == len(needed) and found[-1] < 0:
            found = found[:-1]
        if (absent := np.flatnonzero((found < 0) & needed[: len(found)])).size:
            raise ValueError(
                f"`{name}` lacks the '{self.axis.dim}' labels "
                f"{quoted(map(str, steps[absent[:100]]))}. Pass a plain array to match by position."
            )
        return np.maximum(found, 0)


def time_first(value: Any) -> Any:
    """Put a DataArray's dimension of time first."""
    if not isinstance(value, xr.DataArray):
        return value
    dated = [dim for dim in value.dims if dim in value.indexes]
    dated = [dim for dim in dated if kind_of(as_index(value.indexes[dim])) == "dates"]
    timed = dated or [dim for dim in value.dims if dim == "time"]
    return value.transpose(timed[0], ...) if len(timed) == 1 else value


def ordered_times(labels: pd.Index | None, name: str) -> pd.Index | None:
    """Return the times that labels stand for, if any, and raise if they are out of order."""
    times = None if labels is None else as_times(as_index(labels))
    if times is not None and not times.is_monotonic_increasing:
        raise ValueError(
            f"The index of `{name}` is not increasing, so its order in time is ambiguous. "
            "Sort it, or pass a plain array."
        )
    return times


def _read_series(y: Any, series: Dimension) -> tuple[Array, Dimension]:
    values = series.readings(y)
    if series.size > 1 and values.shape == (1, series.size) and np.shape(y) != values.shape:
        return values, Dimension(1, "time")
    position = int(isinstance(y, xr.DataArray) and y.ndim == 2 and y.dims[0] == series.dim)
    return values, Dimension.of(len(values), "time", (y, position))


def _after(past: pd.Index | None, times: pd.Index) -> pd.Index:
    """Return the times of earlier batches and of this one, unless it numbers its rows afresh."""
    if past is None or (times.name is None and times.dtype.kind == "i" and times[0] == 0):
        return times
    times = conformed(times, past, "`y`")
    if times[0] < past[-1]:
        raise ValueError(
            f"`y` begins at {times[0]}, and the system has been updated up to {past[-1]}. Pass a "
            "plain array to take its rows as the next steps."
        )
    return past.append(times)


def _first(calendar: Calendar, known: int) -> int:
    """Return the step that follows the first `known` labels."""
    return int(calendar.steps[known - 1]) + 1 if known else 0


def _is_even(times: pd.Index) -> bool:
    if isinstance(times, pd.RangeIndex) or (isinstance(times, pd.DatetimeIndex) and times.freq):
        return True
    moves = np.diff(times if kind_of(times) == "numbers" else times.asi8)
    return times.is_unique and bool((moves == moves[:1]).all())


def _calendar(times: pd.Index, past: pd.Index | None) -> Calendar | None:
    if isinstance(past, pd.DatetimeIndex) and past.freq and times[0] == past[0]:
        [stated] = calendars(past)
        if ((steps := stated.steps_of(times)) >= 0).all():
            return stated._replace(steps=steps)
    return next(iter(calendars(times)), None)
