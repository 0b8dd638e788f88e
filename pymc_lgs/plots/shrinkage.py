"""How far partial pooling moves each group from its own data."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pymc_lgs.errors import quoted
from pymc_lgs.plots.marginals import (
    DATA_COLOUR,
    Source,
    axes_or_new,
    marginals_of,
    one_per_element,
    probability,
)
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import public

_MOST_NAMED_GROUPS = 30


@public
def plot_shrinkage(
    posterior: Source,
    var_name: str | None = None,
    *,
    unpooled: ArrayLike,
    order_by: ArrayLike | None = None,
    prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each group's own estimate beside its posterior mean and interval.

    Parameters
    ----------
    posterior : Gaussian, Posterior or xarray.DataTree
        Holds a vector with one element for each group.
    var_name : str, optional
        Needed where `posterior` has several variables.
    unpooled : array_like
        Each group's estimate from its own data; NaN where it has none. A Series or a labelled
        DataArray is matched to the groups by label.
    order_by : array_like, optional
        Sorts the groups from left to right, for instance by size. By default, `unpooled`.
    prob : float, optional
        The mass of the central intervals. By default, ArviZ's ``stats.ci_prob``.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    marginals, prob = marginals_of(posterior, var_name), probability(prob)
    mean = marginals.mean
    if mean.ndim != 1:
        raise ValueError(f"'{mean.name}' has shape {mean.shape}, and must be a vector of groups.")
    own = _by_group(unpooled, mean, "unpooled").astype(float)
    key = own if order_by is None else _by_group(order_by, mean, "order_by")
    order = np.argsort(key, kind="stable")
    own, pooled, slots = own[order], mean.values[order], np.arange(mean.size)
    named = mean.size <= _MOST_NAMED_GROUPS
    dot, left, right = 7 if named else 4, slots - 0.15, slots + 0.15

    ax = axes_or_new(ax, (7 if named else 11, 4.5))
    ax.axhline(pooled.mean(), color="0.6", linestyle="--", linewidth=1, label="mean of groups")
    ax.plot([left, right], [own, pooled], color="0.75", linewidth=1)
    ax.plot(left, own, "o", color=DATA_COLOUR, markerfacecolor="white", ms=dot, label="unpooled")
    ax.vlines(right, *marginals.interval(prob)[:, order], color="C0", alpha=0.5, linewidth=dot / 3)
    ax.plot(right, pooled, "o", color="C0", ms=dot, label=f"posterior, {prob:.0%} interval")
    ax.set(xlabel=mean.dims[0], ylabel=mean.name, xticks=[])
    if named:
        groups = mean.get_index(mean.dims[0])[order].astype(str)
        crowded = sum(map(len, groups)) > 40
        ax.set_xticks(slots, groups, rotation=90 if crowded else 0)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize="small", frameon=False)
    return ax


def _by_group(values: ArrayLike, mean: xr.DataArray, argument: str) -> Array:
    """Return one value for each group, matched by label where both sides have labels."""
    if isinstance(values, xr.DataArray) and values.indexes:
        values = values.to_series()
    groups = mean.get_index(mean.dims[0])
    if isinstance(values, pd.Series):
        if values.index.isin(groups).all():
            return values.reindex(groups).to_numpy()
        if mean.indexes and not isinstance(values.index, pd.RangeIndex):
            unknown = values.index.difference(groups).astype(str)
            raise ValueError(f"`{argument}` has labels that are not groups: {quoted(unknown)}.")
    return one_per_element(values, mean.size, argument)
