"""Textbook formulas, which share no code with the library."""

from typing import NamedTuple

import mpmath
import numpy as np
from scipy import stats


class Answer(NamedTuple):
    mean: np.ndarray
    cov: np.ndarray
    log_evidence: float


def condition(mean, cov, weights, offset, noise, y):
    """Condition the joint Gaussian on the elements of `y` that are not NaN."""
    seen = ~np.isnan(y)
    weights, noise = weights[seen], noise[np.ix_(seen, seen)]
    residual = (y - offset)[seen] - weights @ mean
    marginal = weights @ cov @ weights.T + noise
    gain = np.linalg.solve(marginal, weights @ cov).T
    log_evidence = stats.multivariate_normal(cov=marginal).logpdf(residual)
    return Answer(mean + gain @ residual, cov - gain @ weights @ cov, log_evidence)


def precise(array):
    return mpmath.matrix(np.asarray(array, float).tolist())


def condition_precisely(cov, weights, noise, y):
    """The same for mpmath matrices and a prior mean of zero."""
    marginal = weights * cov * weights.T + noise
    inverse = marginal**-1
    gain = cov * weights.T * inverse
    log_determinant = mpmath.log(mpmath.det(2 * mpmath.pi * marginal))
    return Answer(
        np.array((gain * y).tolist(), float).ravel(),
        np.array((cov - gain * weights * cov).tolist(), float),
        float(-((y.T * inverse * y)[0] + log_determinant) / 2),
    )


def random_cov(rng, size, rank=None):
    root = rng.normal(size=(size, rank or size + 2))
    return root @ root.T


def assert_close(actual, expected, tolerance=1e-9):
    """Compare relative to the largest element."""
    scale = np.abs(expected).max(initial=0.0) or 1.0
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_matches(gaussian, answer, tolerance=1e-9):
    assert_close(np.ravel(gaussian.mean), answer.mean, tolerance)
    assert_close(np.ravel(gaussian.sd) ** 2, np.diag(answer.cov), tolerance)
    assert_close(gaussian.cov, answer.cov, tolerance)


def assert_draws_match(gaussian, count=20_000):
    draws = gaussian.sample(count, random_seed=0).reshape(count, -1)
    sd = np.ravel(gaussian.sd) + 1e-12
    assert np.abs((draws.mean(axis=0) - np.ravel(gaussian.mean)) / sd).max() < 5 / count**0.5
    assert np.abs((np.cov(draws.T) - gaussian.cov) / np.outer(sd, sd)).max() < 7 / count**0.5
