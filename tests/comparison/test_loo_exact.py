"""Without hyperparameters, cross-validation equals refitting."""

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from scipy import linalg, stats

import pymc_lgs as lgs
from tests.comparison import refits

ROWS = 40
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS)
GROUP, STEPS, EYE = RNG.integers(7, size=ROWS), np.arange(ROWS), np.eye(ROWS)
SDS = RNG.uniform(0.3, 2, ROWS)
KERNEL = np.exp(-abs(STEPS[:, None] - STEPS) / 5)
WALK = 4 + 0.25 * np.minimum(STEPS[:, None], STEPS)
SIGNAL = 4 * X @ X.T


def assert_equal(found, expected):
    np.testing.assert_allclose(np.ravel(found), expected, rtol=1e-8, atol=1e-8)


def linear():
    return X @ pm.Normal("beta", 0, 2, shape=3)


# Each case declares a model of Y, and returns the mean and covariance that it implies.
def regression():
    pm.Normal("y", pm.Normal("a", 1, 3) + linear(), SDS, observed=Y)
    return 1, 9 + SIGNAL + np.diag(SDS**2)


def multilevel():
    effects = pm.Normal("u", pm.Normal("mu"), 0.5, shape=7)
    pm.Normal("y", effects[GROUP], 1, observed=pm.Data("data", Y))
    return 0, 1 + 0.25 * (GROUP[:, None] == GROUP) + EYE


def correlated_noise():
    pm.MvNormal("y", linear(), cov=KERNEL, observed=Y)
    return 0, SIGNAL + KERNEL


def noise_by_precision():
    pm.MvNormal("y", linear(), tau=np.linalg.inv(KERNEL), observed=Y)
    return 0, SIGNAL + KERNEL


def correlated_pairs():
    pm.MvNormal("y", linear().reshape((-1, 2)), KERNEL[:2, :2], observed=Y.reshape(-1, 2))
    return 0, SIGNAL + np.kron(np.eye(ROWS // 2), KERNEL[:2, :2])


def marginal_gp():
    gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, 3))
    gp.marginal_likelihood("y", STEPS[:, None], Y, sigma=0.5, jitter=0)
    return 0, np.exp(-((STEPS[:, None] - STEPS) ** 2) / 18) + 0.25 * EYE


def latent_gp():
    pm.Normal("y", pm.MvNormal("f", np.ones(ROWS), KERNEL), 0.5, observed=Y)
    return 1, KERNEL + 0.25 * EYE


def summed_steps():
    level = pm.Normal("steps", 0, np.where(STEPS, 0.5, 2)).cumsum()
    pm.Normal("y", level, 1, observed=Y)
    return 0, WALK + EYE


def observed_walk():
    pm.GaussianRandomWalk("y", pm.Normal("drift"), 0.5, init_dist=pm.Normal.dist(0, 2), observed=Y)
    return 0, WALK + np.outer(STEPS, STEPS)


def observed_autoregression():
    rho = np.exp(-1 / 5)
    pm.AR("y", [rho], np.sqrt(1 - rho**2), init_dist=pm.Normal.dist(), observed=Y)
    return 0, KERNEL


def two_likelihoods():
    mean = linear()
    pm.MvNormal("first", mean[:15], KERNEL[:15, :15], observed=Y[:15])
    pm.Normal("second", mean[15:], 2, observed=Y[15:])
    return 0, SIGNAL + linalg.block_diag(KERNEL[:15, :15], 4 * np.eye(25))


def observed_parent():
    first = pm.Normal("first", pm.Normal("mu"), 1, observed=Y[:20])
    pm.Normal("second", 2 * first, 1, observed=Y[20:])
    return 0, np.kron([[1, 2], [2, 4]], 1 + np.eye(20)) + np.diag(STEPS >= 20)


def custom_density():
    def logp(value, mean):
        return -((value - mean) ** 2 + np.log(2 * np.pi)) / 2

    pm.CustomDist("y", linear(), logp=logp, observed=Y)
    return 0, SIGNAL + EYE


def named_dims():
    pm.modelcontext(None).add_coord("row", STEPS)
    pmd.Normal("y", pmd.Normal("mu"), 1, observed=pmd.as_xtensor(Y, dims=("row",)), dims="row")
    return 0, 1 + EYE


CASES = [
    regression, multilevel, correlated_noise, noise_by_precision, correlated_pairs, marginal_gp,
    latent_gp, summed_steps, observed_walk, observed_autoregression, two_likelihoods,
    observed_parent, custom_density, named_dims,
]  # fmt: skip


def by_variable(model, labels):
    shapes = {rv.name: rv.type.shape for rv in model.observed_RVs}
    if len(shapes) == 1:
        return labels.reshape(-1, *shapes["y"][1:])
    return dict(zip(shapes, np.split(labels, shapes["first"])))


@pytest.mark.parametrize("case", CASES)
def test_points_and_groups_equal_refits(case):
    with pm.Model() as model:
        mean, cov = case()
        result = lgs.loo()
    assert_equal(result.elpd_i, refits.held_out(Y, mean, cov))
    assert_equal(result.pit, refits.pits(Y, mean, cov))
    for labels in (GROUP, STEPS // 20, 0 * STEPS):
        grouped = lgs.loo(model, groups=by_variable(model, labels))
        assert_equal(grouped.elpd_i, refits.held_out(Y, mean, cov, labels))


@pytest.mark.parametrize("sizes", [[300, 290, 10], [1, 2, 3] * 60 + [240]])
def test_groups_of_any_size(sizes):
    rng = np.random.default_rng(1)
    design, y = rng.normal(size=(600, 4)), rng.normal(size=600)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("beta", shape=4), 1, observed=y)
        result = lgs.loo(groups=labels)
    for found, fold in zip(result.elpd_i.values, refits.folds_of(labels)):
        others, own = np.delete(design, fold, 0), design[fold]
        cov = np.linalg.inv(others.T @ others + np.eye(4))
        predictive = own @ cov @ others.T @ np.delete(y, fold), own @ cov @ own.T + np.eye(len(own))
        assert_equal(found, stats.multivariate_normal.logpdf(y[fold], *predictive))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("kind", ["Normal", "LogNormal", "MvNormal"])
@pytest.mark.parametrize("gaps", [[], [3, 17, 18]])
def test_lognormal_and_missing_data(kind, gaps):
    data, kept = np.exp(Y) if kind == "LogNormal" else Y.copy(), np.delete(STEPS, gaps)
    data[gaps] = np.nan
    with pm.Model() as model:
        getattr(pm, kind)("y", linear(), KERNEL if kind == "MvNormal" else 1, observed=data)
    cov = (SIGNAL + (KERNEL if kind == "MvNormal" else EYE))[np.ix_(kept, kept)]
    jacobian = -Y[kept] * (kind == "LogNormal")
    result = lgs.loo(model, var_names="y")
    assert_equal(result.elpd_i, refits.held_out(Y[kept], 0, cov) + jacobian)
    assert_equal(result.pit, refits.pits(Y[kept], 0, cov))
    expected = refits.held_out(Y[kept], 0, cov, GROUP[kept]) + np.bincount(GROUP[kept], jacobian)
    for labels in (GROUP, {"y": GROUP[kept]}):
        assert_equal(lgs.loo(model, groups=labels).elpd_i, expected)


def test_other_likelihoods_stay_in_the_fit():
    with pm.Model():
        expected = refits.held_out(Y, *two_likelihoods())
        assert_equal(lgs.loo(var_names=["second"]).elpd_i, expected[15:])


def test_totals_and_labels():
    with pm.Model(coords={"row": STEPS + 100}) as model:
        pm.Normal("y", linear(), 1, observed=Y, dims="row")
    result, expected = lgs.loo(model), refits.held_out(Y, 0, SIGNAL + EYE)
    cov = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    fitted = stats.norm.logpdf(Y, X @ cov @ X.T @ Y, np.sqrt(1 + np.diag(X @ cov @ X.T)))
    totals = [expected.sum(), np.sqrt(ROWS) * expected.std(), (fitted - expected).sum()]
    assert_equal([result.elpd, result.se, result.p], totals)
    assert_equal(lgs.loo(model, groups=STEPS).p, result.p)
    assert isinstance(result, az.ELPDDataLOO) and "exactly" in repr(result)
    assert_equal(result.elpd_i.sel(row=103), expected[3])
    assert list(lgs.loo(model, groups=["b", "a"] * 20).elpd_i.group) == ["a", "b"]


@pytest.mark.parametrize("prior_sd", [1e2, 1e5, 1e8])
@pytest.mark.parametrize("labels", [STEPS[:10], STEPS[:10] // 2, STEPS[:10] // 5])
def test_leverage_near_one(prior_sd, labels):
    design = np.column_stack([np.ones(10), X[:10, 0], EYE[:10, 0], EYE[:10, 1]])
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("beta", 0, prior_sd, shape=4), 0.1, observed=Y[:10])
        result = lgs.loo(groups=None if len(set(labels)) == 10 else labels)
    expected = refits.precisely_held_out(Y[:10], design, [prior_sd] * 4, 0.1, labels)
    assert_equal(result.elpd_i, expected)


@pytest.mark.parametrize("labels", [STEPS[:10], STEPS[:10] // 2])
def test_nearly_collinear_columns(labels):
    design = np.column_stack([np.ones(10), 1e6 + X[:10, 0]])
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("beta", 0, 1e7, shape=2), 1, observed=Y[:10])
        result = lgs.loo(groups=None if len(set(labels)) == 10 else labels)
    assert_equal(result.elpd_i, refits.precisely_held_out(Y[:10], design, [1e7] * 2, 1, labels))


def test_a_fold_that_the_posterior_cannot_spare_is_named():
    group = np.array([0, 0, 1, 1, 1, 2])
    with pm.Model() as model:
        mean = pm.Flat("u", shape=3)[group] + pm.Flat("slope") * X[:6, 0]
        pm.Normal("y", mean, 0.3, observed=Y[:6])
    with pytest.raises(lgs.UnidentifiedError, match=r"Without 'y\[5\]' the posterior is improper"):
        lgs.loo(model)
    with pytest.raises(lgs.UnidentifiedError, match="groups 'a', 'd' the"):
        lgs.loo(model, groups=list("aabcbd"))


@pytest.mark.parametrize(
    ("declare", "error", "message"),
    [
        (lambda m: pm.StudentT("y", 4, mu=m, observed=Y), lgs.NotConjugateError, "StudentT"),
        (lambda m: pm.Poisson("y", m**2, observed=GROUP), lgs.NotConjugateError, "Poisson"),
        (lambda m: pm.LogNormal("y", m, observed=Y), ValueError, "support"),
        (lambda m: pm.Normal("y", m, 0, observed=Y), ValueError, "'y'"),
        (lambda m: pm.Normal("y", m, observed=Y, total_size=99), ValueError, "full data"),
        (
            lambda m: pm.Normal("w", pm.Normal("y", m, observed=Y).cumsum(), observed=SDS),
            lgs.NotConjugateError,
            "recursion",
        ),
        (lambda m: pm.Potential("y", -(m**2)), ValueError, "no observed"),
        (
            lambda m: pm.CustomDist("y", m, logp=lambda y, m: -3 * (y - m) ** 2, observed=Y),
            lgs.NotConjugateError,
            "integrate to 1",
        ),
    ],
)
def test_refused_models(declare, error, message):
    with pm.Model(), pytest.raises(error, match=message):
        declare(pm.Normal("m"))
        lgs.loo()


@pytest.mark.parametrize(
    "arguments",
    [
        {"groups": GROUP[1:]},
        {"groups": "row"},
        {"groups": np.where(STEPS, GROUP, np.nan)},
        {"groups": {"z": GROUP}},
        {"var_names": "z"},
        {"idata": GROUP},
        {"draws": 0},
    ],
)
def test_refused_arguments(arguments):
    with pm.Model(), pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        regression()
        lgs.loo(**arguments)
