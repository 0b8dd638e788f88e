"""Each Gaussian distribution is solved exactly, and its near miss is refused."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from scipy import sparse

import pymc_lgs as lgs
from tests.oracle import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

rng = np.random.default_rng(1)


def spd(size):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.7 * np.eye(size)


def ring(size):
    return np.roll(np.eye(size, dtype=int), 1, 0) + np.roll(np.eye(size, dtype=int), -1, 0)


S2, S3, S12 = spd(2), spd(3), spd(12)
L2, L3 = np.linalg.cholesky(S2), np.linalg.cholesky(S3)
STACK = np.stack([spd(3), spd(3)])
POINTS = np.linspace(0, 5, 12)[:, None]
KERNEL = 1.3 * pm.gp.cov.Matern32(1, 1.1)
normal = pm.Normal.dist


def autoregression(mu, step, size=None):
    def draw(previous, rng, mu):
        rng, value = pt.random.normal(step(previous) + mu, 0.6, rng=rng, return_next_rng=True)
        return value, rng

    generator = pt.random.shared_rng(seed=0)
    return pytensor.scan(
        draw,
        outputs_info=[pt.zeros(()), generator],
        non_sequences=mu,
        n_steps=5,
        return_updates=False,
    )[0]


def euler(name, drift, **kwargs):
    def sde(x, mu):
        return drift(x) + mu, 0.7

    return pm.EulerMaruyama(
        name, 0.1, sde, [kwargs.pop("mu")], init_dist=normal(0, 1.1), shape=5, **kwargs
    )


def walk(name, mu, step=normal, **kwargs):
    return pm.RandomWalk(
        name, init_dist=normal(0, 1.1), innovation_dist=step(mu, 0.6), shape=5, **kwargs
    )


# name: (the shape, a distribution around a latent mean `m`)
GAUSSIAN = {
    "sigma": ((2, 3), lambda m, **k: pm.Normal("x", m, [1.1, 0.3, 2.1], shape=(2, 3), **k)),
    "tau": ((3,), lambda m, **k: pm.Normal("x", m, tau=1.3, shape=3, **k)),
    "cov": ((3,), lambda m, **k: pm.MvNormal("x", m * np.ones(3), S3, **k)),
    "chol": ((2, 3), lambda m, **k: pm.MvNormal("x", m * np.ones((2, 3)), chol=L3, **k)),
    "upper": ((3,), lambda m, **k: pm.MvNormal("x", m * np.ones(3), chol=L3.T, lower=False, **k)),
    "precision": ((3,), lambda m, **k: pm.MvNormal("x", m * np.ones(3), tau=S3, **k)),
    "precisions": ((2, 3), lambda m, **k: pm.MvNormal("x", m * np.ones((2, 3)), tau=S3, **k)),
    "stacked": ((2, 3), lambda m, **k: pm.MvNormal("x", m * np.ones(3), STACK, **k)),
    "kernel": ((12,), lambda m, **k: pm.MvNormal("x", m * np.ones(12), S12, **k)),
    "walk": ((5,), lambda m, **k: walk("x", m, **k)),
    "walks": (
        (2, 4),
        lambda m, **k: pm.GaussianRandomWalk(
            "x", m, [0.6, 1.1], init_dist=normal(m, 1.1), shape=(2, 4), **k
        ),
    ),
    "vector walk": (
        (4, 2),
        lambda m, **k: pm.MvGaussianRandomWalk(
            "x",
            m * np.ones(2),
            chol=L2,
            init_dist=pm.MvNormal.dist(np.zeros(2), S2),
            shape=(4, 2),
            **k,
        ),
    ),
    "ar": (
        (2, 6),
        lambda m, **k: pm.AR(
            "x",
            [0.2, 0.6, -0.3],
            0.7,
            constant=True,
            init_dist=normal(m, 1.1, shape=2),
            shape=(2, 6),
            **k,
        ),
    ),
    "euler": ((5,), lambda m, **k: euler("x", lambda x: -0.8 * x, mu=m, **k)),
    "car": ((5,), lambda m, **k: pm.CAR("x", m * np.ones(5), ring(5) * 1.0, 0.8, 1.3, **k)),
    "sparse car": (
        (5,),
        lambda m, **k: pm.CAR("x", m * np.ones(5), sparse.csr_matrix(ring(5) * 1.0), 0.8, 1.3, **k),
    ),
    "matrix": (
        (2, 3),
        lambda m, **k: pm.MatrixNormal("x", m * np.ones((2, 3)), S2, colcov=S3, **k),
    ),
    "kronecker": (
        (6,),
        lambda m, **k: pm.KroneckerNormal("x", m * np.ones(6), [S2, S3], sigma=0.3, **k),
    ),
    "custom dist": (
        (3,),
        lambda m, **k: pm.CustomDist(
            "x", m, dist=lambda m, size: 1.3 * normal(m, 1.1, size=size), shape=3, **k
        ),
    ),
    "custom logp": (
        (3,),
        lambda m, **k: pm.CustomDist("x", m, logp=lambda x, m: -((x - m) ** 2) / 1.3, shape=3, **k),
    ),
    "custom scan": (
        (5,),
        lambda m, **k: pm.CustomDist(
            "x", m, dist=lambda m, size: autoregression(m, lambda x: 0.6 * x), **k
        ),
    ),
}

NOT_GAUSSIAN = {
    "student": lambda m: pm.StudentT("x", 1e6, m),
    "laplace": lambda m: pm.Laplace("x", m, 1),
    "ordered": lambda m: pm.Normal("x", m, shape=3, transform=pm.distributions.transforms.ordered),
    "truncated": lambda m: pm.TruncatedNormal("x", m, 1, lower=-99, default_transform=None),
    "censored": lambda m: pm.Censored("x", normal(m), lower=None, upper=99),
    "half flat": lambda m: pm.HalfFlat("x", default_transform=None),
    "mv student": lambda m: pm.MvStudentT("x", 5, mu=m * np.ones(3), scale=S3),
    "mixture": lambda m: pm.NormalMixture("x", [0.5, 0.5], [m, -m], 1),
    "heavy walk": lambda m: walk("x", m, pm.Cauchy.dist),
    "heavy start": lambda m: pm.AR("x", [0.5], init_dist=pm.Laplace.dist(m, 1), shape=4),
    "cubic drift": lambda m: euler("x", lambda x: -(x**3), mu=m),
    "overridden logp": lambda m: pm.CustomDist(
        "x", m, dist=lambda m, size: normal(m, size=size), logp=lambda x, m: -abs(x - m)
    ),
    "nonlinear scan": lambda m: pm.CustomDist(
        "x", m, dist=lambda m, size: autoregression(m, pt.sin)
    ),
    "zero sum without transform": lambda m: pm.ZeroSumNormal("x", shape=4, default_transform=None),
    "unregistered mean": lambda m: pm.Normal("x", normal(m)),
}


def data(shape):
    return np.cos(np.arange(np.prod(shape)) * 1.7).reshape(shape)


def check(model, name=""):
    # CAR's own density cannot be evaluated without rewrites.
    options = {"mode": Mode(linker="py", optimizer="fast_run")} if "car" in name else {}
    assert_matches(lgs.posterior(model), model, **options)


@pytest.mark.parametrize("role", ["latent", "observed"])
@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_distribution(name, role):
    shape, make = GAUSSIAN[name]
    with pm.Model() as model:
        mean = pm.Normal("m", 0.3, 1.3)
        if role == "observed":
            make(mean, observed=data(shape))
        else:
            pm.Normal("y", make(mean), 0.7, observed=data(shape))
    check(model, name)


@pytest.mark.parametrize("name", ["sigma", "chol", "stacked", "walk"])
def test_missing_responses(name):
    shape, make = GAUSSIAN[name]
    values = data(shape)
    values.flat[[1, 3]] = np.nan
    with pm.Model() as model:
        make(pm.Normal("m", 0.3, 1.3), observed=values)
    check(model)


@pytest.mark.parametrize("name", NOT_GAUSSIAN)
def test_near_miss(name):
    with pm.Model() as model:
        pm.Normal("y", NOT_GAUSSIAN[name](pm.Normal("m")).sum(), observed=1.0)
    analysis = lgs.analyze(model)
    assert analysis.kind != "exact"
    assert "'x'" in analysis.reasons["x"] or "prior" in analysis.reasons["x"]


FIELDS = {
    "flat": lambda: pm.Flat("x", shape=12),
    "zero sum": lambda: pm.ZeroSumNormal("x", 1.3, shape=12),
    "zero sums": lambda: pm.ZeroSumNormal("x", 1.3, shape=(3, 4)),
    "zero sum on two axes": lambda: pm.ZeroSumNormal("x", 1.3, shape=(2, 2, 3), n_zerosum_axes=2),
    "icar": lambda: pm.ICAR("x", ring(12), sigma=1.3, zero_sum_stdev=0.013),
    "gp": lambda: pm.gp.Latent(cov_func=KERNEL).prior("f", POINTS),
    "centred gp": lambda: pm.gp.Latent(cov_func=KERNEL).prior("f", POINTS, reparameterize=False),
    "hsgp": lambda: pm.gp.HSGP(m=[9], c=1.5, cov_func=KERNEL).prior("f", POINTS),
}


@pytest.mark.parametrize("name", FIELDS)
def test_field(name):
    with pm.Model() as model:
        pm.Normal("y", FIELDS[name]().ravel(), 0.7, observed=data((12,)))
    check(model)


def test_marginal_gp_with_a_latent_mean():
    with pm.Model() as model:
        trend = pm.gp.mean.Linear(pm.Normal("slope", 0, 1.3, shape=1), pm.Flat("level"))
        gp = pm.gp.Marginal(mean_func=trend, cov_func=KERNEL)
        gp.marginal_likelihood("y", POINTS, data((12,)), sigma=0.3)
    check(model)


def test_log_normal_likelihood():
    with pm.Model() as model:
        pm.LogNormal("y", pm.Normal("m", 0, 1.3), 0.7, observed=np.exp(data((4,))))
    check(model)


POTENTIALS = {
    "squares": (lambda x: -(pt.diff(x) ** 2).sum() / 1.3, lambda x: -abs(pt.diff(x)).sum()),
    "matrix form": (lambda x: -x @ S3 @ x, lambda x: -((x @ S3 @ x) ** 2)),
    "dot": (lambda x: -pt.dot(x - 1, x - 1), lambda x: -pt.sqrt(pt.dot(x, x))),
    "norm": (lambda x: -(pt.linalg.norm(x - 1) ** 2), lambda x: -(x**4)),
    "logp": (lambda x: pm.logp(normal(0.3, 1.3), x.sum()), lambda x: pm.logcdf(normal(), x)),
    "linear": (lambda x: x.cumsum(), lambda x: pt.switch(x[0] > 0, 0, -np.inf)),
    "product": (lambda x: 0.3 * x[0] * x[1], lambda x: 0.3 * x[0] * x[1] * x[2]),
}


@pytest.mark.parametrize("name", POTENTIALS)
def test_potential(name):
    def model_with(potential):
        with pm.Model() as model:
            pm.Potential("p", potential(pm.Normal("x", 0.2, 1.3, shape=3)))
        return model

    accepted, refused = map(model_with, POTENTIALS[name])
    check(accepted)
    assert "Potential 'p'" in lgs.analyze(refused).reasons["x"]


def test_named_dimensions():
    values = data((3, 4))
    with pm.Model(coords={"row": list("abc"), "column": range(4)}) as named:
        x = pmd.Data("x", values.T[::-1], dims=("column", "row"))
        rows = pmd.ZeroSumNormal("rows", sigma=1.3, core_dims="row")
        slopes = pmd.Normal("slopes", pmd.Normal("m", 0, 1.3), 0.7, dims="column")
        mean = pmd.Deterministic("mean", rows + slopes * x - slopes.mean("column"))
        pmd.Normal("y", mean, 0.7, observed=pmd.as_xtensor(values, dims=("row", "column")))
    with pm.Model() as plain:
        rows = pm.ZeroSumNormal("rows", sigma=1.3, shape=3)
        slopes = pm.Normal("slopes", pm.Normal("m", 0, 1.3), 0.7, shape=4)
        mean = pm.Deterministic("mean", rows[:, None] + slopes * values[:, ::-1] - slopes.mean())
        pm.Normal("y", mean, 0.7, observed=values)
    post = lgs.posterior(named)
    assert_matches(post, plain)
    assert post["mean"].mean.dims == ("row", "column")


@pytest.mark.parametrize("place", ["mean", "covariance"])
def test_a_kernel_that_no_term_reads_is_still_examined(place):
    with pm.Model() as model:
        a = pm.Normal("a", shape=12)
        pm.MvNormal("b", *((pt.tanh(a), S12) if place == "mean" else (a, S12 + pt.diag(a**2))))
    analysis = lgs.analyze(model)
    assert (analysis.gaussian, analysis.remaining) == (["b"], ["a"])
