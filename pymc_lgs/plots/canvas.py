"""Figures, axes and defaults that the pictures share."""

from collections.abc import Sequence
from math import ceil

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from pymc_lgs.arrays import Array

DATA_COLOUR = "0.35"


def axes_or_new(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return the given axes, or those of a new figure."""
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def density_panels(titles: Sequence[str]) -> Figure:
    """Return a figure with one titled panel for each density."""
    rows = ceil(len(titles) / 4)
    columns = ceil(len(titles) / rows)
    size = (max(3.0 * columns, 5.0), 2.1 * rows + 0.8)
    figure = plt.figure(figsize=size, layout="constrained")
    for position, title in enumerate(titles, start=1):
        ax = figure.add_subplot(rows, columns, position, yticks=[])
        ax.set_title(title, fontsize="medium", parse_math=False)
        ax.spines[["top", "right", "left"]].set_visible(False)
        ax.locator_params(axis="x", nbins=4)
        ax.tick_params(labelsize="medium")
    return figure


def add_shared_legend(figure: Figure) -> None:
    """Put the first panel's legend below all the panels."""
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=2, frameon=False)


def probability(prob: float | None) -> float:
    """Return the mass of an interval, by default ArviZ's."""
    if prob is None:
        return az.rcParams["stats.ci_prob"]
    if not 0 < prob < 1:
        raise ValueError(f"`prob` must lie between 0 and 1, and is {prob}.")
    return prob


def one_per_element(values: ArrayLike, size: int, argument: str) -> Array:
    """Return an argument as a flat vector, after checking its length."""
    flat = np.ravel(values)
    if flat.size != size:
        raise ValueError(f"`{argument}` has {flat.size} values for {size} elements.")
    return flat
