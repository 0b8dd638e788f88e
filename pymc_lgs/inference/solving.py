"""Solve an exact model in unknowns from which its latents can be read back."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.extract.columns import UnplannedError
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.factors.accuracy import TOLERANCE
from pymc_lgs.factors.base import Factor
from pymc_lgs.factors.choose import solve
from pymc_lgs.gaussian import Gaussian, Layout, SolvedGaussian
from pymc_lgs.graph.node import Node
from pymc_lgs.graph.ops import Label
from pymc_lgs.problem.fixed import AffineMap, LinearMap
from pymc_lgs.runtime.arrays import EPSILON, Array

NO_THETA = np.empty((1, 0))

_TRIVIAL_DENSE = 1000
_CHEAP_DENSE = 3000
_WORST_LOSS = 1e-5


class Solved:
    """An exact model and its solution, from which any affine node can be read."""

    def __init__(self, split: SplitModel) -> None:
        try:
            with np.errstate(all="ignore"):
                problem = split.problem.at(split.coefficients(NO_THETA)[0])
            self.solution = solve(problem)
        except FloatingPointError:
            raise split.not_finite() from None
        split.verify(NO_THETA[0])
        self.split = split
        self._checked: dict[Node, list[tuple[Array, AffineMap]]] = {}

    def gaussian(self, node: Node, layout: Layout) -> Gaussian:
        """Return the distribution of an affine node."""
        source, given = self, self.split
        try:
            pieces = self._pieces(node)
        except UnplannedError:
            # A running sum that no density uses is dense in these unknowns: solve in others.
            source = solved(SplitModel(given.traced, given.gaussian, given.terms, [node]), [node])
            pieces = source._pieces(node)
        if len(pieces) > 1:
            return PiecewiseGaussian(source.solution, pieces, layout)
        return SolvedGaussian(source.solution, pieces[0][1], layout)

    def _pieces(self, node: Node) -> list[tuple[Array, AffineMap]]:
        node = node.inputs[0] if isinstance(node.op, Label) else node
        if node in self._checked:
            return self._checked[node]
        extraction = self.split.extraction
        forms, ones = extraction.pieces(node), np.ones(len(extraction.table))
        return [(elements, form.at(ones, extraction.problem.size)) for elements, form in forms]

    def loss(self, latent: Node) -> float:
        """Return the relative rounding error of a latent that is read back from the unknowns."""
        self._checked[latent] = self._pieces(latent)
        [(_, view)], mean = self._checked[latent], self.solution.mean
        sizes = view.matrix.absolute()
        error, means = EPSILON * (sizes @ abs(mean) + abs(view.offset)), abs(view(mean))
        small = len(mean) <= _TRIVIAL_DENSE
        if not latent.size or (
            not small and error.max() <= TOLERANCE / 10 * np.median(means[:: 1 + len(means) // 999])
        ):
            return 0.0
        variances = self.solution.variances(view.matrix)
        loss = error / (means + np.sqrt(variances))
        # The solver keeps eight digits of a variance that cancels. Where it is cheap, keep more.
        if small:
            reach = sizes @ np.sqrt(self.solution.variances(LinearMap.identity(len(mean))))
            loss = np.maximum(loss, 100 * EPSILON * reach**2 / variances)
        return float(loss.max())


def solved(split: SplitModel, outputs: Sequence[Node] = ()) -> Solved:
    """Solve a model, in other unknowns if its own are not accurate.

    An innovation is a difference of states. Where it is far smaller than they are, rounding would
    swamp it, and the model is solved again: without the level in the states, or else in terms of
    the innovations themselves.
    """
    extraction, cheap = split.extraction, split.problem.size <= _CHEAP_DENSE
    if not extraction.implied:
        return Solved(split)
    again = partial(SplitModel, split.traced, split.gaussian, split.terms, outputs)
    has_alternative = cheap or extraction.has_joined_starts
    try:
        found = Solved(split)
    except UnidentifiedError:
        if not has_alternative:
            raise
    else:
        limit = TOLERANCE / 10 if has_alternative else _WORST_LOSS
        if not (swamped := [v.rv.name for v in split.latents if found.loss(v.input) > limit]):
            return found
        if not has_alternative:
            raise UnidentifiedError(
                f"The steps that {quoted(swamped)} makes are too small beside their running total "
                "for float64 to resolve. Take the level out of the sum, or centre the data."
            )
    return Solved(again(imply=False)) if cheap else solved(again(join_starts=False), outputs)


class PiecewiseGaussian(Gaussian):
    """Reads means and sds a set at a time, as for the columns of ``X @ B``, so `X` stays dense.

    That gains fivefold on the benchmark's row "sds of `X @ B`, 20,000 x 12".
    """

    def __init__(
        self, solution: Factor, pieces: Sequence[tuple[Array, AffineMap]], layout: Layout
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
