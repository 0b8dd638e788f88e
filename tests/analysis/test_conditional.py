"""Given the remaining variables, the integral over the rest is PyMC's own."""

from math import isqrt

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import pymc_lgs as lgs
from pymc_lgs.graph.evaluate import Evaluator
from tests.oracle import PYTHON, Oracle
from tests.splitting import marginal_of

rng = np.random.default_rng(2)
N = 150
X, y, group = rng.normal(size=(N, 4)), rng.normal(size=N), rng.integers(5, size=N)
x, weights = X[:, 0], rng.uniform(0.5, 2, N)
RING = np.roll(np.eye(5), 1, 0) + np.roll(np.eye(5), -1, 0)
MODELS = {}


def remaining(*names):
    def register(build):
        MODELS[build.__name__] = build, list(names)

    return register


def scale(name="s", shape=None):
    return pm.HalfNormal(name, 1.3, shape=shape)


def latent(shape=None, name="z"):
    return pm.Normal(name, 0.1, 1.3, shape=shape)


def observe(mean, sigma=0.7, **kwargs):
    pm.Normal("y", mean, sigma, observed=y, **kwargs)


@remaining("s")
def noise_by_group():
    observe(X @ latent(4), scale(shape=5)[group] / np.sqrt(weights))


@remaining("s")
def weighted_precision():
    observe(X @ latent(4), None, tau=scale() * weights)


@remaining("g")
def normal_in_the_noise():
    observe(X @ latent(4), pt.exp(0.3 * X[:, :2] @ latent(2, "g")))


@remaining("s")
def added_variances():
    observe(latent(5)[group], pt.sqrt(scale() ** 2 + group))


@remaining("s", "local")
def horseshoe():
    observe(X @ (scale() * pm.HalfCauchy("local", 1.3, shape=4) * latent(4)))


@remaining("t")
def student_coefficients():
    observe(X @ pm.StudentT("t", 4.3, shape=4) + latent(5)[group])


@remaining("a")
def product_of_latents():
    observe(latent(name="a") * latent(5)[group])


@remaining("rate")
def decay():
    observe(latent() * pt.exp(-latent(name="rate") * weights))


@remaining("when")
def changepoint():
    when = pm.DiscreteUniform("when", 0, N)
    observe(pt.switch(np.arange(N) < when, latent(), 0.3 + latent(name="after")))


@remaining("c", "s")
def also_a_count():
    c = latent(name="c")
    pm.Poisson("count", pt.exp(c), observed=[1, 3])
    observe(c + X @ latent(4), scale())


@remaining("child")
def gaussian_parent():
    parent = latent()
    observe(parent, pt.exp(pm.Normal("child", parent, 0.7)))


@remaining("chol")
def correlated():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2.3, sd_dist=pm.HalfNormal.dist(1.3, shape=2))
    lines = pm.MvNormal("lines", latent(2), chol=chol, shape=(5, 2))
    observe(lines[group, 0] + lines[group, 1] * x)


@remaining("s")
def scaled_precision():
    observe(pm.MvNormal("u", np.zeros(5), tau=scale() * (2.3 * np.eye(5) - RING))[group])


@remaining("s")
def scaled_covariance():
    observe(pm.MvNormal("u", np.zeros(5), scale() * (2.3 * np.eye(5) - RING))[group])


@remaining("rho", "s")
def autoregression():
    rho = pm.Uniform("rho", -1, 1, shape=2)
    observe(pm.AR("u", rho, scale(), init_dist=pm.Normal.dist(0, 1.3), shape=5)[group])


@remaining("s")
def cumulative_sum():
    observe((scale() * latent(50)).cumsum()[np.arange(N) // 3])


@remaining("rho", "s")
def scanned():
    rho, steps = pm.Beta("rho", 2.3, 2.3), scale() * latent(5)
    path = pytensor.scan(
        lambda e, u, rho: rho * u + e, steps, pt.zeros(()), rho, return_updates=False
    )
    observe(path[group])


@remaining("s")
def a_scale_that_is_always_zero():
    steps = latent((30, 2)) * pt.sqrt(pt.stack([0, scale() ** 2]))
    observe(
        pytensor.scan(lambda e, u: 0.7 * u[::-1] + e, steps, pt.zeros(2), return_updates=False)[
            group * 7, 0
        ]
    )


@remaining("when")
def a_walk_that_stops():
    moving = np.arange(50) < pm.DiscreteUniform("when", 0, 49)
    observe((latent(50) * moving).cumsum()[np.arange(N) // 3])


@remaining("r")
def a_scan_that_reshapes_its_argument():
    rates = pm.Beta("r", 2.3, 2.3, shape=2)[None]
    observe(
        pytensor.scan(
            lambda e, u, r: r.reshape((2,)).prod() * u + e,
            X @ latent(4),
            pt.zeros(()),
            rates,
            return_updates=False,
        )
    )


@remaining("rho")
def carry_over():
    rho, driven = pm.Beta("rho", 2.3, 2.3), X @ latent(4) + 0.3
    observe(
        pytensor.scan(
            lambda e, u, rho: rho * u + e, driven, pt.zeros(()), rho, return_updates=False
        )
    )


@remaining("s")
def zero_sum():
    observe(pm.ZeroSumNormal("u", scale(), shape=5)[group])


@remaining("s")
def icar():
    observe(scale() * pm.ICAR("u", RING, 0.7, zero_sum_stdev=0.013)[group])


@remaining("alpha", "s")
def car():
    observe(pm.CAR("u", np.zeros(5), RING, pm.Beta("alpha", 2.3, 2.3), scale())[group])


@remaining("length", "s")
def latent_gp():
    kernel = pm.gp.cov.Matern32(1, scale("length"))
    f = pm.gp.Latent(cov_func=kernel).prior("f", X=X[:15, :1])
    observe(f[np.arange(N) % 15], scale())


@remaining("length")
def marginal_gp():
    kernel, trend = pm.gp.cov.Matern32(1, scale("length")), pm.gp.mean.Constant(latent())
    pm.gp.Marginal(mean_func=trend, cov_func=kernel).marginal_likelihood(
        "y", X[:15, :1], y[:15], 0.3
    )


def build(name):
    with pm.Model() as model:
        MODELS[name][0]()
    return model


def points(conditional):
    shifts = np.random.default_rng(3).normal(size=(2, len(conditional.start)))
    return conditional.start + np.where(conditional.discrete, np.rint(9 * shifts), 0.4 * shifts)


def in_pymcs_coordinates(conditional, theta):
    """Return the value variables and the log Jacobian to them. Only an LKJ factor's differ."""
    values, log_jacobian = [batch[0] for batch in conditional.unpack(theta[None])], 0.0
    for k, variable in enumerate(conditional.hyperparameters):
        if isinstance(variable.transform, pm.distributions.transforms.CholeskyCovPacked):
            steps = 1e-5 * np.eye(len(values[k]))
            around = values[k] + np.vstack([0 * steps[0], steps, -steps])
            [packed] = Evaluator([variable.value], [variable.input])(around)
            diagonal = np.equal(*np.tril_indices(isqrt(2 * len(steps))))
            packed[:, diagonal] = np.log(packed[:, diagonal])
            values[k], (up, down) = packed[0], np.split(packed[1:], 2)
            log_jacobian += np.linalg.slogdet((up - down) / 2e-5)[1]
    return values, log_jacobian


@pytest.mark.parametrize("name", MODELS)
def test_marginal_density(name):
    model = build(name)
    analysis = lgs.analyze(model)
    assert (analysis.kind, sorted(analysis.remaining)) == ("conditional", sorted(MODELS[name][1]))

    marginal = marginal_of(model)
    theta = points(marginal.split)
    mode = Mode(linker="py", optimizer="fast_run") if name == "car" else PYTHON
    oracle, reduced = Oracle(model, analysis.gaussian, mode=mode), lgs.marginalize(model)
    with pytensor.config.change_flags(cxx=""):
        reduced_logp = reduced.compile_logp(mode=mode)
    names = [variable.rv.name for variable in marginal.split.hyperparameters]
    for found, own in zip(marginal.log_density(theta), theta):
        values, log_jacobian = in_pymcs_coordinates(marginal.split, own)
        expected = oracle(**dict(zip(names, values))).log_normalizer
        assert found == pytest.approx(expected + log_jacobian, rel=1e-9)
        point = {model.rvs_to_values[model[name]].name: v for name, v in zip(names, values)}
        assert reduced_logp(point) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    "name", ["horseshoe", "correlated", "scanned", "carry_over", "latent_gp", "car"]
)
def test_gradient_of_the_marginal_model(name):
    reduced = lgs.marginalize(build(name))
    with pytensor.config.change_flags(cxx="", mode=PYTHON):
        logp, dlogp = reduced.compile_logp(), reduced.compile_dlogp()
        point = {key: value + 0.1 for key, value in reduced.initial_point().items()}
    differences = []
    for key, value in point.items():
        for step in 1e-5 * np.eye(value.size).reshape(-1, *value.shape):
            up, down = (logp(point | {key: value + sign * step}) for sign in (1, -1))
            differences.append((up - down) / 2e-5)
    np.testing.assert_allclose(dlogp(point), differences, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["noise_by_group", "weighted_precision", "added_variances"])
def test_a_scale_costs_nothing_per_row(name):
    assert marginal_of(build(name)).split.evaluation.work < 2 * N
