import numpy as np
import pytest

from pymc_lgs.integration.pointwise import Pointwise


def assert_standard_normal(white):
    """Bound the mean and the extreme variances, over all directions, at about five sds."""
    count, size = white.shape
    assert np.linalg.norm(white.mean(axis=0)) < (np.sqrt(size) + 4) / np.sqrt(count)
    sds = np.linalg.svd(white, compute_uv=False) / np.sqrt(count)
    assert np.abs(sds - 1).max() < (np.sqrt(size) + 4) / np.sqrt(count)
    assert abs(np.mean(white**2) - 1) < 5 * np.sqrt(2 / white.size)


def without_fallback(route, monkeypatch):
    """Fail the test if `route` turns to the exact solver, which would hide a fault."""
    monkeypatch.setattr(Pointwise, "solution", lambda *_: pytest.fail("The fast route declined."))
    return route
