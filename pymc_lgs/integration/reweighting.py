"""Express the precision at any coefficients as the reference's, rescaled and reweighted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.precision.columns import joined_monomials, monomials_at
from pymc_lgs.precision.gram import Gram
from pymc_lgs.runtime.arrays import Array, distinct


class Reweighting(NamedTuple):
    """``diag(s) @ Q(c) @ diag(s) = sum(w[k] * Q[k])``, with every ``Q[k]`` semidefinite.

    At the reference, the scales ``s`` and the weights ``w`` are 1. An *amplitude* is the multiple
    that an extended column carries, the root of its block's weight included, relative to that at
    the reference. A scale is one over an amplitude and a weight is the squared ratio of two.
    Coefficients run along the first axis of every argument.
    """

    table: Array
    """For each amplitude, the coefficient of the weight and then the factors."""
    signs: Array
    """Those of the weights' coefficients at the reference."""
    at_reference: Array
    scale: Array
    """The amplitude that each latent is divided by."""
    ratio: Array
    """The two amplitudes of each weight."""
    weight: Array
    """The weight of each extended column whose weight can differ from 1."""
    gram: sparse.csr_array
    """The rows of the Gram matrix for those columns, over the latents."""
    by_latent: sparse.csr_array
    """Sums those columns into their latents."""

    def bounds(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the least and the greatest weight."""
        weights = self._weights(self._amplitudes(coefficients))
        return weights.min(axis=0, initial=1.0), weights.max(axis=0, initial=1.0)

    def at(self, coefficients: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the scales, and a function that multiplies by ``sum((w[k] - 1) * Q[k])``."""
        amplitudes = self._amplitudes(coefficients)
        excess = (self._weights(amplitudes) - 1)[self.weight]

        def change(columns: Array) -> Array:
            return self.by_latent @ (excess * (self.gram @ columns))

        return (1 / amplitudes)[self.scale], change

    def _amplitudes(self, coefficients: Array) -> Array:
        return _absolute(self.table, self.signs[:, None], coefficients) / self.at_reference[:, None]

    def _weights(self, amplitudes: Array) -> Array:
        # The product with 0 passes on an amplitude that is not finite.
        return (amplitudes[self.ratio[0]] / amplitudes[self.ratio[1]]) ** 2 + 0 * amplitudes.sum(0)


def reweighting(grams: list[Gram], size: int, reference: Array) -> Reweighting | None:
    """Find a `Reweighting`, or None if there is none."""
    columns, tables, pairs, start = [], [], [], 0
    for left, coefficient, i, j, value, sign, _ in grams:
        latent = left.column[i] < size
        if not latent.any():
            continue
        # A Potential such as ``-0.5 / sd**2 * squares`` has a negative coefficient and weight.
        if not sign * reference[coefficient] > 0:
            return None
        own = left.column < size
        number = np.cumsum(own) - 1 + start
        pairs.append((number[i[latent]], number[j[latent]], sign * value[latent]))
        columns.append(left.column[own])
        tables.append(np.vstack([np.full(len(own), coefficient), left.factors])[:, own])
        start += int(own.sum())
    i, j, value = map(np.concatenate, zip(*pairs))
    column = np.concatenate(columns)
    table = np.vstack(
        [np.concatenate([t[0] for t in tables]), joined_monomials([t[1:] for t in tables])]
    )
    example, amplitude = distinct(table)
    table = table[:, example]
    signs = np.sign(reference[table[0]])
    at_reference = _absolute(table, signs, reference)

    # Scale so that the best connected columns keep the weight 1: each latent by its own, which
    # suits a non-centred model, or else all by the same, which suits a centred one. Last, count
    # only links between unlike amplitudes, for a field whose own prior has the most links.
    degree = np.bincount(np.concatenate([i, j]), minlength=start)
    unlike = np.bincount(np.concatenate([i, j]), np.tile(amplitude[i] != amplitude[j], 2), start)
    common = np.full(size, amplitude[degree.argmax()])

    def separate(links: Array) -> Array:
        order = np.lexsort((-links, column))
        latents, first = np.unique(column[order], return_index=True)
        scale = common.copy()
        scale[latents] = amplitude[order[first]]
        return scale

    for scale in (separate(degree), common, separate(unlike)):
        varies = amplitude != scale[column]
        ratio = np.array([amplitude, scale[column]]) * varies
        example, weight = distinct(ratio)
        if np.array_equal(weight[i], weight[j]):
            value = value * at_reference[amplitude[i]] * at_reference[amplitude[j]] / (1 + (i == j))
            places = (np.concatenate([i, j]), column[np.concatenate([j, i])])
            rows = sparse.csr_array((np.tile(value, 2), places), (start, size))[varies]
            by_latent = sparse.eye_array(size, format="csr")[:, column[varies]]
            return Reweighting(
                table,
                signs,
                at_reference,
                scale,
                ratio[:, example],
                weight[varies],
                rows,
                by_latent,
            )
    return None


def _absolute(table: Array, signs: Array, coefficients: Array) -> Array:
    return np.sqrt(signs * coefficients[table[0]]) * monomials_at(table[1:], coefficients)
