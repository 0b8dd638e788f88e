"""Work through a batch in pieces that fit the cache, on several cores where that pays."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pymc_lgs.solvers import blas

_CACHE_FLOATS = 2**16
_WORTH_THREADS = 5e-3
_MOST_THREADS = 8


def slices(count: int, floats_each: float, fewest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into runs whose largest array stays in the cache."""
    step = max(int(_CACHE_FLOATS / floats_each), fewest)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def run[Job](work: Callable[[Job], None], jobs: Sequence[Job], seconds: float) -> None:
    """Call `work` on each job, without floating-point warnings, on the threads that BLAS had.

    `seconds` estimates the total time. The results do not depend on the number of threads.
    """

    def quietly(job: Job) -> None:
        with np.errstate(all="ignore"):
            work(job)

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
