"""Line up a posterior and MCMC draws, and compare statistics that are averages of series.

The first half of each chain nominates the pairs and the direction in which the two sides differ
most, and the second half tests them. The search then costs no false alarms, and the number of
comparisons does not grow with the number of pairs.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy import special, stats

from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Gaussian
from pymc_lgs.inference.results import SAMPLE_DIMS, element_names
from pymc_lgs.newdata.labels import as_index, positions
from pymc_lgs.plots.marginals import draws_in, labelled
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import batches
from pymc_lgs.runtime.memory import require_memory

_FEWEST_DRAWS_PER_CHAIN = 100

# Series are on a scale of one, where a smaller difference than this is rounding.
_ROUNDING = 1e-9

_TAILS = (0.05, 0.95)
_STATISTICS = ["mean", "sd", *(f"{tail:.0%} quantile" for tail in _TAILS)]

_PAIRS = 30
_POWER_ITERATIONS = 12


class CannotJudgeError(Exception):
    """The two sides cannot be compared. The message is the cause of an inconclusive verdict."""


class Sides(NamedTuple):
    """What is compared. Draws have shape ``(element, chain, draw)``.

    Attributes
    ----------
    labels, variables : ndarray of str
        Each element's own name, and that of its variable.
    sampled, claimed : ndarray
        The MCMC draws, and draws from the posterior under test.
    moments : ndarray or None
        Each element's mean and sd, as two columns, where the posterior under test is exact.
    """

    labels: Array
    variables: Array
    sampled: Array
    claimed: Array
    moments: Array | None

    def take(self, elements: Array | slice) -> "Sides":
        """Return some of the elements."""
        parts: list[Any] = [None if part is None else part[elements] for part in self]
        return Sides(*parts)


def line_up(
    posterior: Any, idata: xr.DataTree, names: Sequence[str], rng: np.random.Generator
) -> Sides:
    """Return the elements of the named variables, without those that both sides hold fixed."""
    if isinstance(posterior, xr.DataTree):
        draws = _select(posterior, names, "the posterior under test")
        templates = [variable.isel(chain=0, draw=0, drop=True) for variable in draws]
        sampled = _flatten(_select(idata, names, "the trace"), templates)
        claimed, moments = _flatten(draws, templates), None
    else:
        joint, templates = _exact_joint(posterior, names)
        sampled = _flatten(_select(idata, names, "the trace"), templates)
        independent = joint.sample(sampled[0].size, rng)
        claimed = independent.reshape(len(independent), -1).T.reshape(sampled.shape)
        moments = np.column_stack([np.ravel(joint.mean), np.ravel(joint.sd)])
    labels = np.concatenate([element_names(template) for template in templates])
    variables = np.repeat(names, [template.size for template in templates])
    sides = Sides(labels, variables, sampled, claimed, moments)

    if (np.ptp(sampled, axis=2) == 0).all(axis=0).any():
        raise CannotJudgeError("A chain of the trace never moved.")
    fixed = _fixed_on_both_sides(sides)
    if fixed.all():
        raise CannotJudgeError("Every element is constant, so there is no distribution to compare.")
    return sides.take(~fixed) if fixed.any() else sides


def _exact_joint(posterior: Any, names: Sequence[str]) -> tuple[Gaussian, list[xr.DataArray]]:
    """Return the joint Gaussian of the variables, and each one's shape and labels."""
    if isinstance(posterior, Gaussian):
        return posterior, [labelled(posterior.mean, names[0])]
    templates = []
    for name in names:
        try:
            templates.append(labelled(posterior[name].mean, name))
        except KeyError:
            raise CannotJudgeError(_missing([name], "the posterior under test")) from None
    return posterior.joint(*names), templates


def _missing(names: Sequence[str], side: str) -> str:
    return f"Variables are missing from {side}: {quoted(names)}. `var_names` selects others."


def _select(tree: xr.DataTree, names: Sequence[str], side: str) -> list[xr.DataArray]:
    """Return the draws of each variable, provided that they can show Monte Carlo error."""
    draws = draws_in(tree)
    if absent := [name for name in names if name not in draws.data_vars]:
        raise CannotJudgeError(_missing(absent, side))
    if draws.sizes.get("chain", 1) < 2:
        raise CannotJudgeError(f"There is one chain in {side}, and convergence shows only in two.")
    if (length := draws.sizes.get("draw", 1)) < _FEWEST_DRAWS_PER_CHAIN:
        raise CannotJudgeError(
            f"The chains of {side} are too short: {length} draws each, where "
            f"{_FEWEST_DRAWS_PER_CHAIN} are needed."
        )
    if broken := [name for name in names if not np.isfinite(draws[name].values).all()]:
        raise CannotJudgeError(f"There are NaN or infinite draws of {quoted(broken)} in {side}.")
    floats = sum(draws[name].size for name in names)
    require_memory(4 * floats, "The comparison", "Choose fewer variables with `var_names`.")
    return [draws[name] for name in names]


def _flatten(variables: Sequence[xr.DataArray], templates: Sequence[xr.DataArray]) -> Array:
    """Return the draws of all elements, in the order that the templates give them."""
    blocks = []
    for draws, template in zip(variables, templates):
        shared = [dim for dim in template.dims if dim in draws.dims]
        dims = shared if len(shared) == template.ndim else []
        draws = draws.transpose(*dims, ..., *SAMPLE_DIMS)
        if draws.shape[:-2] != template.shape:
            raise CannotJudgeError(
                f"'{template.name}' has shape {draws.shape[:-2]} in the trace and "
                f"{template.shape} in the posterior under test."
            )
        for dim in shared:
            if dim in template.indexes and draws.get_index(dim).is_unique:
                ours, theirs = (as_index(side.get_index(dim)) for side in (template, draws))
                # Labels that cannot be matched leave the order as it is, for the draws to judge.
                with suppress(ValueError):
                    order = positions(ours, theirs, f"'{dim}'")
                    draws = draws.isel({dim: order}) if (order >= 0).all() else draws
        blocks.append(draws.values.reshape(template.size, *draws.shape[-2:]))
    return np.concatenate(blocks, dtype=float)


def _fixed_on_both_sides(sides: Sides) -> Array:
    """Flag elements, such as a correlation matrix's diagonal, that vary only by rounding."""
    low, high = sides.sampled.min(axis=(1, 2)), sides.sampled.max(axis=(1, 2))
    sizes = np.maximum(-low, high)
    # An element that cancels to zero carries the rounding of its terms, which its size hides.
    terms = np.full(sizes.size, min(1.0, sizes.max()))
    for name in np.unique(sides.variables):
        own = sides.variables == name
        terms[own] = np.maximum(terms[own], (high - low)[own].max())
    still = high - low <= 100 * np.finfo(float).eps * np.maximum(sizes, terms)
    # A variance that cancels leaves an sd with only half the digits.
    strays = np.maximum(sides.claimed.max(axis=(1, 2)) - low, high - sides.claimed.min(axis=(1, 2)))
    return still & (strays <= 1e-12 * sizes + 1e-7 * terms)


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


def compare_sides(sides: Sides, rng: np.random.Generator) -> pd.DataFrame:
    """Return four comparisons for each element, followed by those of their dependence."""
    sampled, claimed = (np.empty(side.shape, np.float32) for side in (sides.sampled, sides.claimed))
    scores, tables = sides._replace(sampled=sampled, claimed=claimed), []
    for block in batches(len(sides.labels), 4 * (sampled[0].size + claimed[0].size)):
        sampled[block], claimed[block] = _normal_scores(sides.take(block))
        tables.append(_compare_elements(sides.take(block), scores.take(block)))
    tables += _compare_dependence(scores, rng)
    return pd.concat(tables).set_index(["element", "statistic"])


def by_element(table: pd.DataFrame, column: str) -> Array:
    """Return a column of the table with one row for each element: mean, sd, then quantiles."""
    own = table.index.isin(_STATISTICS, level="statistic")
    return table[column].to_numpy()[own].reshape(-1, len(_STATISTICS))


def _normal_scores(sides: Sides) -> tuple[Array, Array]:
    """Map each element so that its draws are standard normal if the two sides agree.

    An exact posterior gives the map. Otherwise it is the normal score of each draw's rank among
    both sides' draws, which has moments however heavy the tails are.
    """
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


def _compare_elements(sides: Sides, scores: Sides) -> pd.DataFrame:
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


def _compare_dependence(scores: Sides, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Return comparisons of correlations, and of the spread of sums of many elements."""
    if len(scores.labels) < 2:
        return []
    both = (scores.claimed, scores.sampled)
    searched = [_unit_rows(side[..., : side.shape[2] // 2]) for side in both]
    tested = [side[..., side.shape[2] // 2 :] for side in both]

    first, second = _most_different_pairs(*searched)
    pairs = [f"{one}, {other}" for one, other in zip(scores.labels[first], scores.labels[second])]
    claimed, sampled = (Average.of(_correlation_terms(x[first], x[second])) for x in tested)
    shown = claimed.value, sampled.value
    correlations = comparisons(pairs, "correlation", shown, claimed, sampled)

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
