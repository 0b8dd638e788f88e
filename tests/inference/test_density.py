"""Whole models in which a plain evaluation of the graph is not the density that PyMC compiles."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.compile.mode import Mode
from pytest import approx
from scipy import special, stats

import pymc_lgs as lgs
from pymc_lgs.inference.marginal import Marginal, MarginalGradient
from pymc_lgs.inference.marginalize import split_model
from pymc_lgs.model.copies import with_centred_kernels
from tests.oracle import PYTHON

Y = np.array([0.3, 1.2, 2.0])


def draws(route="independence", seed=1):
    posterior = lgs.sample(random_seed=seed, progressbar=False).posterior
    assert posterior.attrs["route"] == route
    return posterior


def test_complementary_log_log_failure():
    with pm.Model():
        pm.Normal("y", pm.Normal("z"), pm.HalfNormal("s"), observed=[0.3, -1.2, 0.8, 1.9])
        pm.Bernoulli("k", 1 - pt.exp(-pt.exp(pm.Normal("x", 3.8, 0.05))), observed=[0])
        assert float(draws()["x"].mean()) == approx(3.699, abs=0.005)


def test_a_share_with_mass_where_it_rounds_to_one():
    with pm.Model():
        pm.Potential("fitted", 0 * pm.Beta("p", 1, 0.05 * pt.exp(pm.Normal("h", 0, 1e-3))))
        pm.Normal("y", pm.Normal("z"), observed=0.3)
        assert float((draws()["p"] > 1 - 1e-12).mean()) == approx(1e-12**0.05, abs=0.03)


HALF_LOG_DETERMINANTS = {
    "logdet": lambda tau, Q: 0.5 * pm.math.logdet(tau * Q),
    "log of det": lambda tau, Q: 0.5 * pt.log(pt.linalg.det(Q * tau)),
    "log of a root": lambda tau, Q: pt.log(pt.linalg.det(tau * Q) ** 0.5),
    "of a constant": lambda tau, Q: 100 * pt.log(tau) + 0.5 * pt.log(pt.linalg.det(50 * Q)),
    "pivots": lambda tau, Q: pt.log(pt.prod(pt.sqrt(tau) * 50 * np.diag(np.linalg.cholesky(Q)))),
}


@pytest.mark.parametrize("name", HALF_LOG_DETERMINANTS)
def test_log_determinant_that_overflows_as_a_determinant(name):
    rng, Q = np.random.default_rng(0), 2.1 * np.eye(200) - np.eye(200, k=1) - np.eye(200, k=-1)
    values, vectors = np.linalg.eigh(Q)
    y = vectors @ (rng.normal(size=200) / np.sqrt(26 * values)) + 0.03 * rng.normal(size=200)
    with pm.Model():
        tau, z = pm.LogNormal("tau", 0, 3), pm.Flat("z", shape=200)
        pm.Potential("field", HALF_LOG_DETERMINANTS[name](tau, Q) - 0.5 * tau * (z @ Q @ z))
        pm.Normal("y", z, 0.03, observed=y)
        quantiles = np.quantile(draws()["tau"], [0.05, 0.5, 0.95])
    assert quantiles == approx([22.8, 27.2, 32.2], rel=0.03)


def test_scale_that_is_a_product_over_an_axis():
    rng = np.random.default_rng(0)
    G = rng.normal(size=(80, 2))
    y, grid = np.exp(0.4 * G.sum(1)) * rng.normal(size=80), np.linspace(0, 0.8, 161)
    covs = (np.diag(np.exp(2 * c * G.sum(1))) + 1 for c in grid)
    logs = [stats.multivariate_normal(cov=cov).logpdf(y) for cov in covs]
    with pm.Model():
        pm.Normal("y", pm.Normal("mu"), pt.exp(pm.Normal("c") * G).prod(1), observed=y)
        mean = float(draws()["c"].mean())
    assert mean == approx(special.softmax(logs - grid**2 / 2) @ grid, abs=0.01)


@pytest.mark.parametrize("name", ["sum", "mul", "switch", "log"])
def test_a_variable_may_be_named_like_an_operation(name):
    with pm.Model():
        x = pm.StudentT(name, nu=5)
        pm.Potential("p", pt.log(pt.exp(x) * x * x) - x)
        pm.Normal("y", pm.Normal("z"), observed=0.3)
        assert float((draws()[name] > 0).mean()) == approx(0.5, abs=0.04)


@pytest.mark.parametrize("choose", [pt.switch, ifelse])
@pytest.mark.parametrize("wide_sd", [lambda k: 2.0 * k, lambda k: 4.0 * k - 2])
def test_check_in_a_branch_that_is_not_taken(choose, wide_sd):
    with pm.Model():
        k, z = pm.Bernoulli("k", 0.5), pm.Normal("z")
        wide, narrow = (pm.logp(pm.Normal.dist(z, sd), Y) for sd in (wide_sd(k), 1.0))
        pm.Potential("y", choose(k, wide, narrow))
        posterior = draws()
    assert float(posterior["k"].mean()) == approx(0.288, abs=0.04)
    assert float(posterior["z"].mean()) == approx(0.288 * 0.5 + 0.712 * 0.875, abs=0.05)


def test_a_branch_with_latents_may_be_impossible():
    with pm.Model():
        x, z = pm.Laplace("x", 0, 1), pm.Normal("z")
        pm.Potential("y", pt.switch(x > 0, pm.logp(pm.Normal.dist(z, 1), Y), -np.inf))
        assert float(draws()["x"].mean()) == approx(1, abs=0.07)


def test_check_in_a_branch_that_the_data_never_take():
    with pm.Model():
        x, z = pm.Laplace("x", 0, 1), pm.Normal("z")
        unused, used = (pm.logp(pm.Normal.dist(z, sd), Y) for sd in (x, 1.0))
        pm.Potential("y", pt.switch(pm.Data("use", 0), unused, used))
        assert float((draws()["x"] > 0).mean()) == approx(0.5, abs=0.04)


@pytest.mark.parametrize("size", [3, 10])
@pytest.mark.parametrize("latent", [True, False])
@pytest.mark.parametrize("form", ["multiple", "negative multiple", "diagonal", "full"])
def test_factor_with_a_negative_diagonal_has_no_density(form, latent, size):
    root, y = np.linalg.cholesky(np.eye(size) + 0.3), 3 * np.sin(np.arange(size))
    with pm.Model():
        s = pm.Normal("s")
        chol = {
            "multiple": s * root,
            "negative multiple": s * -root,
            "diagonal": s * np.eye(size),
            "full": np.tril(root, -1) + s * np.eye(size),
        }[form]
        if latent:
            pm.Normal("y", pm.MvNormal("z", np.zeros(size), chol=chol), 1, observed=y)
        else:
            pm.MvNormal("y", pm.Normal("z") * np.ones(size), chol=chol, observed=y)
        assert ((draws()["s"] > 0) != (form == "negative multiple")).all()


def test_deterministic_with_a_random_draw():
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Normal("y", mu, 3, observed=[1.0, 2.0])
        draw = pm.Normal.dist(mu, 3)
        pm.Deterministic("next", draw)
        pm.Deterministic("twice", 2 * draw)
        pm.Deterministic("other", pm.Normal.dist(mu, 3))
        generator = draw.owner.inputs[0]
        before = generator.get_value().bit_generator.state
        first, again, other = (draws("exact", seed) for seed in (1, 1, 2))
    assert float(first["next"].std()) == approx(3.13, abs=0.15)
    assert float((first["next"] - first["other"]).std()) == approx(3 * 2**0.5, abs=0.2)
    assert (first["twice"] == 2 * first["next"]).all() and (first["next"] == again["next"]).all()
    assert not np.allclose(first["next"] - first["mu"], other["next"] - other["mu"])
    assert generator.get_value().bit_generator.state == before


MEANS = {
    "a covariate": lambda x: pm.Normal("b") * x,
    "the mean itself": lambda x: pm.Normal("b", x, shape=3),
    "an index": lambda x: pm.Normal("b", shape=6)[x.astype(int)],
    "a matrix": lambda x: pt.stack([x, x], axis=1) @ pm.Normal("b", shape=2),
}


@pytest.mark.parametrize("name", MEANS)
def test_data_of_length_one_do_not_broadcast(name):
    with pm.Model(), pytest.raises(ValueError, match="'x' has length 1"):
        pm.Normal("y", MEANS[name](pm.Data("x", [1.0, 2, 3])), 1, observed=Y)
        pm.set_data({"x": [5.0]})
        lgs.posterior()


def test_a_declared_axis_of_length_one_broadcasts():
    with pm.Model():
        pm.Normal("y", pm.Normal("b") * pm.Data("x", [2.0], shape=(1,)), 1, observed=Y)
        assert lgs.posterior()["b"].mean.item() == approx(2 * Y.sum() / 13)


def matern(r):
    return (1 + 5**0.5 * r + 5 * r * r / 3) * np.exp(-(5**0.5) * r)


KERNELS = {
    "Matern52": (lambda n: pm.gp.cov.Matern52(n, 2.0), lambda r: matern(r / 2)),
    "ExpQuad": (lambda n: pm.gp.cov.ExpQuad(n, ls_inv=[0.7] * n), lambda r: np.exp(-0.245 * r * r)),
    "Gibbs": (lambda n: pm.gp.cov.Gibbs(1, lambda x: 0 * x + 2), lambda r: np.exp(-r * r / 8)),
}


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize(
    ("name", "columns"), [("Matern52", 1), ("Gibbs", 1), ("ExpQuad", 3), ("ExpQuad", 9)]
)
@pytest.mark.parametrize("origin", [2459100.0, 1.7e9])
def test_kernel_on_timestamps(origin, name, columns, latent):
    rng = np.random.default_rng(56)
    days = np.sort(rng.uniform(0, 20, 60))
    t, y = origin + days[:, None] * np.ones(columns), np.sin(days) + rng.normal(0, 0.1, 60)
    kernel, exact = KERNELS[name]
    cov = exact(np.linalg.norm(t - t[:, None], axis=-1)) + 0.010001 * np.eye(60)
    with pm.Model():
        if latent:
            pm.Normal("y", pm.gp.Latent(cov_func=kernel(columns)).prior("f", t), 0.1, observed=y)
        else:
            pm.gp.Marginal(cov_func=kernel(columns)).marginal_likelihood("y", t, y, 0.1)
        found = lgs.evidence().log_evidence
    assert found == approx(stats.multivariate_normal(cov=cov).logpdf(y), abs=1e-5)


def test_unknown_length_scale_and_prediction_on_timestamps():
    def fit(origin):
        days = np.arange(40.0)[:, None] / 2
        with pm.Model():
            gp = pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, pm.Gamma("length", 4, 2)))
            f = gp.prior("f", pm.Data("t", origin + days))
            pm.Normal("y", f, 0.1, observed=np.sin(days[:, 0]))
            gp.conditional("ahead", origin + np.array([[19.75]]))
            posterior = draws()
        return [float(posterior[name].mean()) for name in ("length", "ahead")]

    assert fit(1.7e9) == approx(fit(0.0), rel=0.02)


def counts_on(origin):
    days = np.arange(24.0)[:, None] / 2
    with pm.Model(coords={"day": range(24)}) as model:
        length = pm.Gamma("length", 4, 2, initval=1.5)
        gp = pm.gp.Latent(cov_func=pm.gp.cov.Matern32(1, length))
        f = gp.prior("f", pm.Data("t", origin + days), dims="day")
        pm.Poisson("y", pt.exp(f), observed=np.arange(24) // 4, dims="day")
    return model


def test_pymc_is_given_kernels_that_keep_their_digits():
    near, far = counts_on(0.0), counts_on(1.7e9)
    assert with_centred_kernels(near) is near
    point = {"length_log__": 0.3, "f_rotated_": np.cos(np.arange(24.0))}
    with pytensor.config.change_flags(cxx=""):
        found, expected = (
            m.compile_logp(mode=PYTHON)(point) for m in (with_centred_kernels(far), near)
        )
    assert found == approx(expected, rel=1e-6)


@pytest.mark.slow
def test_counts_on_timestamps():
    idata = lgs.sample(200, chains=1, model=counts_on(1.7e9), random_seed=1, progressbar=False)
    assert idata.posterior.attrs["route"] == "pm.sample" and "t" in idata.constant_data
    rates = np.exp(idata.posterior["f"]).mean(["chain", "draw"])
    assert float(rates.sel(day=slice(16, None)).mean()) == approx(4.5, abs=0.8)


def test_a_concentration_with_a_heavy_tail():
    counts, logs = np.random.default_rng(0).binomial(10, 0.3, 100), np.linspace(0, 22, 2201)
    with pm.Model():
        pm.Normal("y", pm.Normal("z"), observed=Y)
        k = pm.Pareto("k", 0.5, 1)
        pm.BetaBinomial("counts", n=10, alpha=0.3 * k, beta=0.7 * k, observed=counts)
        found = float(np.log(draws()["k"]).mean())
    grid = np.exp(logs)[:, None]
    density = stats.betabinom(10, 0.3 * grid, 0.7 * grid).logpmf(counts).sum(axis=1) - logs / 2
    assert found == approx(special.softmax(density) @ logs, abs=0.15)


def a_branch(z):
    x = pm.Laplace("x", 0, 1)
    pm.Normal("y", pt.switch(x > 0, pt.sqrt(x) * z, 0), observed=Y)
    return lambda x: stats.multivariate_normal(cov=np.eye(3) + max(x, 0)).logpdf(Y) - abs(x)


def a_determinant(z):
    x = pm.Laplace("x", 0, 1)
    pm.Potential("y", pm.math.logdet(1e150 * (np.eye(3) + x * x)) - z * z * x * x / 2)
    return lambda x: np.log1p(3 * x * x) - np.log1p(x * x) / 2 - abs(x)


def a_kernel(z):
    t, kernel = (
        1.7e9 + np.arange(3.0)[:, None],
        pm.gp.cov.Matern52(1, pt.exp(pm.Laplace("x", 0, 1))),
    )
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", t, Y, 1.0, jitter=0)
    gaps = abs(t - t.T)
    return lambda x: (
        stats.multivariate_normal(cov=matern(gaps / np.exp(x)) + np.eye(3)).logpdf(Y) - abs(x)
    )


@pytest.mark.parametrize("part", [a_branch, a_determinant, a_kernel])
def test_the_marginal_model_and_the_gradient_have_the_same_density(part):
    with pm.Model() as model:
        exact = part(pm.Normal("z"))
    points = np.array([-0.7, 0.4, 1.1])
    with pytensor.config.change_flags(cxx=""):
        logp = lgs.marginalize(model).compile_logp(mode=Mode("py", "fast_run"))
        compiled = [logp({"x": x}) for x in points]
    values, slopes = MarginalGradient(Marginal(split_model(model)))(points[:, None])
    for found in (compiled, values):
        assert np.diff(found) == approx(np.diff([exact(x) for x in points]), abs=1e-8)
    assert slopes[:, 0] == approx(
        [(exact(x + 1e-5) - exact(x - 1e-5)) / 2e-5 for x in points], abs=1e-6
    )
