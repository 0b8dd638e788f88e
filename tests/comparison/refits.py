"""Cross-validation by brute force, sharing no code with the library."""

import mpmath
import numpy as np
from scipy import special, stats


def folds_of(labels):
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def conditioned(y, mean, cov, fold):
    """Return the mean and covariance of a fold given the other points of a normal vector."""
    rest = np.setdiff1d(np.arange(len(y)), fold)
    gain = np.linalg.solve(cov[np.ix_(rest, rest)], cov[np.ix_(rest, fold)]).T
    centre = mean[fold] + gain @ (y - mean)[rest]
    return centre, cov[np.ix_(fold, fold)] - gain @ cov[np.ix_(rest, fold)]


def held_out(y, mean, cov, labels=None):
    """Return each fold's log density given the others."""
    mean = np.broadcast_to(mean, y.shape)
    folds = folds_of(np.arange(len(y)) if labels is None else labels)
    return np.array(
        [stats.multivariate_normal.logpdf(y[f], *conditioned(y, mean, cov, f)) for f in folds]
    )


def pits(y, mean, cov):
    parts = [conditioned(y, np.broadcast_to(mean, y.shape), cov, [k]) for k in range(len(y))]
    return np.array([stats.norm.cdf(v, m[0], c[0, 0] ** 0.5) for v, (m, c) in zip(y, parts)])


def precisely_held_out(y, design, prior_sd, noise_sd, labels):
    """Return the same for a regression with zero prior mean, in 60 digits."""

    def log_density(rows):
        scaled = mpmath.matrix(design[rows].tolist()) * mpmath.diag(list(prior_sd))
        cov = scaled * scaled.T + mpmath.mpf(noise_sd) ** 2 * mpmath.eye(len(rows))
        data = mpmath.matrix(y[rows].tolist())
        square = (data.T * mpmath.lu_solve(cov, data))[0]
        return -(square + mpmath.log(mpmath.det(2 * mpmath.pi * cov))) / 2

    with mpmath.workdps(60):
        every = np.arange(len(y))
        whole = log_density(every)
        return np.array(
            [float(whole - log_density(np.setdiff1d(every, f))) for f in folds_of(labels)]
        )


def log_evidence(y, covariances, log_weights):
    """Integrate a normal density of mean zero over a grid of covariances."""
    squares = np.linalg.solve(covariances, y) @ y
    log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
    return special.logsumexp(log_weights - (squares + log_determinants) / 2)


def held_out_by_quadrature(y, covariances, log_weights, labels):
    """Return each fold's log density as the ratio of the evidence with it and without it."""
    rests = [labels != label for label in np.unique(labels)]
    without = [log_evidence(y[r], covariances[:, r][:, :, r], log_weights) for r in rests]
    return log_evidence(y, covariances, log_weights) - np.array(without)


def half_normal_grid(scale, points=400):
    """Return midpoints, and the log of the mass around each."""
    edges = np.linspace(0, 7 * scale, points + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    return centres, stats.halfnorm.logpdf(centres, scale=scale) + np.log(edges[1])
