"""What the data changed: each element's prior against its posterior."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pymc_lgs.inference.results import element_names
from pymc_lgs.plots.marginals import (
    Curve,
    Source,
    add_shared_legend,
    density_panels,
    marginals_of,
    variable_names,
)
from pymc_lgs.runtime.process import public, warn

# A vague prior is cut off at this many widths of the posterior, which would otherwise be a line.
_WIDEST_VIEW = 2.5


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
