"""Compare each element's mean, sd and tail quantiles."""

import numpy as np
import pandas as pd
from scipy import special, stats

from pymc_lgs.arrays import Array
from pymc_lgs.validation.estimates import Average, centred, comparisons
from pymc_lgs.validation.sides import Sides

_TAILS = (0.05, 0.95)
_STATISTICS = ["mean", "sd", *(f"{tail:.0%} quantile" for tail in _TAILS)]
_ELEMENTS_AT_ONCE = 64


def on_normal_scale(sides: Sides) -> Sides:
    """Map each element so that its draws are standard normal if the two sides agree.

    An exact posterior gives the map. Otherwise it is the normal score of each draw's rank among
    both sides' draws, which has moments however heavy the tails are.
    """
    sampled, claimed = (np.empty(side.shape, np.float32) for side in (sides.sampled, sides.claimed))
    for block in _blocks(sides):
        sampled[block], claimed[block] = _scores(sides.take(block))
    return sides._replace(sampled=sampled, claimed=claimed)


def compare_elements(sides: Sides, scores: Sides) -> pd.DataFrame:
    """Return four comparisons for each element."""
    return pd.concat(_compare(sides.take(block), scores.take(block)) for block in _blocks(sides))


def by_element(table: pd.DataFrame, column: str) -> Array:
    """Return a column of the table with one row for each element: mean, sd, then quantiles."""
    own = table.index.isin(_STATISTICS, level="statistic")
    return table[column].to_numpy()[own].reshape(-1, len(_STATISTICS))


def _blocks(sides: Sides) -> list[slice]:
    starts = range(0, len(sides.labels), _ELEMENTS_AT_ONCE)
    return [slice(start, start + _ELEMENTS_AT_ONCE) for start in starts]


def _scores(sides: Sides) -> tuple[Array, Array]:
    sampled, claimed = sides.sampled, sides.claimed
    if sides.moments is not None:
        mean, sd = sides.moments.T[..., None, None]
        # An element wrongly claimed to be constant must still get finite scores.
        farthest = np.abs(sampled - mean).max(axis=(1, 2), keepdims=True)
        scale = np.maximum(sd, 1e-6 * farthest)
        return (sampled - mean) / scale, (claimed - mean) / scale
    pooled = np.hstack([side.reshape(len(side), -1) for side in (sampled, claimed)])
    scores = special.ndtri((stats.rankdata(pooled, axis=1) - 0.5) / pooled.shape[1])
    first, second = np.hsplit(scores, [sampled[0].size])
    return first.reshape(sampled.shape), second.reshape(claimed.shape)


def _compare(sides: Sides, scores: Sides) -> pd.DataFrame:
    if sides.moments is None:
        claimed_values, claimed = _describe(sides.claimed), _averages(scores.claimed)
    else:
        mean, sd = sides.moments.T
        claimed_values = [mean, sd, *(mean + special.ndtri(tail) * sd for tail in _TAILS)]
        claimed = [Average(0, 1), Average(1, 2), *(Average(-p, p * (1 - p)) for p in _TAILS)]
    shown = zip(claimed_values, _describe(sides.sampled))
    rows = zip(_STATISTICS, shown, claimed, _averages(scores.sampled))
    # Each frame is indexed by element, so sorting brings an element's rows together.
    return pd.concat(comparisons(sides.labels, *row) for row in rows).sort_index(kind="stable")


def _describe(draws: Array) -> list[Array]:
    flat = draws.reshape(len(draws), -1)
    return [flat.mean(axis=1), flat.std(axis=1), *np.quantile(flat, _TAILS, axis=1)]


def _averages(scores: Array) -> list[Average]:
    """Return the averages that rise with the mean, the sd and each tail quantile."""
    below = (-1.0 * (scores < special.ndtri(tail)) for tail in _TAILS)
    return [Average.of(series) for series in (scores.astype(float), centred(scores) ** 2, *below)]
