"""Which axes of a model count time in steps, and the steps that new labels of them stand at."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pytensor.scalar as ps
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.subtensor import Subtensor
from pytensor.xtensor.reduction import XCumReduce

from pymc_lgs.graph.node import ordered
from pymc_lgs.model.lineage import all_inputs, operation
from pymc_lgs.newdata.calendar import Calendar, as_times, calendars, spelt
from pymc_lgs.newdata.labels import conformed, kind_of
from pymc_lgs.runtime.arrays import Array

# Months differ in length by this factor, with a margin.
_UNEVEN = 1.2


def time_axes(variable: Any) -> Iterator[tuple[Any, int]]:
    """Yield each variable and axis along which the operation that gives this one counts steps."""
    op, inputs = variable.owner.op, variable.owner.inputs
    if isinstance(op, RandomWalkRV | AutoRegressiveRV | EulerMaruyamaRV) and variable.ndim:
        yield variable, variable.ndim - op.ndim_supp
    elif isinstance(op, CumOp):
        yield variable, op.axis or 0
    elif isinstance(op, XCumReduce):
        yield from ((variable, variable.type.dims.index(dim)) for dim in op.dims)
    elif isinstance(op, Scan) and op.info.n_mit_sot + op.info.n_sit_sot:
        yield variable, 0
    elif isinstance(op, CustomSymbolicDistRV):
        inner = ordered(op.inner_outputs, all_inputs)
        if any(v.owner and any(time_axes(v)) for v in inner):
            yield from ((variable, axis) for axis in range(getattr(variable, "ndim", 0)))
    elif isinstance(operation(variable), Convolve1d):
        yield variable, variable.ndim - 1
    elif isinstance(op, Subtensor):  # a lag, as in `shock[:-1]`
        cuts = enumerate(op.idx_list)
        yield from ((inputs[0], k) for k, c in cuts if isinstance(c, slice) and c != slice(None))
    elif isinstance(op, Elemwise) and variable.dtype.startswith("float"):  # `slope * arange(n)`
        counters = ordered(inputs, _integer_operands)
        yield from ((v, 0) for v in counters if isinstance(operation(v), ARange))


def _integer_operands(variable: Any) -> Iterable[Any]:
    arithmetic = variable.owner and isinstance(variable.owner.op, Elemwise | DimShuffle)
    if not arithmetic or isinstance(operation(variable), ps.EQ):
        return ()
    return [
        v
        for v in all_inputs(variable)
        if "float" not in v.dtype or isinstance(operation(v), ARange)
    ]


def future_steps(known: pd.Index, new: pd.Index, dim: str, inputs: list[Array]) -> pd.Index | None:
    """Return every step from the known labels to the last new one, if some are out of turn.

    Parameters
    ----------
    known, new : pandas.Index
        The labels of the fit, each of them one step, and those that it has not.
    dim : str
        Their dimension.
    inputs : list of ndarray
        What the series reads at the known labels, followed by the new ones.

    Returns
    -------
    pandas.Index or None
        None where each new label is the next step.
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
