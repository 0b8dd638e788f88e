"""Sequential Monte Carlo from the prior, which finds modes by their mass, not their slopes."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.samplers.modes.starts import PriorMargins
from pymc_lgs.samplers.target import Target
from pymc_lgs.samplers.weights import effective_size, log_sum, normalized

MOVES, USUAL_STAGES = 4, 25
_MOST_STAGES = 60
_SHARES = 0.7 ** np.arange(100)


def temper(
    target: Target, margins: PriorMargins, count: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Move `count` particles from the prior to the target.

    Returns
    -------
    points : ndarray
        The particles, the highest first.
    log_integral : float
        A rough estimate. Its exponential is unbiased, so it is seldom much too high.
    """
    points, power, log_integral = margins.draw(count, rng), 0.0, 0.0
    priors = margins.log_density(points)
    fits = target.height(points) - priors
    if fits.max() == -np.inf:
        return points[:0], -np.inf
    for _ in range(_MOST_STAGES):
        enough = np.count_nonzero(fits > -np.inf) / 2
        steps = (1 - power) * _SHARES
        step = next((s for s in steps if effective_size(normalized(s * fits)) > enough), steps[-1])
        log_integral += float(log_sum(step * fits)) - np.log(count)
        kept, power = rng.choice(count, count, p=normalized(step * fits)), power + step
        points, priors, fits = points[kept], priors[kept], fits[kept]
        for _ in range(MOVES):
            # Differences between particles have the right scales, and a fresh draw of one
            # coordinate can cross any valley.
            first, second = points[rng.integers(count, size=(2, count))]
            offers = points + 10 ** rng.uniform(-1.3, 0, (count, 1)) * (first - second)
            fresh = rng.random(count) < 0.3
            redrawn = rng.integers(points.shape[1], size=(count, 1)) == np.arange(points.shape[1])
            offers[fresh] = np.where(redrawn, margins.draw(count, rng), points)[fresh]
            offered_priors = margins.log_density(offers)
            offered = target.height(offers) - offered_priors
            gains = power * (offered - fits) + np.where(fresh, 0, offered_priors - priors)
            taken = gains > -rng.standard_exponential(count)
            points[taken], priors[taken] = offers[taken], offered_priors[taken]
            fits[taken] = offered[taken]
        if step == steps[0]:
            break
    else:
        log_integral = -np.inf
    return target.rounded(points[np.argsort(-fits - priors)]), log_integral
