"""No run may miss a mode, whatever the seed."""

import json

import numpy as np
import pytest
from arviz_stats.base import array_stats

import pymc_lgs as lgs
from tests.multimodal.reference import ANSWERS, CASES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SEEDS = 20
QUICK = ["two_changepoints", "period_and_phase", "two_factors_with_free_signs", "ripple_or_noise"]


def check_draws(name, seed):
    case, answer = CASES[name](), json.loads(ANSWERS.read_text())[name]
    options = {"var_names": list(case.priors), "progressbar": False, "random_seed": seed}
    draws = lgs.sample(model=case.model(), **options).posterior
    assert draws.attrs["route"] != "pm.sample"
    values = {name: np.concatenate(draws[name].values) for name in case.priors}
    regions = case.region(values) == np.arange(len(answer["shares"]))[:, None]
    below = np.array(answer["quantiles"])[:, :, None] >= case.columns(values).T
    events = 1.0 * np.vstack([regions, *below]).reshape(-1, 4, 1000)
    expected = np.append(answer["shares"], answer["mass_below"])
    # A mode of 5% that is missed is then off by at least seven errors.
    worth = np.clip(np.nan_to_num(array_stats.ess(events, method="mean")), 1000, 4000)
    variances = (expected * (1 - expected) + 1e-3) * (1 / worth + 1 / answer["effective_size"])
    assert np.abs((events.mean(axis=(1, 2)) - expected) / np.sqrt(variances)).max() < 5


@pytest.mark.parametrize("name", QUICK)
def test_one_run_weighs_the_modes(name):
    check_draws(name, SEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_run_weighs_the_modes(name):
    for seed in range(SEEDS):
        check_draws(name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_evidence_counts_every_mode(name):
    answer = json.loads(ANSWERS.read_text())[name]
    found = lgs.evidence(CASES[name]().model())
    error = np.hypot(found.error, answer["effective_size"] ** -0.5)
    assert abs(found.log_evidence - answer["log_evidence"]) < 4 * error < 0.1
