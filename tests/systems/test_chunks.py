import os
from functools import partial

import numpy as np
import pytest

import pymc_lgs as lgs
from tests.systems.oracles import assert_close, assert_matches, condition

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4)).astype(np.float32)
y = np.where(rng.random(300) < 0.1, np.nan, X @ np.arange(4) + rng.normal(size=300))
SD = rng.uniform(0.5, 2, 300)
ANSWER = condition(np.zeros(5), 9 * np.eye(5), np.c_[np.ones(300), X], 0, np.diag(SD**2), y)
regression = partial(lgs.LinearRegression, noise_sd=SD, prior_sd=3, intercept=True)


def assert_solves(design, response):
    assert_matches(regression(design).posterior(response), ANSWER)
    assert_close(regression(design).log_evidence(response), ANSWER.log_evidence)


def test_memory_mapped_arrays(tmp_path):
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", y)
    design, response = (np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "Xy")
    assert_solves(design, response)
    assert_matches(regression(design).update(response).prior, ANSWER)
    assert_close(regression(design).marginal().sd, regression(X).marginal().sd)


@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
@pytest.mark.parametrize("chunks", [(3, 4), (70, 3), ((100, 0, 200), 4)])
def test_dask_arrays_in_any_chunks(scheduler, chunks):
    with dask.config.set(scheduler=scheduler):
        assert_solves(da.from_array(X, chunks), da.from_array(y[:, None], 110))
        assert_solves(da.from_array(X, chunks), y)


def test_offsets_and_chunks_of_many_slabs():
    weights, offset = rng.normal(size=(50_000, 3)), rng.normal(size=50_000)
    system = lgs.LinearGaussianSystem(
        prior_precision=0, weights=da.from_array(weights, 30_000), offset=offset, noise_cov=4
    )
    posterior = system.posterior(np.ones(50_000))
    assert_close(posterior.mean, np.linalg.lstsq(weights, 1 - offset)[0])
    assert_close(posterior.cov, 4 * np.linalg.inv(weights.T @ weights))


def test_each_chunk_is_generated_once():
    generated = []

    def generate(chunk):
        generated.append(len(chunk))
        return chunk

    design = da.from_array(X, (100, 4)).map_blocks(generate, meta=X[:0])
    regression(design).posterior(design.sum(axis=1))
    assert generated == [100] * 3


def test_bad_chunks_are_named():
    with pytest.raises(ValueError, match="`X` holds a missing"):
        regression(da.from_array(X * y[:, None], 100)).posterior(y)
    with pytest.raises(ValueError, match="`y` holds an infinite"):
        regression(da.from_array(X, 100)).posterior(da.full(300, np.inf))
    with pytest.raises(ValueError, match="`X` has chunks of unknown size"):
        regression(da.from_array(X, 100)[da.from_array(y, 100) > 0])


def test_a_cluster_survives_the_loss_of_a_worker(tmp_path):
    marker = tmp_path / "lost"

    def read(chunk, block_id=None):
        if block_id[0] == 15 and not marker.exists():
            distributed.get_worker()  # Raises anywhere but in one of the cluster's processes.
            marker.touch()
            os._exit(1)
        return chunk

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    # Without a dashboard the scheduler still serves a few routes, by default on all interfaces.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster),
    ):
        assert_solves(da.from_array(X, (10, 4)).map_blocks(read, meta=X[:0]), y)
    assert marker.exists()
