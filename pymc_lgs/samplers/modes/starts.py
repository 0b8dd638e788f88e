"""Points from which to climb: drawn from the prior, or tempered from it toward the mass."""

import numpy as np
from scipy.special import ndtr

from pymc_lgs.errors import SamplerFailed
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.target import Target, along, effective_size, log_sum, normalized

_DISTANCES = np.geomspace(1e-6, 1e12, 145)
_OFFSETS = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES])
_LOG_WIDTHS = np.log(np.diff(_OFFSETS))[:, None]
_FARTHEST = 1e9
_FAR_OFFSETS = np.array([-1e12, -1e4, -10, 0, 10, 1e4, 1e12])

MOVES, USUAL_STAGES = 4, 25
_MOST_STAGES = 60
_SHARES = 0.7 ** np.arange(100)


class PriorMargins:
    """Independent histograms that follow the prior along each axis through its centre.

    They need only its density, so they serve every distribution and transform. An improper prior
    is given the tails of a Cauchy, and marked in `improper`. `widths` are the interquartile ranges.
    """

    def __init__(self, target: Target) -> None:
        centre = self.centre = target.start
        points = along(centre, np.arange(len(centre)), centre + _OFFSETS[:, None])
        with np.errstate(all="ignore"):
            values = target.prior.log_density(target.rounded(points).reshape(-1, len(centre)))
        values = np.where(values < np.inf, values, -np.inf).reshape(points.shape[:2])
        values[:, values.max(axis=0) == -np.inf] = 0.0
        # Taking the higher end of each bin errs on the wide side.
        masses = np.maximum(values[:-1], values[1:]) + _LOG_WIDTHS
        self.improper = masses[[0, -1]].max(axis=0) > masses.max(axis=0) - 5
        cauchy = _LOG_WIDTHS - np.log(4 + _OFFSETS[1:, None] ** 2)
        masses = np.where(self.improper & (masses > -np.inf), cauchy, masses)
        masses = np.exp(np.maximum(masses - masses.max(axis=0), -300))
        masses /= masses.sum(axis=0)
        self._log_heights = np.log(masses) - _LOG_WIDTHS
        self._ranks = np.vstack([np.zeros(len(centre)), masses.cumsum(axis=0)])
        self.widths = np.ptp(self.quantiles(np.array([[0.25], [0.75]])), axis=0)

    def quantiles(self, ranks: Array) -> Array:
        """Return the points at which each coordinate has the given rank."""
        columns = np.broadcast_to(ranks, (len(ranks), len(self.centre))).T
        offsets = [np.interp(own, known, _OFFSETS) for own, known in zip(columns, self._ranks.T)]
        return self.centre + np.transpose(offsets)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent points."""
        return self.quantiles(rng.random((count, len(self.centre))))

    def log_density(self, points: Array) -> Array:
        """Return the normalised log density of what `draw` returns."""
        bins = np.searchsorted(_OFFSETS[1:-1], points - self.centre)
        return self._log_heights[bins, np.arange(len(self.centre))].sum(axis=1)


def from_prior(
    target: Target, margins: PriorMargins, count: int, rng: np.random.Generator
) -> Array:
    """Return up to `count` independent draws from the prior, half of them the best of a few.

    A third are drawn wide, in case the data defy the prior, and a third near its centre, in case
    it is vague.
    """
    size, tries = len(margins.centre), target.affordable(costs.START_CANDIDATES / count, 3, 8)
    kinds = np.arange(count).repeat(tries)[:, None] % 3
    scores = rng.standard_normal((count * tries, size)) * np.where(kinds == 2, 1.6, 1)
    offsets = margins.quantiles(ndtr(scores))
    shrinkage = np.where((kinds == 0) & ~target.discrete, np.minimum(1.4 / margins.widths, 1), 1)
    points = target.rounded(margins.centre + shrinkage * (offsets - margins.centre))
    heights = target.height(points).reshape(count, tries)
    # The best draws keep to the widest basins, so some starts are just the first with a density.
    takes_first = (np.arange(count) % 2 == 1)[:, None] & (not target.prior.only_scales)
    best = np.where(takes_first, heights > -np.inf, heights).argmax(axis=1)
    best += tries * np.arange(count)
    return points[best[heights.max(axis=1) > -np.inf]]


def distant(target: Target) -> Array:
    """Return a start at the vertices of the parabolas that peak far along the axes, if any do.

    An ascent towards distant data would inflate the noise instead, and under a heavy-tailed prior
    on the location that is a mode of its own.
    """
    centre, axes = target.start, np.flatnonzero(~target.discrete)
    heights = target.height(along(centre, axes, centre[axes] + _FAR_OFFSETS[:, None]))
    peaks = heights[1:-1] > np.maximum(heights[:-2], heights[2:])
    peaks[len(peaks) // 2] = False
    point = centre.copy()
    for step, line in zip(*np.nonzero(peaks)):
        x, y = _FAR_OFFSETS[step : step + 3], heights[step : step + 3, line]
        if np.isfinite(y).all():
            left, right = np.diff(y) / np.diff(x)
            vertex = centre[axes[line]] + (x[0] + x[1] + left / (left - right) * (x[2] - x[0])) / 2
            if target.height(along(centre, axes[line], vertex[None]))[0] > y[1]:
                point[axes[line]] = vertex
    return point[None][: int((point != centre).any())]


def inside_support(target: Target, rng: np.random.Generator) -> Array:
    """Return a point of positive density, searching ever further from the start."""
    size = len(target.start)
    points = target.start[None]
    for scale in np.geomspace(1, _FARTHEST, 28):
        heights = target.height(points)
        if heights.max() > -np.inf:
            return target.rounded(points[heights.argmax()])
        shape = (target.affordable(costs.SUPPORT_ROUND, 32, 512), size)
        points = target.start + scale ** rng.uniform(-0.2, 1.5, shape) * rng.normal(size=shape)
    raise SamplerFailed("no point of positive density was found")


def temper(
    target: Target, margins: PriorMargins, count: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Move `count` particles from the prior to the target.

    Returns them, the highest first, and a rough log integral. Its exponential is unbiased, so it is
    seldom much too high.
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
