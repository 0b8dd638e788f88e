"""Draws from the reference's factorisation, checked as a linear map of their noise."""

from functools import partial

import numpy as np
import pytest

from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.integration.method import Method
from tests.integration import oracle, problems
from tests.integration.checks import assert_standard_normal


class UnitNoise:
    """Gives the first draw no noise, and each later one a unit vector."""

    def standard_normal(self, shape):
        return np.eye(*shape, k=1)


@pytest.mark.parametrize("spread", [0.0, 0.02, 0.15])
@pytest.mark.parametrize(
    "build",
    [
        problems.crossed,
        partial(problems.crossed, centred=True),
        partial(problems.negated, problems.crossed),
        partial(problems.shrinkage, scales=20),
        partial(problems.noise_by_group, columns=30),
    ],
)
def test_the_series_gives_the_exact_moments(build, spread):
    case = build()
    size, point = case.problem.size, case.points(1, spread)[0]
    series = Integrator(*case).fast._series.series
    with np.errstate(all="ignore"):
        draws = series.draw(np.tile(point[:, None], size + 1), UnitNoise()).T
    white = oracle.answer(case.problem, point).whiten(draws)
    assert np.linalg.norm(white[0]) < 1e-6
    np.testing.assert_allclose(np.linalg.svd(white[1:] - white[0])[1], 1, rtol=0, atol=1e-6)


@pytest.mark.parametrize("build", [problems.lattice, problems.autoregression])
def test_precisions_that_are_no_reweighted_squares_have_no_series(build):
    assert Integrator(*build()).fast._series.series is None


def test_only_distant_and_undefined_points_are_factored(monkeypatch):
    case = problems.crossed(6000, 200, 150)
    route = Integrator(*case)
    points = np.repeat([case.points(1, 0.03)[0], case.reference * [1, 1, 50, 0.01]], [1000, 400], 0)
    points[0, 2] = np.nan
    factored, original = [], Method.draw

    def spy(self, coefficients, repeats, *others):
        factored.append(repeats.sum())
        return original(self, coefficients, repeats, *others)

    monkeypatch.setattr(Method, "draw", spy)
    draws = route.draw(points, np.ones(1400, int), np.random.default_rng(0))
    assert factored == [401, 1]  # the undefined one goes on to the exact solver
    assert np.isnan(draws[0]).all()
    assert_standard_normal(oracle.answer(case.problem, points[1]).whiten(draws[1:1000]))
    assert_standard_normal(oracle.answer(case.problem, points[-1]).whiten(draws[1000:]))
