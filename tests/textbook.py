"""Dense formulas for Gaussian models, which share no code with the library."""

import numpy as np
from scipy import stats


def conditional(cov, y, mean=None):
    """Return the mean and covariance of the last elements of a Gaussian, given the first."""
    n = len(y)
    mean = np.zeros(len(cov)) if mean is None else mean
    gain = np.linalg.solve(cov[:n, :n], cov[:n, n:]).T
    return mean[n:] + gain @ (y - mean[:n]), cov[n:, n:] - gain @ cov[:n, n:]


def regression(design, y, prior_cov, sd):
    """Return the posterior mean and covariance of the coefficients, and the log evidence."""
    marginal = design @ prior_cov @ design.T + sd**2 * np.eye(len(y))
    cov = np.linalg.inv(np.linalg.inv(prior_cov) + design.T @ design / sd**2)
    return cov @ design.T @ y / sd**2, cov, stats.multivariate_normal(cov=marginal).logpdf(y)


def same_label(labels):
    return np.equal.outer(labels, labels).astype(float)


def squared_exponential(x, scale=1.0):
    return np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / scale**2)


def assert_moments(gaussian, mean, cov):
    np.testing.assert_allclose(np.ravel(gaussian.mean), mean, rtol=0, atol=1e-8)
    np.testing.assert_allclose(gaussian.cov, cov, rtol=0, atol=1e-8)


def assert_draws(draws, mean, cov):
    """Check independent draws to five standard errors."""
    flat = np.asarray(draws).reshape(-1, len(mean))
    variances = np.diag(cov)
    assert (abs(flat.mean(axis=0) - mean) <= 5 * np.sqrt(variances / len(flat))).all()
    error = np.sqrt((np.outer(variances, variances) + cov**2) / len(flat))
    assert (abs(np.atleast_2d(np.cov(flat.T)) - cov) <= 5 * error).all()


def assert_standard(residuals):
    """Check that each draw's last axis holds independent standard normals."""
    size = np.shape(residuals)[-1]
    assert_draws(residuals, np.zeros(size), np.eye(size))
