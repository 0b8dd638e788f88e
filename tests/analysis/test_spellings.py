"""Other ways to write a large model give the same answer, from the same structure."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, sparse, stats

import pymc_lgs as lgs
from pymc_lgs.graph import trace
from tests.oracle import assert_matches
from tests.splitting import conditional_of, marginal_of

rng = np.random.default_rng(5)
ROWS, COLUMNS, RESPONSES = 4200, 4, 10
X, Y = rng.normal(size=(ROWS, COLUMNS)), rng.normal(size=(ROWS, RESPONSES))
X[:, 1] = X[:, 1] > 0
WEIGHTS, GROUP = rng.uniform(0.5, 2, ROWS), rng.integers(30, size=ROWS)


def likelihood_matrices(model):
    blocks = conditional_of(model).problem.blocks
    return [p.matrix for b in blocks for p in b.residual.products if p.matrix.shape[1] > 1]


def by_columns(b, columns):
    return sum(b[k] * x for k, x in enumerate(columns))


SUMS = {
    "views": lambda b: by_columns(b, X.T),
    "views out of order": lambda b: by_columns(b, X.T[::-1]),
    "uneven views": lambda b: by_columns(b, [X[:, 0], X[:, 1], X[:, 3]]),
    "views that overlap": lambda b: by_columns(b, [np.ravel(X)[k:][:ROWS] for k in range(4)]),
    "one view reversed": lambda b: by_columns(b, [X[:, 0], X[::-1, 1], X[:, 2]]),
    "arrays": lambda b: by_columns(b, [x.copy() for x in X.T]),
    "data": lambda b: by_columns(b, [pm.Data(f"x{k}", x) for k, x in enumerate(X.T)]),
    "one column twice": lambda b: by_columns(b, [pt.as_tensor(X[:, 0])] * 2) - b[2] * X[:, 2],
    "interactions": lambda b: by_columns(b, X.T) + b[0] * X[:, 1] * X[:, 2],
    "affine slopes": lambda b: by_columns(1.3 * b + b[0] - 0.4, X.T),
    "slopes from a product": lambda b: by_columns(X[:30] @ b, X.T),
    "different rows": lambda b: (b[0] * X[:, 0])[GROUP] + (b[1] * X[:, 2])[GROUP[::-1]],
}


@pytest.mark.parametrize("sigma", [0.7, WEIGHTS], ids=["equal", "weighted"])
@pytest.mark.parametrize("name", SUMS)
def test_sums_over_columns(name, sigma):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 1.3) + SUMS[name](pm.Normal("b", 0.1, 1.3, shape=COLUMNS))
        pm.Normal("y", mean, sigma, observed=Y[:, 0])
    assert_matches(lgs.posterior(model), model)


@pytest.fixture
def as_if_large(monkeypatch):
    """Hold every array by reference, so that a copy shows."""
    monkeypatch.setattr(trace, "COPIED_ELEMENTS", 0)


@pytest.mark.usefixtures("as_if_large")
def test_columns_of_one_array_are_read_where_they_lie():
    with pm.Model() as model:
        slopes = [pm.Normal(f"b{k}") for k in range(COLUMNS)]
        pm.Normal("y", by_columns(slopes, X.T), pm.HalfNormal("s"), observed=Y[:, 0])
    [matrix] = likelihood_matrices(model)
    assert np.shares_memory(matrix, X) and np.array_equal(matrix, X)


NOISE = 0.3 + np.diag(WEIGHTS[:RESPONSES])
SEEN = rng.random(Y.shape) > 0.01
RESPONSE_MODELS = {
    "plain": lambda B: pm.Normal("y", X @ B, 0.7, observed=Y),
    "transposed": lambda B: pm.Normal("y", B.T @ X.T, WEIGHTS, observed=Y.T),
    "stacked": lambda B: pm.Normal(
        "y", pt.stack([X @ B[:, k] for k in range(RESPONSES)], 1), 0.7, observed=Y
    ),
    "intercepts": lambda B: pm.Normal("y", X @ B + B[0], WEIGHTS[:RESPONSES], observed=Y),
    "correlated": lambda B: pm.MvNormal("y", X @ B, NOISE, observed=Y),
    "by precision": lambda B: pm.MvNormal("y", X @ B, tau=NOISE, observed=Y),
    "mixed at random": lambda B: pm.Normal(
        "y", X @ B + (X @ B)[np.arange(ROWS), GROUP % RESPONSES, None], 0.7, observed=Y
    ),
    "with gaps": lambda B: pm.Normal("y", (X @ B)[SEEN], 0.7, observed=Y[SEEN]),
}


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", RESPONSE_MODELS)
def test_many_responses(name):
    with pm.Model() as model:
        RESPONSE_MODELS[name](pm.Normal("B", 0.1, 1.3, shape=(COLUMNS, RESPONSES)))
    assert_matches(lgs.posterior(model), model)
    if name in ("plain", "stacked", "intercepts", "correlated"):
        assert [np.shares_memory(m, X) for m in likelihood_matrices(model)] == [True] * RESPONSES


def test_the_means_of_many_responses():
    sds = WEIGHTS[:RESPONSES]
    with pm.Model() as model:
        mean = pm.Deterministic("mean", X @ pm.Flat("B", shape=(COLUMNS, RESPONSES)) + 2)
        pm.Normal("y", mean, sds, observed=Y)
    found, basis = lgs.posterior(model)["mean"], np.linalg.qr(X)[0]
    np.testing.assert_allclose(found.mean, 2 + basis @ (basis.T @ (Y - 2)), atol=1e-10)
    np.testing.assert_allclose(found.sd, np.outer(np.linalg.norm(basis, axis=1), sds), rtol=1e-10)
    # Each response's draw lies in the span of the columns, at a chi distance from its mean.
    deviations = (found.sample(20, 1) - found.mean.values) / sds
    np.testing.assert_allclose(basis @ (basis.T @ deviations), deviations, atol=1e-10)
    assert (deviations**2).sum(axis=1).mean() == pytest.approx(COLUMNS, rel=0.2)


def test_many_responses_with_unknown_scales():
    with pm.Model() as model:
        slopes = pm.Normal("B", shape=(COLUMNS, RESPONSES))
        pm.Normal("y", X @ slopes, pm.LogNormal("s", shape=RESPONSES), observed=Y)
    theta = np.log(WEIGHTS[:RESPONSES])
    expected = stats.norm.logpdf(theta).sum()
    for y, sd in zip(Y.T, np.exp(theta)):
        precision, shift = np.eye(COLUMNS) + X.T @ X / sd**2, X.T @ y / sd**2
        peak = shift @ np.linalg.solve(precision, shift) - np.linalg.slogdet(precision)[1]
        expected += stats.norm.logpdf(y, 0, sd).sum() + peak / 2
    assert marginal_of(model).log_density(theta[None])[0] == pytest.approx(expected, rel=1e-10)


ONE_HOT = np.eye(30)[GROUP]
INDICATORS = {
    "floats": lambda u: ONE_HOT @ u,
    "by columns": lambda u: np.asfortranarray(ONE_HOT) @ u,
    "booleans": lambda u: pt.dot(ONE_HOT > 0, u),
    "from the right": lambda u: u @ ONE_HOT.T.astype("int8"),
    "weighted, with empty rows": lambda u: (ONE_HOT * X[:, 1:2] * WEIGHTS[:, None]) @ u,
    "rounded to integers": lambda u: pt.as_tensor(1.5 * ONE_HOT).astype("int64") @ u,
}


@pytest.mark.parametrize("name", INDICATORS)
def test_indicator_matrices(name):
    with pm.Model() as model:
        pm.Normal("y", INDICATORS[name](pm.Normal("u", 0.1, 1.3, shape=30)), 0.7, observed=Y[:, 0])
    assert_matches(lgs.posterior(model), model)
    assert not likelihood_matrices(model)


SIZE = 70
EYE, SDS = np.eye(SIZE), WEIGHTS[:SIZE]
KERNEL = linalg.toeplitz(0.6 ** np.arange(SIZE))
ROOT = np.linalg.cholesky(KERNEL)
CORNERS = EYE + 0.3 * (np.eye(SIZE, k=SIZE - 1) + np.eye(SIZE, k=1 - SIZE))
# name: (the argument, its value given a scale and `np` or `pt`, whether no matrix need vary)
COVARIANCES = {
    "scaled identity": ("cov", lambda s, xp: s**2 * EYE, True),
    "diag": ("cov", lambda s, xp: xp.diag(s * SDS), True),
    "sum of diagonals": ("cov", lambda s, xp: EYE * (s * SDS) + EYE / s, True),
    "diagonal factor": ("chol", lambda s, xp: xp.diag(s * SDS), True),
    "diagonal precision": ("tau", lambda s, xp: np.diag(SDS) / s, True),
    "scaled kernel": ("cov", lambda s, xp: s * (s * KERNEL) / 1.3, True),
    "scaled factor": ("chol", lambda s, xp: s * ROOT, True),
    "scaled precision": ("tau", lambda s, xp: KERNEL / s, True),
    "diagonal but for its corners": ("cov", lambda s, xp: s * CORNERS, True),
    "diagonal plus a constant": ("cov", lambda s, xp: EYE + s, False),
    "kernel plus noise": ("cov", lambda s, xp: s * KERNEL + EYE, False),
    "kernel scaled by rows": ("cov", lambda s, xp: KERNEL * xp.outer(SDS + s, SDS + s), False),
    "scalar over a matrix": ("cov", lambda s, xp: s / (1 / KERNEL), False),
}


@pytest.mark.parametrize("role", ["latent", "observed"])
@pytest.mark.parametrize("name", COVARIANCES)
def test_structured_covariances(name, role):
    (argument, build, is_simple), y = COVARIANCES[name], Y[:SIZE, :2].T
    with pm.Model() as model:
        given, mean = {argument: build(pm.LogNormal("s"), pt)}, pm.Normal("a") * np.ones(SIZE)
        if role == "latent":
            pm.Normal("y", pm.MvNormal("u", mean, **given, shape=y.shape), 0.7, observed=y)
        else:
            pm.MvNormal("y", mean, **given, observed=y)
    matrix = build(np.exp(0.4), np)
    cov = {"cov": matrix, "chol": matrix @ matrix.T, "tau": np.linalg.inv(matrix)}[argument]
    cov = 1 + np.kron(np.eye(2), cov + 0.7**2 * EYE * (role == "latent"))
    expected = stats.multivariate_normal(cov=cov).logpdf(y.ravel()) + stats.norm.logpdf(0.4)
    marginal = marginal_of(model)
    assert marginal.log_density(np.array([[0.4]]))[0] == pytest.approx(expected, rel=1e-9)
    assert (marginal.split.evaluation.work < SIZE**2) == is_simple


@pytest.mark.parametrize(
    ("argument", "off_diagonal"), [("cov", 0.0), ("chol", 0.0), ("cov", 0.2), ("chol", 0.2)]
)
def test_independent_steps_of_a_vector_walk(argument, off_diagonal):
    def matrix(s, xp):
        below = off_diagonal * np.eye(3, k=-2)
        return xp.diag(s * SDS[:3]) + (below if argument == "chol" else below + below.T)

    y, start = Y[:9, :3], pm.MvNormal.dist(np.zeros(3), np.eye(3))
    with pm.Model() as model:
        given = {argument: matrix(pm.LogNormal("s"), pt)}
        walk = pm.MvGaussianRandomWalk("x", np.zeros(3), **given, init_dist=start, shape=y.shape)
        pm.Normal("y", walk, observed=y)
    step = matrix(np.exp(0.4), np)
    step = step @ step.T if argument == "chol" else step
    shared = np.minimum.outer(np.arange(9), np.arange(9))
    cov = np.kron(shared, step) + np.kron(np.ones((9, 9)), np.eye(3)) + np.eye(27)
    expected = stats.multivariate_normal(cov=cov).logpdf(y.ravel()) + stats.norm.logpdf(0.4)
    assert marginal_of(model).log_density(np.array([[0.4]]))[0] == pytest.approx(expected, rel=1e-9)


def test_a_diagonal_covariance_must_be_positive():
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("a", shape=2), pm.Normal("s") * np.eye(2), observed=[1.0, 2.0])
    assert marginal_of(model).log_density(np.array([[-0.4]]))[0] == -np.inf
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("a", shape=2), np.diag([1.0, -1.0]), observed=[1.0, 2.0])
    with pytest.raises(ValueError, match="'y'"):
        lgs.posterior(model)


def test_a_scale_inside_a_matrix_product():
    with pm.Model() as model:
        mean = pm.LogNormal("s") * ROOT @ pm.Normal("z", shape=SIZE)
        pm.Normal("y", mean, observed=Y[:SIZE, 0])
    cov = np.exp(0.8) * KERNEL + EYE
    expected = stats.multivariate_normal(cov=cov).logpdf(Y[:SIZE, 0]) + stats.norm.logpdf(0.4)
    marginal = marginal_of(model)
    assert marginal.log_density(np.array([[0.4]]))[0] == pytest.approx(expected, rel=1e-10)
    assert marginal.split.evaluation.work < SIZE**2


def test_a_shock_that_enters_a_long_scan_twice():
    y = np.sin(np.arange(5000) / 99)
    with pm.Model() as model:
        shocks = pm.Normal("e", shape=len(y))
        path = pytensor.scan(
            lambda e, x: x - 0.1 * x + e - 0.7 * e, shocks, pt.zeros(()), return_updates=False
        )
        pm.Normal("y", pm.Deterministic("x", path), observed=y)
    steps = sparse.eye_array(len(y)) - 0.9 * sparse.eye_array(len(y), k=-1)
    found = lgs.posterior(model)
    mean = found["x"].mean.values
    np.testing.assert_allclose(steps.T @ (steps @ mean) / 0.09 + mean, y, atol=1e-10)
    np.testing.assert_allclose(found["e"].mean, steps @ mean / 0.3, atol=1e-10)


def walk_from_a_start(y, level=0.0, shape=lambda start, walk: start + 0.3 * walk):
    with pm.Model() as model:
        walk = pm.Deterministic("walk", pm.Normal("e", shape=len(y)).cumsum())
        path = pm.Deterministic("path", shape(pm.Normal("start", level, 1.3), walk))
        pm.Normal("y", path, observed=y + level)
    return lgs.posterior(model)


@pytest.mark.parametrize("level", [0.0, 2.0**40])
def test_a_long_walk_from_a_start(level):
    y = np.round(1024 * np.sin(np.arange(5000) / 99)) / 1024
    found, steps = (
        walk_from_a_start(y, level),
        sparse.eye_array(5000) - sparse.eye_array(5000, k=-1),
    )
    variances = np.append(1.3**2, np.zeros(4999)) + 0.09
    precision = steps.T @ sparse.diags_array(1 / variances) @ steps + sparse.eye_array(5000)
    path, last = sparse.linalg.spsolve(
        precision.tocsc(), np.column_stack([y, np.eye(1, 5000, 4999)[0]])
    ).T
    shocks = 0.3 * (steps @ path) / variances
    np.testing.assert_allclose(found["path"].mean, level + path, rtol=1e-12, atol=1e-9)
    assert found["path"].sd[-1] ** 2 == pytest.approx(last[-1], rel=1e-9)
    np.testing.assert_allclose(found["e"].mean, shocks, atol=1e-8)
    np.testing.assert_allclose(found["walk"].mean, shocks.cumsum(), atol=1e-8)
    assert ("border" in found.method) == bool(level)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("start_axis", [0, 1])
def test_walks_side_by_side(axis, start_axis):
    y = np.sin(np.arange(70 * 70.0)).reshape(70, 70)
    with pm.Model() as model:
        start = pt.expand_dims(pm.Normal("start", shape=70), start_axis)
        pm.Normal("y", start + pm.Normal("e", shape=y.shape).cumsum(axis), observed=y)
    found = lgs.posterior(model)
    start, shocks = found["start"].mean.values, found["e"].mean.values
    misfit = y - np.expand_dims(start, start_axis) - shocks.cumsum(axis)
    np.testing.assert_allclose(start, misfit.sum(start_axis), atol=1e-9)
    np.testing.assert_allclose(shocks, np.flip(np.flip(misfit).cumsum(axis)), atol=1e-9)


def test_a_start_that_depends_on_its_walk():
    y = np.sin(np.arange(5000) / 99)
    found = walk_from_a_start(y, shape=lambda start, walk: (start - 0.3 * walk[0]) + 0.3 * walk)
    np.testing.assert_allclose([found["e"].mean[0], found["e"].sd[0]], [0, 1], atol=1e-9)


def test_walks_that_start_from_each_other():
    y = np.sin(np.arange(5000) / 99)
    with pm.Model() as model:
        one, other = (pm.Normal(name, shape=len(y)).cumsum() for name in "ef")
        pm.Normal("y", 0.3 * other[0] + one, observed=y)
        pm.Normal("x", 0.3 * one[0] + other, observed=y)
    shocks = lgs.posterior(model)["e"].mean.values
    pulls = np.flip(np.flip(y - 0.3 * shocks[0] - shocks.cumsum()).cumsum())
    np.testing.assert_allclose(shocks, np.append(1.3 * pulls[0], pulls[1:]), atol=1e-8)


def test_correlated_steps_that_would_fill_in():
    def kernel(s):
        return s * KERNEL + EYE

    y = Y[:SIZE, 0]
    with pm.Model() as model:
        steps = pm.MvNormal("e", np.zeros(SIZE), kernel(pm.LogNormal("s")))
        pm.Normal("y", steps.cumsum(), observed=y)
    cov = kernel(np.exp(0.4)).cumsum(0).cumsum(1) + EYE
    expected = stats.multivariate_normal(cov=cov).logpdf(y) + stats.norm.logpdf(0.4)
    marginal = marginal_of(model)
    assert not marginal.split.extraction.implied
    assert marginal.log_density(np.array([[0.4]]))[0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("size", [7, 49, 62, 103])
def test_terms_that_cancel_do_not_become_a_pivot(size):
    """The mean of a centred vector is zero, so the walk that it drives says nothing of `z`."""
    with pm.Model() as model:
        z = pm.Normal("z", shape=size)
        shock = ((z - z.mean()) * (0.7 * pm.HalfNormal("gain"))).mean()
        states = pytensor.scan(
            lambda step, last: 0.5 * last + step,
            sequences=[shock[None]],
            outputs_info=[pt.zeros((), "float64")],
            return_updates=False,
        )
        pm.Normal("y", states, observed=[0.3])
        pm.Normal("direct", z, observed=np.ones(size))
    gains = np.array([0.4, 1.3])
    data = stats.norm.logpdf(0.3) + size * stats.norm.logpdf(1, scale=2**0.5)
    expected = data + stats.halfnorm.logpdf(gains) + np.log(gains)
    marginal, theta = marginal_of(model), np.log(gains)[:, None]
    np.testing.assert_allclose(marginal.log_density(theta), expected, rtol=0, atol=1e-8)
    # A pivot of 1e-16 would show as a log Jacobian of 37.
    assert marginal.split.extraction.log_jacobian(marginal.split.table(theta)[0]) == 0
