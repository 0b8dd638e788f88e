"""Regressions on columns that depend on frequencies, changepoints and positions."""

from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.multimodal.case import Case, case, regression

NOISE = ("HalfNormal", 1)


def _curve(x, truth, priors, columns, effects, seed, **rest):
    """`columns` takes the hyperparameters, the inputs, and NumPy or PyTensor."""
    truth = {name: np.asarray(value) for name, value in truth.items()}

    def design(v):
        each = {name: value.reshape(len(value), -1).T[..., None] for name, value in v.items()}
        v = {name: value if truth[name].ndim else value[0] for name, value in each.items()}
        return np.stack(np.broadcast_arrays(*columns(v, x, np)), axis=-1)

    signal = design({name: value[None] for name, value in truth.items()})[0] @ effects
    y = np.random.default_rng(seed).normal(signal, truth["s"])
    y = rest.pop("spoil", lambda y: y)(y)

    def observe(v):
        beta = pm.Normal("beta", 0, v.size if "size" in truth else 2, shape=len(effects))
        terms = [beta[k] * column for k, column in enumerate(columns(vars(v), x, pt))]
        pm.Normal("y", sum(terms), v.s, observed=y)

    def log_likelihood(v):
        return regression(y, design(vars(v)), getattr(v, "size", 2), v.s)

    return Case(priors | {"s": NOISE}, truth, observe, log_likelihood, **rest)


def _times(seed, count, span):
    return np.sort(np.random.default_rng(seed).uniform(0, span, count))


def _wave(frequency, x, xp):
    return [xp.sin(frequency * x), xp.cos(frequency * x)]


def _orders(values):
    return [values[:, i] < values[:, j] for j in range(values.shape[1]) for i in range(j)]


def _shuffles(**values):
    orders = permutations(range(len(next(iter(values.values())))))
    return tuple({k: np.array(v)[list(order)] for k, v in values.items()} for order in orders)


@case
def frequency_over_a_long_span():
    return _curve(
        _times(20, 60, 200),
        {"w": 7.3, "size": 1.0, "s": 0.5},
        {"w": ("Uniform", 0.1, 12), "size": ("HalfNormal", 2)},
        lambda v, x, xp: _wave(v["w"], x, xp),
        [0.8, -0.5],
        20,
    )


@case
def period_and_phase():
    return _curve(
        _times(21, 50, 40),
        {"p": 1.45, "phase": 2.0, "s": 0.4},
        {"p": ("LogNormal", 1, 1), "phase": ("Uniform", 0, 2 * np.pi)},
        lambda v, x, xp: [xp.sin(2 * np.pi * x / v["p"] + v["phase"]), np.ones(50)],
        [1.0, 0.5],
        21,
        regions=lambda v: [v.phase > 3.6],
        images=({"phase": 2.0 + np.pi},),
    )


@case
def aliased_frequency():
    return _curve(
        np.arange(40.0),
        {"w": 1.1, "size": 1.0, "s": 0.5},
        {"w": ("Exponential", 0.15), "size": ("HalfNormal", 2)},
        lambda v, x, xp: _wave(v["w"], x, xp),
        [0.8, 0.7],
        22,
        regions=lambda v: [(v.w // np.pi).clip(max=7).astype(int) >> k & 1 for k in range(3)],
        images=tuple({"w": 2 * np.pi * k + side} for k in range(1, 9) for side in (-1.1, 1.1)),
    )


@case
def two_frequencies():
    return _curve(
        _times(23, 70, 30),
        {"w": [1.7, 4.9], "s": 0.4},
        {"w": ("Gamma", 2, 0.5)},
        lambda v, x, xp: _wave(v["w"][0], x, xp) + _wave(v["w"][1], x, xp),
        [1.0, 0.3, -0.3, 0.4],
        23,
        regions=lambda v: _orders(v.w),
        images=_shuffles(w=[1.7, 4.9]),
    )


@case
def three_frequencies():
    return _curve(
        _times(24, 80, 20),
        {"w": [1.2, 3.1, 6.4], "s": 0.3},
        {"w": ("Uniform", 0.2, 8)},
        lambda v, x, xp: [c for k in range(3) for c in _wave(v["w"][k], x, xp)],
        [1.0, 0.3, -0.3, 0.6, 0.4, 0.2],
        24,
        regions=lambda v: _orders(v.w),
        images=_shuffles(w=[1.2, 3.1, 6.4]),
    )


@case
def damped_oscillation():
    return _curve(
        _times(25, 60, 15),
        {"w": 5.5, "rate": 0.15, "s": 0.25},
        {"w": ("Normal", 1, 5), "rate": ("Exponential", 2)},
        lambda v, x, xp: [xp.exp(-v["rate"] * x) * c for c in _wave(v["w"], x, xp)],
        [1.5, -0.7],
        25,
        regions=lambda v: [v.w > 0],
        images=({"w": -5.5},),
    )


@case
def two_spectral_lines():
    return _curve(
        np.linspace(0, 20, 100),
        {"centre": [4.0, 13.5], "width": [0.3, 0.6], "s": 0.25},
        {"centre": ("Uniform", 0, 20), "width": ("LogNormal", -0.5, 0.6)},
        lambda v, x, xp: [
            xp.exp(-(((x - v["centre"][k]) / v["width"][k]) ** 2) / 2) for k in (0, 1)
        ],
        [2.0, 1.2],
        26,
        regions=lambda v: _orders(v.centre),
        images=_shuffles(centre=[4.0, 13.5], width=[0.3, 0.6]),
    )


def _steps(name, count):
    return lambda v, x, xp: [np.ones(len(x)), *(1.0 * (x >= v[name][k]) for k in range(count))]


@case
def two_changepoints():
    return _curve(
        np.arange(90),
        {"when": [22, 61], "s": 0.6},
        {"when": ("DiscreteUniform", 1, 89)},
        _steps("when", 2),
        [0.5, 1.8, -1.5],
        27,
        regions=lambda v: _orders(v.when),
        images=_shuffles(when=[22, 61]),
    )


@case
def three_changepoints():
    return _curve(
        np.arange(120),
        {"when": [25, 40, 95], "s": 0.5},
        {"when": ("DiscreteUniform", 1, 119)},
        _steps("when", 3),
        [0.0, 1.8, -2.0, 1.3],
        28,
        regions=lambda v: _orders(v.when),
        images=_shuffles(when=[25, 40, 95]),
    )


@case
def one_smooth_step_for_two_changes():
    x = np.linspace(0, 10, 80)
    return _curve(
        x,
        {"when": 2.5, "width": 0.1, "s": 0.5},
        {"when": ("Uniform", 0, 10), "width": ("LogNormal", -2, 0.7)},
        lambda v, x, xp: [np.ones(80), xp.tanh((x - v["when"]) / v["width"])],
        [0.0, 1.0],
        29,
        spoil=lambda y: y - np.tanh((x - 7.5) / 0.1),
        regions=lambda v: [v.when > 5],
        images=({"when": 7.5},),
    )


@case
def two_knots_of_a_broken_stick():
    return _curve(
        np.linspace(0, 10, 70),
        {"knot": [2.0, 7.5], "s": 0.3},
        {"knot": ("Normal", 5, 3)},
        lambda v, x, xp: [np.ones(70), x, *(xp.maximum(x - v["knot"][k], 0) for k in (0, 1))],
        [0.0, 1.0, -1.5, 1.8],
        30,
        regions=lambda v: _orders(v.knot),
        images=_shuffles(knot=[2.0, 7.5]),
    )


@case
def a_short_episode():
    return _curve(
        np.linspace(0, 100, 150),
        {"start": 71.0, "length": 6.0, "s": 0.5},
        {"start": ("Uniform", 0, 100), "length": ("Exponential", 0.05)},
        lambda v, x, xp: [
            np.ones(150),
            xp.tanh(x - v["start"]) - xp.tanh(x - v["start"] - v["length"]),
        ],
        [1.0, 0.9],
        31,
    )


@case
def one_change_of_variance_for_two():
    x = np.arange(160)
    half = np.random.default_rng(32).normal(0, np.where(x[:80] < 45, 0.5, 1.6))
    y = 1 + np.append(half, 1.03 * half[::-1])

    def observe(v):
        pm.Normal("y", pm.Normal("level", 0, 2), pt.where(x < v.when, v.s[0], v.s[1]), observed=y)

    def log_likelihood(v):
        noise = np.where(x < v.when[:, None], v.s[:, :1], v.s[:, 1:])
        return regression(y, np.ones((160, 1)), 2, noise)

    return Case(
        {"when": ("DiscreteUniform", 5, 155), "s": NOISE},
        {"when": 45, "s": [0.5, 1.3]},
        observe,
        log_likelihood,
        lambda v: [v.when > 80],
        ({"when": 115, "s": [1.3, 0.5]},),
    )
