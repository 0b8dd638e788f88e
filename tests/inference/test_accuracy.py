"""Hard numbers and large structures, against 60-digit arithmetic or an equivalent spelling."""

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse

import pymc_lgs as lgs

rng = np.random.default_rng(0)
NOISE = rng.normal(size=30)


def exactly(rows, targets, sds):
    """Return the mean and sds for ``rows @ z ~ Normal(targets, sds)``."""
    with mpmath.workdps(60):
        scale = mpmath.diag([1 / mpmath.mpf(sd) for sd in sds])
        design = scale * mpmath.matrix(rows.tolist())
        cov = (design.T * design) ** -1
        mean = cov * design.T * scale * mpmath.matrix(targets.tolist())
        return np.array(mean.tolist(), float).ravel(), np.sqrt(
            [float(cov[k, k]) for k in range(cov.rows)]
        )


STAMPS = 1.7e9 + 60.0 * np.arange(30)
REGRESSIONS = {
    "timestamps": (np.column_stack([np.ones(30), STAMPS]), 1e-3 * STAMPS + NOISE, 1e8, 1.0),
    "large responses": (np.column_stack([np.ones(30), NOISE[::-1]]), 1e9 + NOISE, 1e10, 1.0),
    "two wide intercepts": (np.ones((30, 2)), 3 + NOISE, 1e8, 1.0),
    "tiny noise": (rng.normal(size=(3, 5)), NOISE[:3], 1.0, 1e-6),
}


@pytest.mark.parametrize("name", REGRESSIONS)
def test_hard_regression(name):
    x, y, prior_sd, noise_sd = REGRESSIONS[name]
    size = x.shape[1]
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("z", 0, prior_sd, shape=size), noise_sd, observed=y)
    sds = [noise_sd] * len(y) + [prior_sd] * size
    mean, sd = exactly(np.vstack([x, np.eye(size)]), np.append(y, np.zeros(size)), sds)
    found = lgs.posterior(model)["z"]
    np.testing.assert_allclose(found.sd, sd, rtol=1e-8)
    assert (abs(found.mean - mean) <= 1e-8 * (abs(mean) + sd)).all()


@pytest.mark.parametrize("spelling", ["distribution", "cumsum"])
def test_stiff_walk(spelling):
    y, steps = np.tile(NOISE, 2)[:40], np.append(10, np.full(39, 1e-7))
    with pm.Model() as model:
        if spelling == "cumsum":
            level = pm.Deterministic("level", (steps * pm.Normal("e", shape=40)).cumsum())
        else:
            level = pm.GaussianRandomWalk(
                "level", 0, 1e-7, init_dist=pm.Normal.dist(0, 10), shape=40
            )
        pm.Normal("y", level, 1, observed=y)
    rows = np.vstack([np.eye(40), np.eye(40) - np.eye(40, k=-1)])
    mean, sd = exactly(rows, np.append(y, np.zeros(40)), [1] * 40 + list(steps))
    post = lgs.posterior(model)
    np.testing.assert_allclose([post["level"].mean, post["level"].sd], [mean, sd], rtol=1e-8)
    if spelling == "cumsum":
        np.testing.assert_allclose(post["e"].sd[1:], 1, rtol=1e-8)


@pytest.mark.parametrize("reparameterize", [True, False])
def test_kernel_without_jitter(reparameterize):
    x = np.linspace(0, 3, 30)[:, None]
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 1.3))
        pm.Normal(
            "y", gp.prior("f", x, jitter=0, reparameterize=reparameterize), 0.1, observed=NOISE
        )
    kernel = np.exp(-0.5 * (x - x.T) ** 2 / 1.3**2)
    gain = np.linalg.solve(kernel + 0.01 * np.eye(30), kernel).T
    found = lgs.posterior(model)["f"]
    np.testing.assert_allclose(found.mean, gain @ NOISE, atol=1e-9)
    np.testing.assert_allclose(found.sd, np.sqrt(np.diag(kernel - gain @ kernel)), rtol=1e-8)


def scan(step, *arguments):
    return pytensor.scan(step, *arguments, return_updates=False)


WALKS = {
    "cumsum": lambda e: 0.3 * e.cumsum(),
    "scan": lambda e: scan(lambda e, x: x + 0.3 * e, e, pt.zeros(())),
}


@pytest.mark.parametrize("spelling", WALKS)
def test_a_long_walk_is_sparse_in_every_spelling(spelling):
    y = np.sin(np.arange(200_000) / 999)
    with pm.Model() as written:
        level = pm.Deterministic("level", WALKS[spelling](pm.Normal("e", shape=len(y))))
        pm.Normal("y", level, observed=y)
    with pm.Model() as walk:
        level = pm.GaussianRandomWalk(
            "level", 0, 0.3, init_dist=pm.Normal.dist(0, 0.3), shape=len(y)
        )
        pm.Normal("y", level, observed=y)
    found, expected = lgs.posterior(written), lgs.posterior(walk)
    np.testing.assert_allclose(found["level"].mean, expected["level"].mean, atol=1e-10)
    np.testing.assert_allclose(found["level"].sd, expected["level"].sd, rtol=1e-10)
    assert found.log_evidence == pytest.approx(expected.log_evidence, rel=1e-11)


TRANSITION = np.array([[1.0, 0.1], [0.0, 0.9]])
LOADINGS = {
    "triangular": np.array([[0.3, 0.0], [0.1, 0.2]]),
    "dense": np.array([[0.3, 0.1], [0.1, 0.2]]),
    "second state only": np.array([[0.0], [0.2]]),
    "shared shock": np.array([[0.05], [0.2]]),
}


@pytest.mark.parametrize("name", LOADINGS)
def test_a_long_vector_scan_matches_a_kalman_filter(name):
    steps = 300 if name in ("dense", "shared shock") else 30_000
    loading, y = LOADINGS[name], np.sin(np.arange(steps) / 99)
    with pm.Model() as model:
        shocks = pm.Normal("e", shape=(len(y), loading.shape[1]))
        states = scan(lambda e, x: TRANSITION @ x + loading @ e, shocks, pt.zeros(2))
        pm.Normal("y", pm.Deterministic("x", states)[:, 0], 0.7, observed=y)
    mean, cov, evidence = np.zeros(2), np.zeros((2, 2)), 0.0
    for reading in y:
        mean, cov = TRANSITION @ mean, TRANSITION @ cov @ TRANSITION.T + loading @ loading.T
        variance, surprise = cov[0, 0] + 0.49, reading - mean[0]
        evidence -= (np.log(2 * np.pi * variance) + surprise**2 / variance) / 2
        mean, cov = mean + cov[0] * surprise / variance, cov - np.outer(cov[0], cov[0]) / variance
    post = lgs.posterior(model)
    assert post.log_evidence == pytest.approx(evidence, rel=1e-9)
    np.testing.assert_allclose(post["x"].mean[-1], mean, rtol=1e-8)
    np.testing.assert_allclose(post["x"].sd[-1], np.sqrt(np.diag(cov)), rtol=1e-8)


def test_a_long_scan_that_would_fill_in_is_refused():
    with pm.Model() as model:
        shocks = pm.Normal("e", shape=30_000)
        states = scan(lambda e, x: TRANSITION @ x + np.array([0.05, 0.2]) * e, shocks, pt.zeros(2))
        pm.Normal("y", states[:, 0], observed=np.zeros(30_000))
    with pytest.raises(lgs.TooLargeError, match="StateSpaceSystem"):
        lgs.posterior(model)


def test_a_running_sum_that_no_density_uses():
    with pm.Model() as model:
        pm.Deterministic("total", pm.Normal("e", 1, 1, shape=100_000).cumsum())
    total = lgs.posterior(model)["total"]
    np.testing.assert_allclose([total.mean, total.sd**2], [np.arange(1, 100_001)] * 2, rtol=1e-8)


@pytest.mark.parametrize("spelling", ["zero sum", "centred by hand"])
def test_many_effects_that_sum_to_zero(spelling):
    y = np.cos(np.arange(100_000.0)) + 1
    with pm.Model() as model:
        if spelling == "zero sum":
            u = pm.ZeroSumNormal("u", 1, shape=len(y))
        else:
            raw = pm.Normal("raw", shape=len(y))
            u = pm.Deterministic("u", raw - raw.mean())
        pm.Normal("y", u, 1, observed=y)
    post = lgs.posterior(model)
    np.testing.assert_allclose(post["u"].mean, (y - y.mean()) / 2, atol=1e-9)
    np.testing.assert_allclose(post["u"].sd ** 2, (1 - 1 / len(y)) / 2, rtol=1e-8)
    squares = ((y - y.mean()) ** 2).sum() / 2 + len(y) * y.mean() ** 2
    evidence = -(len(y) * np.log(2 * np.pi) + (len(y) - 1) * np.log(2) + squares) / 2
    assert post.log_evidence == pytest.approx(evidence, rel=1e-10)


def test_icar_beside_a_flat_intercept():
    line = sparse.diags_array([np.ones(29)] * 2, offsets=[-1, 1])
    shuffle = rng.permutation(900)
    neighbours = sparse.kronsum(line, line).toarray().astype(int)[np.ix_(shuffle, shuffle)]
    y = rng.normal(size=900)
    with pm.Model() as model:
        pm.Normal("y", pm.ICAR("u", neighbours, 0.7) + pm.Flat("a"), 1, observed=y)
    design = np.hstack([np.eye(900), np.ones((900, 1))])
    precision = design.T @ design
    precision[:900, :900] += (np.diag(neighbours.sum(0)) - neighbours) / 0.49 + 1 / 0.9**2
    cov, found = np.linalg.inv(precision), lgs.posterior(model).joint("u", "a")
    np.testing.assert_allclose(found.mean, cov @ design.T @ y, atol=1e-10)
    np.testing.assert_allclose(found.sd, np.sqrt(np.diag(cov)), rtol=1e-8)


def test_noise_below_the_spacing_of_floats_is_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", shape=30) * 0.37, 1e-30, observed=NOISE)
    with pytest.raises(lgs.UnidentifiedError, match="'z'"):
        lgs.posterior(model)


@pytest.mark.parametrize("seed", range(8))
def test_a_singular_precision_is_refused_however_it_was_rounded(seed):
    root = np.random.default_rng(seed).normal(size=(5, 4))
    with pm.Model() as model:
        z = pm.Flat("z", shape=5)
        pm.Potential("penalty", -z @ (root @ root.T) @ z)
    with pytest.raises(lgs.UnidentifiedError, match="'z'"):
        lgs.posterior(model)


@pytest.mark.parametrize("size", [300, 3000])
@pytest.mark.parametrize("operation", [pt.sum, pt.cumsum])
def test_tiny_weights_in_a_long_sum(operation, size):
    weights = np.where(np.arange(size) % 17 == 3, 1e-12, np.cos(np.arange(size)) + 2)
    with pm.Model() as model:
        pm.Normal("y", operation(weights * pm.Normal("z", shape=size)).ravel()[-1], observed=40.0)
    gain = weights / (1 + weights @ weights)
    found = lgs.posterior(model)["z"]
    np.testing.assert_allclose(
        [found.mean, found.sd**2], [40 * gain, 1 - gain * weights], atol=1e-9
    )


@pytest.mark.parametrize("gain", [1e-8, 1e-14, 1e-30])
def test_innovations_far_smaller_than_the_state(gain):
    with pm.Model() as model:
        path = scan(lambda e, x: 0.7 * x + gain * e, pm.Normal("z", shape=30), pt.ones(()))
        pm.Normal("y", path, observed=NOISE)
    found = lgs.posterior(model)["z"]
    response = gain * np.tril(0.7 ** np.subtract.outer(np.arange(30.0), np.arange(30.0)))
    np.testing.assert_allclose(found.mean, (NOISE - 0.7 ** np.arange(1, 31)) @ response, atol=1e-9)
    np.testing.assert_allclose(found.sd, 1, rtol=1e-9)


PRODUCTS = {
    "matrix": lambda x, b: x @ b,
    "summed": lambda x, b: (b * x).sum(axis=1),
    "summed down": lambda x, b: (b[:, None] * x.T).sum(axis=0),
    "by column": lambda x, b: sum(b[k] * column for k, column in enumerate(x.T)),
}


@pytest.mark.parametrize("spelling", PRODUCTS)
def test_a_tall_regression_in_every_spelling(spelling):
    x, y = np.split(np.random.default_rng(1).normal(size=(60_000, 4)), [3], axis=1)
    with pm.Model() as model:
        mean = PRODUCTS[spelling](x, pm.Flat("b", shape=3)) - 2 * pm.Flat("a") + 1
        pm.Normal("y", mean, 0.7, observed=y[:, 0])
    design, found = np.column_stack([x, np.full(len(x), -2)]), lgs.posterior(model).joint("b", "a")
    np.testing.assert_allclose(found.mean, np.linalg.lstsq(design, y[:, 0] - 1)[0], rtol=1e-9)
    np.testing.assert_allclose(found.cov, 0.49 * np.linalg.inv(design.T @ design), rtol=1e-9)
