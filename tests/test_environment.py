"""The main job from several threads, under a memory cap and from a read-only copy."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_lgs as lgs


def walk(steps, known):
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", init_dist=pm.Normal.dist(), shape=steps)
        pm.Normal("y", level, 1 if known else pm.HalfNormal("s"), observed=np.sin(np.arange(steps)))
    return model


def test_threads_give_what_one_thread_gives():
    def fit(model):
        return lgs.sample(200, model=model, random_seed=1).posterior.to_dataset()

    models = [walk(steps, known) for steps in (30, 300) for known in (True, False)] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit, models))
    for found, model in zip(together, models):
        xr.testing.assert_allclose(found, fit(model))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is on Linux's address space")
def test_a_memory_cap_gives_a_refusal():
    script = """
import resource, numpy as np, psutil, pymc as pm, pytest, pymc_lgs as lgs
with pm.Model() as gp:
    process = pm.gp.Marginal(cov_func=pm.gp.cov.Matern52(6, pm.Gamma("ls", 4, 2)))
    X = np.random.default_rng(0).uniform(0, 10, (20_000, 6))
    process.marginal_likelihood("y", X, np.zeros(20_000), pm.HalfNormal("s"))
with pm.Model():
    pm.Normal("z", shape=20_000)
    post = lgs.posterior()
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for request in (lambda: post["z"].cov, post.sample, lambda: lgs.sample(model=gp)):
    with pytest.raises(lgs.TooLargeError, match="GB are available"):
        request()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "pymc_lgs"
    shutil.copytree(
        Path(lgs.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a directory's place stops even the superuser.
    for blocked in [
        tmp_path / "cache",
        *(p.parent / "__pycache__" for p in package.rglob("__init__.py")),
    ]:
        blocked.touch()
    script = """
import numpy as np, os, sys, pymc_lgs as lgs
assert os.path.samefile(os.path.dirname(lgs.__file__), "pymc_lgs")
system = lgs.StateSpaceSystem(transition=1, transition_cov=1, observation=1, observation_cov=1)
assert np.allclose(system.smooth(np.ones(100_000)).mean, 1) and "numba" in sys.modules
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
