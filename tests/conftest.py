from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture(scope="session")
def reference():
    """The folder of third-party data with published answers, which is not distributed."""
    if not REFERENCE.is_dir():
        pytest.skip("the reference data is absent")
    return REFERENCE
