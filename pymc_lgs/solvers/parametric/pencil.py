"""Diagonalise a precision that mixes two constant matrices, once for all coefficients."""

import numpy as np
from scipy import linalg

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric import monomials
from pymc_lgs.solvers.parametric.labels import distinct
from pymc_lgs.solvers.parametric.reduction import Terms


def diagonalised(terms: Terms, size: int, reference: Array) -> tuple[Terms, Array] | None:
    """Find a basis in which most latents are not neighbours.

    Those latents must involve only two products of coefficients among themselves, as the slopes
    of a regression do. The others, such as an intercept, keep their own coordinates.

    Returns
    -------
    tuple or None
        The terms over ``d`` and the basis, where ``z = basis @ d``. None if there is no such basis.
    """
    row, column, value, monomial, table, magnitude = terms
    latent = row < size
    pair = np.argsort(-np.bincount(monomial[latent], minlength=table.shape[1]), kind="stable")[:2]
    foreign = latent & ~np.isin(monomial, pair)
    rotated = np.arange(size + 1) < size
    rotated[row[foreign & (row == column)]] = False
    inside = rotated[row] & rotated[column]
    nodes, rank = np.flatnonzero(rotated), np.cumsum(rotated) - 1
    count = len(nodes)
    if count < 0.75 * size or (inside & foreign).any():
        return None

    scales = monomials.evaluate(table[:, pair], reference)
    second = (monomial[inside] != pair[0]).astype(int)
    places = (second * count + rank[row[inside]]) * count
    matrices = np.bincount(places + rank[column[inside]], value[inside], len(pair) * count**2)
    matrices = matrices.reshape(-1, count, count) * scales[:, None, None]
    total = matrices.sum(axis=0)
    if not (scales.all() and np.isfinite(total).all()):
        return None
    try:
        shares, vectors = linalg.eigh(matrices[0], total, check_finite=False)
    except linalg.LinAlgError:
        return None
    # A share is known only to an absolute error, which grows with the total's condition.
    magnitudes = magnitude[inside] * np.abs(scales)[second]
    rounding = np.bincount(rank[row[inside]], magnitudes, count) @ vectors**2
    pieces = [
        (nodes, nodes, share / scale, np.full(count, each), rounding / abs(scale))
        for each, scale, share in zip(pair, scales, (shares, 1 - shares))
    ]

    across = rotated[row] != rotated[column]
    near = np.where(rotated[row], row, column)[across]
    far, far_monomial = (row + column)[across] - near, monomial[across]
    example, label = distinct([far, far_monomial])
    border = np.bincount(label * count + rank[near], value[across], len(example) * count)
    border = (border.reshape(-1, count) @ vectors).ravel()
    near, example = np.tile(nodes, len(example)), np.repeat(example, count)
    high, low = np.maximum(near, far[example]), np.minimum(near, far[example])
    pieces.append((high, low, border, far_monomial[example], np.zeros(len(border))))

    kept = ~inside & ~across
    pieces.append((row[kept], column[kept], value[kept], monomial[kept], magnitude[kept]))
    row, column, value, monomial, magnitude = map(np.concatenate, zip(*pieces))
    basis = np.eye(size)
    basis[np.ix_(nodes, nodes)] = vectors
    return Terms(row, column, value, monomial, table, magnitude), basis
