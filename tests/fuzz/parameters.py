"""What surrounds the latents: constants or, where the draft allows, hyperparameters."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

from tests.fuzz.densities import normal, summed, total
from tests.fuzz.draft import Free
from tests.fuzz.twin import Twin, alike, derived, fixed, product, with_module

_LKJ_ETA = 2.3


def exponential_map(u):
    return np.exp(u), u.sum()


def interval_map(low, high):
    def backward(u):
        return low + (high - low) * expit(u), np.log((high - low) * expit(u) * expit(-u)).sum()

    return backward


def _packed_cholesky_map(rows):
    """Each row holds its partial correlations, under tanh, and then its log sd."""

    def packed(u):
        value = []
        for row in np.split(u, np.flatnonzero(np.diff(rows)) + 1):
            length = np.exp(row[-1])
            for v in row[:-1]:
                value.append(length * np.tanh(v))
                length = length / np.cosh(v)
            value.append(length)
        return np.array(value)

    def backward(u):
        slopes = [packed(u + 1e-30j * step).imag / 1e-30 for step in np.eye(len(u))]
        return packed(u), np.linalg.slogdet(slopes)[1]

    return backward


# name: (the distribution, the inverse of its transform, its log density)
_HYPERPRIORS = {
    "positive": (
        lambda name, shape: pm.Exponential(name, 1.3, shape=shape),
        exponential_map,
        lambda x: summed(np.log(1.3) - 1.3 * x),
    ),
    "bounded": (
        lambda name, shape: pm.Uniform(name, -0.9, 0.9, shape=shape),
        interval_map(-0.9, 0.9),
        lambda x: summed(np.full_like(x, -np.log(1.8))),
    ),
    "real": (
        lambda name, shape: pm.Laplace(name, 0.1, 1.3, shape=shape),
        None,
        lambda x: summed(-abs(x - 0.1) / 1.3 - np.log(2.6)),
    ),
    "binary": (
        lambda name, shape: pm.Bernoulli(name, 0.7, shape=shape),
        None,
        lambda x: summed(np.log(np.where(x, 0.7, 0.3))),
    ),
    "logarithm": (
        lambda name, shape: pm.Normal(name, 0.1, 1.3, shape=shape),
        None,
        lambda x: normal(x - 0.1, 1.3),
    ),
}


def wants_hyperparameter(draft):
    return draft.allows_hyperparameters and draft.one_in(2)


def hyperparameter(draft, kind, shape=()):
    # Sharing one between several places is what makes its powers and products meet.
    earlier = [x for name, x in draft.hyperparameters if name.startswith(kind) and x.shape == shape]
    if earlier and (draft.one_in(2) or len(draft.hyperparameters) > 4):
        return draft.pick(*earlier)
    name, (make, backward, density) = draft.name(kind), _HYPERPRIORS[kind]
    make(name, shape)
    x = draft.declare(name, Free(shape, backward=backward))
    draft.add_term(density, x)
    draft.hyperparameters.append((name, x))
    draft.recipe.append(f"{name}{shape}")
    return x


def _spread(draft, kind, shape):
    """Return one hyperparameter for all elements, for each group, or for each element."""
    if not shape or draft.one_in(2):
        return hyperparameter(draft, kind)
    if draft.one_in(3):
        return hyperparameter(draft, kind, shape[-1:] if np.prod(shape) > 140 else shape)
    return hyperparameter(draft, kind, (3,))[draft.rng.integers(3, size=shape)]


def _regression(draft, kind, shape):
    design = draft.noise((*shape, 2), 0.5)
    return product("...j,j->...", pt.dot, design, hyperparameter(draft, kind, (2,)))


def _weights(draft, shape):
    return draft.data(draft.rng.uniform(0.4, 1.8, shape))


def scale(draft, shape=()):
    """Return something positive that broadcasts to `shape`."""
    shape = draft.part_of(shape)
    if not wants_hyperparameter(draft):
        return _weights(draft, shape) if shape or draft.one_in(2) else fixed(draft.pick(1, 2, 0.5))
    form = draft.step(["plain", "weighted", "divided", "in quadrature", "log-linear", "either"])
    if form == "log-linear":
        return with_module(lambda m, x: m.exp(x), _regression(draft, "logarithm", shape))
    sd, weights = _spread(draft, "positive", shape), _weights(draft, shape)
    match form:
        case "weighted":
            return sd * weights
        case "divided":
            return weights / sd
        case "in quadrature":
            return alike(lambda s, w: (s**2 + w) ** 0.5, sd, weights)
        case "either":
            return with_module(lambda m, s, w: m.where(w > 1, s, w), sd, weights)
    return sd


def coefficient(draft, shape=()):
    """Return something of either sign that broadcasts to `shape`."""
    shape = draft.part_of(shape)
    if not wants_hyperparameter(draft):
        if draft.one_in(4):
            return draft.data(draft.rng.integers(-2, 3, shape))
        if draft.one_in(6):
            draft.recipe.append("of many magnitudes")
            return draft.data(np.exp(-4 * draft.rng.standard_normal(shape) ** 2))
        return draft.noise(shape)
    match draft.step(["signed", "times data", "regression", "curve", "indicator", "scale"]):
        case "indicator":
            return _spread(draft, "binary", shape) * 1.3
        case "signed":
            return _spread(draft, "real", shape)
        case "times data":
            return _spread(draft, "real", shape) * draft.noise(shape) + 0.3
        case "regression":
            return _regression(draft, "real", shape)
        case "curve":
            return with_module(lambda m, x: m.sin(x), _regression(draft, "real", shape))
    return scale(draft, shape)


def persistence(draft, shape=()):
    """Return something of exactly this shape, inside (-1, 1)."""
    if wants_hyperparameter(draft):
        return hyperparameter(draft, "bounded", shape)
    return draft.data(draft.rng.uniform(-0.95, 0.95, shape))


def design(draft, shape):
    """Return a matrix, or a stack of them, that keeps a product at about the same magnitude."""
    values = draft.rng.standard_normal(shape) / np.sqrt(max(shape[-2:]))
    if draft.one_in(4):
        values = 3 * values * (draft.rng.random(shape) < 0.06)
    matrix = draft.data(values)
    if wants_hyperparameter(draft) and draft.one_in(2):
        return matrix * coefficient(draft, shape)
    return matrix


def positive_definite(rng, size, stack=()):
    root = rng.standard_normal((*stack, size, size))
    return root @ root.mT / size + 0.6 * np.eye(size)


def covariance(draft, size):
    matrix = draft.data(positive_definite(draft.rng, size))
    if not wants_hyperparameter(draft):
        return matrix
    match draft.step(["scaled", "with nugget", "kernel"]):
        case "scaled":
            return matrix * hyperparameter(draft, "positive")
        case "with nugget":
            return matrix + fixed(np.eye(size)) * scale(draft, (size,))
    places = np.cumsum(draft.rng.uniform(0.3, 1.0, size))
    distances = fixed(abs(places[:, None] - places)) / hyperparameter(draft, "positive")
    return with_module(lambda m, d: m.exp(-d), distances)


def cholesky_factor(draft, size):
    if not wants_hyperparameter(draft):
        return draft.data(np.linalg.cholesky(positive_definite(draft.rng, size)))
    if 2 <= size <= 4:
        return _lkj_factor(draft, size)
    cov = covariance(draft, size)
    return Twin(
        pt.linalg.cholesky(cov.symbolic),
        lambda points: np.linalg.cholesky(cov(points)[..., 0])[..., None],
        cov.shape,
    )


def _lkj_factor(draft, size):
    name, (rows, columns) = draft.name("lkj"), np.tril_indices(size)
    sd_dist = pm.Exponential.dist(1.3, shape=size)
    pm.LKJCholeskyCov(name, n=size, eta=_LKJ_ETA, sd_dist=sd_dist, compute_corr=False)
    packed = draft.declare(name, Free(rows.shape, backward=_packed_cholesky_map(rows)))

    def unpacked(values):
        factor = np.zeros((size, size, 1))
        factor[rows, columns] = values
        return factor

    def density(factor):
        sds, order = np.sqrt((factor**2).sum(axis=1)), np.arange(size)[:, None]
        pivots = np.diagonal(factor).T / sds
        correlation = (2 * _LKJ_ETA - 3 + size - order) * np.log(pivots)
        jacobian = np.log(pivots) - order * np.log(sds)
        return total(summed(correlation + jacobian), summed(-1.3 * sds))

    factor = derived(lambda x: pm.math.expand_packed_triangular(size, x), unpacked, packed)
    draft.add_term(density, factor)
    draft.hyperparameters.append((name, packed))
    draft.omits_constant = True
    draft.recipe.append(name)
    return factor
