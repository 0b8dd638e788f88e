"""From two sets of draws to a verdict."""

from collections.abc import Sequence
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pymc_lgs.arrays import Array
from pymc_lgs.validation.dependence import compare_dependence
from pymc_lgs.validation.elements import by_element, compare_elements, on_normal_scale
from pymc_lgs.validation.report import Validation
from pymc_lgs.validation.sides import CannotJudgeError, line_up

# The promise is 1%. The margin is for Monte Carlo errors that are themselves estimates.
_NOMINAL_FALSE_ALARMS = 0.002
_LEAST_ESS = 400
_WORST_R_HAT = 1.05
_TOLERATED_DIVERGENCES = 0.001


def judge(
    posterior: Any, idata: xr.DataTree, names: Sequence[str], rng: np.random.Generator
) -> Validation:
    """Compare the named variables of a posterior with a trace."""
    try:
        sides = line_up(posterior, idata, names, rng)
    except CannotJudgeError as obstacle:
        return Validation("inconclusive", str(obstacle), idata)
    scores = on_normal_scale(sides)
    table = pd.concat([compare_elements(sides, scores), *compare_dependence(scores, rng)])
    table = table.set_index(["element", "statistic"])
    threshold = float(stats.norm.isf(_NOMINAL_FALSE_ALARMS / 2 / len(table)))
    table["differs"] = ~(table["z"].abs() <= threshold)
    differing = int(table["differs"].sum())

    chains = [("the trace", idata, sides.sampled, "ess_mcmc")]
    if isinstance(posterior, xr.DataTree):
        chains.append(("the posterior under test", posterior, sides.claimed, "ess_posterior"))
    faults = []
    for side, tree, draws, column in chains:
        # Rare divergences cannot explain an agreement, but they could be behind a difference.
        faults += _divergence_faults(side, tree, 0 if differing else _TOLERATED_DIVERGENCES)
        faults += _mixing_faults(side, sides.labels, draws, by_element(table, column).min(axis=1))

    counted, limit = f"{len(table):,} comparisons", f"{threshold:.1f} Monte Carlo errors"
    evidence = (idata, table, threshold, sides)
    if faults:
        return Validation("inconclusive", " ".join(faults), *evidence)
    if differing:
        cause = f"{differing:,} of {counted} differ by more than {limit}."
        return Validation("disagree", cause, *evidence)
    return Validation("agree", f"All {counted} are within {limit}.", *evidence)


def divergences(tree: xr.DataTree) -> Array:
    """Return a flag for each draw of a tree, or a single False if it records no divergences."""
    recorded = "sample_stats" in tree.children and "diverging" in tree["sample_stats"]
    return np.asarray(tree["sample_stats"]["diverging"]) if recorded else np.zeros(1, bool)


def _divergence_faults(side: str, tree: xr.DataTree, tolerated: float) -> list[str]:
    diverged = divergences(tree)
    if diverged.mean() <= tolerated:
        return []
    return [
        f"There are divergences in {diverged.sum():,} of the {diverged.size:,} draws of {side}: "
        "raise `target_accept` or reparameterise."
    ]


def _mixing_faults(side: str, labels: Array, draws: Array, ess: Array) -> list[str]:
    # ESS counts the variance between chains, so it falls wherever R-hat rises. A limit on R-hat
    # itself would be exceeded by chance among thousands of elements.
    worst = np.argmin(ess)
    if ess[worst] >= _LEAST_ESS:
        return []
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = az.rhat(draws[worst], chain_axis=0, draw_axis=1)
    remedy = "take more draws" if r_hat <= _WORST_R_HAT else "the chains have not mixed"
    return [
        f"In {side}, {labels[worst]} has R-hat {r_hat:.2f} and ESS {ess[worst]:.0f}, where "
        f"{_LEAST_ESS} is needed: {remedy}."
    ]
