import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """BLAS threads slow the oracle's small matrices severalfold on a busy machine."""
    with threadpool_limits(1):
        yield
