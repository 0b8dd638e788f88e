"""A progress bar that appears only once a run has proved long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress

_QUIET_SECONDS = 1.5


@contextmanager
def progress_bar(shown: object) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes the name of a stage and the fraction of it that is done."""
    began, bar, stages = time.monotonic(), Progress(), {}

    def update(stage: str, fraction: float) -> None:
        if shown and time.monotonic() - began > _QUIET_SECONDS:
            if stage not in stages:
                bar.start()
                stages[stage] = bar.add_task(stage, total=1)
            bar.update(stages[stage], completed=fraction)

    try:
        yield update
    finally:
        if stages:
            bar.stop()
