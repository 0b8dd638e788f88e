"""Densities with hard shapes, each with exact draws and an exact integral."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy import special, stats

from pymc_lgs.samplers.target import Target

REFERENCE_DRAWS = 200_000
SHAPES = {}


@dataclass(frozen=True)
class Shape:
    log_density: Callable
    reference: np.ndarray
    log_integral: float = 0.0
    discrete: tuple = ()
    start: float | tuple = 0.0

    def target(self, cost=1e-6):
        size = self.reference.shape[1]
        start = np.zeros(size) + self.start
        return Target(self.log_density, start, np.isin(np.arange(size), self.discrete), cost)


def continuous(log_density, size):
    return Target(log_density, np.zeros(size), np.zeros(size, bool), 1e-6)


def counted(target):
    """Return the target and a list that receives the size of each of its batches."""
    batches = []

    def log_density(points):
        batches.append(len(points))
        return target.log_density(points)

    return replace(target, log_density=log_density), batches


def shape(build):
    SHAPES[build.__name__] = cache(lambda: build(np.random.default_rng(0)))
    return build


def by_quadrature(log_density, axes, rng, discrete=(), start=0.0):
    """Return the shape whose reference is the midpoint rule on an even grid."""
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    with np.errstate(all="ignore"):
        values = np.concatenate([log_density(part) for part in np.array_split(grid, 20)])
    spacing = np.array([axis[1] - axis[0] for axis in axes])
    draws = rng.choice(grid, REFERENCE_DRAWS, p=special.softmax(values))
    jitter = spacing * ~np.isin(np.arange(len(axes)), discrete)
    draws = draws + jitter * rng.uniform(-0.5, 0.5, draws.shape)
    log_integral = special.logsumexp(values) + np.log(spacing).sum()
    return Shape(log_density, draws, log_integral, discrete, start)


def normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def log_half_normal(x):
    return np.log(2) + normal(np.exp(x)) + x


@shape
def schools(rng):
    effect = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(x):
        precision = 1 / (error**2 + np.exp(2 * x))
        total = precision.sum(axis=1) + 1 / 25
        fit = (precision @ effect) ** 2 / total - precision @ effect**2
        prior = x[:, 0] - np.log1p(np.exp(2 * x[:, 0]) / 25)
        return prior + (fit + np.log(precision).sum(axis=1) - np.log(total)) / 2

    return by_quadrature(log_density, [np.linspace(-20, 8, 4000)], rng, start=1.6)


def _distant_scale(sigma, rows, rng):
    half = rows / 2

    def log_density(x):
        gamma = half * sigma**2 * np.exp(-2 * x[:, 0])
        return np.log(2) + half * np.log(gamma) - gamma - special.gammaln(half)

    variances = half * sigma**2 / rng.gamma(half, size=(REFERENCE_DRAWS, 1))
    return Shape(log_density, np.log(variances) / 2)


@shape
def huge_scale(rng):
    return _distant_scale(20_000, 1200, rng)


@shape
def tiny_sharp_scale(rng):
    return _distant_scale(1e-6, 5e7, rng)


@shape
def cauchy(rng):
    draws = rng.standard_cauchy((REFERENCE_DRAWS, 2))
    return Shape(lambda x: -np.log(np.pi * (1 + (x - 3) ** 2)).sum(axis=1), 3 + draws)


def _intercept(centre, rows, rng):
    def log_density(x):
        mean, log_sd = x.T
        prior = log_sd - 2 * np.log1p(mean**2 / 300) - 2 * np.log1p(np.exp(2 * log_sd) / 300)
        return prior - rows * (log_sd + (1 + (mean - centre) ** 2) * np.exp(-2 * log_sd) / 2)

    width = 150 / rows
    axes = [centre + np.linspace(-width, width, 1500), np.linspace(-1.5, width / 8 + 0.5, 400)]
    return by_quadrature(log_density, axes, rng)


@shape
def distant_intercept(rng):
    return _intercept(1e6, 50, rng)


@shape
def intercept_funnel(rng):
    return _intercept(2.0, 5, rng)


@shape
def funnel(rng):
    log_sd = rng.normal(size=(REFERENCE_DRAWS, 1))
    draws = np.hstack([log_sd, np.exp(log_sd) * rng.normal(size=(REFERENCE_DRAWS, 2))])
    return Shape(lambda x: normal(x[:, 0]) + normal(x[:, 1:], 0, np.exp(x[:, :1])).sum(1), draws)


def curved_ridge(width, rng):
    a, b = rng.normal(size=(2, REFERENCE_DRAWS))
    draws = np.column_stack([a, a**2 + width * b])
    return Shape(lambda x: normal(x[:, 0]) + normal(x[:, 1], x[:, 0] ** 2, width), draws)


@shape
def banana(rng):
    return curved_ridge(0.5, rng)


@shape
def symmetric_product(rng):
    def log_density(x):
        return normal(x).sum(axis=1) + normal(x.prod(axis=1), 1, 0.1)

    return by_quadrature(log_density, [np.linspace(-5, 5, 1000)] * 2, rng)


@shape
def ridge(rng):
    root = np.array([[5, 0, 0], [5, 1e-3, 0], [0, 1e-4, 1e-4]])
    exact = stats.multivariate_normal([40, -7, 3], stats.Covariance.from_cholesky(root))
    return Shape(lambda x: np.atleast_1d(exact.logpdf(x)), exact.rvs(REFERENCE_DRAWS, rng))


@shape
def wall(rng):
    """The mode lies on the wall, and the start lies behind it."""

    def log_density(x):
        return np.where(x[:, 0] > 2, 2 - x[:, 0] + normal(x[:, 1], x[:, 0]), -np.inf)

    first = 2 + rng.exponential(size=REFERENCE_DRAWS)
    return Shape(log_density, np.column_stack([first, rng.normal(first)]))


def _bumps(shares, means, sds, rng):
    shares, means, sds = np.array(shares), np.array(means), np.array(sds)

    def log_density(x):
        terms = normal(x[:, None], means, sds[:, None]).sum(axis=2) + np.log(shares)
        return np.logaddexp.reduce(terms, axis=1)

    which = rng.choice(len(shares), REFERENCE_DRAWS, p=shares)
    return Shape(log_density, rng.normal(means[which], sds[which, None]))


@shape
def three_modes(rng):
    return _bumps([0.6, 0.37, 0.03], [[-6.0], [1.0], [9.0]], [0.1, 0.5, 0.3], rng)


@shape
def modes_off_the_axes(rng):
    return _bumps([0.2, 0.5, 0.3], [[-4.0, 1.0], [2.0, 5.0], [0.5, -3.0]], [0.1, 0.3, 0.2], rng)


@shape
def mirrored_modes(rng):
    return _bumps([0.5, 0.5], [[3.0, -2, 1, 1, 1], [-3.0, 2, 1, 1, 1]], [0.05, 0.05], rng)


@shape
def variance_components(rng):
    """Two group scales, one of them barely identified, and the noise."""

    def log_density(x):
        first, second, noise = np.exp(2 * x.T)
        strata = [(85, first + noise / 10, 0.17), (60, second + noise / 2, 0.3), (770, noise, 0.52)]
        fit = sum(-count / 2 * (np.log(v) + seen / v) for count, v, seen in strata)
        return fit + log_half_normal(x).sum(axis=1)

    axes = [np.linspace(-2, -0.3, 70), np.linspace(-14, 0, 200), np.linspace(-0.46, -0.2, 50)]
    return by_quadrature(log_density, axes, rng)


@shape
def smooth_scales(rng):
    """Amplitude, lengthscale and noise of a Matérn process, by Whittle's likelihood."""
    frequency = np.arange(1, 25) * 0.6

    def spectrum(x):
        amplitude, length, noise = np.exp(x.T)[:, :, None]
        return 40 * amplitude**2 * length / (1 + (length * frequency) ** 2 / 5) ** 3 + noise**2

    seen = spectrum(np.log([[1, 1, 0.3]])) * rng.exponential(size=frequency.size)

    def log_density(x):
        power = spectrum(x)
        prior = log_half_normal(x[:, ::2]).sum(axis=1) + 4 * x[:, 1] - 3 * np.exp(x[:, 1])
        white_noise = 150 * (x[:, 2] + 0.045 * np.exp(-2 * x[:, 2]))
        return prior - (np.log(power) + seen / power).sum(axis=1) - white_noise

    axes = [np.linspace(-1.5, 1.8, 90), np.linspace(-1.2, 1.5, 90), np.linspace(-1.5, -0.85, 50)]
    return by_quadrature(log_density, axes, rng)


def _log_gammas(size, rng):
    """Skewed log scales, each shifted by the one before."""
    power = np.linspace(1, 8, size)
    mixing = np.eye(size) + 0.4 * np.eye(size, k=1)
    unmixing = np.linalg.inv(mixing)

    def log_density(x):
        z = x @ unmixing
        return (power * z - np.exp(z) - special.gammaln(power)).sum(axis=1)

    return Shape(log_density, np.log(rng.gamma(power, size=(100_000, size))) @ mixing)


@shape
def six_scales(rng):
    return _log_gammas(6, rng)


@shape
def sixteen_scales(rng):
    return _log_gammas(16, rng)


def forty_scales():
    return _log_gammas(40, np.random.default_rng(0))


def _changepoint(y, rng):
    steps, sums = len(y), np.cumsum(y)

    def log_density(x):
        k = np.clip(x[:, 0], 1, steps - 1).astype(int)
        squares = y @ y - sums[k - 1] ** 2 / k - (sums[-1] - sums[k - 1]) ** 2 / (steps - k)
        fit = -steps * x[:, 1] - squares * np.exp(-2 * x[:, 1]) / 2 - np.log(k * (steps - k)) / 2
        return np.where(k == x[:, 0], fit, -np.inf)

    log_sds = np.log(y.std()) + np.linspace(-6, 5, 100) / np.sqrt(steps)
    return by_quadrature(log_density, [np.arange(1.0, steps), log_sds], rng, (0,), (steps // 2, 0))


@shape
def changepoint(rng):
    return _changepoint(3 * rng.normal(size=120) + 2 * (np.arange(120) > 30), rng)


@shape
def faint_changepoint(rng):
    return _changepoint(rng.normal(size=10_000) + 0.06 * (np.arange(10_000) > 8000), rng)


@shape
def two_changes_in_variance(rng):
    """Either change can be the changepoint, and the scales swap between the two."""
    half = rng.normal(size=150) * np.where(np.arange(150) < 100, 1, 3)
    squares = np.cumsum(np.append(half, half[::-1]) ** 2)

    def log_density(x):
        k = np.clip(x[:, 0], 10, 290).astype(int)
        sums = np.column_stack([squares[k - 1], squares[-1] - squares[k - 1]])
        fit = -np.column_stack([k, 300 - k]) * x[:, 1:] - sums * np.exp(-2 * x[:, 1:]) / 2
        return np.where(k == x[:, 0], fit.sum(axis=1), -np.inf)

    log_sds = np.linspace(-0.5, 1.2, 80)
    return by_quadrature(
        log_density, [np.arange(10.0, 291), log_sds, log_sds], rng, (0,), (150, 0, 0)
    )


@shape
def indicators(rng):
    """The first of four indicators moves the continuous coordinate by many sds."""
    chance = np.array([0.3, 0.5, 0.9, 0.05])

    def log_density(x):
        on = x[:, :4]
        prior = np.where(on == 1, np.log(chance), np.where(on == 0, np.log1p(-chance), -np.inf))
        return prior.sum(axis=1) + normal(x[:, 4], on @ [8, 0.5, 0.3, 0], 0.4)

    on = 1.0 * (rng.random((REFERENCE_DRAWS, 4)) < chance)
    draws = np.column_stack([on, rng.normal(on @ [8, 0.5, 0.3, 0], 0.4)])
    return Shape(log_density, draws, discrete=(0, 1, 2, 3))


@shape
def count_and_rate(rng):
    """An unbounded count that ranges far wider than it does at any one rate."""

    def log_density(x):
        count, log_rate = x.T
        poisson = count * log_rate - np.exp(log_rate) - special.gammaln(count + 1)
        return np.where(count >= 0, poisson + normal(log_rate, 6, 0.2), -np.inf)

    log_rate = rng.normal(6, 0.2, REFERENCE_DRAWS)
    draws = np.column_stack([rng.poisson(np.exp(log_rate)), log_rate])
    return Shape(log_density, draws, discrete=(0,), start=(403, 6))


@shape
def only_a_count(rng):
    exact = stats.poisson(3.5)
    draws = exact.rvs((REFERENCE_DRAWS, 1), rng)
    return Shape(lambda x: exact.logpmf(x[:, 0]), draws, discrete=(0,))
