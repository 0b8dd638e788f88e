"""Mixtures of multivariate Student-t distributions. Points are columns: ``(d, n)``."""

from dataclasses import dataclass
from functools import cached_property
from math import lgamma
from typing import Self

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.weights import effective_size, log_sum, normalized

_EM_STEPS = 12
_EM_POINTS = 100  # for each component and coordinate
_CAUCHY_SHARE = 0.04


@dataclass(frozen=True)
class StudentMixture:
    """Components with shares ``(K,)``, means ``(K, d)``, scale roots ``(K, d, d)`` and dfs."""

    shares: Array
    means: Array
    roots: Array
    dfs: Array

    @classmethod
    def fit(cls, points: Array, weights: Array, components: int, rng: np.random.Generator) -> Self:
        """Fit near-Gaussian components to standardised points, and add a defensive Cauchy one."""
        whole = _moments(points, weights[None], np.eye(len(points)))
        shares, means, covariances = whole
        if components > 1:
            shares, means, covariances = _em(points, weights, components, whole[2][0], rng)
        return cls(
            np.append((1 - _CAUCHY_SHARE) * shares, _CAUCHY_SHARE),
            np.vstack([means, whole[1]]),
            np.linalg.cholesky(np.vstack([covariances, 2 * whole[2]])),
            np.append(np.full(len(shares), 4.0 + 4 * len(points)), 1.0),
        )

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent draws, grouped by component."""
        groups = []
        counts = rng.multinomial(count, self.shares)
        for size, mean, root, df in zip(counts, self.means, self.roots, self.dfs):
            spread = np.sqrt(df / rng.chisquare(df, size))
            groups.append(mean[:, None] + root @ rng.standard_normal((len(mean), size)) * spread)
        return np.hstack(groups)

    def log_density(self, points: Array) -> Array:
        """Return the normalised log density at each point."""
        dfs = self.dfs[:, None]
        distances = _squared_distances(points, self.means, self.roots)
        return log_sum(self._log_peaks - (dfs + len(points)) / 2 * np.log(1 + distances / dfs))

    @cached_property
    def _log_peaks(self) -> Array:
        half = self.means.shape[1] / 2
        constants = [
            lgamma(v / 2 + half) - lgamma(v / 2) - half * np.log(np.pi * v) for v in self.dfs
        ]
        return (np.log(self.shares) + constants - np.linalg.slogdet(self.roots)[1])[:, None]


def _em(
    points: Array, weights: Array, components: int, overall: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return the shares, means and covariances of a Gaussian mixture, by weighted EM."""
    most = _EM_POINTS * components * (1 + len(points))
    if len(weights) > most:
        kept = rng.random(len(weights)) < most * weights
        points, weights = points[:, kept], normalized(np.log(weights[kept].clip(min=1 / most)))
    # Seeds that are far from the mean are more likely, since the tails need components most.
    chance = weights * (points**2).sum(axis=0)
    means = points[:, rng.choice(len(weights), components, p=chance / chance.sum())].T
    shares = np.full(components, 1 / components)
    covariances = np.tile(overall, (components, 1, 1))
    for _ in range(_EM_STEPS):
        roots = np.linalg.cholesky(covariances)
        log_peaks = np.log(shares) - np.linalg.slogdet(roots)[1]
        log_terms = log_peaks[:, None] - _squared_distances(points, means, roots) / 2
        owned = np.exp(np.maximum(log_terms - log_terms.max(axis=0), -50))
        shares, means, covariances = _moments(
            points, owned * (weights / owned.sum(axis=0)), overall
        )
    return shares, means, covariances


def _moments(points: Array, owned: Array, prior: Array) -> tuple[Array, Array, Array]:
    """Return each component's share, mean and covariance, from its weights ``(K, n)``.

    A few imaginary points with the prior covariance keep a component from collapsing.
    """
    shares = owned.sum(axis=1)
    means = owned @ points.T / shares[:, None]
    centred = points - means[:, :, None]
    scatter = (centred * owned[:, None]) @ centred.transpose(0, 2, 1)
    imaginary = 2 / effective_size(owned.sum(axis=0))
    covariances = (scatter + imaginary * prior) / (shares + imaginary)[:, None, None]
    return shares / shares.sum(), means, covariances


def _squared_distances(points: Array, means: Array, roots: Array) -> Array:
    whitened = np.linalg.inv(roots) @ (points - means[:, :, None])
    return np.einsum("kdn,kdn->kn", whitened, whitened)
