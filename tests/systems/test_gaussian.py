import mpmath
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from tests.systems.oracles import assert_close, precise, random_cov


def test_logpdf_takes_many_points_and_matches_labels():
    rng = np.random.default_rng(0)
    mean, cov, points = pd.Series([1, 2, 3], list("abc")), random_cov(rng, 3), rng.random((4, 3))
    prior = lgs.LinearGaussianSystem(prior_mean=mean, prior_cov=cov, noise_cov=1).prior
    expected = stats.multivariate_normal(mean, cov).logpdf(points)
    frame = pd.DataFrame(points, columns=pd.Index(list("abc"), name="latent"))[list("cab")]
    for x in points, frame, xr.DataArray(frame).T:
        assert_close(prior.logpdf(x), expected)
    assert_close(prior.logpdf(frame.iloc[0]), expected[0])
    with pytest.raises(ValueError, match="labels of `x`"):
        prior.logpdf(pd.Series(points[0]))
    with pytest.raises(ValueError, match="`x` has shape"):
        prior.logpdf(points.T)


def test_nearly_collinear_elements_keep_their_density():
    X = np.column_stack([np.ones(10), 1e6 + np.arange(10)])
    posterior = lgs.LinearRegression(X, noise_sd=1).posterior(np.zeros(10))
    with mpmath.workdps(50):
        peak = mpmath.log(mpmath.det(precise(X).T * precise(X) / (2 * mpmath.pi))) / 2
    np.testing.assert_allclose(posterior.precision, X.T @ X, rtol=1e-9)
    assert_close(posterior.logpdf([0, 0]), float(peak))


@pytest.mark.parametrize("cov", [np.ones((2, 2)), [1, 0]])
def test_a_singular_gaussian_has_no_density(cov):
    prior = lgs.LinearGaussianSystem(prior_cov=cov, noise_cov=1).prior
    with pytest.raises(ValueError, match="singular"):
        prior.logpdf([0, 0])


def test_draws_that_are_made_in_chunks_are_independent():
    system = lgs.LinearGaussianSystem(prior_mean=np.ones(300), prior_cov=4, noise_cov=4)
    draws = system.posterior(np.full(300, 3.0)).sample(2000, random_seed=1)
    assert len(np.unique(draws[:, 0])) == 2000
    assert (draws.mean(), draws.var()) == pytest.approx((2, 2), abs=0.02)
