"""Gaussian processes that have several explanations of their data."""

import numpy as np
import pymc as pm

from tests.multimodal.case import Case, case, gaussian

cov = pm.gp.cov
AMPLITUDE, NOISE = ("HalfNormal", 2), ("HalfNormal", 1)


def _process(x, y, priors, truth, in_pymc, in_numpy, **rest):
    """`in_numpy` takes each hyperparameter with two more axes, and the inputs' differences."""
    X = x.reshape(len(x), -1)
    gaps = np.abs(X.T[:, :, None] - X.T[:, None])

    def observe(v):
        pm.gp.Marginal(cov_func=in_pymc(v)).marginal_likelihood("y", X, y, v.s)

    def log_likelihood(v):
        v = type(v)(**{name: value[..., None, None] for name, value in vars(v).items()})
        return gaussian(y, in_numpy(v, gaps) + (v.s**2 + 1e-6) * np.eye(len(y)))

    return Case(priors | {"s": NOISE}, truth, observe, log_likelihood, **rest)


def _bell(gap, length):
    return np.exp(-((gap / length) ** 2) / 2)


def _matern(gap, length):
    r = 5**0.5 * gap / length
    return (1 + r + r * r / 3) * np.exp(-r)


def _cycle(gap, period, length):
    return _bell(np.sin(np.pi * gap / period), length)


def _waves(seed, count, ripple, speed, noise):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 10, count))
    return x, 2 * np.sin(x / 2) + ripple * np.sin(speed * x) + rng.normal(0, noise, count)


def _one_length(x, y, kernel, shape, prior):
    return _process(
        x,
        y,
        {"eta": AMPLITUDE, "ls": prior},
        {"eta": 1.0, "ls": 0.45, "s": 0.1},
        lambda v: v.eta**2 * kernel(1, v.ls),
        lambda v, gaps: v.eta**2 * shape(gaps[0], v.ls),
        regions=lambda v: [v.ls > 1.3],
        images=({"eta": 2.0, "ls": 3.0, "s": 0.3},),
    )


@case
def ripple_or_noise():
    return _one_length(*_waves(3, 50, 0.4, 6, 0.12), cov.ExpQuad, _bell, ("Gamma", 2, 1))


@case
def ripple_under_a_long_prior():
    return _one_length(*_waves(4, 60, 0.5, 7, 0.07), cov.ExpQuad, _bell, ("LogNormal", 1, 0.8))


@case
def matern_ripple():
    return _one_length(*_waves(5, 50, 0.35, 7, 0.08), cov.Matern52, _matern, ("Gamma", 2, 0.5))


def _two_lengths(x, y, priors, regions):
    return _process(
        x,
        y,
        {"eta1": AMPLITUDE, "ls1": priors[0], "eta2": AMPLITUDE, "ls2": priors[1]},
        {"eta1": 2.0, "ls1": 3.0, "eta2": 0.6, "ls2": 0.45, "s": 0.1},
        lambda v: v.eta1**2 * cov.ExpQuad(1, v.ls1) + v.eta2**2 * cov.ExpQuad(1, v.ls2),
        lambda v, gaps: v.eta1**2 * _bell(gaps[0], v.ls1) + v.eta2**2 * _bell(gaps[0], v.ls2),
        regions=regions,
        images=({"eta2": 2.0, "ls2": 3.0, "eta1": 0.6, "ls1": 0.45},),
    )


@case
def two_kernels_that_swap():
    priors = [("Gamma", 2, 1)] * 2
    return _two_lengths(*_waves(6, 45, 0.6, 5, 0.1), priors, lambda v: [v.ls1 > v.ls2])


@case
def two_kernels_with_unequal_priors():
    priors = [("LogNormal", 0.5, 1), ("LogNormal", -0.3, 1)]
    return _two_lengths(*_waves(7, 45, 0.6, 5, 0.1), priors, lambda v: [v.ls1 > v.ls2])


def _relevance(seed, count, inputs):
    """The first two inputs nearly repeat each other, so either can be the relevant one."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, inputs))
    y = np.sin(2.5 * X[:, 0]) + rng.normal(0, 0.15, count)
    X[:, :2] = X[:, :1] + rng.normal(0, 0.02, (count, 2))
    lengths = np.append(0.8, np.full(inputs - 1, 12.0))
    return _process(
        X,
        y,
        {"eta": AMPLITUDE, "ls": ("LogNormal", 1.5, 1.5)},
        {"eta": 1.0, "ls": lengths, "s": 0.15},
        lambda v: v.eta**2 * cov.ExpQuad(inputs, v.ls),
        lambda v, gaps: v.eta**2 * np.exp(-((gaps / v.ls) ** 2).sum(axis=1) / 2),
        regions=lambda v: [v.ls[:, 0] > v.ls[:, 1]],
        images=({"ls": np.roll(lengths, 1)},),
    )


@case
def relevance_of_three_inputs():
    return _relevance(8, 35, 3)


@case
def relevance_of_six_inputs():
    return _relevance(9, 35, 6)


@case
def latent_ripple_on_a_line():
    x, y = _waves(10, 40, 0.5, 5, 0.1)
    y = y + 0.5 * x

    def observe(v):
        f = pm.gp.Latent(cov_func=v.eta**2 * cov.ExpQuad(1, v.ls)).prior("f", x[:, None])
        pm.Normal("y", pm.Normal("slope") * x + f, v.s, observed=y)

    def log_likelihood(v):
        eta, ls, s = (value[:, None, None] for value in (v.eta, v.ls, v.s))
        kernel = eta**2 * _bell(x[:, None] - x, ls) + np.outer(x, x)
        return gaussian(y, kernel + (s**2 + 1e-6) * np.eye(len(x)))

    return Case(
        {"eta": AMPLITUDE, "ls": ("Gamma", 2, 1), "s": NOISE},
        {"eta": 1.0, "ls": 0.5, "s": 0.1},
        observe,
        log_likelihood,
        lambda v: [v.ls > 1.3],
        ({"eta": 2.0, "ls": 3.0, "s": 0.35},),
    )


def _periodic(seed, count, span, period, prior, noise):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, span, count))
    angle = 2 * np.pi * x / period
    y = np.sin(angle) + 0.6 * np.cos(2 * angle + 1) + rng.normal(0, noise, count)
    return _process(
        x,
        y,
        {"eta": AMPLITUDE, "p": prior, "ls": ("Gamma", 4, 4)},
        {"eta": 1.0, "p": period, "ls": 0.6, "s": noise},
        lambda v: v.eta**2 * cov.Periodic(1, period=v.p, ls=v.ls),
        lambda v, gaps: v.eta**2 * _cycle(gaps[0], v.p, v.ls),
        regions=lambda v: [v.p > 1.5 * period],
        images=({"p": 2 * period, "ls": 0.3}, {"p": 3 * period, "ls": 0.2}),
    )


@case
def period_in_the_priors_tail():
    return _periodic(11, 45, 25, 0.83, ("LogNormal", 1.2, 0.7), 0.25)


@case
def period_under_a_uniform_prior():
    return _periodic(12, 40, 60, 2.37, ("Uniform", 0.5, 20), 0.3)


@case
def period_from_few_points():
    return _periodic(13, 24, 30, 1.9, ("Gamma", 3, 0.8), 0.3)


@case
def quasi_periodic():
    rng = np.random.default_rng(14)
    x = np.sort(rng.uniform(0, 30, 50))
    y = (1 + 0.5 * np.sin(x / 6)) * np.sin(2 * np.pi * x / 1.7) + rng.normal(0, 0.2, 50)
    return _process(
        x,
        y,
        {
            "eta": AMPLITUDE,
            "p": ("LogNormal", 1, 1),
            "ls": ("Gamma", 4, 4),
            "decay": ("Gamma", 2, 0.1),
        },
        {"eta": 1.0, "p": 1.7, "ls": 1.0, "decay": 20.0, "s": 0.2},
        lambda v: v.eta**2 * cov.Periodic(1, period=v.p, ls=v.ls) * cov.ExpQuad(1, v.decay),
        lambda v, gaps: v.eta**2 * _cycle(gaps[0], v.p, v.ls) * _bell(gaps[0], v.decay),
        regions=lambda v: [v.p > 2.5],
        images=({"p": 3.4, "ls": 0.4},),
    )


@case
def season_beside_a_trend():
    rng = np.random.default_rng(15)
    x = np.sort(rng.uniform(0, 20, 50))
    y = 2 * np.sin(x / 3) + 0.7 * np.sin(2 * np.pi * x / 1.3) + rng.normal(0, 0.2, 50)
    return _process(
        x,
        y,
        {
            "eta": AMPLITUDE,
            "p": ("Uniform", 0.5, 6),
            "ls": ("Gamma", 4, 4),
            "size": AMPLITUDE,
            "slow": ("Gamma", 3, 0.5),
        },
        {"eta": 1.0, "p": 1.3, "ls": 1.0, "size": 2.0, "slow": 5.0, "s": 0.2},
        lambda v: (
            v.eta**2 * cov.Periodic(1, period=v.p, ls=v.ls) + v.size**2 * cov.ExpQuad(1, v.slow)
        ),
        lambda v, gaps: v.eta**2 * _cycle(gaps[0], v.p, v.ls) + v.size**2 * _bell(gaps[0], v.slow),
        regions=lambda v: [v.p > 2],
        images=({"p": 2.6, "ls": 0.4}, {"p": 3.9, "ls": 0.3}),
    )
