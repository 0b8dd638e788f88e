"""Work that is shared among threads is done once, and stops when it fails."""

import time

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from pymc_lgs.runtime import chunks


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    with threadpool_limits(request.param):
        yield


@pytest.mark.parametrize("count", [0, 1, 100])
@pytest.mark.filterwarnings("error")
def test_each_job_runs_once_without_warnings(count):
    done = []
    chunks.run(lambda job: done.append((job, np.log(0.0))), range(count), seconds=1.0)
    assert sorted(done) == [(job, -np.inf) for job in range(count)]


def test_an_interrupt_cancels_the_other_jobs():
    done = []

    def work(job):
        if job == 2:
            raise KeyboardInterrupt
        time.sleep(0.001)
        done.append(job)

    with pytest.raises(KeyboardInterrupt):
        chunks.run(work, range(10_000), seconds=1.0)
    assert 9999 not in done
