"""Run a `EliminationPlan` on a batch of matrices."""

import numpy as np
from scipy.linalg import lapack

from pymc_lgs.factors.elimination import EliminationPlan, Level
from pymc_lgs.runtime.arrays import Array

_LARGE = 1e300
_INVERT_TOGETHER = 10


class LevelFactor:
    """Gaussians with the log densities ``-x @ M @ x / 2``, where ``x = append(z, 1)``.

    The batch is the last axis of every argument and result, except for the dense tail. Results
    are not finite for a matrix that is not positive definite in ``z``.

    Parameters
    ----------
    plan : EliminationPlan
        The order of elimination.
    values : ndarray
        The numbers of each ``M``, by slot. They are overwritten.
    tail : ndarray, optional
        Dense matrices over ``plan.tail`` to add to each ``M``. They are overwritten.

    Attributes
    ----------
    log_normalizer : ndarray
        The log of each density's integral.
    columns : list of tuple
        Each level, the conditional variances of its pivots, and its entries divided by the pivots.
    """

    def __init__(self, plan: EliminationPlan, values: Array, tail: Array | None = None) -> None:
        self.plan = plan
        self.columns: list[tuple[Level, Array, Array]] = []
        count, order = values.shape[1], len(plan.tail)
        log_volume = np.full(count, plan.size * np.log(2 * np.pi))
        for level in plan.levels:
            variance = 1 / values.take(level.pivots, axis=0)
            entries = values.take(level.slots, axis=0)
            ratios = variance.take(level.owner, axis=0)
            ratios *= entries
            products = ratios.take(level.left, axis=0)
            products *= entries.take(level.right, axis=0)
            values[level.targets] -= level.by_target @ products
            log_volume += np.einsum("ij->j", np.log(variance))
            self.columns.append((level, variance, ratios))
        from_slots = values.take(plan.tail_slots, axis=0).T
        if tail is None:
            tail = np.zeros((count, order, order))
            tail.reshape(count, -1)[:, plan.tail_places] = from_slots
        else:
            tail.reshape(count, -1)[:, plan.tail_places] += from_slots
        # The last row of the root solves for the mean. Its own pivot may have either sign.
        constant = tail[:, -1, -1].copy()
        tail[:, -1, -1] = _LARGE
        self._root = cholesky(tail)
        self._white_mean = -self._root[:, -1, :-1].T
        pivots = np.einsum("bii->ib", self._root)[:-1]
        log_volume += np.einsum("ij->j", self._white_mean**2 - 2 * np.log(pivots))
        self.log_normalizer = (log_volume - constant) / 2

    def draw(self, noise: Array, which: Array) -> Array:
        """Turn column ``k`` of the standard normal `noise` into a draw from matrix ``which[k]``.

        `noise` has a row for each node and is overwritten. `which` is sorted.
        """
        latents = self.plan.tail[:-1]
        noise[latents] = self._unwhiten(self._white_mean[:, which] + noise[latents], which)
        noise[-1] = 1.0
        for level, variance, ratios in reversed(self.columns):
            pulls = ratios.take(which, axis=1)
            pulls *= noise.take(level.neighbour, axis=0)
            own = np.sqrt(variance).take(which, axis=1)
            own *= noise.take(level.pivots, axis=0)
            noise[level.pivots] = own - level.by_pivot @ pulls
        return noise[:-1]

    def outer_point(self) -> Array:
        """Return an ``x`` that steps one conditional sd away from 0 at every node.

        As in LINPACK's condition estimator, the steps add up along a weakly held direction. So the
        squares of ``x`` estimate the second moments, at the cost of one substitution.
        """
        plan, white = self.plan, self._white_mean
        point = np.ones((plan.size + 1, white.shape[1]))
        point[plan.tail[:-1]] = self._unwhiten(white + np.copysign(1.0, white))
        for level, variance, ratios in reversed(self.columns):
            pulls = point.take(level.neighbour, axis=0)
            pulls *= ratios
            pull = level.by_pivot @ pulls
            point[level.pivots] = np.copysign(np.sqrt(variance), -pull) - pull
        return point

    def tail_root(self) -> Array:
        """Return for each tail a root of the covariance, with the mean as its last column."""
        roots = self._root.copy()
        roots[:, -1, -1] = 1.0
        if roots.shape[1] < min(len(roots), _INVERT_TOGETHER):
            return np.linalg.inv(roots.mT)
        for root in roots:
            lapack.dtrtri(root.T, overwrite_c=True)
        return roots.mT

    def second_moments(self, roots: Array) -> Array:
        """Return the expectation of ``outer(x, x)`` at every slot, given `tail_root`."""
        plan, count = self.plan, len(roots)
        moments = np.empty((plan.slot_count, count))
        moments[plan.tail_slots] = (roots @ roots.mT).reshape(count, -1).T[plan.tail_places]
        for level, variance, ratios in reversed(self.columns):
            by_entry, slots, partners = level.products
            terms = moments.take(slots, axis=0)
            terms *= ratios.take(partners, axis=0)
            moments[level.slots] = column = -(by_entry @ terms)
            moments[level.pivots] = variance - level.by_pivot @ (ratios * column)
        return moments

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


def cholesky(matrices: Array) -> Array:
    """Factor lower triangles, with NaN for those that are not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])
