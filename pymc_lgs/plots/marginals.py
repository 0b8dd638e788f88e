"""What the pictures share: one view of a variable, exact or drawn, and figures and axes."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import Any, NamedTuple

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Gaussian
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.results import SAMPLE_DIMS
from pymc_lgs.runtime.arrays import Array

type Curve = tuple[Array, Array]
type Source = Gaussian | Posterior | xr.DataTree | xr.DataArray

DATA_COLOUR = "0.35"
_BINS = 40


def labelled(values: Any, name: str | None = None) -> xr.DataArray:
    """Return an array as a named DataArray, keeping whatever labels it has."""
    array = values if isinstance(values, xr.DataArray) else xr.DataArray(np.asarray(values))
    return array.rename(name or array.name or "z")


def normal_curve(mean: float, sd: float) -> Curve:
    """Return points along a normal density."""
    if sd == 0:
        return np.full(2, mean), np.arange(2.0)
    standard = np.linspace(-4, 4, 401)
    return mean + sd * standard, stats.norm.pdf(standard) / sd


def drawn_curve(draws: Array) -> Curve:
    """Return points along the density of draws, without the far ends of a heavy tail."""
    low, high = _bulk(draws)
    if low == high or _are_whole(draws):
        return histogram_curve(draws)
    inside = (low <= draws) & (draws <= high)
    grid, density, _ = az.kde(draws[inside].astype(float))
    return grid, density * inside.mean()


def histogram_curve(draws: Array) -> Curve:
    """Return the outline of a histogram of draws, scaled as a density."""
    low, high = _bulk(draws)
    if _are_whole(draws):
        width = 1 + (high - low) // _BINS
        edges = np.arange(np.floor(low), high + width + 0.5, width) - 0.5
    else:
        edges = np.histogram_bin_edges(draws, _BINS, (low, high))
    heights = np.histogram(draws, edges)[0] / draws.size / np.diff(edges)
    return np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1)


def _are_whole(draws: Array) -> bool:
    return bool((draws == np.round(draws)).all())


def _bulk(draws: Array) -> tuple[float, float]:
    """Return the range of draws that is worth showing."""
    least, low, high, most = np.quantile(draws.astype(float), [0, 0.05, 0.95, 1])
    reach = high - low
    return (max(least, low - reach), min(most, high + reach)) if reach else (least, most)


class Marginals(NamedTuple):
    """The distributions of one variable's elements, which are numbered in C order."""

    mean: xr.DataArray  # with the variable's name, shape and labels
    interval: Callable[[float], Array]  # the lower and the upper ends, as two rows
    density: Callable[[int], Curve]
    covariance: Callable[[Sequence[int]], Array]


def _exact_marginals(gaussian: Gaussian, name: str | None) -> Marginals:
    mean, sd = np.ravel(gaussian.mean), np.ravel(gaussian.sd)
    return Marginals(
        labelled(gaussian.mean, name),
        interval=lambda prob: mean + np.outer(stats.norm.interval(prob), sd),
        density=lambda element: normal_curve(mean[element], sd[element]),
        covariance=lambda elements: gaussian.cov[np.ix_(elements, elements)],
    )


def _drawn_marginals(draws: xr.DataArray, name: str | None) -> Marginals:
    mean = labelled(draws.mean(SAMPLE_DIMS), name)
    rows = draws.transpose(..., *SAMPLE_DIMS).values.reshape(mean.size, -1)
    return Marginals(
        mean,
        interval=lambda prob: np.quantile(rows, [(1 - prob) / 2, (1 + prob) / 2], axis=1),
        density=lambda element: drawn_curve(rows[element]),
        covariance=lambda elements: np.cov(rows[list(elements)]),
    )


def draws_in(tree: xr.DataTree, group: str = "posterior") -> xr.Dataset:
    """Return a group of a DataTree, or its posterior where it lacks that group."""
    for name in (group, "posterior"):
        if name in tree.children:
            return tree[name].to_dataset()
    raise ValueError(f"The DataTree has no '{group}' group.")


def variable_names(source: Source) -> list[str]:
    """Return the variables of a Posterior or a DataTree, or the name of a single variable."""
    if isinstance(source, xr.DataTree):
        return [str(name) for name in draws_in(source).data_vars]
    if isinstance(source, Gaussian | xr.DataArray):
        return [str(labelled(source.mean if isinstance(source, Gaussian) else source).name)]
    if not hasattr(source, "names"):
        kind = type(source).__name__
        raise TypeError(f"Expected a Gaussian, a Posterior or draws, and got a {kind}.")
    return list(source.names)


def marginals_of(source: Source, name: str | None = None, group: str = "posterior") -> Marginals:
    """Return one variable of a Gaussian, a Posterior, a DataTree or a DataArray of draws."""
    if isinstance(source, Gaussian):
        return _exact_marginals(source, name)
    if isinstance(source, xr.DataArray):
        return _drawn_marginals(source, name)
    if name is None:
        name, *others = variable_names(source)
        if others:
            raise ValueError(f"Choose `var_name` among {quoted([name, *others])}.")
    variables: Any = draws_in(source, group) if isinstance(source, xr.DataTree) else source
    return marginals_of(variables[name], name)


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
