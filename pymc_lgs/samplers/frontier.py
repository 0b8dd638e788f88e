"""A search for mass just beyond what a proposal covers.

Weights cannot reveal a region that is never proposed, such as the tip of a thin curved ridge.
"""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.mixture import StudentMixture
from pymc_lgs.samplers.pool import Pool
from pymc_lgs.samplers.target import Target

_SCOUTS = 1500
_HEAVIEST = 6
_EXTREMES = 12


def scout(target: Target, pool: Pool, heavy: float, rng: np.random.Generator) -> tuple[float, Pool]:
    """Sample around the outermost and the heaviest points, along the local shape of the density.

    Returns
    -------
    uncovered : float
        The mass found at points that would each take more than the share `heavy` of the pool.
    joined : Pool
        The pool and the scouts, weighted as one sample from the mixture of their proposals.
    """
    local = _local_mixture(pool, rng)
    scouts = local.draw(_SCOUTS, rng)
    columns = np.hstack([pool.points.T, scouts])
    log_density = np.append(pool.log_density, target.evaluate(scouts.T))
    log_wide = np.append(pool.log_proposal, pool.proposal.log_density(scouts))
    share = _SCOUTS / len(log_density)
    log_both = np.logaddexp(np.log1p(-share) + log_wide, np.log(share) + local.log_density(columns))
    joined = Pool(pool.proposal, columns.T, log_density, log_both)
    uncovered = log_density - log_wide > pool.log_integral + np.log(heavy * len(pool))
    return float(joined.weights[uncovered].sum()), joined


def _local_mixture(pool: Pool, rng: np.random.Generator) -> StudentMixture:
    """Return components at the frontier, each shaped like the draws that are nearest to it."""
    draws = pool.points[np.unique(rng.choice(len(pool), 2000, p=pool.weights))]
    extremes = draws[rng.permutation(np.append(draws.argmin(0), draws.argmax(0)))[:_EXTREMES]]
    centres = np.vstack([extremes, pool.points[np.argsort(-pool.weights)[:_HEAVIEST]]])
    spread = pool.spread
    roots = np.array([_local_root((draws - centre) / spread) for centre in centres])
    count = len(centres)
    return StudentMixture(
        np.full(count, 1 / count), centres, spread[:, None] * roots, np.full(count, 3.0)
    )


def _local_root(offsets: Array) -> Array:
    size = offsets.shape[1]
    near = offsets[np.argsort((offsets**2).sum(axis=1))[: 6 + 4 * size]]
    moment = near.T @ near / len(near)
    return np.linalg.cholesky(moment + 1e-10 * (1 + moment.trace()) * np.eye(size))
