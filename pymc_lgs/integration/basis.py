"""Changes of variables that keep the digits of a problem, or make its precision diagonal."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pymc_lgs.precision.columns import monomials_at
from pymc_lgs.precision.gram import Terms
from pymc_lgs.problem.parametric import (
    CONSTANT,
    DenseProduct,
    Entries,
    ParametricMap,
    ParametricProblem,
)
from pymc_lgs.runtime.arrays import Array, distinct

_DIAGONALISED_SIZES = range(8, 1500)


class Basis(NamedTuple):
    """The substitution ``z = origin + axes @ d``. None stands for zero and for the identity."""

    origin: Array | None = None
    axes: Array | None = None

    def then(self, axes: Array) -> "Basis":
        """Follow this substitution by ``d = axes @ e``."""
        return Basis(self.origin, axes if self.axes is None else self.axes @ axes)

    def log_jacobian(self) -> float:
        """Return what to add to a log integral over ``d`` to get that over ``z``."""
        return 0.0 if self.axes is None else float(np.linalg.slogdet(self.axes)[1])

    def substituted(self, problem: ParametricProblem) -> ParametricProblem:
        """Return the same log density as a function of ``d``."""
        blocks = tuple(
            block._replace(
                residual=self.substituted_map(block.residual),
                partner=None if block.partner is None else self.substituted_map(block.partner),
            )
            for block in problem.blocks
        )
        return replace(problem, blocks=blocks, remainder=self.substituted_map(problem.remainder))

    def substituted_map(self, form: ParametricMap) -> ParametricMap:
        """Return the same vector as a function of ``d``."""
        if self.origin is None and self.axes is None:
            return form
        products = [each._replace(inner=self.substituted_map(each.inner)) for each in form.products]
        is_latent = form.entries.column != CONSTANT
        latent, pieces = form.entries.take(is_latent), [form.entries.take(~is_latent)]
        if self.origin is not None:
            offsets = latent.value * self.origin[latent.column]
            pieces.append(latent._replace(column=np.full(len(offsets), CONSTANT), value=offsets))
        if self.axes is None:
            pieces.append(latent)
        else:
            every = np.arange(len(self.axes))
            identity = ParametricMap(len(every), Entries(every, every, np.ones(len(every))))
            ids = latent.coefficient_ids()
            for each in np.unique(ids):
                products.append(DenseProduct(latent.take(ids == each), self.axes, identity))
        return ParametricMap(form.rows, Entries.joined(pieces), tuple(products))


def diagonalised(terms: Terms, size: int, reference: Array) -> tuple[Terms, Array] | None:
    """Find a basis in which most latents are not neighbours.

    Those latents must involve only two products of coefficients among themselves, as the slopes
    of a regression do. The others, such as an intercept, keep their own coordinates. This gains
    3x on the benchmark's "regression, 2,000 x 300".

    Returns
    -------
    tuple or None
        The terms over ``d`` and the basis, where ``z = basis @ d``. None if there is no such basis.
    """
    if size not in _DIAGONALISED_SIZES:
        return None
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

    scales = monomials_at(table[:, pair], reference)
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
