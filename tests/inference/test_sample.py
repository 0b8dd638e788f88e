"""Sampling with unknown scales, against quadrature and by simulation-based calibration."""

from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_lgs as lgs
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.inference import draws as draws_module
from pymc_lgs.runtime import chunks
from pymc_lgs.samplers.independence import sampler as independence

EFFECT = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERROR = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
QUIET = {"progressbar": False, "random_seed": 1}


def schools(unit=1.0):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5 * unit), pm.HalfCauchy("tau", 5 * unit)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Normal("y", theta, ERROR * unit, observed=EFFECT * unit, dims="school")
    return model


def quadrature(grid, log_prior, cov, y, gain):
    """Return the evidence and the posterior means of the hyperparameter and of one latent."""
    logs = log_prior + [stats.multivariate_normal(cov=cov(value)).logpdf(y) for value in grid]
    means = [gain(value) @ np.linalg.solve(cov(value), y) for value in grid]
    weights = special.softmax(logs)
    return special.logsumexp(logs), weights @ grid, weights @ means


@pytest.fixture(scope="module")
def schools_answer():
    tau = np.exp(np.arange(-14, 8, 0.05))
    prior = stats.halfcauchy(scale=5).logpdf(tau) + np.log(0.05 * tau)
    return quadrature(
        tau,
        prior,
        lambda t: 25 + np.diag(ERROR**2 + t**2),
        EFFECT,
        lambda t: 25 + t**2 * np.eye(8)[0],
    )


def assert_mean(draws, expected):
    assert abs(draws.mean() - expected) < 4 * az.mcse(draws.values)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 2e4])
def test_schools_at_any_scale(unit, schools_answer):
    evidence, tau, theta = schools_answer
    idata = lgs.sample(model=schools(unit), **QUIET)
    assert idata.posterior.attrs["route"] == "independence"
    assert_mean(idata.posterior.tau / unit, tau)
    assert_mean(idata.posterior.theta.sel(school="A") / unit, theta)
    assert az.ess(idata).to_dataset().min().to_dataarray().min() > 1000
    found = lgs.evidence(schools(unit))
    assert abs(found.log_evidence + 8 * np.log(unit) - evidence) < min(0.05, 4 * found.error)


def test_both_modes_of_a_product():
    y = np.array([4.1, -3.2, 5.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0.3) * pm.Normal("z", shape=3), 0.1, observed=y)
    a = np.arange(-8, 8, 0.01)
    prior = stats.norm(0.3).logpdf(a) + np.log(0.01)
    evidence, *means = quadrature(
        a, prior, lambda a: (a**2 + 0.01) * np.eye(3), y, lambda a: a * np.eye(3)[0]
    )
    draws = lgs.sample(model=model, **QUIET).posterior
    assert_mean(draws.a, means[0])
    assert_mean(draws.z[..., 0], means[1])
    assert lgs.evidence(model).log_evidence == pytest.approx(evidence, abs=0.05)


def test_discrete_changepoint():
    time = np.arange(60)
    y = np.random.default_rng(0).normal(1.0 * (time >= 25))
    with pm.Model() as model:
        when, levels = pm.DiscreteUniform("when", 1, 59), pm.Normal("levels", shape=2)
        pm.Normal("y", pm.math.switch(time < when, levels[0], levels[1]), observed=y)
    evidence, *means = quadrature(
        time[1:],
        np.full(59, -np.log(59)),
        lambda k: np.equal.outer(time < k, time < k) + np.eye(60),
        y,
        lambda k: 1.0 * (time < k),
    )
    draws = lgs.sample(model=model, **QUIET).posterior
    assert draws.when.dtype.kind == "i"
    assert_mean(draws.when, means[0])
    assert_mean(draws.levels[..., 0], means[1])
    assert lgs.evidence(model).log_evidence == pytest.approx(evidence, abs=0.05)


def test_a_discrete_choice_of_scale():
    y, scales = EFFECT / 10, np.array([1.0, 1.6])
    with pm.Model() as model:
        noise = pm.Data("scales", scales)[pm.Categorical("k", [0.5, 0.5])]
        pm.Normal("y", pm.Normal("z"), noise, observed=y)
    _, k, _ = quadrature(
        np.arange(2), np.zeros(2), lambda k: 1 + scales[k] ** 2 * np.eye(8), y, lambda k: y
    )
    assert_mean(lgs.sample(model=model, **QUIET).posterior.k, k)


def test_a_gp_that_was_integrated_by_hand():
    x, y = np.arange(8.0)[:, None], EFFECT / 10
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 2))
        gp.marginal_likelihood("y", x, y, pm.HalfNormal("s"), jitter=0)
    s, kernel = np.arange(0.01, 6, 0.01), np.exp(-((x - x.T) ** 2) / 8)
    _, mean, _ = quadrature(s, -(s**2) / 2, lambda s: kernel + s**2 * np.eye(8), y, lambda s: y)
    draws = lgs.sample(model=model, **QUIET).posterior
    assert draws.attrs["route"] == "independence"
    assert_mean(draws.s, mean)


def test_evidence_with_nothing_to_integrate():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=3)
    assert lgs.evidence(model).log_evidence == pytest.approx(
        stats.nbinom(2, 0.5).logpmf(3), abs=0.05
    )


def test_icar_with_a_random_scale_has_no_evidence():
    with pm.Model() as model:
        field = pm.ICAR("u", 1 - np.eye(3, dtype=int), sigma=pm.HalfNormal("s"))
        pm.Normal("y", field, observed=np.zeros(3))
    with pytest.raises(ValueError, match="'u'"):
        lgs.evidence(model)


def test_arguments():
    model = schools()
    first, second = (
        lgs.sample(50, chains=2, tune=9, target_accept=0.9, model=model, **QUIET) for _ in "12"
    )
    xr.testing.assert_equal(first, second)
    assert first.posterior.theta.shape == (2, 50, 8)
    assert list(lgs.sample(5, model=model, var_names=["theta"]).posterior) == ["theta"]
    with pytest.raises(TypeError, match="sede"):
        lgs.sample(model=model, sede=1)
    with pytest.raises(ValueError, match="draws"):
        lgs.sample(0, model=model)
    with pytest.raises(ValueError, match="gamma"):
        lgs.sample(model=model, var_names=["gamma"])


def test_interrupt_returns_the_finished_chains(monkeypatch):
    record = draws_module.Recorder.record

    def interrupted(self, *arguments):
        if self.filled > 2500:
            raise KeyboardInterrupt
        record(self, *arguments)

    monkeypatch.setattr(chunks, "BATCH_FLOATS", 4000)
    whole = lgs.sample(model=schools(), **QUIET)
    monkeypatch.setattr(draws_module.Recorder, "record", interrupted)
    with pytest.warns(UserWarning, match="Interrupted"):
        part = lgs.sample(model=schools(), **QUIET)
    xr.testing.assert_equal(part.posterior.theta, whole.posterior.theta[:2])


def test_recover_draws_the_latents_given_a_trace(schools_answer):
    model = schools()
    trace = lgs.sample(model=model, var_names=["tau"], **QUIET)
    idata = lgs.recover(trace, model, random_seed=1)
    assert list(trace.posterior) == ["tau"]
    xr.testing.assert_equal(idata.posterior.tau, trace.posterior.tau)
    assert_mean(idata.posterior.theta.sel(school="A"), schools_answer[2])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_the_marginal_model_samples(sampler, schools_answer):
    model = schools()
    trace = pm.sample(model=lgs.marginalize(model), nuts_sampler=sampler, chains=2, **QUIET)
    draws = lgs.recover(trace, model, random_seed=1).posterior
    assert_mean(draws.tau, schools_answer[1])
    assert_mean(draws.theta.sel(school="A"), schools_answer[2])


@pytest.mark.slow
def test_the_compiled_marginal_density_keeps_its_digits_and_its_data():
    def marginal(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("z", shape=8), pm.HalfFlat("s"), observed=y)
        return lgs.marginalize(model)

    models = [marginal(y) for y in (EFFECT, ERROR)]
    for model, y in zip(models, (EFFECT, ERROR)):
        density = model.compile_logp(jacobian=False, mode="NUMBA")
        # The second scale is too small for the scalar program, which hands it back.
        for s in (2.0, 1e-9):
            expected = stats.norm(0, np.hypot(1, s)).logpdf(y).sum()
            assert density({"s_log__": np.log(s)}) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_find_map_on_the_marginal_model_is_reml():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("m"), pm.HalfFlat("s"), observed=EFFECT)
    found = pm.find_MAP(model=lgs.marginalize(model), progressbar=False)
    assert found["s"] == pytest.approx(EFFECT.std(ddof=1), rel=1e-4)


def test_a_failed_check_changes_the_route(monkeypatch, schools_answer):
    def fail(*arguments):
        raise SamplerFailed("for the test")

    monkeypatch.setattr(independence, "sample", fail)
    draws = lgs.sample(model=schools(), **QUIET).posterior
    assert draws.attrs["route"] == "marginal HMC"
    assert_mean(draws.theta.sel(school="A"), schools_answer[2])


@pytest.mark.slow
def test_nothing_to_integrate_goes_to_pymc():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=3)
    draws = lgs.sample(model=model, **QUIET).posterior
    assert draws.attrs["route"] == "pm.sample"
    assert_mean(draws.rate, 2.5)


GROUP, SLOPE = np.arange(24) % 6, np.cos(np.arange(24.0))
FAMILIES = {
    "regression": (np.column_stack([np.ones(24), SLOPE]), lambda s: pm.Normal("z", 0, s, shape=2)),
    "multilevel": (np.eye(6)[GROUP], lambda s: s * pm.Normal("z", shape=6)),
    "walk": (
        np.eye(24),
        lambda s: pm.GaussianRandomWalk("z", 0, s, init_dist=pm.Normal.dist(0, s), shape=24),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_simulation_based_calibration(family):
    design, prior = FAMILIES[family]
    with pm.Model() as model:
        effects = pm.Deterministic("effects", prior(pm.HalfNormal("s")))
        pm.Normal("y", design @ effects, pm.HalfNormal("sigma"), observed=pm.Data("data", SLOPE))
    rng, ranks = np.random.default_rng(0), []
    for _ in range(300):
        s, sigma = abs(rng.normal(size=2))
        effects = rng.normal(0, s, design.shape[1])
        effects = effects.cumsum() if family == "walk" else effects
        pm.set_data({"data": rng.normal(design @ effects, sigma)}, model=model)
        draws = lgs.sample(396, chains=1, model=model, random_seed=rng).posterior.isel(
            draw=slice(0, None, 4)
        )
        truths = [(draws.s, s), (draws.sigma, sigma), (draws.effects[..., -1], effects[-1])]
        ranks.append([int((found < truth).sum()) for found, truth in truths])
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 10, minlength=10)).pvalue > 0.001


def test_a_scaled_field_is_drawn_exactly_given_its_scales():
    line = np.eye(26, k=1) + np.eye(26, k=-1)
    neighbours = (np.kron(line, np.eye(26)) + np.kron(np.eye(26), line)).astype(int)
    y = np.random.default_rng(0).normal(np.sin(np.arange(676) // 26 / 3), 0.3)
    with pm.Model() as model:
        field = pm.HalfNormal("t") * pm.ICAR("u", neighbours)
        pm.Normal("y", pm.Normal("a") + field, pm.HalfNormal("s"), observed=y)
    draws = lgs.sample(model=model, **QUIET).posterior
    prior = np.diag(neighbours.sum(0)) - neighbours + 1 / 0.676**2
    t, s, a = (draws[name].values.reshape(-1, 1) for name in "tsa")
    # Given the rest, these are independent standard normals.
    stiffness, axes = np.linalg.eigh(prior)
    precision = stiffness + (t / s) ** 2
    mean = (y - a) @ axes * t / s**2 / precision
    white = (draws.u.values.reshape(-1, 676) @ axes - mean) * np.sqrt(precision)
    assert abs(white.mean(axis=0)).max() < 5 / np.sqrt(4000)
    assert abs(white.var() - 1) < 4 * np.sqrt(2 / white.size)


def beside_a_block():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z"), pm.HalfNormal("s"), observed=EFFECT / 10)
    return model


@pytest.mark.parametrize("likelihood", [pm.Bernoulli, partial(pm.Binomial, n=1)])
def test_a_logit_beyond_rounding(likelihood):
    with beside_a_block():
        likelihood("outlier", logit_p=pm.Normal("x", 45, 1), observed=[0])
        draws = lgs.sample(**QUIET).posterior
    assert_mean(draws.x, 44.0)


def test_a_prior_whose_mass_rounds_to_its_bounds():
    with beside_a_block():
        pm.Beta("x", 0.05, 0.05)
        draws = lgs.sample(**QUIET).posterior
    assert_mean(1.0 * (draws.x > 0.5), 0.5)


def test_initvals_lead_to_a_mode_that_no_scan_would_find():
    with beside_a_block():
        pm.HalfNormal("others", shape=4)
        pm.NormalMixture("x", [0.9, 0.1], [200, 0], [0.01, 1], initval=0.0)
        draws = lgs.sample(initvals={"x": 200.0}, **QUIET).posterior
        with pytest.raises(ValueError, match="'s' outside"):
            lgs.sample(initvals={"s": -1.0})
    assert_mean(1.0 * (draws.x > 10), 0.9)


def test_an_operation_that_raises_at_absurd_values():
    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def bounded(x):
        if abs(x) > 50:
            raise ValueError("out of range")
        return np.array(x)

    with beside_a_block():
        pm.Normal("w", bounded(pm.Normal("x")), observed=2.0)
        assert_mean(lgs.sample(200, **QUIET).posterior.x, 1.0)


@pytest.mark.parametrize("prior", [pm.Normal, partial(pm.Laplace, mu=0, b=1)])
def test_a_design_without_columns(prior):
    with pm.Model():
        mean = pm.Flat("z") + np.zeros((8, 0)) @ prior("b", shape=0)
        pm.Normal("y", mean, pm.HalfNormal("s", 20), observed=EFFECT)
        assert_mean(lgs.sample(**QUIET).posterior.z, EFFECT.mean())


def test_correlated_effects_that_the_data_do_not_need():
    """Their sds may be zero, where PyMC's coordinates for the factor have a funnel."""
    y = np.random.default_rng(0).normal(size=(30, 2)) * 0.8
    with pm.Model():
        root = pm.LKJCholeskyCov("c", n=2, eta=1, sd_dist=pm.HalfNormal.dist(shape=2))[0]
        pm.Normal("y", pm.Normal("z", shape=(30, 2)) @ root.T, observed=y)
        draws = lgs.sample(**QUIET).posterior
    assert draws.attrs["route"] == "independence"
    sds = np.arange(0.005, 2, 0.01)
    a, b, rho = np.meshgrid(sds, sds, np.arange(-0.975, 1, 0.05))
    first, second, cross, gram = 1 + a**2, 1 + b**2, rho * a * b, y.T @ y
    volume = first * second - cross**2
    squares = (second * gram[0, 0] + first * gram[1, 1] - 2 * cross * gram[0, 1]) / volume
    weights = special.softmax(-15 * np.log(volume) - (squares + a**2 + b**2) / 2)
    assert_mean(draws.c_stds[..., 1], (weights * b).sum())
    assert_mean(draws.c_corr[..., 0, 1], (weights * rho).sum())


def test_a_kronecker_covariance_whose_eigenvalues_fail_at_absurd_scales():
    y = (EFFECT / 10).reshape(2, 4)
    with pm.Model():
        first, mean = pt.diag(pm.HalfNormal("k") * np.array([1, 2])) + 0.2, pm.Normal("c")
        pm.KroneckerNormal("y", mean * np.ones(4), covs=[first, np.eye(2)], sigma=0.7, observed=y)
        draws = lgs.sample(200, **QUIET).posterior

    def cov(k):
        row = np.kron(np.diag([k, 2 * k]) + 0.2, np.eye(2)) + 0.49 * np.eye(4)
        return 1 + np.kron(np.eye(2), row)

    k = np.arange(0.01, 6, 0.02)
    assert_mean(draws.k, quadrature(k, -(k**2) / 2, cov, y.ravel(), lambda k: y.ravel())[1])
