"""How many models of each kind are drawn, and from which seeds.

``LGS_FUZZ_MODELS`` sets the number that the library is checked on, ``LGS_FUZZ_TWINS`` the number
whose twin is checked against PyMC, and ``LGS_FUZZ_SEED`` which ones they are.
``LGS_FUZZ_SHRINK=1`` reduces each failure to a minimal model, which can take minutes.
"""

import os
from itertools import product
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

from tests.fuzz.models import random_model

MODELS = int(os.environ.get("LGS_FUZZ_MODELS", 160))
TWIN_MODELS = int(os.environ.get("LGS_FUZZ_TWINS", 20))
SEED = int(os.environ.get("LGS_FUZZ_SEED", 0))
SHRINK = os.environ.get("LGS_FUZZ_SHRINK") == "1"

_SIZE_SHARES = {"small": 0.65, "medium": 0.25, "large": 0.1}
_HYPERPARAMETER_SHARES = {False: 0.6, True: 0.4}
# A failure ends its batch, so a long run is cut into many.
_LARGEST_BATCH = 250


class Batch(NamedTuple):
    size: str
    hyperparameters: bool
    twisted: bool
    number: int
    count: int

    def __str__(self):
        scales = "unknown" if self.hyperparameters else "known"
        return f"{self.size}-{scales}-{'twisted' if self.twisted else 'plain'}-{self.number}"


def batches(models):
    for size, hyper, twisted in product(_SIZE_SHARES, _HYPERPARAMETER_SHARES, [False, True]):
        count = round(models * _SIZE_SHARES[size] * _HYPERPARAMETER_SHARES[hyper] / 2)
        for number, start in enumerate(range(0, count, _LARGEST_BATCH)):
            yield Batch(size, hyper, twisted, number, min(count - start, _LARGEST_BATCH))


def for_random_models(batch, test):
    """Call `test` on the draft of each model in a batch."""

    @seed(f"{SEED}-{batch}")
    @settings(
        max_examples=batch.count,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink] if SHRINK else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=False))
    def run(random):
        # Hypothesis opens with runs of minimal choices, which would all be the same model.
        assume(random.randint(0, 1000) and random.randint(0, 1000))
        draft = random_model(random, batch.size, batch.hyperparameters, batch.twisted)
        note(" ".join(map(str, draft.recipe)))
        test(draft)

    run()
