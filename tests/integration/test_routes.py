"""Every route against the dense oracle."""

from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from pymc_lgs.factors import program
from pymc_lgs.integration.choose import integrator
from pymc_lgs.integration.pointwise import Pointwise
from pymc_lgs.precision import gram
from pymc_lgs.runtime import chunks
from tests.integration import oracle, problems
from tests.integration.checks import assert_standard_normal, without_fallback

SPARSE, DENSE = "batched sparse Cholesky", "batched dense Cholesky"
PENCIL, WIDE = "simultaneous diagonalisation", "Woodbury's identity"
MODELS = {
    "regression": (problems.regression, PENCIL),
    "ridge": (problems.shrinkage, PENCIL),
    "centred ridge": (partial(problems.shrinkage, centred=True), PENCIL),
    "wide ridge": (partial(problems.shrinkage, 20, 120), WIDE),
    "wide centred ridge": (partial(problems.shrinkage, 20, 120, 3, centred=True), WIDE),
    "wide horseshoe": (partial(problems.shrinkage, 20, 120, 120), WIDE),
    "horseshoe": (partial(problems.shrinkage, scales=20), DENSE),
    "noise by group": (partial(problems.noise_by_group, columns=30), DENSE),
    "weights by group": (partial(problems.noise_by_group, columns=30, in_weights=True), DENSE),
    "noise by row": (partial(problems.noise_by_group, rows=90, groups=90), DENSE),
    "weights by row": (partial(problems.noise_by_group, 90, 12, 90, in_weights=True), DENSE),
    "narrow noise by row": (partial(problems.noise_by_group, 90, 1, 90), DENSE),
    "lagged errors": (problems.lagged_errors, DENSE),
    "lagged errors, noise by row": (partial(problems.lagged_errors, 200, 70, 200), DENSE),
    "crossed": (problems.crossed, SPARSE),
    "centred crossed": (partial(problems.crossed, centred=True), SPARSE),
    "autoregression": (problems.autoregression, SPARSE),
    "lattice": (problems.lattice, SPARSE),
    "latent process": (problems.gaussian_process, DENSE),
    "marginal process": (partial(problems.gaussian_process, marginal=True), DENSE),
}
CASES = {name: build for name, (build, _) in MODELS.items()}
CASES |= {f"random {seed}": partial(problems.random_family, seed) for seed in range(30)}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


@pytest.fixture(params=["fast", "fast, summed in parts", "pointwise"])
def route(request, case, monkeypatch):
    if request.param == "pointwise":
        return Pointwise(case.problem)
    if request.param != "fast":
        monkeypatch.setattr(gram, "_DENSE_FLOATS", 0)
    return without_fallback(integrator(*case), monkeypatch)


def test_log_normalizer(case, route):
    points = case.points(3)
    expected = [oracle.answer(case.problem, point).log_normalizer for point in points]
    np.testing.assert_allclose(route.log_normalizer(points), expected, rtol=0, atol=1e-7)


def test_gradient(case, route):
    points = case.points(12)
    point, direction = points[-1], (points[0] - points[-1]) / 10
    value = oracle.answer(case.problem, point).log_normalizer
    slope = oracle.slope(case.problem, point, direction, 1e-2)
    for batch in (points, points[-1:]):
        values, gradients = route.gradient(batch)
        assert values[-1] == pytest.approx(value, abs=1e-7)
        assert gradients[-1] @ direction == pytest.approx(slope, rel=1e-6, abs=1e-7)
        assert not gradients[:, 0].any()


@pytest.mark.parametrize("name", ["ridge", "horseshoe", "noise by row", "crossed", "lattice"])
def test_the_scalar_program(name):
    case = CASES[name]()
    point, other = case.points(2)
    value, error, gradient = program.run(point, *integrator(*case).program())
    assert value == pytest.approx(oracle.answer(case.problem, point).log_normalizer, abs=1e-7)
    assert 0 < error < 1e-7
    assert gradient @ (other - point) / 10 == pytest.approx(
        oracle.slope(case.problem, point, (other - point) / 10, 1e-2), rel=1e-6, abs=1e-7
    )


def test_a_family_with_nothing_to_reduce():
    case = problems.all_dense()
    expected = oracle.answer(case.problem, case.reference).log_normalizer
    assert integrator(*case).log_normalizer(case.reference[None])[0] == pytest.approx(expected)


def test_draws_follow_their_own_row(case, route):
    points, repeats = case.points(4), np.array([1500, 0, 1, 1000])
    draws = route.draw(points, repeats, np.random.default_rng(0))
    assert draws.shape == (repeats.sum(), case.problem.size)
    pieces = np.split(draws, np.cumsum(repeats))
    white = [oracle.answer(case.problem, c).whiten(piece) for c, piece in zip(points, pieces)]
    assert_standard_normal(np.concatenate(white))


@pytest.mark.parametrize("name", MODELS)
def test_structure_selects_the_route(name):
    build, method = MODELS[name]
    route = integrator(*build())
    assert route.method == method
    assert 0 < route.cost < route.gradient_cost


@pytest.mark.parametrize("name", ["regression", "wide ridge", "crossed", "latent process"])
def test_a_long_batch_matches_single_rows_on_any_number_of_threads(name, monkeypatch):
    case = CASES[name]()
    route, points = integrator(*case), case.points(1500)
    monkeypatch.setattr(chunks, "_WORTH_THREADS", 0)
    results = []
    for threads in (1, 3):
        with threadpool_limits(threads):
            draws = route.draw(points, np.arange(1500) % 3, np.random.default_rng(0))
            results.append((route.log_normalizer(points), draws))
    np.testing.assert_equal(*results)
    single = [route.log_normalizer(point[None])[0] for point in points[::250]]
    np.testing.assert_allclose(results[0][0][::250], single, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", ["horseshoe", "wide ridge", "autoregression"])
def test_many_points_with_few_draws_each(name):
    case = CASES[name]()
    points, repeats = case.points(3, spread=1.0), np.arange(1500) % 2 + 1
    which = np.arange(1500) % 3
    draws = integrator(*case).draw(points[which], repeats, np.random.default_rng(0))
    for k, point in enumerate(points):
        own = draws[np.repeat(which, repeats) == k]
        assert_standard_normal(oracle.answer(case.problem, point).whiten(own))


def test_empty_batches():
    case = problems.crossed()
    route, none = integrator(*case), case.points(0)
    assert route.log_normalizer(none).shape == (0,)
    assert route.draw(none, np.zeros(0, int), np.random.default_rng(0)).shape == (0, 191)
