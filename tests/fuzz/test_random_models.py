"""A random model is refused or solved exactly, and refused only if it has a twist."""

import pytest
from hypothesis import event

from tests.fuzz.checks import check
from tests.fuzz.runs import MODELS, batches, for_random_models


@pytest.mark.parametrize("batch", list(batches(MODELS)), ids=str)
def test_model_is_refused_or_exact(batch):
    for_random_models(batch, lambda draft: event(check(draft, batch.twisted)))
