import mpmath
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pymc_lgs as lgs
from tests.systems.oracles import (
    Answer,
    assert_close,
    assert_draws_match,
    assert_matches,
    condition_precisely,
    precise,
)

cov = pm.gp.cov
KERNELS = {
    "squared exponential": (2, 4 * cov.ExpQuad(2, [0.7, 2]), 4 * kernels.RBF([0.7, 2])),
    "Matérn": (1, cov.Matern52(1, 3), kernels.Matern(3, nu=2.5)),
    "many inputs": (10, cov.Matern32(10, 5), kernels.Matern(5, nu=1.5)),
    "sum and product": (
        1,
        cov.Periodic(1, 2, 0.5) * cov.RatQuad(1, 2, 3) + cov.Linear(1, 0) + cov.WhiteNoise(0.5),
        kernels.ExpSineSquared(1, 2) * kernels.RationalQuadratic(3, 2)
        + kernels.DotProduct(0)
        + kernels.WhiteKernel(0.25),
    ),
}


@pytest.mark.filterwarnings("ignore:divide by zero encountered in log")
@pytest.mark.parametrize("name", KERNELS)
def test_matches_scikit_learn(name):
    width, ours, theirs = KERNELS[name]
    rng = np.random.default_rng(0)
    X, new = rng.uniform(0, 5, (90, width)), rng.uniform(-1, 6, (7, width))
    y, sd = np.sin(X.sum(axis=1)), rng.uniform(0.2, 1.5, 90)
    y[::9] = np.nan
    seen = ~np.isnan(y)
    peer = GaussianProcessRegressor(theirs, alpha=sd[seen] ** 2, optimizer=None)
    peer.fit(X[seen], y[seen] - 2)
    gp = lgs.GaussianProcessRegression(X, ours, noise_sd=sd, mean_func=pm.gp.mean.Constant(2))
    mean, spread = peer.predict(new, return_cov=True)
    assert_matches(gp.predict(y, new), Answer(mean + 2, spread, 0))
    assert_matches(gp.predict(y, new, noise_sd=3), Answer(mean + 2, spread + 9 * np.eye(7), 0))
    assert_close(gp.log_evidence(y), peer.log_marginal_likelihood_value_)
    assert_draws_match(gp.predict(y, new))
    # scikit-learn leaves white noise out at the observed inputs, and PyMC counts it as part of f.
    full = theirs(X)
    gain = np.linalg.solve(full[seen][:, seen] + np.diag(sd[seen] ** 2), full[seen]).T
    assert_matches(gp.posterior(y), Answer(2 + gain @ (y[seen] - 2), full - gain @ full[seen], 0))


def test_timestamps_lose_no_digits():
    x, y = np.arange(30.0), np.sin(np.arange(30.0))
    kernel = cov.ExpQuad(1, 3) + 2 * cov.Matern32(1, 7)
    near, far = (
        lgs.GaussianProcessRegression(x + shift, kernel, noise_sd=0.1).posterior(y)
        for shift in (0, 1.7e9)
    )
    assert_matches(far, Answer(near.mean, near.cov, 0))
    assert "square_dist" not in vars(kernel._factor_list[0])


@pytest.mark.parametrize(("length", "sd"), [(1, 1e-8), (4, 1e-2), (4, 1e7)])
def test_extreme_noise_keeps_every_sd(length, sd):
    x = np.arange(15.0)
    y = np.sin(x / 3) * max(sd, 1) ** 2
    with mpmath.workdps(60):
        kernel = (precise(np.subtract.outer(x, x) ** 2) / (-2 * length**2)).apply(mpmath.exp)
        answer = condition_precisely(kernel, mpmath.eye(15), mpmath.eye(15) * sd**2, precise(y))
    gp = lgs.GaussianProcessRegression(x, cov.ExpQuad(1, length), noise_sd=sd)
    assert_matches(gp.posterior(y), answer)
    assert_close(gp.log_evidence(y), answer.log_evidence)


def test_what_float64_cannot_resolve_is_refused():
    x = np.linspace(0, 1, 50)
    with pytest.raises(lgs.UnidentifiedError, match="`noise_sd` is too small"):
        lgs.GaussianProcessRegression(x, cov.ExpQuad(1, 1), noise_sd=1e-7).posterior(x)


def test_without_data_the_posterior_is_the_prior():
    gp = lgs.GaussianProcessRegression([0, 1], 4 * cov.ExpQuad(1, 1), noise_sd=1, mean_func=3)
    empty = lgs.GaussianProcessRegression([], 4 * cov.ExpQuad(1, 1), noise_sd=1, mean_func=3)
    prior = Answer(np.full(2, 3.0), 4 * np.exp(-0.5 * (1 - np.eye(2))), 0)
    assert_matches(gp.posterior([np.nan] * 2), prior)
    assert_matches(empty.predict([], [0, 1]), prior)
    assert gp.log_evidence([np.nan] * 2) == 0


@pytest.mark.parametrize("wrap", [np.asarray, pt.as_tensor])
def test_a_stored_kernel_matrix_is_not_overwritten(wrap):
    stored = wrap(np.eye(3) + 1)

    class Stored(cov.Covariance):
        def full(self, X, Xs=None):
            return stored

    gp = lgs.GaussianProcessRegression(np.arange(3), Stored(1), noise_sd=1)
    assert_close(gp.posterior(np.ones(3)).cov, np.eye(3) - np.linalg.inv(2 * np.eye(3) + 1))
    assert_close(np.asarray(stored.data), np.eye(3) + 1)


def test_bad_arguments_are_named():
    x, kernel = np.arange(3.0), cov.ExpQuad(1, 1)
    with pytest.raises(ValueError, match="`X` has 2 columns"):
        lgs.GaussianProcessRegression(np.ones((3, 2)), kernel, noise_sd=1)
    with pytest.raises(ValueError, match="`noise_sd` must be positive"):
        lgs.GaussianProcessRegression(x, kernel, noise_sd=0)
    with pytest.raises(ValueError, match="`cov_func` must be"):
        lgs.GaussianProcessRegression(x, np.eye(3), noise_sd=1)
    with pytest.raises(ValueError, match="`noise_sd` for the new rows"):
        lgs.GaussianProcessRegression(x, kernel, noise_sd=x + 1).predict(x, x, noise=True)
    with pm.Model(), pytest.raises(ValueError, match="`cov_func` depends on a PyMC variable"):
        unknown = cov.ExpQuad(1, pm.HalfNormal("length"))
        lgs.GaussianProcessRegression(x, unknown, noise_sd=1).posterior(x)
