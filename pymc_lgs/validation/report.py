"""The outcome of a comparison with MCMC, as text, as a table and as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from pymc_lgs.errors import quoted
from pymc_lgs.plots.marginals import (
    add_shared_legend,
    density_panels,
    histogram_curve,
    normal_curve,
)
from pymc_lgs.runtime.process import public
from pymc_lgs.validation.comparisons import Sides, by_element

_ROWS_SHOWN = 5
_POWER = 0.95


class Resolution(NamedTuple):
    """The least errors that a comparison finds 95 times in 100, even in its worst-mixed element.

    Attributes
    ----------
    mean : float
        In posterior sds.
    sd : float
        As a fraction of the sd.
    """

    mean: float
    sd: float


@public
@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """The result of `lgs.validate`. It is true only if the verdict is "agree".

    Attributes
    ----------
    verdict : {"agree", "disagree", "inconclusive"}
    cause : str
        The reason for the verdict.
    idata : xarray.DataTree
        The MCMC trace.
    table : pandas.DataFrame
        One row for each comparison, indexed by element and statistic. It holds the value under
        the `posterior` and under `mcmc`, their difference `z` in Monte Carlo errors, each side's
        effective sample size, and whether the row `differs`. Empty if nothing could be compared.
    threshold : float
        The largest ``abs(z)`` that counts as agreement. It grows with the number of comparisons.
    """

    verdict: Literal["agree", "disagree", "inconclusive"]
    cause: str
    idata: xr.DataTree
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    threshold: float = np.nan
    _sides: Sides | None = None

    @property
    def resolution(self) -> Resolution:
        """The least errors in a mean and in an sd that these draws would expose."""
        if self.table.empty:
            return Resolution(np.inf, np.inf)
        noise = sum(1 / by_element(self.table, ess) for ess in ("ess_posterior", "ess_mcmc"))
        mean, square = (self.threshold + stats.norm.ppf(_POWER)) * np.sqrt(np.max(noise, 0)[:2])
        # A squared normal score has variance 2, and the test scales by the larger side's.
        variance_ratio = 1 - np.sqrt(2) * square
        sd = variance_ratio**-0.5 - 1 if variance_ratio > 0 else np.inf
        return Resolution(float(mean), float(sd))

    def plot(self, var_names: str | Sequence[str] | None = None, *, max_panels: int = 8) -> Figure:
        """Draw the posterior's densities over histograms of the MCMC draws.

        Parameters
        ----------
        var_names : str or sequence of str, optional
            By default, every variable that was compared.
        max_panels : int
            Where there are more elements, those that differ most are shown.

        Returns
        -------
        matplotlib.figure.Figure
        """
        if (sides := self._sides) is None:
            raise ValueError(f"There is nothing to plot. {self.cause}")
        names = sides.variables if var_names is None else np.atleast_1d(var_names)
        if unknown := np.setdiff1d(names, sides.variables).tolist():
            raise ValueError(f"These variables were not compared: {quoted(unknown)}.")
        largest = np.abs(by_element(self.table, "z")).max(axis=1)
        wanted = np.flatnonzero(np.isin(sides.variables, names))
        shown = np.sort(wanted[np.argsort(-largest[wanted])[:max_panels]])

        titles = [f"{sides.labels[i]}\nlargest gap: {largest[i]:.1f} MCSE" for i in shown]
        figure = density_panels(titles)
        for ax, element in zip(figure.axes, shown):
            _draw_overlay(ax, sides, element)
            if largest[element] > self.threshold:
                ax.title.set_color("firebrick")
        which = f"the {shown.size} most different of {wanted.size:,} elements"
        title = f"{self._headline} ({which})" if shown.size < wanted.size else self._headline
        figure.suptitle(title, wrap=True)
        add_shared_legend(figure)
        return figure

    @property
    def _headline(self) -> str:
        return f"Validation against MCMC: {self.verdict}"

    def _sentences(self) -> list[str]:
        if self.verdict != "agree":
            return [self.cause]
        mean, sd = self.resolution
        return [self.cause, f"A mean off by {mean:.2f} sd or an sd off by {sd:.0%} would show."]

    def _largest_differences(self) -> pd.DataFrame:
        order = np.argsort(-self.table["z"].abs().to_numpy())[:_ROWS_SHOWN]
        rows = self.table.iloc[order]
        formats = {"posterior": "{:.5g}", "mcmc": "{:.5g}", "z": "{:+.1f}", "ess_mcmc": "{:,.0f}"}
        shown = {column: rows[column].map(form.format) for column, form in formats.items()}
        return pd.DataFrame(shown).reset_index()

    def __bool__(self) -> bool:
        return self.verdict == "agree"

    def __repr__(self) -> str:
        lines = [self._headline, *self._sentences()]
        if not self.table.empty:
            rows = self._largest_differences().to_string(index=False)
            lines += ["", "Largest differences:", rows]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        text = escape(" ".join(self._sentences()))
        html = f"<p><strong>{self._headline}</strong><br>{text}</p>"
        if not self.table.empty:
            rows = self._largest_differences().to_html(index=False, escape=True, border=0)
            html += f"<p>Largest differences:</p>{rows}"
        return html


def _draw_overlay(ax: Axes, sides: Sides, element: int) -> None:
    histogram = histogram_curve(sides.sampled[element].ravel())
    ax.fill_between(*histogram, color="C0", alpha=0.5, linewidth=0, label="MCMC")
    if sides.moments is None:
        curve, label = histogram_curve(sides.claimed[element].ravel()), "posterior"
    else:
        curve, label = normal_curve(*sides.moments[element]), "exact"
    ax.plot(*curve, color="0.15", label=label)
    ax.set_ylim(bottom=0)
