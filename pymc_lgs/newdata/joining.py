"""Find out how each axis of new data joins the fit, by trying the cheapest reading first."""

from collections.abc import Callable

import pandas as pd

from pymc_lgs.newdata.change import Change, Key
from pymc_lgs.newdata.guards import (
    EntangledError,
    MisfitError,
    ReinterpretedError,
    SkippedStepsError,
)
from pymc_lgs.newdata.merging import Merged


def joined[T](change: Change, read: Callable[[Merged], T], reuse: bool) -> T:
    """Return what `read` makes of old and new data together.

    Each axis is first taken for independent rows, which costs nothing for the rows of the fit.
    Where a check in `read` shows otherwise, the data is merged again: with all old positions, or
    with the steps that new labels skip. With `reuse`, new rows may take values from old ones.
    """
    whole: set[Key] = set()
    fixed: set[Key] = set()
    steps: dict[Key, pd.Index] = {}
    while True:
        merged = Merged(change, whole, fixed, steps, reuse)
        rows = {key for key, axis in merged.axes.items() if axis.kind == "rows"}
        try:
            return read(merged)
        except EntangledError as error:
            whole.add(error.key)
        except SkippedStepsError as error:
            steps[error.key] = error.steps
        except MisfitError:
            if not (reuse and (same := set(filter(merged.may_be_old, rows)))):
                raise
            fixed |= same
        except ReinterpretedError:
            if not (labelled := {key for key in rows if merged.known_positions(key) is not None}):
                raise
            whole |= labelled
