"""Work through a batch in pieces that fit the cache, on several cores where that pays."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from pymc_lgs.solvers import blas
from pymc_lgs.solvers.linear_map import row_slices
from pymc_lgs.solvers.panels import CACHED_FLOATS

_WORTH_THREADS = 5e-3
_MOST_THREADS = 8
_RETAINED_FLOATS = 4_000_000


def slices(count: int, floats_each: float, fewest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into runs whose largest array stays in the cache."""
    return row_slices(count, max(int(CACHED_FLOATS / floats_each), fewest))


def run[Job](work: Callable[[Job], None], jobs: Sequence[Job], seconds: float) -> None:
    """Call `work` on each job, without floating-point warnings, on the threads that BLAS had.

    `seconds` estimates the total time. The results do not depend on the number of threads.
    """

    def quietly(job: Job) -> None:
        with np.errstate(all="ignore"):
            work(job)

    _retain_freed_memory()
    with blas.single_threaded() as available:
        threads = min(len(jobs), available, _MOST_THREADS)
        if threads < 2 or seconds < _WORTH_THREADS:
            for job in jobs:
                quietly(job)
            return
        # Jobs are handed out one by one, so that an interrupt cancels those that remain.
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(quietly, jobs))


def run_random[Job](
    work: Callable[[Job, np.random.Generator], None],
    jobs: Sequence[Job],
    seconds: float,
    rng: np.random.Generator,
) -> None:
    """Like `run`, and give each job a random stream of its own."""
    seeded = list(zip(jobs, rng.integers(2**63, size=(len(jobs), 2))))
    run(lambda job: work(job[0], np.random.Generator(np.random.SFC64(job[1]))), seeded, seconds)


@cache
def _retain_freed_memory() -> None:
    """Free one large block, untouched, after which glibc keeps smaller ones for reuse.

    Otherwise each chunk's temporaries go back to the system and are paged in again, which can
    take three times as long as the arithmetic.
    """
    np.empty(_RETAINED_FLOATS)
