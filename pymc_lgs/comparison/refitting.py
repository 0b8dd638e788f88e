"""Refit without the folds that move the hyperparameters too far for importance weights.

A fold's held-out density is the evidence with it over the evidence without it. The second takes
no new model: the fold's data join the latents, and are integrated out with them.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_lgs.comparison.averaging import Averages, good_k
from pymc_lgs.comparison.joint import JointProblem
from pymc_lgs.comparison.observations import ObservedData
from pymc_lgs.errors import SamplerFailed, UnidentifiedError
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.problem.parametric import ParametricBlock, ParametricProblem
from pymc_lgs.problem.parametric_map import Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array

_MOST_REFITS = 30
# With more, one integral takes many times as long as the fit.
_MOST_HYPERPARAMETERS = 20
# A group holds much of what is known, and the draws can miss the tail that decides its score
# without a sign in k. So a few groups are all refitted, and more at the first doubt.
_FEW_GROUPS, _GROUP_K, _GROUP_SHARE = 10, 0.5, 0.5


def refitted(
    averages: Averages,
    draws: int,
    observations: ObservedData,
    codes: Array | None,
    rng: np.random.Generator,
) -> tuple[Averages, Array, float]:
    """Return the averages with doubtful folds refitted, a mask of those, and their joint error.

    `codes` gives each observation's group, unless the folds are single points.
    """
    doubtful = ~(averages.pareto_k <= good_k(draws))
    if codes is not None:
        doubtful |= (averages.pareto_k > _GROUP_K) | (len(doubtful) <= _FEW_GROUPS)
        doubtful |= averages.effective_draws < _GROUP_SHARE * draws
    worst = np.argsort(-np.nan_to_num(averages.pareto_k, nan=np.inf), kind="stable")
    folds, done = worst[doubtful[worst]][:_MOST_REFITS], np.zeros(len(doubtful), bool)
    codes = np.arange(len(doubtful)) if codes is None else codes
    possible = len(folds) and len(observations.split.start) <= _MOST_HYPERPARAMETERS
    if not possible or (whole := _log_evidence(observations, codes < 0, rng)) is None:
        return averages, done, 0.0
    averages, variance = Averages(*map(np.copy, averages)), 0.0
    for fold in folds:
        if (without := _log_evidence(observations, codes == fold, rng)) is not None:
            jacobian = observations.log_jacobian[codes == fold].sum()
            averages.held_out[fold], averages.pareto_k[fold] = whole[0] - without[0] + jacobian, 0
            averages.effective_draws[fold] = 1 / (1 / draws + whole[1] ** 2 + without[1] ** 2)
            done[fold], variance = True, variance + without[1] ** 2
    return averages, done, float(np.hypot(variance**0.5, done.sum() * whole[1]))


class _Refit(MarginalTarget):
    def judge(self, failed: Array, typical: Array) -> None:
        """Give up where points near the mass fail, since PyMC has no such model to judge by."""
        if len(failed):
            raise SamplerFailed("the density cannot be evaluated at some points")


def _log_evidence(
    observations: ObservedData, left_out: Array, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the log integral of the density without some points and its error, if it is found."""
    problem = _with_a_latent(JointProblem(observations, left_out).problem)
    with suppress(SamplerFailed, UnidentifiedError):
        marginal = Marginal(observations.split, problem=problem)
        with marginal.threads():
            return _Refit(marginal).integral(rng)
    return None


def _with_a_latent(problem: ParametricProblem) -> ParametricProblem:
    """Give a problem without latents one that integrates to 1, lest it be taken for empty."""
    if problem.size:
        return problem
    unit = ParametricBlock(
        ParametricMap(1, Entries(np.zeros(1, int), np.zeros(1, int), np.ones(1))), 2 * np.pi
    )
    return replace(problem, size=1, blocks=(*problem.blocks, unit))
