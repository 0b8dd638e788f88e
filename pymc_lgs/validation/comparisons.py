"""Compare means, sds, tail quantiles and dependence, each as the average of a series.

The first half of each chain nominates the pairs and the direction in which the two sides differ
most, and the second half tests them. The search then costs no false alarms, and the number of
comparisons does not grow with the number of pairs.
"""

from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pandas as pd
from scipy import special, stats

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import batches
from pymc_lgs.validation.sides import Sides

# Series are on a scale of one, where a smaller difference than this is rounding.
_ROUNDING = 1e-9

_TAILS = (0.05, 0.95)
_STATISTICS = ["mean", "sd", *(f"{tail:.0%} quantile" for tail in _TAILS)]

_PAIRS = 30
_POWER_ITERATIONS = 12


class Average(NamedTuple):
    """The averages of several series, with what their Monte Carlo errors depend on."""

    value: Any
    variance: Any
    ess: Any = np.inf

    @classmethod
    def of(cls, series: Array) -> "Average":
        """Average series of shape ``(row, chain, draw)``."""
        ess = az.ess(series, method="mean", chain_axis=1, draw_axis=2)
        # Antithetic chains can beat independent draws, but estimates of that gain run high.
        capped = np.minimum(ess, series[0].size)
        return cls(series.mean(axis=(1, 2)), series.var(axis=(1, 2)), capped)


def comparisons(
    elements: Any, statistic: str, shown: tuple[Array, Array], claimed: Average, sampled: Average
) -> pd.DataFrame:
    """Return rows of the table, whose `z` is the difference in Monte Carlo errors.

    `shown` holds the claimed and the sampled statistic in the units that a reader expects.
    """
    # Averages of squares and of rare events are skewed, and a low one comes with a low variance.
    # Taking the larger variance keeps both tails of z no heavier than the normal's.
    variance = np.maximum(claimed.variance, sampled.variance)
    error = np.sqrt(variance * (1 / claimed.ess + 1 / sampled.ess))
    return pd.DataFrame(
        {
            "element": elements,
            "statistic": statistic,
            "posterior": shown[0],
            "mcmc": shown[1],
            "z": (sampled.value - claimed.value) / np.hypot(error, _ROUNDING),
            "ess_posterior": claimed.ess,
            "ess_mcmc": sampled.ess,
        }
    )


def centred(series: Array) -> Array:
    """Return each series of shape ``(row, chain, draw)`` less its mean, in double precision."""
    return series - series.mean(axis=(1, 2), keepdims=True, dtype=float)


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
    return batches(len(sides.labels), 4 * (sides.sampled[0].size + sides.claimed[0].size))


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


def compare_dependence(scores: Sides, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Return comparisons of correlations, and of the spread of sums of many elements."""
    if len(scores.labels) < 2:
        return []
    both = (scores.claimed, scores.sampled)
    searched = [_unit_rows(side[..., : side.shape[2] // 2]) for side in both]
    tested = [side[..., side.shape[2] // 2 :] for side in both]

    first, second = _most_different_pairs(*searched)
    pairs = [f"{one}, {other}" for one, other in zip(scores.labels[first], scores.labels[second])]
    claimed, sampled = (
        Average.of(_correlation_terms(side[first], side[second])) for side in tested
    )
    correlations = comparisons(
        pairs, "correlation", (claimed.value, sampled.value), claimed, sampled
    )

    # Correlations too weak to see in any one pair add up in a sum, as under a zero-sum constraint.
    direction = _most_different_direction(searched[0], searched[1], rng)
    sums = {"most different direction": [np.tensordot(direction, side, 1) for side in tested]}
    for name in dict.fromkeys(scores.variables):
        if (count := (own := scores.variables == name).sum()) > 2:
            sums[f"sum of {name}"] = [side[own].sum(0, dtype=float) / count**0.5 for side in both]
    return [correlations, *(_compare_spread(label, *series) for label, series in sums.items())]


def _unit_rows(scores: Array) -> Array:
    """Return one row for each element, such that products of rows are correlations."""
    rows = scores.reshape(len(scores), -1)
    rows = rows - rows.mean(axis=1, keepdims=True)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows


def _most_different_pairs(*sides: Array) -> Array:
    """Return the two elements of each pair whose correlations differ most, as two rows."""
    candidates, gaps = [], []
    for rows in batches(len(sides[0]), len(sides[0])):
        # On Fisher's scale every correlation has the same error, however near one it is.
        claimed, sampled = (
            np.arctanh(np.clip(side[rows] @ side[rows.start :].T, -0.9999, 0.9999))
            for side in sides
        )
        gap = np.triu(np.abs(claimed - sampled) + 1, k=1)
        largest = np.argpartition(-gap.ravel(), min(_PAIRS, gap.size - 1))[:_PAIRS]
        largest = largest[gap.flat[largest] > 0]
        candidates.append(rows.start + np.array(np.unravel_index(largest, gap.shape)))
        gaps.append(gap.flat[largest])
    return np.hstack(candidates)[:, np.argsort(-np.concatenate(gaps))[:_PAIRS]]


def _most_different_direction(claimed: Array, sampled: Array, rng: np.random.Generator) -> Array:
    """Return the leading eigenvector of the difference between the correlation matrices."""
    direction: Array = rng.standard_normal(len(claimed), dtype=np.float32)
    for _ in range(_POWER_ITERATIONS):
        direction = claimed @ (direction @ claimed) - sampled @ (direction @ sampled)
        direction /= np.maximum(np.linalg.norm(direction), 1e-12)
    return direction


def _correlation_terms(first: Array, second: Array) -> Array:
    """Return series whose averages are the correlations, and vary as their estimates do."""
    u, v = (
        series / np.maximum(series.std(axis=(1, 2), keepdims=True), 1e-12)
        for series in (centred(first), centred(second))
    )
    correlation = (u * v).mean(axis=(1, 2), keepdims=True)
    return u * v - correlation * ((u**2 + v**2) / 2 - 1)


def _compare_spread(label: str, *series: Array) -> pd.DataFrame:
    claimed, sampled = (Average.of(centred(side[None]) ** 2) for side in series)
    shown = np.sqrt(claimed.value), np.sqrt(sampled.value)
    return comparisons([label], "joint sd", shown, claimed, sampled)
