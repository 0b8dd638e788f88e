"""Problems on which plain normal equations lose their digits, against 60-digit arithmetic."""

from functools import partial

import numpy as np
import pytest

from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.precision import gram
from tests.integration import oracle, problems
from tests.integration.checks import assert_standard_normal, without_fallback

pytestmark = pytest.mark.filterwarnings("error")


def design(kind, rows=60):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=rows), 0.7 * rng.normal(size=rows)
    X, y = {
        "large response": (x[:, None], 1e9 + x),
        "large fit": (np.c_[1e6 * x, x**2], 3e6 * x),
        "timestamps": (np.c_[1.7e9 + 100 * x, x**2], x),
        "polynomial": (np.vander(3 + x / 4, 6)[:, :-1], x),
    }[kind]
    return problems.linear_model(X, y + noise, 1e10, 1e6)


def assert_precise(case, route, points):
    answers = [oracle.precise_answer(case.problem, point) for point in points]
    expected = [answer.log_normalizer for answer in answers]
    np.testing.assert_allclose(route.log_normalizer(points), expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(route.gradient(points)[0], expected, rtol=0, atol=1e-5)
    draws = route.draw(points, np.full(len(points), 2000), np.random.default_rng(0))
    for answer, own in zip(answers, np.split(draws, len(points))):
        assert_standard_normal(answer.whiten(own))


@pytest.mark.parametrize("kind", ["large response", "large fit", "timestamps", "polynomial"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_awkward_designs_stay_on_the_fast_route(kind, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setattr(gram, "_DENSE_FLOATS", 0)
    case = design(kind)
    assert_precise(case, without_fallback(Integrator(*case), monkeypatch), case.points(2))


def test_a_series_far_from_zero_stays_on_the_fast_route(monkeypatch):
    case = problems.autoregression(20, level=1e9, share=0.0)
    points = case.reference * np.array([[1, 1.25, 0.5, 0.5], [1, 0.75, 2, 2]])
    assert_precise(case, without_fallback(Integrator(*case), monkeypatch), points)


@pytest.mark.parametrize(
    ("build", "scaled"),
    [
        (partial(problems.crossed, 40, 8, 3, centred=True), [2]),
        (partial(problems.crossed, 40, 8, 3), [2]),
        (partial(problems.autoregression, 25), [2, 3]),
        (partial(problems.shrinkage, 8, 12), [2]),
        (partial(problems.shrinkage, 8, 12, centred=True), [2]),
    ],
)
def test_extreme_scales(build, scaled):
    case = build()
    points = np.tile(case.reference, (6, 1))
    points[:, scaled] *= 2.0 ** np.array([-25, -15, 10, 14, 18, 24])[:, None]
    assert_precise(case, Integrator(*case), points)


def test_a_group_of_a_million_rows():
    rows, scale = 1_000_000, 1 / 0.72
    group = np.arange(rows) % 5
    data = problems.form(rows, (0, scale, 0), (1 + group, scale, 0))
    case = problems.case(6, [problems.diagonal(range(6), 1.0, 1), data], [0.3])
    summed = problems.form(5, (0, scale, 0), (1 + np.arange(5), scale, 0))
    same = problems.case(
        6, [case.problem.blocks[0], problems.ParametricBlock(summed, rows / 5)], [0.3]
    )
    points = case.reference * np.array([[1, 1], [1, 0.1]])
    expected = [oracle.precise_answer(same.problem, point).log_normalizer for point in points]
    np.testing.assert_allclose(Integrator(*case).log_normalizer(points), expected, 0, 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("bad_reference", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        problems.regression,
        problems.crossed,
        problems.gaussian_process,
        partial(problems.shrinkage, 20, 120),
    ],
)
def test_rows_that_are_not_finite_give_nan(build, bad, bad_reference):
    case = build()
    points = case.points(3)
    points[1, 1] = bad
    assert_only_the_middle_is_nan(
        case, Integrator(case.problem, points[int(bad_reference)]), points
    )


@pytest.mark.parametrize("side", [2, 12])
def test_rows_that_are_not_definite_give_nan(side):
    case = problems.lattice(side)
    points = case.points(3)
    points[1, 3] = 3.0
    assert_only_the_middle_is_nan(case, Integrator(*case), points)


def assert_only_the_middle_is_nan(case, route, points):
    first, last = (oracle.answer(case.problem, c).log_normalizer for c in points[::2])
    np.testing.assert_allclose(route.log_normalizer(points), [first, np.nan, last], 0, 1e-7)
    draws = route.draw(points, np.ones(3, int), np.random.default_rng(0))
    assert np.isfinite(draws[::2]).all() and np.isnan(draws[1]).all()
    values, gradients = route.gradient(points)
    np.testing.assert_allclose(values, [first, np.nan, last], 0, 1e-7)
    assert np.isfinite(gradients[::2]).all() and np.isnan(gradients[1]).all()
