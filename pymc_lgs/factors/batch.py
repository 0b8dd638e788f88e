"""Factors of many matrices on one pattern."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from pymc_lgs.factors.base import Factor
from pymc_lgs.precision.parametric import Pattern, Values
from pymc_lgs.runtime.arrays import EPSILON, Array


class Batch(Factor):
    """A `Factor` with a batch as its last axis."""

    @abstractmethod
    def draw(self, which: Array, rng: np.random.Generator, wanted: Array | slice) -> Array:
        """Return, as a row, the `wanted` latents of a draw from each of the sorted members."""

    def covariances(self, row: Array, column: Array) -> Array:
        """Return `inverse_entries` for ``x = append(z, 1)``."""
        entries = np.zeros((len(row), len(self.peak)))
        latent = np.maximum(row, column) < self.size
        entries[latent] = self.inverse_entries(row[latent], column[latent])
        return entries

    def second_moments(self, pattern: Pattern) -> Array:
        """Return the expectation of ``outer(x, x)`` at each place of the matrices' pattern."""
        mean = with_constant(self.mean, 1.0)
        moments = self.covariances(pattern.row, pattern.column)
        return moments + mean[pattern.row] * mean[pattern.column]


class SymbolicFactor(Protocol):
    """The order and the fill of a pattern, found once for any values."""

    method: str
    floats: float
    """The largest array for each member of a batch."""
    cost: float
    """Roughly the seconds for one member of a batch."""
    solve_cost: float
    """Roughly the seconds for one of many columns that one factor solves for."""

    def factor(self, values: Values) -> Batch:
        """Factorise a batch of matrices, whose `values` are overwritten."""


class Stack(Batch):
    """Factors that were made one at a time. None stands for a matrix that has none."""

    def __init__(self, members: Sequence[Factor | None], size: int) -> None:
        self.size, self._members = size, members
        self.log_determinant = self._each(lambda member: member.log_determinant)
        self.peak, self.error = self._each(lambda m: m.peak), self._each(lambda m: m.error)

    @cached_property
    def mean(self) -> Array:
        """The mean of ``z``."""
        return self._each(lambda member: member.mean, self.size)

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        return self._by_column(lambda member, own: member.colour(own), columns)

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._by_column(lambda member, own: member.whiten(own), columns)

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        return self._by_column(lambda member, own: member.solve(own), columns)

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the factor's pattern."""
        return self._each(lambda member: member.inverse_entries(row, column), len(row))

    def draw(self, which: Array, rng: np.random.Generator, wanted: Array | slice) -> Array:
        """Return, as a row, the `wanted` latents of a draw from each of the sorted members."""
        draws = np.full((len(which), self.size), np.nan)
        ends = np.searchsorted(which, np.arange(1, len(self._members)))
        for member, own in zip(self._members, np.split(draws, ends)):
            if member is not None and len(own):
                own[:] = member.colour(rng.standard_normal(own.shape).T).T + member.mean
        return draws[:, wanted]

    def _each(self, read: Callable[[Factor], Array], *shape: int) -> Array:
        missing = np.full(shape, np.nan)
        return np.array([missing if member is None else read(member) for member in self._members]).T

    def _by_column(self, apply: Callable[[Factor, Array], Array], columns: Array) -> Array:
        pairs = zip(self._members, np.array_split(columns, len(self._members), axis=1))
        parts = [np.nan * own if member is None else apply(member, own) for member, own in pairs]
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def with_constant(columns: Array, value: float) -> Array:
    """Return columns over ``z`` as a copy over ``append(z, value)``."""
    padded = np.empty((len(columns) + 1, *columns.shape[1:]))
    padded[:-1], padded[-1] = columns, value
    return padded


def rounding_error(magnitudes: Array, squares: Array) -> Array:
    """Estimate the error in a log normaliser from the second moments of ``x``.

    Rounding changes ``M[i, j]`` by about ``eps * sqrt(magnitudes[i] * magnitudes[j])``, and the
    normaliser by that times the expectation of ``x[i] * x[j]``.
    """
    return EPSILON * np.einsum("i...,i...->...", magnitudes, squares)
