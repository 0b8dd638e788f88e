"""`analyze`: what can be integrated, and how the model would be sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from textwrap import fill, wrap
from typing import Any

from pymc_lgs.analysis.partition import Partition, examine
from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.inference.bambi import pymc_model
from pymc_lgs.inference.routes import FALLBACK, Job, candidates
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime.process import public

_HEADLINES = {
    "exact": "the whole posterior is Gaussian; `lgs.posterior` returns it",
    "conditional": "the Gaussian variables integrate exactly given the rest; use `lgs.sample`",
    "none": "no variable can be integrated exactly",
}
_COLUMNS = ("variable", "prior", "shape", "role", "reason")
_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Analysis(Partition):
    """Which variables of a model are jointly Gaussian given the others, and how it is sampled.

    Attributes
    ----------
    kind : {"exact", "conditional", "none"}
        Whether all, some or none of the variables of the fit are.
    gaussian, remaining : list of str
        The names of those that are and those that are not.
    reasons : dict of str to str
        For each remaining variable, the operation at fault and what to do instead.
    predictive : list of str
        The variables that no data depend on, which `sample` draws after the fit.
    route : str or None
        The first route that `sample` would try with its default options, or None if it would
        refuse the model.
    route_reason : str
        Why no earlier route applies, or why the model would be refused.
    """

    route: str | None
    route_reason: str
    _summary: str = field(compare=False)
    _rows: Sequence[tuple[str, ...]] = field(compare=False)

    def _headlines(self) -> list[tuple[str, str]]:
        return [(self.kind, _HEADLINES[self.kind]), ("route", self._summary)]

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows]
        widths = [max(len(row[k]) for row in rows) + 2 for k in range(len(_COLUMNS) - 1)]
        lines = [
            fill(f"{k}: {text}", _WIDTH, subsequent_indent="  ") for k, text in self._headlines()
        ]
        lines.append("")
        for *cells, reason in rows:
            start = "".join(cell.ljust(width) for cell, width in zip(cells, widths))
            reason_lines = wrap(reason, max(40, _WIDTH - len(start)), break_on_hyphens=False)
            lines.append((start + f"\n{' ' * len(start)}".join(reason_lines)).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        head = "".join(f"<p><b>{key}</b>: {escape(text)}</p>" for key, text in self._headlines())
        rows = "".join(
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            + "</tr>"
            for tag, row in [("th", _COLUMNS), *(("td", row) for row in self._rows)]
        )
        return f"{head}<table>{rows}</table>"


@public
def analyze(model: PyMCModel | BambiModel | None = None) -> Analysis:
    """Find the variables of a model that can be integrated exactly, and how it would be sampled.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        Defaults to the enclosing ``with pm.Model()``. It is not altered.

    Returns
    -------
    Analysis
        The Gaussian variables, the remaining ones with the reason for each, and the route.
    """
    model = root_model(pymc_model(model))
    job = Job(model, *examine(model))
    try:
        routes = candidates(job)
    except ValueError as refusal:
        name, reason = None, str(refusal)
        summary = f"none, as `lgs.sample` refuses the model. {reason}"
    else:
        route = next((route for route in routes if route.applies(job)), FALLBACK)
        name, reason = route.name, job.reason
        summary = f"{name}. {reason if route is FALLBACK else route.summary}"
    rows = [_row(rv, job) for rv in model.free_RVs]
    return Analysis(
        **vars(job.partition), route=name, route_reason=reason, _summary=summary, _rows=rows
    )


def _row(rv: Any, job: Job) -> tuple[str, ...]:
    shape = job.traced.tracer(rv).shape if job.traced else rv.type.shape
    found = job.partition
    role, reason = "predictive", "No data depend on it, so it is drawn after the fit."
    if rv.name in found.reasons:
        role, reason = "remaining", found.reasons[rv.name]
    elif rv.name in found.gaussian:
        role, reason = "Gaussian", ""
    lengths = " × ".join("?" if n is None else str(n) for n in shape)
    return rv.name, distribution_name(rv), lengths or "scalar", role, reason
