"""What to make of points at which the density could not be evaluated."""

from typing import NamedTuple

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.pool import Pool
from pymc_lgs.samplers.target import SamplerFailed, Target

_NEGLIGIBLE_MASS = 1e-3
_MOST_EXAMINED, _SUSPECTS = 200, 32


class Failures(NamedTuple):
    """The share of the mass that failed points would hold, were they like their neighbours.

    If it is not negligible, `points` are some of them, drawn by that mass.
    """

    mass: float
    points: Array


def failures_in(target: Target, pool: Pool, rng: np.random.Generator) -> Failures:
    """Weigh the points at which the density is NaN.

    Failed points count as zero density. That is harmless where their mass is negligible, and it is
    what the model means where they lie beyond an edge of the support, as under a square root.

    Raises
    ------
    SamplerFailed
        If they are holes inside the region that holds the mass.
    """
    failed = np.isnan(pool.log_density)
    if not failed.any():
        return Failures(0.0, pool.points[:0])
    centre, spread = pool.weights @ pool.points, pool.spread
    lost = pool.points[rng.permutation(np.flatnonzero(failed))[:_MOST_EXAMINED]]
    valid = rng.permutation(np.flatnonzero(~failed))[:4000]
    neighbours = valid[_nearest((lost - centre) / spread, (pool.points[valid] - centre) / spread)]
    imputed = pool.weights[neighbours] * failed.sum() / len(lost)
    mass = float(imputed.sum() / (1 + imputed.sum()))
    if mass < _NEGLIGIBLE_MASS:
        return Failures(mass, lost[:0])
    # Beyond an edge, going further from the valid neighbour fails too.
    suspects = rng.choice(len(lost), _SUSPECTS, p=imputed / imputed.sum())
    inside = pool.points[neighbours[suspects]]
    outward = (lost[suspects] - inside) / spread
    outward *= spread / np.linalg.norm(outward, axis=1, keepdims=True)
    beyond = lost[suspects] + np.array([0.5, 2.0])[:, None, None] * outward
    if (target.height(beyond) > -np.inf).any(axis=0).mean() > 0.5:
        raise SamplerFailed(f"the density cannot be evaluated on about {mass:.1%} of its mass")
    return Failures(mass, target.rounded(lost[np.unique(suspects)]))


def failures_among(draws: Array, failed: list[Array]) -> Array:
    """Return some of the failed points that lie by the draws, if they are too many to ignore."""
    points = np.reshape(failed, (-1, draws.shape[1]))
    low, high, sds = draws.min(axis=0), draws.max(axis=0), draws.std(axis=0)
    near = points[((points > low - sds) & (points < high + sds)).all(axis=1)]
    return near[: _SUSPECTS * (len(near) > _NEGLIGIBLE_MASS * len(draws))]


def _nearest(points: Array, others: Array) -> Array:
    return ((others**2).sum(axis=1) - 2 * points @ others.T).argmin(axis=1)
