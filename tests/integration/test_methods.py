"""Every method against the dense oracle."""

from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from pymc_lgs.factors import program
from pymc_lgs.integration import basis, cholesky, exchangeable, integrator
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.precision import gram, rows
from pymc_lgs.precision.reduction import sort_blocks
from pymc_lgs.runtime import costs
from tests.integration import oracle, problems
from tests.integration.checks import assert_standard_normal, without_fallback

SPARSE, DENSE = "batched sparse Cholesky", "batched dense Cholesky"
PENCIL, WIDE = "simultaneous diagonalisation", "Woodbury's identity"
MERGED = "Cholesky with exchangeable latents merged"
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
    "nested": (partial(problems.balanced, "nested"), MERGED),
    "centred uneven": (partial(problems.balanced, "uneven", centred=True), MERGED),
    "complete": (partial(problems.balanced, "complete"), MERGED),
    "alone": (problems.alone, MERGED),
    "weighted groups": (problems.weighted_groups, SPARSE),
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


@pytest.fixture(params=["fast", "fast, summed in parts", "supernodal", "pointwise"])
def route(request, case, monkeypatch):
    if request.param == "pointwise":
        monkeypatch.setattr(integrator, "_fast_method", lambda *_: None)
        return Integrator(*case)
    if request.param == "supernodal":
        monkeypatch.setattr(
            cholesky, "_LARGEST_TAIL", 0 if not any(sort_blocks(case.problem).direct) else 1e9
        )
    if request.param == "fast, summed in parts":
        monkeypatch.setattr(gram, "_DENSE_FLOATS", 0)
        monkeypatch.setattr(gram, "_RUN", 7)
        monkeypatch.setattr(rows, "_MOST_LISTED_PAIRS", 0)
    return without_fallback(Integrator(*case), monkeypatch)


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


@pytest.mark.parametrize(
    "name", ["ridge", "horseshoe", "noise by row", "crossed", "lattice", "nested"]
)
def test_the_scalar_program(name):
    case = CASES[name]()
    point, other = case.points(2)
    value, error, gradient = program.run(point, *Integrator(*case).program())
    assert value == pytest.approx(oracle.answer(case.problem, point).log_normalizer, abs=1e-7)
    assert 0 < error < 1e-7
    assert gradient @ (other - point) / 10 == pytest.approx(
        oracle.slope(case.problem, point, (other - point) / 10, 1e-2), rel=1e-6, abs=1e-7
    )


def test_a_problem_with_nothing_to_reduce():
    case = problems.all_dense()
    expected = oracle.answer(case.problem, case.reference).log_normalizer
    assert Integrator(*case).log_normalizer(case.reference[None])[0] == pytest.approx(expected)


def test_draws_follow_their_own_row(case, route):
    points, repeats = case.points(4), np.array([1500, 0, 1, 1000])
    draws = route.draw(points, repeats, np.random.default_rng(0))
    assert draws.shape == (repeats.sum(), case.problem.size)
    pieces = np.split(draws, np.cumsum(repeats))
    white = [oracle.answer(case.problem, c).whiten(piece) for c, piece in zip(points, pieces)]
    assert_standard_normal(np.concatenate(white))


def test_only_the_wanted_latents_are_drawn(case, route):
    [point], size = case.points(1), case.problem.size
    answer = oracle.answer(case.problem, point)
    covariance = np.linalg.inv(answer.root @ answer.root.T)
    for wanted in ([0], [size - 1], np.arange(0, size, 3)):
        draws = route.draw(
            point[None], np.array([1500]), np.random.default_rng(0), np.array(wanted)
        )
        root = np.linalg.cholesky(covariance[np.ix_(wanted, wanted)])
        assert_standard_normal(np.linalg.solve(root, (draws - answer.mean[wanted]).T).T)


@pytest.mark.parametrize("count", [1, 3])
def test_every_batch_is_a_factor(case, route, count, monkeypatch):
    monkeypatch.setattr(exchangeable, "_FEWEST_LATENTS", np.inf)
    monkeypatch.setattr(basis, "_DIAGONALISED_SIZES", ())
    points, size = case.points(count), case.problem.size
    factor = Integrator(*case).fast.factor(points)
    columns = np.random.default_rng(0).normal(size=(size, 3))
    solved, coloured, whitened = (f(columns) for f in (factor.solve, factor.colour, factor.whiten))
    close = partial(np.testing.assert_allclose, rtol=1e-7, atol=1e-8)
    close((coloured * columns).sum(axis=0), (whitened * columns).sum(axis=0))
    for k, column in enumerate(columns.T):
        member = k % count
        answer = oracle.answer(case.problem, points[member])
        covariance = np.linalg.inv(answer.root @ answer.root.T)
        close(factor.log_determinant[member], 2 * np.log(answer.root.diagonal()).sum())
        close(factor.mean[:, member], answer.mean)
        close(factor.inverse_diagonal[:, member], covariance.diagonal())
        close(solved[:, k], covariance @ column)
        close(np.linalg.norm(answer.root.T @ coloured[:, k]), np.linalg.norm(column))
        entries = factor.inverse_entries(np.zeros(size, int), np.arange(size))[:, member]
        close(entries, np.where(np.isnan(entries), np.nan, covariance[0]))


@pytest.mark.parametrize("most_listed", [0, np.inf])
@pytest.mark.parametrize("name", ["ridge", "centred crossed", "weighted groups", "lattice"])
def test_the_moments_of_rows(name, most_listed, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_LISTED_PAIRS", most_listed)
    case = CASES[name]()
    forms, points = [block.residual for block in case.problem.blocks], case.points(2)
    means, variances, _ = Integrator(*case, outputs=forms).fast.moments(points)
    for k, point in enumerate(points):
        answer = oracle.answer(case.problem, point)
        matrix = np.vstack([oracle.dense(form, point, case.problem.size) for form in forms])
        roots = np.linalg.solve(answer.root, matrix[:, :-1].T)
        np.testing.assert_allclose(means[:, k], matrix @ np.append(answer.mean, 1), atol=1e-9)
        np.testing.assert_allclose(variances[:, k], (roots**2).sum(axis=0), rtol=1e-9)


@pytest.mark.parametrize("most_listed", [0, np.inf])
def test_row_weights(most_listed, monkeypatch):
    monkeypatch.setattr(rows, "_MOST_LISTED_PAIRS", most_listed)
    case = problems.weighted_groups()
    method, points = Integrator(*case).fast, case.points(2)
    weights = np.random.default_rng(0).uniform(-0.1, 3, (400, 2))
    factor = method.plan.factor(method.precision.values(points.T, [weights]))
    points[:, 2:] *= weights.T
    expected = [oracle.answer(case.problem, point).log_normalizer for point in points]
    np.testing.assert_allclose(factor.log_normalizer, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_structure_selects_the_route(name):
    build, method = MODELS[name]
    route = Integrator(*build())
    assert route.method == method
    assert 0 < route.cost < route.gradient_cost


@pytest.mark.parametrize("name", ["regression", "wide ridge", "crossed", "latent process"])
def test_a_long_batch_matches_single_rows_on_any_number_of_threads(name, monkeypatch):
    case = CASES[name]()
    route, points = Integrator(*case), case.points(1500)
    monkeypatch.setattr(costs, "THREADS", 0)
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
    draws = Integrator(*case).draw(points[which], repeats, np.random.default_rng(0))
    for k, point in enumerate(points):
        own = draws[np.repeat(which, repeats) == k]
        assert_standard_normal(oracle.answer(case.problem, point).whiten(own))


def test_empty_batches():
    case = problems.crossed()
    route, none = Integrator(*case), case.points(0)
    assert route.log_normalizer(none).shape == (0,)
    assert route.draw(none, np.zeros(0, int), np.random.default_rng(0)).shape == (0, 191)
