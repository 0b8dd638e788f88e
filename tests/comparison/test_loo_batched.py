"""Scores of many draws at once equal those from the data's dense covariance at each draw."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_lgs.comparison.observations import ObservedData
from pymc_lgs.comparison.scoring import Scorer
from tests.systems.oracles import assert_close

RNG = np.random.default_rng(0)
ROWS, DRAWS = 48, 5
GROUP, OTHER = np.arange(ROWS) % 12, np.arange(ROWS) // 12
X, Y = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS)
SAME, CROSSED = GROUP[:, None] == GROUP, OTHER[:, None] == OTHER
SCALES = RNG.uniform(0.3, 2, (DRAWS, 12))
EYE = np.eye(ROWS)


def crossed(s):
    effects = s[0] * pm.Normal("u", shape=12)[GROUP] + pm.Normal("v", 0, s[1], shape=4)[OTHER]
    pm.Normal("y", effects + X @ pm.Normal("beta", shape=3), s[2], observed=Y)
    return lambda s: s[0] ** 2 * SAME + s[1] ** 2 * CROSSED + X @ X.T + s[2] ** 2 * EYE


def a_scale_for_each_group(s):
    mean = pm.Normal("u", shape=12)[GROUP] + X @ (s[:3] * pm.Normal("z", shape=3))
    pm.Normal("y", mean, s[GROUP], observed=Y)
    return lambda s: SAME + (X * s[:3] ** 2) @ X.T + s[GROUP] ** 2 * EYE


def correlated_slopes(s):
    lines = pm.Normal("z", shape=(12, 3)) @ pt.tril(s[:9].reshape((3, 3))).T
    pm.Normal("y", (lines[GROUP] * X).sum(axis=1), tau=s[9], observed=Y)
    return lambda s: SAME * ((w := X @ np.tril(s[:9].reshape(3, 3))) @ w.T) + EYE / s[9]


def orthogonal_columns(s):
    signs = (-1.0) ** np.column_stack([GROUP, OTHER])
    pm.Normal("y", signs @ pm.Normal("beta", 0, s[:2]), s[2], observed=Y)
    return lambda s: (signs * s[:2] ** 2) @ signs.T + s[2] ** 2 * EYE


def two_likelihoods(s):
    u = pm.Normal("u", 0, s[0], shape=12)[GROUP]
    pm.Normal("y", u[:20], s[1], observed=Y[:20])
    pm.Normal("more", u[20:], s[2], observed=Y[20:])
    return lambda s: s[0] ** 2 * SAME + np.repeat(s[1:3], [20, 28]) ** 2 * EYE


def far_from_zero(s):
    pm.Normal("y", pm.Normal("u", 1e6, s[0], shape=12)[GROUP], s[1], observed=Y + 1e6)
    return lambda s: s[0] ** 2 * SAME + s[1] ** 2 * EYE


def leverages_near_one(s):
    pm.Normal("y", pm.Normal("u", shape=ROWS), s[0] ** 12, observed=Y)
    return lambda s: (1 + s[0] ** 24) * EYE


def scores_of(build):
    with pm.Model() as model:
        covariance = build(pm.HalfNormal("s", shape=12))
    observations = ObservedData(model, [rv.name for rv in model.observed_RVs])
    return Scorer(observations, None), covariance


@pytest.mark.parametrize(
    "build",
    [
        crossed,
        a_scale_for_each_group,
        correlated_slopes,
        orthogonal_columns,
        two_likelihoods,
        far_from_zero,
        leverages_near_one,
    ],
)
def test_independent_points(build):
    scorer, covariance = scores_of(build)
    scores = scorer.batched(SCALES, np.inf)(np.arange(DRAWS))
    for k, scales in enumerate(SCALES):
        precision = np.linalg.inv(covariance(scales))
        root = np.sqrt(precision.diagonal())
        z = precision @ Y / root
        assert_close(scores[0, :, k], stats.norm.logpdf(z) + np.log(root))
        assert_close(scores[2, :, k], z)
        assert_close(scores[1, :, k], scorer.at(scales)[1])


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mu, s: pm.MvNormal("y", mu * np.ones(ROWS), s[0] * (SAME + EYE), observed=Y),
        lambda mu, s: pm.GaussianRandomWalk(
            "y", mu, s[0], init_dist=pm.Normal.dist(), observed=Y, steps=ROWS - 1
        ),
    ],
)
def test_points_that_depend_on_each_other_are_solved_one_by_one(likelihood):
    scorer, _ = scores_of(lambda s: likelihood(pm.Normal("mu"), s))
    assert scorer.batched(SCALES, np.inf) is None
