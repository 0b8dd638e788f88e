"""The one test behind every comparison: whether two series have the same average."""

from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pandas as pd

from pymc_lgs.arrays import Array

# Series are on a scale of one, where a smaller difference than this is rounding.
_ROUNDING = 1e-9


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
