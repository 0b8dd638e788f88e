"""Factor models, whose loadings can change sign."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.multimodal.case import Case, case


def _factors(seed, rows, pattern, loadings, noise, prior, flipped, shared_noise=False):
    """In `pattern`, NaN marks a free loading. `flipped` lists the factors whose sign is free."""
    rng, pattern = np.random.default_rng(seed), np.array(pattern, float)
    free, fixed, (items, count) = np.isnan(pattern), np.nan_to_num(pattern), pattern.shape
    factor, loadings = np.nonzero(free)[1], np.array(loadings)

    def matrices(values):
        stack = np.tile(fixed, (len(values), 1, 1))
        stack[:, free] = values
        return stack

    y = rng.normal(rng.normal(size=(rows, count)) @ matrices(loadings[None])[0].T, noise)
    pinned = np.array([k not in flipped for k in range(count)])

    def observe(v):
        scale = pt.ones(count)[np.flatnonzero(pinned)].set(v.sd) if pinned.any() else 1
        scores = pm.Normal("scores", shape=(rows, count)) * scale
        pm.Normal(
            "y", scores @ pt.as_tensor(fixed)[np.nonzero(free)].set(v.load).T, v.s, observed=y
        )

    def log_likelihood(v):
        stack = matrices(v.load)
        if pinned.any():
            stack[:, :, pinned] *= v.sd[:, None]
        cov = stack @ stack.mT + v.s.reshape(len(stack), -1, 1) ** 2 * np.eye(items)
        squares = np.einsum("bii->b", np.linalg.solve(cov, y.T @ y))
        return -(squares + rows * np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    priors = {"load": prior, "s": ("Gamma", 4, 6)}
    truth = {"load": loadings, "s": noise if shared_noise else np.full(items, noise)}
    if pinned.any():
        priors["sd"], truth["sd"] = ("Exponential", 1), np.ones(pinned.sum())
    firsts = [np.flatnonzero(factor == k)[0] for k in range(count)]
    signs = product(*([1] if fast else [1, -1] for fast in pinned))
    return Case(
        priors,
        truth,
        observe,
        log_likelihood,
        lambda v: [v.load[:, k] > 0 for k in firsts],
        tuple({"load": loadings * np.array(sign)[factor]} for sign in signs),
    )


def _blocks(count, items, pinned=()):
    pattern = np.kron(np.eye(count), np.ones((items, 1)))
    pattern[pattern == 1] = np.nan
    for k in pinned:
        pattern[k * items, k] = 1
    return pattern


@case
def one_factor_of_five_items():
    loadings = [0.9, -0.7, 0.8, 0.5, 1.1]
    return _factors(40, 80, _blocks(1, 5), loadings, 0.5, ("Normal", 0, 1), [0])


@case
def one_factor_of_ten_items():
    loadings = np.cos(np.arange(10) / 2) + 0.2
    return _factors(41, 60, _blocks(1, 10), loadings, 0.6, ("Normal", 0, 2), [0])


@case
def a_prior_that_favours_one_sign():
    loadings = [0.9, 0.7, 0.8, 0.6]
    return _factors(42, 90, _blocks(1, 4), loadings, 0.5, ("Normal", 0.3, 1), [0])


@case
def two_factors_with_free_signs():
    loadings = [1.0, 0.8, -0.7, 0.9, 0.6, 0.8]
    return _factors(43, 100, _blocks(2, 3), loadings, 0.5, ("Normal", 0, 1), [0, 1])


@case
def three_factors_with_free_signs():
    loadings = [1.0, 0.8, -0.7, 0.9, 0.6, 0.8, 1.2, -0.5, 0.7]
    return _factors(44, 70, _blocks(3, 3), loadings, 0.5, ("Normal", 0, 1), [0, 1, 2], True)


@case
def triangular_loadings():
    pattern = np.where(np.tri(5, 2), np.nan, 0)
    loadings = [1.0, 0.5, 0.9, 0.8, -0.6, -0.4, 0.8, 0.7, 0.3]
    return _factors(45, 120, pattern, loadings, 0.4, ("Normal", 0, 1), [0, 1], True)


@case
def pinned_loadings_under_a_wide_prior():
    loadings = [0.9, 1.1, 0.8, 0.7, 1.2, 0.9]
    return _factors(46, 150, _blocks(2, 4, [0, 1]), loadings, 0.6, ("Normal", 0, 10), [])


@case
def one_pinned_factor_and_one_free():
    loadings = [-0.9, -1.1, -0.8, 1.0, 0.7, -0.8, 0.9]
    return _factors(47, 120, _blocks(2, 4, [0]), loadings, 0.5, ("Normal", 1, 5), [1])
