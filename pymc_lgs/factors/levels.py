"""Run an `EliminationPlan` on a batch of matrices, with the batch in NumPy's inner loops.

Against a compiled factor for each matrix, this gains 4x on the benchmark's "eight schools", and
25x on "a scale for each of 40 groups".
"""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from pymc_lgs.factors.batch import Batch, rounding_error, with_constant
from pymc_lgs.precision.parametric import Pattern, Values
from pymc_lgs.runtime.arrays import Array, run_of

if TYPE_CHECKING:
    from pymc_lgs.factors.elimination import EliminationPlan, Level

_LARGE = 1e300
_INVERT_TOGETHER = 10


class LevelFactor(Batch):
    """The Cholesky factor of ``M`` over ``x = append(z, 1)``, whose last row solves for the mean.

    The dense tail has the batch as its first axis, as LAPACK needs.
    """

    def __init__(self, plan: "EliminationPlan", values: Values) -> None:
        self.size, self.method = plan.pattern.size, plan.method
        self._plan, self._magnitudes = plan, values.magnitudes
        self._columns: list[_LevelColumns] = []
        slots, tail = values.entries, values.dense
        count, order = slots.shape[1], len(plan.tail)
        if fill := plan.slot_count - len(slots):
            slots = np.concatenate([slots, np.zeros((fill, count))])
        self.log_determinant = np.zeros(count)
        for level in plan.levels:
            variance = 1 / slots.take(level.pivots, axis=0)
            entries = slots.take(level.slots, axis=0)
            ratios = variance.take(level.owner, axis=0)
            ratios *= entries
            products = ratios.take(level.left, axis=0)
            products *= entries.take(level.right, axis=0)
            slots[level.targets] -= level.by_target @ products
            self.log_determinant -= np.einsum("ij->j", np.log(variance))
            self._columns.append(_LevelColumns(level, variance, ratios, self.size + 1))

        from_slots = slots.take(plan.tail_slots, axis=0).T
        if tail is None:
            tail = np.zeros((count, order, order))
            tail.reshape(count, -1)[:, plan.tail_places] = from_slots
        else:
            tail.reshape(count, -1)[:, plan.tail_places] += from_slots
        # The constant's own pivot may have either sign.
        constant = tail[:, -1, -1].copy()
        tail[:, -1, -1] = _LARGE
        self._root = cholesky(tail)
        self._white_mean = -self._root[:, -1, :-1].T
        pivots = np.einsum("bii->ib", self._root)[:-1]
        self.log_determinant += 2 * np.einsum("ij->j", np.log(pivots))
        self.peak = (np.einsum("ij,ij->j", self._white_mean, self._white_mean) - constant) / 2

    @cached_property
    def mean(self) -> Array:
        """The mean of ``z``."""
        point = with_constant(np.zeros((self.size, len(self.peak))), 1.0)
        point[self._plan.tail[:-1]] = self._unwhiten(self._white_mean.copy())
        return self._substituted_back(point)

    @cached_property
    def error(self) -> Array:
        """An estimate from an ``x`` that steps one conditional sd away from 0 at every node.

        As in LINPACK's condition estimator, the steps add up along a weakly held direction. So the
        squares of ``x`` estimate the second moments, at the cost of one substitution.
        """
        white, point = self._white_mean, np.ones(self._magnitudes.shape)
        point[self._plan.tail[:-1]] = self._unwhiten(white + np.copysign(1.0, white))
        for own in reversed(self._columns):
            pull = own.pull(point, own.ratios)
            point[own.level.pivots] = np.copysign(np.sqrt(own.variance), -pull) - pull
        return rounding_error(self._magnitudes, point**2)

    def draw(self, which: Array, rng: np.random.Generator, wanted: Array | slice) -> Array:
        """Return, as a row, the `wanted` latents of a draw from each of the sorted members."""
        point, white = np.empty((self.size + 1, len(which))), self._white_mean[:, which]
        white += rng.standard_normal(white.shape)
        point[self._plan.tail[:-1]], point[-1] = self._unwhiten(white, which), 1.0
        # A level depends only on later ones.
        first = self._plan.depth[wanted].min(initial=len(self._columns))
        for own in reversed(self._columns[first:]):
            steps = np.sqrt(own.variance).take(which, axis=1)
            steps *= rng.standard_normal(steps.shape)
            point[own.level.pivots] = steps - own.pull(point, own.ratios.take(which, axis=1))
        return point[:-1][wanted].T

    def colour(self, columns: Array) -> Array:
        """Multiply by the root of the covariance."""
        work = self._scaled(with_constant(columns, 0.0), 0.5, self.tail_root[:, :-1, :-1])
        return self._substituted_back(work)

    def whiten(self, columns: Array) -> Array:
        """Multiply by the transposed root of the covariance."""
        return self._scaled(self._substituted(columns), 0.5, self.tail_root[:, :-1, :-1].mT)[:-1]

    def solve(self, columns: Array) -> Array:
        """Multiply by the covariance."""
        work = self._scaled(self._substituted(columns), 1, self._tail_covariance[:, :-1, :-1])
        return self._substituted_back(work)

    def inverse_entries(self, row: Array, column: Array) -> Array:
        """Return entries of the covariance, with NaN for those outside the pattern."""
        return self.covariances(row, column)

    def covariances(self, row: Array, column: Array) -> Array:
        """Return `inverse_entries` for ``x = append(z, 1)``."""
        places = self._plan.pattern.find(row, column)
        entries = self._inverse[places]
        entries[places < 0] = np.nan
        return entries

    def second_moments(self, pattern: Pattern) -> Array:
        """Return the expectation of ``outer(x, x)`` at each place of the matrices' pattern."""
        return self._takahashi(self.tail_root @ self.tail_root.mT)[: len(pattern)]

    @cached_property
    def tail_root(self) -> Array:
        """For each tail a root of the covariance, with the mean as its last column."""
        roots = self._root.copy()
        roots[:, -1, -1] = 1.0
        if roots.shape[1] < min(len(roots), _INVERT_TOGETHER):
            return np.linalg.inv(roots.mT)
        for root in roots:
            lapack.dtrtri(root.T, overwrite_c=True)
        return roots.mT

    @cached_property
    def _tail_covariance(self) -> Array:
        return self.tail_root[:, :, :-1] @ self.tail_root[:, :, :-1].mT

    @cached_property
    def _inverse(self) -> Array:
        return self._takahashi(self._tail_covariance)

    def _takahashi(self, tail: Array) -> Array:
        """Carry the tail's covariance, or its second moments, to every slot."""
        plan, count = self._plan, len(tail)
        moments = np.empty((plan.slot_count, count))
        moments[plan.tail_slots] = tail.reshape(count, -1).T[plan.tail_places]
        for own in reversed(self._columns):
            by_entry, slots, partners = own.level.products
            terms = moments.take(slots, axis=0)
            terms *= own.ratios.take(partners, axis=0)
            moments[own.level.slots] = column = -(by_entry @ terms)
            moments[own.level.pivots] = own.variance - own.level.by_pivot @ (own.ratios * column)
        return moments

    def _substituted(self, columns: Array) -> Array:
        work = with_constant(columns, 0.0)
        for own in self._columns:
            own.substitute(work)
        work[-1] = 0.0
        return work

    def _substituted_back(self, work: Array) -> Array:
        for own in reversed(self._columns):
            own.substitute_back(work)
        return work[:-1]

    def _scaled(self, work: Array, power: float, tails: Array) -> Array:
        """Multiply by a power of each level's variances, and by a matrix on the tail."""
        for own in self._columns:
            work[own.pivots] *= own.variance**power
        latents = self._plan.tail[:-1]
        if len(tails) == 1:
            work[latents] = tails[0] @ work[latents]
        else:
            work[latents] = np.einsum("bij,jb->ib", tails, work[latents])
        return work

    def _unwhiten(self, white: Array, which: Array | None = None) -> Array:
        """Solve with the transposed roots of the tail, in place."""
        roots, order = self._root, len(white)
        if order < 2 * len(roots):
            # NumPy has no batched triangular solve, so loop over the shorter axis.
            chosen = slice(None) if which is None else which
            for k in reversed(range(order)):
                row = roots[chosen, k, : k + 1].T
                white[k] /= row[k]
                white[:k] -= row[:k] * white[k]
            return white
        every = np.arange(len(roots) + 1)
        bounds = every if which is None else np.searchsorted(which, every)
        for root, start, end in zip(roots, bounds, bounds[1:]):
            white[:, start:end] = lapack.dtrtrs(root[:-1].T, white[:, start:end], lda=order + 1)[0]
        return white


class _LevelColumns:
    """A level's conditional variances, and its entries divided by their pivots."""

    def __init__(self, level: "Level", variance: Array, ratios: Array, nodes: int) -> None:
        self.level, self.variance, self.ratios, self._nodes = level, variance, ratios, nodes

    @cached_property
    def pivots(self) -> Array | slice:
        return run_of(self.level.pivots) or self.level.pivots

    def pull(self, point: Array, ratios: Array) -> Array:
        """Return what the later nodes of `point` take from each pivot's conditional mean."""
        pulls = point.take(self.level.neighbour, axis=0)
        pulls *= ratios
        return self.level.by_pivot @ pulls

    def substitute_back(self, work: Array) -> None:
        alone = self.ratios.shape[1] == 1
        work[self.pivots] -= self._matrix @ work if alone else self.pull(work, self.ratios)

    def substitute(self, work: Array) -> None:
        if self.ratios.shape[1] == 1:
            reached, transposed = self._transposed
            work[reached] -= transposed @ work[self.pivots]
        else:
            pushes = self.ratios * work[self.pivots][self.level.owner]
            np.subtract.at(work, self.level.neighbour, pushes)

    @cached_property
    def _matrix(self) -> sparse.csr_array:
        """The entries of a lone member, which as a sparse matrix meet many columns faster."""
        entries = (self.ratios[:, 0], self.level.neighbour, self.level.by_pivot.indptr)
        return sparse.csr_array(entries, (len(self.variance), self._nodes))

    @cached_property
    def _transposed(self) -> tuple[Array, sparse.csr_array]:
        reached = np.unique(self.level.neighbour)
        return reached, self._matrix.T.tocsr()[reached]


def cholesky(matrices: Array) -> Array:
    """Factor lower triangles, with NaN for those that are not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])
