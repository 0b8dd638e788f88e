"""Exact predictions, with the noise of new observations kept out of the solver.

Such noise is independent of everything else. As unknowns of the problem it would multiply its
size, and the variance of every prediction would take a solve. Keeping it out gains over a
hundredfold on the benchmark's row "`predictive`, 500,000 rows".
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.factors.choose import solve
from pymc_lgs.gaussian import Gaussian, Layout, NoisyGaussian, SolvedGaussian
from pymc_lgs.graph.node import Node
from pymc_lgs.problem.fixed import AffineMap, Block
from pymc_lgs.problem.linear_map import LinearMap, Part
from pymc_lgs.problem.parametric import forms_of
from pymc_lgs.problem.parametric_map import ParametricMap
from pymc_lgs.runtime.arrays import Array


def isolated_columns(extraction: Extraction, normals: Sequence[Node]) -> Array:
    """Mark the unknowns that are elements of standard `normals` and that no other density reads."""
    problem = extraction.problem
    forms = [problem.remainder, *(form for block in problem.blocks for form in forms_of(block))]
    uses = np.sum([_uses(form, problem.size) for form in forms], axis=0)
    isolated = np.zeros(problem.size + 1, bool)
    for normal in normals:
        form = extraction.form(normal)
        _, column, value, _ = form.entries
        if len(column) == normal.size and not form.products and (value == 1).all():
            isolated[column] = uses[column] == 1
    return isolated[:-1]


class Predictions:
    """The solution of an exact problem, less its `isolated` columns."""

    def __init__(self, extraction: Extraction, isolated: Array) -> None:
        self._ones, self._size = np.ones(len(extraction.table)), len(isolated)
        problem, kept = extraction.problem.at(self._ones), np.flatnonzero(~isolated)
        self._kept, self._isolated = kept, np.flatnonzero(isolated)
        blocks = tuple(
            Block(_over(residual, kept), weights, partner and _over(partner, kept))
            for residual, weights, partner in problem.blocks
        )
        self._solution = solve(
            replace(
                problem,
                size=len(kept),
                blocks=tuple(b for b in blocks if b.partner or b.residual.matrix.parts),
                name_columns=lambda positions: problem.name_columns(kept[positions]),
                linear=None if problem.linear is None else problem.linear[kept],
            )
        )

    def gaussian(self, form: ParametricMap, layout: Layout) -> Gaussian:
        """Return the distribution of an affine form."""
        view = form.at(self._ones, self._size)
        signal = SolvedGaussian(self._solution, _over(view, self._kept), layout)
        loadings = _over(view, self._isolated).matrix
        return NoisyGaussian(signal, _Noise(loadings)) if loadings.parts else signal


class _Noise(Gaussian):
    """A matrix times standard normals."""

    def __init__(self, loadings: LinearMap) -> None:
        super().__init__(np.zeros(loadings.shape[0]))
        self._matrix = loadings.toarray() if loadings.split()[0] else loadings.tocsr()

    def _variances(self) -> Array:
        return (self._matrix * self._matrix).sum(axis=1)

    def _covariance(self) -> Array:
        product = self._matrix @ self._matrix.T
        return product if isinstance(product, np.ndarray) else product.toarray()

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return (self._matrix @ rng.standard_normal((self._matrix.shape[1], count))).T


def _uses(form: ParametricMap, size: int) -> Array:
    own = np.bincount(form.entries.column % (size + 1), minlength=size + 1)
    return sum((_uses(product.inner, size) for product in form.products), own)


def _over(affine: AffineMap, columns: Array) -> AffineMap:
    """Return the map with the other columns at zero."""
    rows, size = affine.matrix.shape
    if len(columns) == size:
        return affine
    parts = []
    for values, mixing in affine.matrix.parts:
        if mixing is None and sparse.issparse(values):
            parts += [Part(chosen)] if (chosen := values[:, columns]).nnz else []
            continue
        chosen = (sparse.eye_array(size, format="csr") if mixing is None else mixing)[:, columns]
        parts += [Part(values, chosen)] if chosen.nnz else []
    return AffineMap(LinearMap((rows, len(columns)), tuple(parts)), affine.offset)
