"""The joint uncertainty of two elements as data arrive."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Ellipse
from scipy import stats

from pymc_lgs.inference.results import element_names
from pymc_lgs.plots.marginals import Source, axes_or_new, marginals_of, probability
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import public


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
