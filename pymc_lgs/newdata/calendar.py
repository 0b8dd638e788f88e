"""The regular calendar that labels of time lie on, so that steps can be counted between them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_lgs.newdata.labels import conformed, kind_of
from pymc_lgs.runtime.arrays import Array

_MOST_STEPS = 2 * 10**7
# Labels that are mostly apart lie on a calendar only if they fill at least this share of it.
_LEAST_FILL = 1 / 20
_FEWEST_WEEKS = 3
_FLOAT_SLACK = 0.02
# Months differ in length by this factor, with a margin.
_UNEVEN = 1.2
_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_WORKING_WEEK = (True,) * 5 + (False,) * 2

type Ticks = Callable[[Array], pd.Index]
"""From numbers of steps since the first label to labels."""


class Calendar(NamedTuple):
    """A regular sequence of times, with the step of each label that it was found for."""

    ticks: Ticks
    steps: Array

    @property
    def length(self) -> int:
        """The number of steps from the first label to the last, both included."""
        return int(self.steps[-1]) + 1

    @property
    def has_gaps(self) -> bool:
        """Whether some steps have no label."""
        return self.length > len(self.steps)

    def steps_of(self, times: pd.Index) -> Array:
        """Return the step of each time, with -1 for one that the calendar does not come to."""
        return _steps(self.ticks, times, self.length)


def as_times(labels: pd.Index) -> pd.Index | None:
    """Return labels as numbers, dates or durations, if they are or spell such."""
    kind = kind_of(labels)
    if kind != "strings" or not len(labels):
        timed = kind in ("numbers", "dates", "durations") and labels.dtype.kind != "b"
        return labels if timed else None
    spellings: dict[str, Callable[[pd.Index], pd.Index]] = {
        r"\d{1,18}": lambda text: text.astype(int),
        r"\d{4}-\d\d": partial(pd.PeriodIndex, freq="M"),
        r"\d{4}-?Q[1-4]": partial(pd.PeriodIndex, freq="Q"),
        r"\d{4}-\d\d-\d\d.*": partial(pd.to_datetime, format="ISO8601"),
    }
    for pattern, read in spellings.items():
        if labels.str.fullmatch(pattern).all():
            try:
                return read(labels)
            except ValueError:  # a season such as "2019-20", or offsets that differ
                return None
    return None


def calendars(times: pd.Index) -> list[Calendar]:
    """Return the calendars that hold ordered times in the fewest steps, the likeliest first.

    There is none for irregular times. There are several where a few labels leave it open, as the
    days of one working week do.
    """
    found = []
    for ticks in _candidates(times):
        steps = _steps(ticks, times, len(times))
        if (steps < 0).any():
            continue
        stride = max(np.gcd.reduce(steps), 1)
        if isinstance(times, pd.PeriodIndex) or _is_plausible(np.diff(steps) // stride):
            found.append(Calendar(partial(_strided, ticks, stride), steps // stride))
    return [c for c in found if c.length == min(other.length for other in found)]


def _is_plausible(moves: Array) -> bool:
    """Whether single steps are common enough among some moves to be the unit that was meant.

    Weekly dates, one of them brought forward by a holiday, are no daily series with gaps.
    """
    counts, single = np.unique_counts(moves).counts, np.count_nonzero(moves == 1)
    filled = 2 * single > len(moves) or len(moves) >= _LEAST_FILL * moves.sum()
    return bool(filled and 4 * single >= counts.max(initial=0))


def spelt(times: pd.Index, steps: Array, labels: pd.Index) -> pd.Index:
    """Return times as labels, of which some are given with their steps."""
    if kind_of(times) == kind_of(labels) and labels.dtype.kind != "f":
        return times.rename(labels.name)
    every = (times.astype(str) if kind_of(labels) == "strings" else times).to_numpy(object, True)
    every[steps] = labels
    return pd.Index(every.tolist(), name=labels.name)


def _strided(ticks: Ticks, stride: int, steps: Array) -> pd.Index:
    return ticks(stride * steps)


def _steps(ticks: Ticks, times: pd.Index, count: int) -> Array:
    """Find times in a sequence, by doubling `count` until it has passed them all."""
    first, second = ticks(np.arange(2))
    last = times.max() if second > first else times.min()
    with suppress(OverflowError, pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta):
        while count <= _MOST_STEPS and (ticks(np.array([count]))[0] < last) == (second > first):
            count *= 2
        if count <= _MOST_STEPS and (grid := ticks(np.arange(count + 1))).is_unique:
            if grid.dtype.kind != "f":
                return grid.get_indexer(times)
            return grid.get_indexer(times, "nearest", tolerance=_FLOAT_SLACK * abs(second - first))
    return np.full(len(times), -1)


def _candidates(times: pd.Index) -> Iterator[Ticks]:
    """Yield sequences that begin at the first time, and that the others may lie on."""
    if isinstance(times, pd.PeriodIndex):
        unit = np.gcd.reduce(np.diff(times.asi8)) or 1
        unit *= -1 if times[-1] < times[0] else 1
        yield lambda k: pd.PeriodIndex.from_ordinals(times.asi8[0] + unit * k, freq=times.freq)
        return
    if isinstance(times, pd.DatetimeIndex):
        if times.freq is not None:
            yield partial(_by_frequency, times[0], times.freq)
            return
        if times[0] < times[-1]:
            yield from _civil(times)
    if len(times) > 1:
        yield _even(times)
    elif times.dtype.kind == "i":
        yield lambda k: pd.Index(times[0] + k)


def _even(times: pd.Index) -> Ticks:
    """Return the longest even steps that reach all the times."""
    moves = (times[1:] - times[:-1]).to_numpy()
    if moves.dtype.kind != "f":
        whole = moves.astype(np.int64)
        unit = (np.gcd.reduce(whole) * np.sign(whole[0])).astype(moves.dtype)
        return lambda k: pd.Index(k * unit) + times[0]
    shortest = moves[abs(moves).argmin()]
    typical = np.mean(moves[abs(moves) < 1.5 * abs(shortest)])
    unit = (times[-1] - times[0]) / np.round(moves / typical).sum()
    return lambda k: pd.Index(times[0] + k * unit)


def _civil(times: pd.DatetimeIndex) -> Iterator[Ticks]:
    """Yield sequences that follow the wall clock: months, days of the week and hours of the day."""
    clock = times.tz_localize(None)
    days = clock.to_numpy().astype("datetime64[D]")
    hours, day_count = np.unique(clock.to_numpy() - days), len(np.unique(days))
    first = int(np.searchsorted(hours, clock.to_numpy()[0] - days[0]))

    def ticks(dates: Callable[[Array], Any], steps: Array) -> pd.Index:
        day, hour = np.divmod(steps + first, len(hours))
        return pd.DatetimeIndex(dates(day) + hours[hour]).tz_localize(
            times.tz, ambiguous=np.ones(len(steps), bool), nonexistent="shift_forward"
        )

    if len(hours) == 1 and day_count > 1:
        month = days[0].astype("datetime64[M]")
        day = int(clock.day.max())
        rules = [(31, None), (day, None), (1, "forward"), (31, "backward")]
        yield from (partial(ticks, partial(_monthly, month, *rule)) for rule in rules)
        if len(times) > 3:
            yield partial(ticks, partial(_nth_weekday, month, clock[0]))
        dated = np.where(clock.is_month_end, 31, clock.day)
        if len(twice := np.unique(dated)) == 2 and 15 in twice and len(times) > 3:
            yield partial(ticks, partial(_half_monthly, month, twice, int(dated[0] == twice[1])))
    # Hours that recur day after day, as those of trading do, are all the hours that there are.
    sessions = day_count >= 3 and 4 * len(times) >= 3 * len(hours) * day_count
    if len(hours) == 1 or sessions:
        seen = tuple(np.bincount(clock.day_of_week, minlength=7) > 0)
        for week in dict.fromkeys([(True,) * 7, _WORKING_WEEK, seen]):
            if all(np.greater_equal(week, seen)) and _is_evident(week, days, day_count):
                yield partial(ticks, partial(np.busday_offset, days[0], weekmask=list(week)))


def _is_evident(week: tuple[bool, ...], days: Array, count: int) -> bool:
    """Whether it can hardly be chance that `count` days all fall on some days of the week."""
    dense = 4 * count >= 3 * np.busday_count(days[0], days[-1] + _DAY, list(week))
    if week == _WORKING_WEEK:
        return dense or count >= 5 * _FEWEST_WEEKS
    return all(week) or (dense and days[-1] - days[0] >= 7 * _FEWEST_WEEKS * _DAY)


def _monthly(first: Any, day: Any, roll: Any, steps: Array) -> Array:
    """Return one day of each month, or the last that it has, rolled on to a working day."""
    months = first + steps * _MONTH
    last = (months + _MONTH).astype("M8[D]") - _DAY
    days = np.minimum(months.astype("M8[D]") + (day - 1) * _DAY, last)
    return days if roll is None else np.busday_offset(days, 0, roll)


def _nth_weekday(first: Any, date: pd.Timestamp, steps: Array) -> Array:
    """Return the day that `date` is in its month, such as the third Friday, for each month."""
    starts, week = _monthly(first, 1, None, steps), np.arange(7) == date.day_of_week
    return np.busday_offset(starts, (date.day - 1) // 7, "forward", week)


def _half_monthly(first: Any, days: Array, start: int, steps: Array) -> Array:
    months, half = np.divmod(steps + start, 2)
    return _monthly(first, days[half], None, months)


def _by_frequency(first: pd.Timestamp, frequency: Any, steps: Array) -> pd.Index:
    return pd.date_range(first, periods=steps.max(initial=0) + 1, freq=frequency)[steps]


def future_steps(known: pd.Index, new: pd.Index, dim: str, inputs: list[Array]) -> pd.Index | None:
    """Return every step from the known labels to the last new one, if some are out of turn.

    The result is None where each `new` label is the next step. `inputs` holds what the series reads
    along `dim`: at the `known` labels, which are one step each, and then at the new ones.
    """
    past = as_times(known)
    if past is None or not len(past) or not _is_ordered(past):
        return None
    times = as_times(new)
    if times is None or kind_of(times) != kind_of(past):
        raise ValueError(f"The labels of '{dim}' are times such as {known[-1]!r}, not {new[0]!r}.")
    times = conformed(times, past, f"'{dim}'")
    moves = np.diff(_numbers(past.append(times)))
    old, later = moves[: len(past) - 1], moves[len(past) - 1 :]
    in_order = (np.sign(later) == (np.sign(old[0]) if len(old) else 1)).all()
    found = calendars(past)
    regular = bool(found) and not found[0].has_gaps
    if in_order and any(_gives_lengths(values, moves) for values in inputs):
        return None
    if regular:
        return _on_calendar(found, times, known, new, dim)
    if in_order and _are_next(found, times, abs(old), abs(later)):
        return None
    raise ValueError(
        f"The model takes one step for each label of '{dim}', and the known ones are unevenly "
        f"spaced, so the steps to {new[-1]} cannot be counted. List every step after {known[-1]} "
        "in order, or number the steps."
    )


def _is_ordered(times: pd.Index) -> bool:
    return times.is_unique and (times.is_monotonic_increasing or times.is_monotonic_decreasing)


def _numbers(times: pd.Index) -> Array:
    return times.to_numpy(float) if kind_of(times) == "numbers" else times.asi8 - times.asi8[0]


def _gives_lengths(values: Array, moves: Array) -> bool:
    """Whether data tells the model how long each step is: as a time, a length or its root."""
    if values.shape != (len(moves) + 1,) or np.ptp(abs(moves)) < (_UNEVEN - 1) * abs(moves).min():
        return False
    with np.errstate(all="ignore"):
        ratios = [abs(x / moves) for x in (np.diff(values), values[1:], values[1:] ** 2)]
    return any(0 < ratio.max() < _UNEVEN * ratio.min() for ratio in ratios)


def _on_calendar(
    found: list[Calendar], times: pd.Index, known: pd.Index, new: pd.Index, dim: str
) -> pd.Index | None:
    counts = [(calendar, calendar.steps_of(times) - len(known)) for calendar in found]
    counts = [(calendar, steps) for calendar, steps in counts if (steps >= 0).all()]
    if not counts:
        stray = new[found[0].steps_of(times) < len(known)][0]
        raise ValueError(
            f"The model takes one step for each label of '{dim}', and {stray} is not a step that "
            f"follows {known[-1]}. The next one is {found[0].ticks(np.array([len(known)]))[0]}."
        )
    calendar, steps = counts[0]
    if any((other != steps).any() for _, other in counts):
        raise ValueError(
            f"The {len(known)} known labels of '{dim}' leave it open how many steps lie before "
            f"{new[-1]}, such as whether weekends count. Number the steps instead."
        )
    if np.array_equal(steps, np.arange(len(steps))):
        return None
    return spelt(calendar.ticks(len(known) + np.arange(steps.max() + 1)), steps, new)


def _are_next(found: list[Calendar], times: pd.Index, old: Array, later: Array) -> bool:
    """Whether new times are spaced as the uneven known ones are, as trading days would be."""
    if not len(old):
        return True
    if later.max() > 1.5 * old.max():
        return False
    if not found or 2 * np.count_nonzero(np.diff(found[0].steps) == 1) <= len(old):
        return True
    moves = np.diff(found[0].steps_of(times), prepend=found[0].length - 1)
    return bool((moves > 0).all() and 2 * np.count_nonzero(moves == 1) > len(moves))
