"""The four pictures: priors against posteriors, bands, shrinkage and ellipses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from numpy.typing import ArrayLike
from scipy import stats

from pymc_lgs.errors import quoted
from pymc_lgs.inference.results import element_names
from pymc_lgs.plots.marginals import (
    DATA_COLOUR,
    Curve,
    Source,
    add_shared_legend,
    axes_or_new,
    density_panels,
    marginals_of,
    one_per_element,
    probability,
    variable_names,
)
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import public, warn

# A vague prior is cut off at this many widths of the posterior, which would otherwise be a line.
_WIDEST_VIEW = 2.5


_MOST_NAMED_GROUPS = 30


@public
def plot_prior_posterior(
    prior: Source,
    posterior: Source,
    var_names: str | Sequence[str] | None = None,
    *,
    max_panels: int = 12,
) -> Figure:
    """Draw the prior and the posterior density of each element, one to a panel.

    Parameters
    ----------
    prior, posterior : Gaussian, Posterior or xarray.DataTree
        From a builder, from `lgs.prior` and `lgs.posterior`, or draws from
        `pm.sample_prior_predictive` and `lgs.sample`.
    var_names : str or sequence of str, optional
        By default, every variable of `posterior`.
    max_panels : int
        Further elements are left out, with a warning.

    Returns
    -------
    matplotlib.figure.Figure
    """
    names = [var_names] if isinstance(var_names, str) else var_names or variable_names(posterior)
    panels = []
    for name in names:
        before, after = marginals_of(prior, name, "prior"), marginals_of(posterior, name)
        if before.mean.shape != after.mean.shape:
            raise ValueError(
                f"'{name}' has shape {before.mean.shape} in `prior` and {after.mean.shape} in "
                "`posterior`."
            )
        panels += [(title, before, after, i) for i, title in enumerate(element_names(after.mean))]
    if len(panels) > max_panels:
        warn(f"Showing {max_panels} of {len(panels)} elements. Set `var_names` or `max_panels`.")
    figure = density_panels([title for title, *_ in panels[:max_panels]])
    for ax, (_, before, after, element) in zip(figure.axes, panels):
        _draw_pair(ax, before.density(element), after.density(element))
    add_shared_legend(figure)
    return figure


def _draw_pair(ax: Axes, prior: Curve, posterior: Curve) -> None:
    for curve, label, colour in ((prior, "prior", "C1"), (posterior, "posterior", "C0")):
        ax.plot(*curve, color=colour, label=label)
        ax.fill_between(*curve, color=colour, alpha=0.2, linewidth=0)
    grid = posterior[0]
    if reach := _WIDEST_VIEW * np.ptp(grid):
        ax.set_xlim(*np.clip(ax.get_xlim(), grid.mean() - reach, grid.mean() + reach))
    ax.set_ylim(bottom=0)


@public
def plot_band(
    posterior: Source,
    var_name: str | None = None,
    *,
    x: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    column: Any = None,
    prob: float | None = None,
    label: str = "posterior",
    color: str = "C0",
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean of a series or a function inside a band of pointwise intervals.

    Parameters
    ----------
    posterior : Gaussian, Posterior or xarray.DataTree
        Holds a vector, or a matrix with time along its first axis.
    var_name : str, optional
        Needed where `posterior` has several variables.
    x : array_like, optional
        The position of each element, in any order. By default, the variable's coordinate.
    observed : array_like, optional
        One reading at each position, drawn as points; NaN where there is none.
    column : int or label, optional
        Which column of a matrix to draw, such as one state of a state space system.
    prob : float, optional
        The mass of the central intervals. By default, ArviZ's ``stats.ci_prob``.
    label, color : str
        Tell several bands on the same axes apart.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    marginals, prob = marginals_of(posterior, var_name), probability(prob)
    mean = marginals.mean
    elements = mean.copy(data=np.arange(mean.size).reshape(mean.shape))
    if mean.ndim == 2 and column is not None:
        labels = mean.get_index(mean.dims[1])
        elements = elements[:, labels.get_loc(column) if column in labels else column]
    if elements.ndim != 1:
        raise ValueError(
            f"'{mean.name}' has shape {mean.shape}. Give a vector, or a matrix and a `column`."
        )
    along = elements[elements.dims[0]]
    positions = along.values if x is None else one_per_element(x, elements.size, "x")
    # Text labels have no order but the one that they come in.
    numeric = positions.dtype.kind not in "OSU"
    order = np.argsort(positions, kind="stable") if numeric else np.arange(positions.size)
    positions, shown = positions[order], elements.values[order]

    ax = axes_or_new(ax, (9, 4))
    if observed is not None:
        readings = one_per_element(observed, elements.size, "observed")[order]
        size = 5 if readings.size <= 300 else 2
        ax.plot(positions, readings, ".", color=DATA_COLOUR, markersize=size, label="observed")
    ax.plot(positions, np.ravel(mean)[shown], color=color, label=f"{label}, {prob:.0%} interval")
    ax.fill_between(positions, *marginals.interval(prob)[:, shown], color=color, alpha=0.3, lw=0)
    ax.set(xlabel=along.name if x is None and elements.indexes else "", ylabel=mean.name)
    ax.legend(fontsize="medium", frameon=False)
    return ax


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


@public
def plot_ellipses(
    stages: Mapping[str, Source] | Iterable[Source],
    var_name: str | None = None,
    *,
    elements: tuple[int, int] = (0, 1),
    prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the covariance ellipse of two elements at each stage, from faint to strong.

    Parameters
    ----------
    stages : mapping or iterable of Gaussian, Posterior or xarray.DataTree
        In order of arrival. The keys of a mapping make the legend. Draws are shown by the
        Gaussian with their mean and covariance.
    var_name : str, optional
        Needed where a stage has several variables.
    elements : pair of int
        The positions, in C order, of the elements on the two axes.
    prob : float, optional
        The mass inside each ellipse. By default, ArviZ's ``stats.ci_prob``.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    named = stages.items() if isinstance(stages, Mapping) else ((None, stage) for stage in stages)
    shown = [(label, marginals_of(stage, var_name)) for label, stage in named]
    if not shown:
        raise ValueError("`stages` is empty.")
    prob, names = probability(prob), element_names(shown[-1][1].mean)
    if len(elements) != 2 or not all(-len(names) <= i < len(names) for i in elements):
        raise ValueError(f"`elements` must be two positions below {len(names)}, and is {elements}.")

    ax = axes_or_new(ax, (7, 5))
    for stage, (label, marginals) in enumerate(shown, start=1):
        centre = np.ravel(marginals.mean)[list(elements)]
        strength = stage / len(shown)
        ellipse = _ellipse(centre, marginals.covariance(elements), prob)
        ellipse.set(
            label=label,
            linewidth=0.75 + strength,
            edgecolor=to_rgba("C0", 0.3 + 0.7 * strength),
            facecolor=to_rgba("C0", 0.04 + 0.7 * strength**3),
        )
        ax.add_patch(ellipse)
        ax.plot(*centre, ".", color="0.15", alpha=strength, markersize=4)
    ax.set(xlabel=names[elements[0]], ylabel=names[elements[1]])
    if isinstance(stages, Mapping):
        title = f"{prob:.0%} regions"
        ax.legend(
            title=title, loc="upper left", bbox_to_anchor=(1, 1), fontsize="medium", frameon=False
        )
    return ax


def _ellipse(centre: Array, covariance: Array, prob: float) -> Ellipse:
    variances, directions = np.linalg.eigh(covariance)
    width, height = 2 * np.sqrt(stats.chi2.ppf(prob, df=2) * variances.clip(min=0))
    angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
    return Ellipse((centre[0], centre[1]), width, height, angle=angle)
