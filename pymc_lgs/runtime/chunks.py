"""Work through a batch in pieces that fit the cache, on several cores where that pays."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from pymc_lgs.runtime import blas, costs

_MOST_THREADS = 8
CACHED_FLOATS = 2**16
"""How many numbers one step of a pass works on."""
BATCH_FLOATS = 2**22
"""How many numbers a batch may hold, where larger ones are quicker and only memory limits them."""
_RETAINED_FLOATS = 4_000_000


def slices(count: int, floats_each: float, fewest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into runs whose largest array stays in the cache."""
    return row_slices(count, max(int(CACHED_FLOATS / floats_each), fewest))


def batches(count: int, floats_each: float, fewest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into runs of bounded memory."""
    return row_slices(count, max(int(BATCH_FLOATS / max(floats_each, 1)), fewest))


def run[Job](work: Callable[[Job], None], jobs: Sequence[Job], seconds: float) -> None:
    """Call `work` on each job, without floating-point warnings, on the threads that BLAS had.

    `seconds` estimates the total time. The results do not depend on the number of threads.
    """
    waiting = iter(list(jobs))

    def take_jobs(_: object) -> None:
        try:
            for job in waiting:
                work(job)
        finally:
            # An interrupt or an error cancels the jobs that remain.
            deque(waiting, maxlen=0)

    retain_freed_memory()
    threads = 1 if seconds < costs.THREADS else min(len(jobs), _MOST_THREADS)
    with np.errstate(all="ignore"):
        blas.in_parallel(take_jobs, range(threads), least=1)


def run_random[Job](
    work: Callable[[Job, np.random.Generator], None],
    jobs: Sequence[Job],
    seconds: float,
    rng: np.random.Generator,
) -> None:
    """Like `run`, and give each job a random stream of its own."""
    seeded = list(zip(jobs, rng.integers(2**63, size=(len(jobs), 2))))
    run(lambda job: work(job[0], np.random.Generator(np.random.SFC64(job[1]))), seeded, seconds)


def row_slices(count: int, step: int) -> list[slice]:
    """Cut `count` rows into runs of `step`, or of one row if `step` is less."""
    step = max(step, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


@cache
def retain_freed_memory() -> None:
    """Free one large block, untouched, after which glibc keeps smaller ones for reuse.

    Otherwise a pass's temporaries go back to the system and are paged in again, which can
    take three times as long as the arithmetic.
    """
    np.empty(_RETAINED_FLOATS)
