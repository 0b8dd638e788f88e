"""Gaussian distributions around a given centre, each with its textbook density."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import sparse
from scipy.linalg import helmert

from tests.fuzz import densities, parameters
from tests.fuzz.densities import HALF_LOG_TWO_PI, products, summed, total
from tests.fuzz.draft import Free
from tests.fuzz.parameters import cholesky_factor, covariance, persistence, scale
from tests.fuzz.shaping import as_matrix, as_vector, at_most, fitted
from tests.fuzz.twin import Twin, flat


class Distribution(NamedTuple):
    """`make(name, **options)` adds it to a model; `density` takes a value, then `operands`."""

    make: Callable
    support: Free
    density: Callable
    operands: list


def normal(draft, centre):
    shape = centre.shape
    if draft.one_in(4) and len(shape) < 3:
        shape = (draft.integer(1, 3), *shape)
    spread, keyword = scale(draft, shape), draft.step(["sigma", "sigma", "tau"])
    power = 1 if keyword == "sigma" else -0.5
    return Distribution(
        partial(pm.Normal, mu=centre.symbolic, shape=shape, **{keyword: spread.symbolic}),
        Free(shape),
        lambda x, mean, spread: densities.normal(x - mean, spread**power),
        [centre, spread],
    )


def log_normal(draft, centre):
    sd = scale(draft, centre.shape)
    return Distribution(
        partial(pm.LogNormal, mu=centre.symbolic, sigma=sd.symbolic, shape=centre.shape),
        Free(centre.shape, backward=parameters.exponential_map),
        lambda x, mean, sd: total(densities.normal(np.log(x) - mean, sd), summed(-np.log(x))),
        [centre, sd],
    )


def _spread(draft, size, keywords):
    """Return a keyword, its argument, and the covariance that they stand for."""
    keyword = draft.step(keywords)
    given = (cholesky_factor if keyword == "chol" else covariance)(draft, size)
    convert = {"cov": np.asarray, "tau": np.linalg.inv, "chol": lambda root: root @ root.T}[keyword]
    return keyword, given.symbolic, Twin(None, lambda p: convert(given(p)[..., 0]), given.shape)


def _vectors(draft, centre):
    centre = centre if centre.ndim else centre[None]
    return centre if centre.shape[-1] <= 140 else fitted(draft, centre, (draft.length(140),))


def mv_normal(draft, centre):
    centre = _vectors(draft, centre)
    keyword, given, cov = _spread(draft, centre.shape[-1], ["cov", "chol", "tau"])
    options = {keyword: given}
    if keyword == "chol" and draft.one_in(3):
        options = {"chol": given.T, "lower": False}
    return Distribution(
        partial(pm.MvNormal, mu=centre.symbolic, shape=centre.shape, **options),
        Free(centre.shape),
        lambda x, mean, cov: densities.mv_normal(x - mean, cov),
        [centre, cov],
    )


def stacked_mv_normal(draft, centre):
    centre = _vectors(draft, as_matrix(draft, at_most(draft, centre, 140)))
    matrices = parameters.positive_definite(draft.rng, centre.shape[1], centre.shape[:1])
    keyword, given = draft.step(["cov", "tau"]), draft.data(matrices) * scale(draft)
    convert = np.asarray if keyword == "cov" else np.linalg.inv
    return Distribution(
        partial(pm.MvNormal, mu=centre.symbolic, shape=centre.shape, **{keyword: given.symbolic}),
        Free(centre.shape),
        lambda x, mean, given: densities.mv_normal(x - mean, convert(given[..., 0])),
        [centre, given],
    )


def matrix_normal(draft, centre):
    centre = as_matrix(draft, at_most(draft, centre, 140))
    options, covs = {}, []
    for side, size in zip(["row", "col"], centre.shape):
        keyword, options[side + keyword], cov = _spread(draft, size, ["cov", "chol"])
        covs.append(cov)
    return Distribution(
        partial(pm.MatrixNormal, mu=centre.symbolic, shape=centre.shape, **options),
        Free(centre.shape),
        lambda x, mean, *covs: densities.mv_normal(flat(x - mean), np.kron(*covs)),
        [centre, *covs],
    )


def kronecker_normal(draft, centre):
    centre = as_vector(at_most(draft, centre, 140))
    sizes, keyword = as_matrix(draft, centre).shape, draft.pick("cov", "chol")
    _, given, covs = zip(*(_spread(draft, size, [keyword]) for size in sizes))
    sd, identity = scale(draft) * draft.pick(1, 0), np.eye(centre.size)
    options = {f"{keyword}s": given, "sigma": sd.symbolic, "shape": centre.shape}
    return Distribution(
        partial(pm.KroneckerNormal, mu=centre.symbolic, **options),
        Free(centre.shape),
        lambda x, mean, sd, *covs: densities.mv_normal(x - mean, np.kron(*covs) + sd**2 * identity),
        [centre, sd, *covs],
    )


def _series_shape(centre, shortest):
    length = max((centre.shape or (0,))[-1], shortest)
    return (*centre.shape[-2:-1], length)


def walk(draft, centre):
    shape = _series_shape(centre, 2)
    start, drift = fitted(draft, centre, shape[:-1]), fitted(draft, centre, ()) * 0.3
    first_sd, sd = scale(draft), scale(draft, shape[:-1])
    first = pm.Normal.dist(start.symbolic, first_sd.symbolic, shape=shape[:-1])

    def density(x, start, drift, first_sd, sd):
        steps = densities.normal(np.diff(x, axis=-2) - drift, sd[..., None, :])
        return total(densities.normal(x[..., 0, :] - start, first_sd), steps)

    options = {"mu": drift.symbolic, "sigma": sd.symbolic, "init_dist": first, "shape": shape}
    make = partial(pm.GaussianRandomWalk, **options)
    return Distribution(make, Free(shape), density, [start, drift, first_sd, sd])


def vector_walk(draft, centre):
    size = draft.integer(2, 3)
    shape = (max(centre.size // size, 2), size)
    drift = fitted(draft, centre, (size,))
    keyword, given, cov = _spread(draft, size, ["cov", "chol", "tau"])
    first_cov = parameters.positive_definite(draft.rng, size)
    first = pm.MvNormal.dist(np.zeros(size), first_cov)

    def density(x, drift, cov):
        steps = densities.mv_normal(np.diff(x, axis=0) - drift, cov)
        return total(densities.mv_normal(x[0], first_cov), steps)

    options = {"mu": drift.symbolic, keyword: given, "init_dist": first, "shape": shape}
    make = partial(pm.MvGaussianRandomWalk, **options)
    return Distribution(make, Free(shape), density, [drift, cov])


def autoregressive(draft, centre):
    order, constant = draft.integer(1, 3), draft.one_in(2)
    shape = _series_shape(centre, order + 1)
    rhos, sd = persistence(draft, (constant + order,)) / order, scale(draft)
    start = fitted(draft, centre, (order,))
    first = pm.Normal.dist(start.symbolic, 1.3, shape=(*shape[:-1], order))

    def density(x, start, rhos, sd):
        expected = constant * rhos[0]
        for lag, rho in enumerate(rhos[int(constant) :], 1):
            expected = expected + rho * x[..., order - lag : -lag, :]
        steps = densities.normal(x[..., order:, :] - expected, sd)
        return total(densities.normal(x[..., :order, :] - start, 1.3), steps)

    options = {"constant": constant, "ar_order": order, "init_dist": first, "shape": shape}
    make = partial(pm.AR, rho=rhos.symbolic, sigma=sd.symbolic, **options)
    return Distribution(make, Free(shape), density, [start, rhos, sd])


def euler_maruyama(draft, centre):
    shape = (max(centre.size, 2),)
    level, pull, sd = fitted(draft, centre, ()), scale(draft) * 0.7, scale(draft) * 1.1

    def density(x, level, pull, sd):
        steps = densities.normal(np.diff(x, axis=0) - 0.1 * pull * (level - x[:-1]), sd * 0.1**0.5)
        return total(densities.normal(x[0], 1.3), steps)

    make = partial(
        pm.EulerMaruyama,
        dt=0.1,
        sde_fn=lambda x, level, pull, sd: (pull * (level - x), sd),
        sde_pars=[level.symbolic, pull.symbolic, sd.symbolic],
        init_dist=pm.Normal.dist(0, 1.3),
        shape=shape,
    )
    return Distribution(make, Free(shape), density, [level, pull, sd])


def _connected_graph(rng, size):
    nodes, links = np.arange(1, size), np.zeros((size, size), int)
    links[nodes, nodes - 1] = links[nodes, rng.integers(nodes)] = 1
    return links + links.T


def car(draft, centre):
    centre = fitted(draft, centre, (min(max(centre.size, 2), 300),))
    links = _connected_graph(draft.rng, centre.size) * 1.0
    given = draft.pick(np.asarray, sparse.csr_matrix)(links)
    alpha, tau, degrees = persistence(draft), scale(draft), links.sum(axis=0)

    def density(x, mean, alpha, tau):
        precision = tau * (np.diag(degrees) - alpha * links)
        # PyMC leaves out the powers of two pi and the determinant of the degrees.
        constant = 0.5 * (np.linalg.slogdet(precision)[1] - np.log(degrees).sum())
        return products(x - mean, precision @ (x - mean), constant)

    options = {"W": given, "alpha": alpha.symbolic, "tau": tau.symbolic, "shape": centre.shape}
    make = partial(pm.CAR, mu=centre.symbolic, **options)
    return Distribution(make, Free(centre.shape), density, [centre, alpha, tau])


def icar(draft, centre):
    size, sd = max(centre.size, 2), scale(draft)
    links, slack = _connected_graph(draft.rng, size), draft.pick(0.001, 0.03)
    ends = np.nonzero(np.tril(links))

    def density(x, sd):
        # PyMC normalises the term for the sum, but not the one for the differences.
        differences = (x[ends[0]] - x[ends[1]]) / sd
        return total(products(differences, differences), densities.normal(x.sum(0), slack * size))

    make = partial(pm.ICAR, W=links, sigma=sd.symbolic, zero_sum_stdev=slack)
    return Distribution(make, Free((size,)), density, [sd])


def zero_sum_normal(draft, centre):
    shape = tuple(max(n, 2) for n in centre.shape or (2,))
    axes, sd = draft.integer(1, len(shape)), scale(draft)
    bases = [np.eye(prod(shape[:-axes])), *(helmert(n).T for n in shape[-axes:])]
    support = Free(shape, basis=reduce(np.kron, bases))

    def density(x, sd):
        constant = -support.dimension * (np.log(sd) + HALF_LOG_TWO_PI)
        return total(products(x / sd, x / sd), summed(constant))

    make = partial(pm.ZeroSumNormal, sigma=sd.symbolic, n_zerosum_axes=axes, shape=shape)
    return Distribution(make, support, density, [sd])


def flat_prior(draft, centre):
    make = partial(pm.Flat, shape=centre.shape)
    return Distribution(make, Free(centre.shape), lambda x: summed(0.0), [])


_STRUCTURED = [mv_normal, stacked_mv_normal, matrix_normal, kronecker_normal]
_STRUCTURED += [walk, vector_walk, autoregressive, euler_maruyama, car]
PRIORS = [normal] * 12 + [flat_prior, mv_normal, zero_sum_normal] * 2 + [icar, *_STRUCTURED]
LIKELIHOODS = [normal] * 18 + [log_normal, mv_normal] * 2 + _STRUCTURED
IMPUTABLE = [normal, mv_normal, stacked_mv_normal, walk]
