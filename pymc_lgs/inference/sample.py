"""`sample`, in place of `pm.sample`, and `analyze`, which says what it would do with a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from textwrap import fill, wrap
from typing import Any

import xarray as xr

from pymc_lgs.analysis.partition import Partition, examine
from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.inference import bambi, options, routes
from pymc_lgs.inference.draws import UndrawableError, require_counts
from pymc_lgs.inference.options import Additions
from pymc_lgs.inference.routes import FALLBACK, Job
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.process import public

_HEADLINES = {
    "exact": "the whole posterior is Gaussian; `lgs.posterior` returns it",
    "conditional": "the Gaussian variables integrate exactly given the rest; use `lgs.sample`",
    "none": "no variable can be integrated exactly",
}
_COLUMNS = ("variable", "prior", "shape", "role", "reason")
_WIDTH = 100


@public
def sample(
    draws: int = 1000,
    *,
    chains: int | None = None,
    model: PyMCModel | BambiModel | None = None,
    random_seed: Seed = None,
    var_names: Sequence[str] | None = None,
    progressbar: Any = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior, integrating its Gaussian part exactly.

    The route is chosen from the model, and recorded in ``idata.posterior.attrs["route"]``:
    ``"exact"``, ``"independence"``, ``"marginal HMC"`` or ``"pm.sample"``. With the last,
    ``attrs["route_reason"]`` says why.

    Parameters
    ----------
    draws : int
        The number of draws in each chain.
    chains : int, optional
        Defaults to 4.
    model : pymc.Model or bambi.Model, optional
        Defaults to the enclosing ``with pm.Model()``. It is not altered.
    random_seed : int, sequence of int or numpy.random.Generator, optional
        The same seed gives the same draws.
    var_names : sequence of str, optional
        What to store. Defaults to all free variables and Deterministics.
    progressbar : bool or str
        Whether long runs show their progress.
    **kwargs
        Any other argument of `pm.sample`, or of a Bambi model's `fit`. Each is honoured, or tunes
        a sampler of PyMC's and applies where that runs, or sends the call there, as `step` does.
        The manual's page on options says which.

    Returns
    -------
    xarray.DataTree
        With the groups, dims and coords that `pm.sample` gives, or a Bambi model's `fit`.
    """
    if bambi.is_bambi(draws) or hasattr(draws, "free_RVs"):
        raise TypeError("The first argument is `draws`. Write `lgs.sample(model=model)`.")
    chains = 4 if chains is None else chains
    require_counts(chains=chains)
    # PyMC takes zero draws, which return its warm-up alone.
    if draws != 0 or kwargs.get("discard_tuned_samples", True):
        require_counts(draws=draws)
    kwargs |= {"draws": draws, "chains": chains, "progressbar": progressbar}
    if bambi.is_bambi(model):
        return bambi.fit(sample, model, var_names, random_seed=random_seed, **kwargs)
    model = root_model(model)
    settings = options.checked(kwargs, model)
    additions = Additions(model, var_names, settings)

    def drawn(whole: bool) -> Any:
        with blas.at_most(options.thread_limit(settings)):
            examined = examine(model, whole)
        return routes.run(Job(model, *examined, additions.names, settings, random_seed))

    try:
        # PyMC's traces, warm-up and step methods are those of the whole model.
        idata = drawn(whole=bool(options.needing_pymc(settings)))
    except UndrawableError:
        idata = drawn(whole=True)  # the variable bounds its parents after all
    return additions.added_to(idata) if isinstance(idata, xr.DataTree) else idata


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
    _head: dict[str, str] = field(compare=False)
    _rows: Sequence[tuple[str, ...]] = field(compare=False)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows]
        widths = [max(len(row[k]) for row in rows) + 2 for k in range(len(_COLUMNS) - 1)]
        lines = [fill(f"{k}: {v}", _WIDTH, subsequent_indent="  ") for k, v in self._head.items()]
        lines.append("")
        for *cells, reason in rows:
            start = "".join(cell.ljust(width) for cell, width in zip(cells, widths))
            reason_lines = wrap(reason, max(40, _WIDTH - len(start)), break_on_hyphens=False)
            lines.append((start + f"\n{' ' * len(start)}".join(reason_lines)).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        head = "".join(f"<p><b>{key}</b>: {escape(text)}</p>" for key, text in self._head.items())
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
    model = root_model(bambi.pymc_model(model))
    job = Job(model, *examine(model))
    try:
        candidates = routes.candidates(job)
    except ValueError as refusal:
        name, reason = None, str(refusal)
        summary = f"none, as `lgs.sample` refuses the model. {reason}"
    else:
        route = next((route for route in candidates if route.applies(job)), FALLBACK)
        name, reason = route.name, job.reason
        summary = f"{name}. {reason if route is FALLBACK else route.summary}"
    found, rows = job.partition, [_row(rv, job) for rv in model.free_RVs]
    head = {found.kind: _HEADLINES[found.kind], "route": summary}
    return Analysis(**vars(found), route=name, route_reason=reason, _head=head, _rows=rows)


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
