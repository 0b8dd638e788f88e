"""What `analyze` tells the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from textwrap import wrap
from typing import Any, Literal

from pymc_lgs.analysis.partition import Partition, distribution_name, partition
from pymc_lgs.analysis.traced_model import TracedModel, UnreadableModelError
from pymc_lgs.errors import NotConjugateError

_HEADLINES = {
    "exact": "the whole posterior is Gaussian; `lgs.posterior` returns it",
    "conditional": "the Gaussian variables integrate exactly given the rest; use `lgs.sample`",
    "none": "no variable can be integrated exactly; `lgs.sample` calls `pm.sample`",
}
_COLUMNS = ("variable", "prior", "shape", "role", "reason")


@dataclass(frozen=True, repr=False)
class Analysis:
    """Which variables of a model are jointly Gaussian given the others.

    Attributes
    ----------
    kind : {"exact", "conditional", "none"}
        Whether all, some or none of the free variables are.
    gaussian, remaining : list of str
        The names of those that are and those that are not.
    reasons : dict of str to str
        For each remaining variable, the operation at fault and what to do instead.
    """

    kind: Literal["exact", "conditional", "none"]
    gaussian: list[str]
    remaining: list[str]
    reasons: dict[str, str]
    _rows: Sequence[tuple[str, ...]] = field(compare=False)

    def refusal(self, headline: str) -> NotConjugateError:
        """Return the error for a call that the remaining variables rule out."""
        lines = [f"- '{name}': {reason}" for name, reason in self.reasons.items()]
        return NotConjugateError("\n".join([headline, *lines]))

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows]
        widths = [max(len(row[k]) for row in rows) + 2 for k in range(len(_COLUMNS) - 1)]
        lines = [f"{self.kind}: {_HEADLINES[self.kind]}", ""]
        for *cells, reason in rows:
            start = "".join(cell.ljust(width) for cell, width in zip(cells, widths))
            reason_lines = wrap(reason, max(40, 100 - len(start)), break_on_hyphens=False)
            lines.append((start + f"\n{' ' * len(start)}".join(reason_lines)).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            + "</tr>"
            for tag, row in [("th", _COLUMNS), *(("td", row) for row in self._rows)]
        )
        return f"<p><b>{self.kind}</b>: {escape(_HEADLINES[self.kind])}</p><table>{rows}</table>"


def examine(model: Any) -> tuple[Analysis, TracedModel | None]:
    """Return the analysis of a root model, and the traced model where it could be read."""
    traced: TracedModel | None = None
    try:
        traced = TracedModel(model)
        split = partition(traced)
        shapes = {name: variable.value.shape for name, variable in traced.variables.items()}
    except UnreadableModelError as error:
        split = Partition([], {rv.name: f"{error}." for rv in model.free_RVs})
        shapes = {rv.name: rv.type.shape for rv in model.free_RVs}
    rows = [
        (
            rv.name,
            distribution_name(rv),
            " × ".join("?" if n is None else str(n) for n in shapes[rv.name]) or "scalar",
            "remaining" if rv.name in split.reasons else "Gaussian",
            split.reasons.get(rv.name, ""),
        )
        for rv in model.free_RVs
    ]
    kind: Any = "conditional" if split.gaussian else "none"
    if traced is not None and not split.reasons:
        kind = "exact"
    return Analysis(kind, split.gaussian, list(split.reasons), split.reasons, rows), traced
