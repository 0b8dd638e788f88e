"""Compare how elements move together.

The first half of each chain nominates the pairs and the direction in which the two sides differ
most, and the second half tests them. The search then costs no false alarms, and the number of
comparisons does not grow with the number of pairs.
"""

import numpy as np
import pandas as pd

from pymc_lgs.arrays import Array
from pymc_lgs.validation.estimates import Average, centred, comparisons
from pymc_lgs.validation.sides import Sides

_PAIRS = 30
_ROWS_AT_ONCE = 512
_POWER_ITERATIONS = 12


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
    for start in range(0, len(sides[0]), _ROWS_AT_ONCE):
        # On Fisher's scale every correlation has the same error, however near one it is.
        claimed, sampled = (
            np.arctanh(
                np.clip(side[start : start + _ROWS_AT_ONCE] @ side[start:].T, -0.9999, 0.9999)
            )
            for side in sides
        )
        gap = np.triu(np.abs(claimed - sampled) + 1, k=1)
        largest = np.argpartition(-gap.ravel(), min(_PAIRS, gap.size - 1))[:_PAIRS]
        largest = largest[gap.flat[largest] > 0]
        candidates.append(start + np.array(np.unravel_index(largest, gap.shape)))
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
