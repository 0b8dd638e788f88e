"""A Gaussian whose elements come in sets, each with its own map of the latents."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.gaussian import Gaussian, Layout, SolvedGaussian
from pymc_lgs.solvers.linear_map import LinearMap
from pymc_lgs.solvers.problem import AffineMap
from pymc_lgs.solvers.solution import Solution


class PiecewiseGaussian(Gaussian):
    """Reads means and sds a set at a time, as for the columns of ``X @ B``, so `X` stays dense."""

    def __init__(
        self, solution: Solution, pieces: Sequence[tuple[Array, AffineMap]], layout: Layout
    ) -> None:
        self._solution, self._views = solution, [view for _, view in pieces]
        elements = np.concatenate([elements for elements, _ in pieces])
        self._places = np.empty_like(elements)
        self._places[elements] = np.arange(len(elements))
        super().__init__(self._joined(view(solution.mean) for view in self._views), layout)

    def _joined(self, vectors: Iterable[Array]) -> Array:
        return np.concatenate(list(vectors))[self._places]

    @cached_property
    def _whole(self) -> SolvedGaussian:
        matrix = sparse.vstack([view.matrix.tocsr() for view in self._views], format="csr")
        offset = self._joined(view.offset for view in self._views)
        return SolvedGaussian(self._solution, AffineMap(LinearMap.of(matrix[self._places]), offset))

    def _variances(self) -> Array:
        return self._joined(self._solution.variances(view.matrix) for view in self._views)

    def _covariance(self) -> Array:
        return self._whole._covariance()

    def _cholesky(self) -> Array | None:
        return self._whole._cholesky()

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return self._whole._deviations(count, rng)
