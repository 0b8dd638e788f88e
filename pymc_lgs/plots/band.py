"""A series or a function with its uncertainty."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pymc_lgs.plots.marginals import (
    DATA_COLOUR,
    Source,
    axes_or_new,
    marginals_of,
    one_per_element,
    probability,
)
from pymc_lgs.runtime.process import public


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
