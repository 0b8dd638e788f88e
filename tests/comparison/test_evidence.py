"""The evidence uses a normalised prior, whatever cuts or repeats its support."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms as tr
from scipy import special, stats

import pymc_lgs as lgs

RISING = {"transform": tr.ordered, "initval": [0.2, 0.4, 0.6], "shape": 3}
COV = np.eye(3) + 0.5
RING = np.roll(np.eye(12, dtype=int), 1, 0) + np.roll(np.eye(12, dtype=int), -1, 0)


def normal(rng, *shape):
    return rng.normal(size=(400_000, *shape))


def rising(draws):
    return draws[(np.diff(draws) > 0).all(axis=-1)]


def below_a_parent(rng):
    draws = normal(rng) + normal(rng)
    return draws[draws > 0]


def angles(rng):
    return (draws := 2 * normal(rng))[abs(draws) < np.pi]


# Each prior, and draws of it by rejection.
PRIORS = {
    "ordered": (lambda: pm.Normal("x", **RISING), lambda rng: np.sort(normal(rng, 3))),
    "ordered rows": (
        lambda: pm.Normal(
            "x", [[0], [1]], transform=tr.ordered, initval=[[0, 1], [0, 1]], shape=(2, 2)
        ),
        lambda rng: np.sort(normal(rng, 2, 2)) + np.array([[0], [1]]),
    ),
    "ordered with unequal means": (
        lambda: pm.Normal("x", [0.5, 0, 1], **RISING),
        lambda rng: rising(normal(rng, 3) + np.array([0.5, 0, 1])),
    ),
    "ordered under a parent": (
        lambda: pm.Normal("x", pm.Normal("m"), **RISING),
        lambda rng: np.sort(normal(rng, 3)) + normal(rng, 1),
    ),
    "ordered and positive": (
        lambda: pm.HalfNormal("x", **RISING),
        lambda rng: np.sort(abs(normal(rng, 3))),
    ),
    "ordered and made positive": (
        lambda: pm.Normal("x", **RISING | {"transform": tr.Ordered(positive=True)}),
        lambda rng: np.sort(abs(normal(rng, 3))),
    ),
    "ordered and correlated": (
        lambda: pm.MvNormal("x", np.zeros(3), COV, **RISING),
        lambda rng: rising(normal(rng, 3) @ np.linalg.cholesky(COV).T),
    ),
    "ordered shares": (
        lambda: pm.Beta("x", 2, 2, **RISING),
        lambda rng: np.sort(rng.beta(2, 2, (400_000, 3))),
    ),
    "log on a Normal": (
        lambda: pm.Normal("x", -1, transform=tr.log, initval=1),
        lambda rng: (draws := normal(rng) - 1)[draws > 0],
    ),
    "log under a parent": (
        lambda: pm.Normal("x", pm.Normal("m"), transform=tr.log, initval=1),
        below_a_parent,
    ),
    "an interval inside the default": (
        lambda: pm.Uniform("x", -3, 3, default_transform=tr.Interval(0, 1), initval=0.5),
        lambda rng: rng.random(400_000),
    ),
    "log twice": (
        lambda: pm.Exponential("x", 1, transform=tr.log, initval=2),
        lambda rng: 1 + rng.exponential(size=400_000),
    ),
    "an angle": (lambda: pm.VonMises("x", 3, 2), lambda rng: rng.vonmises(3, 2, 400_000)),
    "an angle with named dimensions": (
        lambda: pmd.VonMises("x", 0, 1).values,
        lambda rng: rng.vonmises(0, 1, 400_000),
    ),
    "an angle beyond pi beside a Gaussian without its constant": (
        lambda: pm.VonMises("x", 4, 2) + pm.CustomDist("g", logp=lambda g: -g * g / 2),
        lambda rng: rng.vonmises(4, 2, 400_000) + normal(rng),
    ),
    "circular on a Normal": (lambda: pm.Normal("x", 0, 2, transform=tr.circular), angles),
    "zero sum on a Normal": (
        lambda: pm.Normal("x", shape=3, transform=tr.ZeroSumTransform([-1]))[:2],
        lambda rng: ((draws := normal(rng, 3)) - draws.mean(axis=1, keepdims=True))[:, :2],
    ),
    "a density without its constant": (
        lambda: pm.CustomDist("x", logp=lambda x: -abs(x)),
        lambda rng: rng.laplace(size=400_000),
    ),
    "a scale that may be negative": (
        lambda: pm.Normal("x", 0, pm.Normal("s", 0.3, 1)),
        lambda rng: ((scales := 0.3 + normal(rng)) * normal(rng))[scales > 0],
    ),
    "LKJ with scales that may be negative": (
        lambda: pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Normal.dist())[2],
        lambda rng: abs(normal(rng, 2)),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_the_prior_is_normalised(name):
    if "named dimensions" in name and not hasattr(pmd, "VonMises"):
        pytest.skip("this PyMC has no such distribution")
    prior, simulate = PRIORS[name]
    with pm.Model():
        pm.Normal("y", pm.Normal("z") + prior().sum(), 1.3, observed=0.7)
        found = lgs.evidence()
    draws = simulate(np.random.default_rng(0))
    sums = draws.reshape(len(draws), -1).sum(axis=1)
    expected = np.log(stats.norm(sums, np.hypot(1, 1.3)).pdf(0.7).mean())
    assert found.error < 0.02
    assert found.log_evidence == pytest.approx(expected, abs=0.01 + 4 * found.error)


def test_ordered_knots():
    x = np.linspace(-2, 2, 30)
    y = np.tanh(x) + np.random.default_rng(0).normal(0, 0.5, 30)
    with pm.Model():
        knots = pm.Normal("knots", shape=4, transform=tr.ordered, initval=np.linspace(-1, 1, 4))
        mean = pt.tanh(x[:, None] - knots) @ pm.Normal("jumps", 0, 0.5, shape=4)
        pm.Normal("y", mean, 0.5, observed=y)
        assert lgs.evidence().log_evidence == pytest.approx(-21.00, abs=0.06)


@pytest.mark.parametrize("phase", [1.0, 3.13, -3.1])
def test_a_phase_anywhere_on_the_circle(phase):
    t, grid = np.linspace(0, 20, 100), np.pi * np.arange(-999, 1000, 2) / 1000
    y = 2 * np.sin(t + phase) + 0.3 * np.random.default_rng(0).normal(size=100)
    with pm.Model():
        wave = pt.sin(t + pm.VonMises("phase", 0, 1))
        pm.Normal("y", pm.Normal("size", 2, 0.5) * wave, 0.3, observed=y)
        found, draws = lgs.evidence(), lgs.sample(random_seed=1).posterior["phase"].values
    waves = np.sin(t + grid[:, None])
    precision, pull = 4 + (waves**2).sum(axis=1) / 0.09, 8 + waves @ y / 0.09
    logs = (
        stats.norm(0, 0.3).logpdf(y).sum() + (pull**2 / precision - 16 - np.log(precision / 4)) / 2
    )
    logs += stats.vonmises(1).logpdf(grid) + np.log(grid[1] - grid[0])
    assert found.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.05)
    assert (draws > 0).mean() == pytest.approx(special.softmax(logs)[grid > 0].sum(), abs=0.06)


POINT_MASSES = {
    "censored": lambda: pm.Censored("x", pm.Normal.dist(), lower=0, upper=None),
    "hurdle": lambda: pm.HurdleGamma("x", psi=0.6, alpha=2, beta=1),
    "clipped": lambda: pm.CustomDist("x", dist=lambda size: pm.Normal.dist(size=size).clip(0, 9)),
    "imputed": lambda: pm.Censored("x", pm.Normal.dist(), 0, None, observed=[0, np.nan, 1.0]),
}


@pytest.mark.filterwarnings("ignore:No safe default", "ignore:Data in x")
@pytest.mark.parametrize("call", [lgs.evidence, lgs.sample])
@pytest.mark.parametrize("name", POINT_MASSES)
def test_a_latent_point_mass_is_refused(name, call):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z") + POINT_MASSES[name]().sum(), observed=0.7)
    with pytest.raises(ValueError, match=r"'x.*point mass"):
        call(model=model)


def test_point_masses_in_the_data_or_on_the_integers_are_kept():
    with pm.Model():
        pm.Censored("c", pm.Normal.dist(), lower=0, upper=None, observed=0.0)
        count = pm.HurdlePoisson("x", psi=0.6, mu=2)
        pm.Normal("y", pm.Normal("z") + count, observed=0.7)
        found = lgs.evidence().log_evidence
    counts = np.arange(30)
    prior = np.where(counts, 0.6 * stats.poisson(2).pmf(counts) / -np.expm1(-2), 0.4)
    expected = np.log(0.5 * prior @ stats.norm(counts, 2**0.5).pdf(0.7))
    assert found == pytest.approx(expected, abs=0.04)


def test_angles_that_come_round_without_end_are_refused():
    with pm.Model(), pytest.raises(ValueError, match="'x' is improper"):
        pm.Normal("y", pm.Normal("z") + pm.VonMises("x", 0, 1, **RISING).sum(), observed=0.7)
        lgs.evidence()


def field_model(potential=None, centred=True, count=False):
    y = np.sin(np.arange(12) / 2)
    with pm.Model() as model:
        sigma = pm.Gamma("tau", 2, 1) ** -0.5
        # The sum is held equally tightly in both spellings only in the limit.
        field = pm.ICAR("u", W=RING, sigma=sigma if centred else 1, zero_sum_stdev=1e-4)
        if potential:
            pm.Potential("factor", potential(sigma))
        if count:
            pm.Poisson("y", pt.exp(field), observed=np.arange(12) % 3)
        else:
            pm.Normal("y", field if centred else sigma * field, 0.3, observed=y)
    return model


@pytest.mark.parametrize("call", [lgs.sample, lgs.evidence, lgs.marginalize])
@pytest.mark.parametrize(
    "potential", [None, pt.neg, pt.log, lambda s: -pt.log(s), lambda s: -11 * s]
)
def test_an_icar_with_a_random_sigma_is_refused(call, potential):
    with pytest.raises(ValueError, match=r"sigma \* pm.ICAR"):
        call(model=field_model(potential))


def test_such_an_icar_is_not_handed_to_pymc():
    with pytest.raises(ValueError, match="ICAR"):
        lgs.sample(model=field_model(count=True))


def test_a_potential_may_supply_the_factor():
    models = field_model(lambda sigma: -11 * pt.log(sigma)), field_model(centred=False)
    means = [float(lgs.sample(model=m, random_seed=1).posterior["tau"].mean()) for m in models]
    assert means[0] == pytest.approx(means[1], rel=0.05)
    supplied, scaled = (lgs.evidence(model).log_evidence for model in models)
    assert supplied == pytest.approx(scaled, abs=0.05)


@pytest.mark.parametrize(
    ("count", "route"),
    [(4, "independence"), (22, "marginal HMC")],
)
def test_many_phases_where_the_usual_period_ends(count, route):
    t, grid = np.arange(20.0)[:, None], np.linspace(0, 2 * np.pi, 1000)
    y = np.sin(t + 3.1) + 0.5 * np.random.default_rng(0).normal(size=(20, count))
    with pm.Model():
        wave = pt.sin(t + pm.VonMises("phase", 0, 0.1, shape=count))
        pm.Normal("y", wave + pm.Normal("level", 0, 0.1, shape=count), 0.5, observed=y)
        draws = lgs.sample(random_seed=1, progressbar=False).posterior
    noise = stats.multivariate_normal(cov=0.25 * np.eye(20) + 0.01)
    logs = noise.logpdf(y.T[:, None] - np.sin(t + grid).T) + 0.1 * np.cos(grid)
    assert draws.attrs["route"] == route
    found = np.sin(draws["phase"]).mean(["chain", "draw"]).values
    assert found == pytest.approx(special.softmax(logs, axis=1) @ np.sin(grid), abs=0.02)
