"""Work through a batch in pieces that fit the cache, on several cores where that pays."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from pymc_lgs.arrays import Array

_CACHE_FLOATS = 2**16
_WORTH_THREADS = 5e-3
_MOST_THREADS = 8


def slices(count: int, floats_each: float, fewest: int = 1) -> list[slice]:
    """Cut ``range(count)`` into runs whose largest array stays in the cache."""
    step = max(int(_CACHE_FLOATS / floats_each), fewest)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def run[Job](work: Callable[[Job], None], jobs: Sequence[Job], seconds: float) -> None:
    """Call `work` on each job, without floating-point warnings.

    `seconds` estimates the total time. The results do not depend on the number of threads.
    """

    def quietly(job: Job) -> None:
        with np.errstate(all="ignore"):
            work(job)

    threads = min(len(jobs), _cores(), _MOST_THREADS) if seconds > _WORTH_THREADS else 1
    with one_blas_thread():
        if threads < 2:
            for job in jobs:
                quietly(job)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(quietly, jobs))


def fill[Job](
    work: Callable[[Job, np.random.Generator], None],
    jobs: Sequence[Job],
    seconds: float,
    rng: np.random.Generator,
) -> None:
    """Like `run`, and give each job a random stream of its own."""
    seeds: Array = rng.integers(2**63, size=(len(jobs), 2))
    run(
        lambda k: work(jobs[k], np.random.Generator(np.random.SFC64(seeds[k]))),
        range(len(jobs)),
        seconds,
    )


def one_blas_thread() -> AbstractContextManager[Any]:
    """Keep BLAS from spreading small factorisations over threads, which slows them."""
    return _controller().limit(limits=1, user_api="blas")


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
