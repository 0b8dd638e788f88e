"""A progress bar that appears only once a run has proved long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress
from rich.theme import Theme

_QUIET_SECONDS = 1.5


@contextmanager
def progress_bar(shown: object, theme: object = None) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes the name of a stage and the fraction of it that is done."""
    bar = Progress(
        # On rich's own console, a bar that starts inside the user's is drawn beneath it.
        console=Console(theme=theme) if isinstance(theme, Theme) else None,
        # Bars in two threads would each put back the other's streams.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    began, stages = time.monotonic(), {}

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
