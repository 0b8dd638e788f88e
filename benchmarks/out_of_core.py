"""Fit a regression on rows generated chunk by chunk, with one single-threaded worker and two.

python benchmarks/out_of_core.py --rows 1e8
"""

import argparse
import resource
import sys
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import pymc_lgs as lgs

CHUNK_ROWS = 100_000


def peak_bytes():
    """Return the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def generate_chunk(truth, block_info=None):
    """Return covariates with the response as the last column."""
    rng = np.random.default_rng(block_info[None]["chunk-location"][0])
    chunk = rng.standard_normal(block_info[None]["chunk-shape"])
    chunk[:, -1] += chunk[:, :-1] @ truth
    return chunk


def fit(rows, truth):
    chunks = da.core.normalize_chunks((CHUNK_ROWS, -1), (rows, len(truth) + 1))
    table = da.map_blocks(generate_chunk, truth, chunks=chunks, meta=np.empty((0, 0)))
    return lgs.LinearRegression(table[:, :-1], noise_sd=1, prior_sd=10).posterior(table[:, -1])


def measure(workers, rows, truth):
    """Return the posterior, the seconds, and the peak memory summed over all processes."""
    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        fit(4 * CHUNK_ROWS, truth)  # Leaves the workers' imports out of the timing.
        start = time.perf_counter()
        posterior = fit(rows, truth)
        seconds = time.perf_counter() - start
        return posterior, seconds, peak_bytes() + sum(client.run(peak_bytes).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=float, default=1e8)
    parser.add_argument("--columns", type=int, default=50)
    arguments = parser.parse_args()
    rows, truth = int(arguments.rows), np.linspace(-1, 1, arguments.columns)

    print(f"{rows:,} rows x {len(truth)} columns ({8 * rows * len(truth) / 1e9:.1f} GB)")
    means, times = [], []
    for workers in 1, 2:
        posterior, seconds, peak = measure(workers, rows, truth)
        error = np.abs((posterior.mean - truth) / posterior.sd).max()
        print(
            f"workers {workers}: {seconds:.1f} s, {peak / 1e9:.2f} GB, worst error {error:.1f} sd"
        )
        means.append(posterior.mean)
        times.append(seconds)
    np.testing.assert_allclose(*means, rtol=0, atol=1e-12)
    print(f"two workers are {times[0] / times[1]:.2f}x as fast as one")


if __name__ == "__main__":
    main()
