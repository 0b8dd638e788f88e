"""Updating a posterior, and using it as a prior."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_lgs as lgs
from tests import textbook
from tests.textbook import assert_moments

RNG = np.random.default_rng(0)
N, SD = 120, 0.5
X, Y = RNG.normal(size=(N, 3)), RNG.normal(size=N)
LABELS = np.array(list("abcdefgh"))[RNG.integers(0, 3 + np.arange(N) // 20)]


def batch(rows):
    return {"x": X[rows], "y_data": Y[rows]}


def regression(rows=slice(30), design=lambda x: x, prior=pm.Normal, x=X, y=Y):
    with pm.Model() as model:
        mu = pm.Deterministic("mu", design(pm.Data("x", x[rows])) @ prior("beta", shape=x.shape[1]))
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", y[rows]))
    return model


def grouped(prior=pm.Normal, effect=lambda u: u):
    levels, codes = np.unique(LABELS[:20], return_inverse=True)
    with pm.Model(coords={"group": levels, "obs": range(20)}) as model:
        mu = pm.Data("x", X[:20], dims=("obs", "feature")) @ pm.Normal("beta", dims="feature")
        mu += effect(prior("u", dims="group"))[pm.Data("g", codes, dims="obs")]
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", Y[:20], dims="obs"), dims="obs")
    return model


def with_groups(post, rows):
    levels, codes = np.unique(LABELS[rows], return_inverse=True)
    return post.update(batch(rows) | {"g": len(levels) - 1 - codes}, {"group": levels[::-1]})


def assert_fit(post, design, y=Y):
    mean, cov, evidence = textbook.regression(design, y, np.eye(design.shape[1]), SD)
    assert_moments(post.joint(), mean, cov)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-8)
    assert post.log_normalizer == pytest.approx(evidence, abs=1e-8)


def test_batches_of_any_size_equal_one_fit():
    first = post = lgs.posterior(regression())
    for start, stop in [(30, 60), (60, 61), (61, 61), (61, 78), (78, 81), (81, N)]:
        post = post.update(batch(slice(start, stop)))
        assert_fit(post, X[:stop], Y[:stop])
    assert_fit(first, X[:30], Y[:30])
    assert list(post) == ["beta"]
    assert set(post.sample(2).children) == {"posterior", "sample_stats"}
    with pytest.raises(KeyError, match="does not keep"):
        post["mu"]


def test_from_the_prior():
    assert_fit(lgs.prior(regression()).update(batch(slice(None))), X)


def test_new_groups():
    post = lgs.posterior(grouped())
    for start in range(20, N, 10):
        post = with_groups(post, slice(start, start + 10))
    levels = post["u"].mean["group"].values
    assert sorted(levels) == sorted(set(LABELS))
    design = np.hstack([X, LABELS[:, None] == levels])
    assert_fit(post, design)

    mean, cov, _ = textbook.regression(design, Y, np.eye(design.shape[1]), SD)
    found = lgs.predictive(post, {"x": X[:1], "g": [0]}, {"group": [LABELS[-1]]}, noise=False)
    row = np.append(X[0], levels == LABELS[-1])
    assert_moments(found["y"], [row @ mean], [[row @ cov @ row]])
    assert lgs.predict(post, {"x": X[:2], "g": [0, 1]}, draws=3)["predictions"]["y"].shape == (
        4,
        3,
        2,
    )
    with pytest.raises(ValueError, match="holds no rows"):
        lgs.predict(post)


def test_crossed_groups_are_held_in_bounded_space():
    rng = np.random.default_rng(1)
    a, b, y = rng.integers(30, size=6000), rng.integers(6, size=6000), rng.normal(size=6000)
    with pm.Model() as model:
        mu = (
            pm.Normal("u", shape=30)[pm.Data("a", a[:50])]
            + pm.Normal("v", shape=6)[pm.Data("b", b[:50])]
        )
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", y[:50]))
    post, sizes = lgs.posterior(model), []
    for rows in np.split(np.arange(50, 6000), 10):
        post = post.update({"a": a[rows], "b": b[rows], "y_data": y[rows]})
        sizes.append(len(pickle.dumps(post)))
    assert sizes[-1] < 1.05 * sizes[3]
    design = np.hstack([np.eye(30)[a], np.eye(6)[b]])
    cov = np.linalg.inv(np.eye(36) + design.T @ design / SD**2)
    assert_moments(post.joint(), cov @ design.T @ y / SD**2, cov)


def test_hundreds_of_batches_of_an_ill_conditioned_design():
    t = np.arange(1010.0)
    x, y = np.c_[np.ones_like(t), 1e6 + t], 1e3 + 0.01 * t + np.cos(t**2)
    post = lgs.posterior(regression(slice(10), prior=pm.Flat, x=x, y=y))
    for rows in np.split(np.arange(10, 1010), 200):
        post = post.update({"x": x[rows], "y_data": y[rows]})
    centred = t - t.mean()
    slope, variance = centred @ y / (centred @ centred), SD**2 / (centred @ centred)
    squares = ((y - y.mean() - slope * centred) ** 2).sum() / SD**2
    volume = np.log(2 * np.pi * np.sqrt(variance * SD**2 / len(t)))
    assert post["beta"].mean[1] == pytest.approx(slope, rel=1e-8)
    assert post["beta"].sd[1] == pytest.approx(np.sqrt(variance), rel=1e-8)
    expected = volume - squares / 2 - len(t) * np.log(SD * np.sqrt(2 * np.pi))
    assert post.log_normalizer == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("cumsum", [False, True])
def test_further_time_steps(cumsum):
    with pm.Model(coords={"time": range(40)}) as model:
        if cumsum:
            x = pm.Deterministic("x", pm.Normal("e", dims="time").cumsum(), dims="time")
        else:
            x = pm.GaussianRandomWalk("x", init_dist=pm.Normal.dist(), dims="time")
        pm.Normal("y", x, SD, observed=pm.Data("y_data", Y[:40], dims="time"), dims="time")
    post = lgs.posterior(model)
    for times in (range(40, 43), range(43, 50)):
        post = post.update({"y_data": Y[times]}, {"time": times})
    steps = np.arange(1.0, 51)
    mean, cov, evidence = textbook.regression(
        np.eye(50), Y[:50], np.minimum.outer(steps, steps), SD
    )
    assert_moments(post["x"], mean, cov)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-8)
    with pytest.raises(ValueError, match="changes values of 'y_data'"):
        post.update({"y_data": [0.0]}, {"time": [3]})
    with pytest.raises(ValueError, match="needs its own labels"):
        post.update({"y_data": [0.0]})


@pytest.mark.parametrize("spread", ["cov", "tau"])
def test_vector_rows_beside_another_likelihood(spread):
    def model(rows):
        with pm.Model() as built:
            z = pm.Normal("z", shape=3)
            pm.Normal("other", z.sum(), observed=pm.Data("fixed", Y[:5]))
            pm.MvNormal("y", z, **{spread: 1 + np.eye(3)}, observed=pm.Data("y_data", X[rows]))
        return built

    post = lgs.posterior(model(slice(10))).update({"y_data": X[10:13]}).update({"y_data": X[13:]})
    whole = lgs.posterior(model(slice(None)))
    assert_moments(post["z"], whole["z"].mean, whole["z"].cov)
    assert post.log_evidence == pytest.approx(whole.log_evidence, abs=1e-8)


def correlated():
    with pm.Model() as model:
        x = pm.Data("x", X[:30])
        cov = pt.eye(x.shape[0]) + 0.5
        pm.MvNormal("y", x @ pm.Normal("beta", shape=3), cov, observed=pm.Data("y_data", Y[:30]))
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: regression(design=lambda x: x - x.mean(axis=0)), "summary of 'x'"),
        (lambda: regression(design=lambda x: x.cumsum(axis=0)), "not independent"),
        (lambda: regression(design=lambda x: x * X[:30]), "does not fit"),
        (lambda: regression(design=lambda x: x * pm.Data("w", X[:30])), "value of 'w'"),
        (correlated, "not independent"),
    ],
)
def test_a_batch_that_is_not_just_more_rows(model, reason):
    with pytest.raises(ValueError, match=reason):
        lgs.posterior(model()).update(batch(slice(30, 40)))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: grouped(pm.ZeroSumNormal), "known elements of 'u'"),
        (lambda: grouped(effect=lambda u: u - u.mean()), "earlier rows"),
    ],
)
def test_a_group_that_changes_the_others(model, reason):
    post = with_groups(lgs.posterior(model()), slice(5))
    with pytest.raises(ValueError, match=reason):
        with_groups(post, slice(100, N))


def test_a_batch_needs_its_observations():
    post = lgs.posterior(regression())
    with pytest.raises(ValueError, match="'y_data'"):
        post.update({"x": X[30:60]})
    with pytest.raises(ValueError, match="'y_data'"):
        post.update({"x": X[:1], "y_data": [np.nan]})


def test_as_prior_keeps_correlations_and_labels():
    first = lgs.posterior(grouped())
    levels = first["u"].mean["group"].values
    rows = np.flatnonzero(np.isin(LABELS, levels))
    later = rows[20:]
    with pm.Model(coords={"group": levels[::-1]}):
        prior = first.as_prior()
        effects = (LABELS[later, None] == levels[::-1]) @ prior["u"]
        pm.Normal("y", X[later] @ prior["beta"] + effects, SD, observed=Y[later])
        second = lgs.posterior()
    design = np.hstack([X, LABELS[:, None] == levels[::-1]])[rows]
    mean, cov, evidence = textbook.regression(design, Y[rows], np.eye(6), SD)
    assert_moments(second.joint("beta", "u"), mean, cov)
    assert first.log_evidence + second.log_evidence == pytest.approx(evidence, abs=1e-8)
    with pm.Model(coords={"group": ["a", "z"]}), pytest.raises(ValueError, match="labelled 'z'"):
        first.as_prior()


def test_as_prior_of_a_singular_posterior():
    first = lgs.posterior(grouped(pm.ZeroSumNormal))
    with pm.Model():
        first.as_prior("u")
        assert_moments(lgs.posterior()["u"], first["u"].mean, first["u"].cov)


def test_pickles_load_in_another_process():
    first = lgs.posterior(grouped())
    posts = [first, with_groups(first, slice(20, N)), lgs.prior(grouped())]
    script = (
        "import pickle, sys; posts = pickle.load(sys.stdin.buffer);"
        "pickle.dump([(p.joint().mean.values, p.joint().cov) for p in posts], sys.stdout.buffer)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(posts), capture_output=True, check=True
    )
    for post, moments in zip(posts, pickle.loads(done.stdout), strict=True):
        assert_moments(post.joint(), *moments)


def test_a_deep_graph_pickles():
    with pm.Model() as model:
        x = pm.Normal("x")
        for _ in range(600):
            x = x + 1.0
        pm.Normal("y", x, observed=600.0)
    assert_moments(pickle.loads(pickle.dumps(lgs.posterior(model)))["x"], [0], [[0.5]])


def test_later_changes_to_the_model_change_nothing():
    with regression() as model:
        pm.Deterministic("shifted", model["beta"] + pm.Data("shift", 1.0))
        pm.Deterministic("gains", model["mu"][model["mu"] > 0].sum())
        post = lgs.posterior()
        pm.set_data(batch(slice(50, 55)) | {"shift": 9.0})
        pm.Normal("later", pm.Deterministic("twice", 2 * model["beta"]))
    for copy in (post, pickle.loads(pickle.dumps(post))):
        assert list(copy) == ["beta", "mu", "shifted"]
        np.testing.assert_allclose(copy["shifted"].mean.values - copy["beta"].mean.values, 1)
        draws = copy.sample(3, random_seed=1)["posterior"]
        np.testing.assert_allclose(
            draws["gains"], (draws["beta"].values @ X[:30].T).clip(0).sum(-1)
        )
        assert_fit(copy.update(batch(slice(30, N))), X)


def test_threads_share_a_posterior():
    def use(post):
        later = post.update(batch(slice(30, N)))
        draws = post.sample(5, random_seed=1)["posterior"]["mu"]
        found = post["mu"].sd, later["beta"].mean, draws, lgs.predictive(post, {"x": X[:2]})["y"].sd
        return np.concatenate([np.ravel(x) for x in found])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(use, [lgs.posterior(regression())] * 16))
    np.testing.assert_array_equal(results, [use(lgs.posterior(regression()))] * 16)


@pytest.mark.parametrize("level", [0.0, 1e9])
def test_the_posterior_over_the_prior_stands_in_for_the_rows_only_where_it_keeps_its_digits(level):
    with pm.Model() as model:
        mu = pm.Normal("level", level, 1) + pm.Data("x", X[:30]) @ pm.Normal("beta", shape=3)
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", level + Y[:30].round()))
    post = lgs.posterior(model).update({"x": X[30:], "y_data": level + Y[30:].round()})
    mean, cov, _ = textbook.regression(np.c_[np.ones(N), X], Y.round(), np.eye(4), SD)
    assert bool(post._history.error) == (level == 0)
    np.testing.assert_allclose(post.joint().cov, cov, atol=1e-12)
    np.testing.assert_allclose(post["beta"].mean, mean[1:], atol=1e-8 + 1e-15 * level)


def test_a_convex_potential_is_not_taken_for_a_square():
    with regression() as model:
        pm.Potential("spread", 0.4 * pm.Normal("other") ** 2)
    post = lgs.posterior(model).update(batch(slice(30, N)))
    assert post["other"].sd == pytest.approx(0.2**-0.5, rel=1e-10)


def test_a_sparse_model_with_many_latents():
    codes = RNG.integers(300, size=N)
    with pm.Model() as model:
        mu = pm.Data("x", X[:30]) @ pm.Normal("beta", shape=3)
        mu += pm.Normal("u", shape=300)[pm.Data("g", codes[:30])]
        pm.Normal("y", mu, SD, observed=pm.Data("y_data", Y[:30]))
    post = lgs.posterior(model)
    for rows in (slice(30, 70), slice(70, N)):
        post = pickle.loads(pickle.dumps(post.update(batch(rows) | {"g": codes[rows]})))
    assert post._history.likelihood.root.nnz <= 5 * N
    assert_fit(post, np.hstack([X, np.eye(300)[codes]]))
