"""A batch of rows joined to a fit: the model with both, and the part of its density that is new."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from pymc_lgs.analysis.partition import partition
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import ordered
from pymc_lgs.model.lineage import all_inputs, lineage
from pymc_lgs.model.traced import Term
from pymc_lgs.newdata import guards
from pymc_lgs.newdata.change import Change
from pymc_lgs.newdata.merging import Merged, agree, corner, is_old

DATA_ROLES = ("likelihood", "potential")

_REFIT = "Fit the model to all the data instead."


class NewRows:
    """New rows that leave the density of the earlier ones as it was.

    `change` is of a model that was traced from a `Snapshot`. `traced` is that model on the merged
    data, and `terms` the batch's part of its density. `forgotten` names the variables that are
    only stand-ins: as an argument before the batch, and as an attribute after it.
    """

    def __init__(self, change: Change, forgotten: Collection[str]) -> None:
        self._change, self._old, model = change, change.traced, change.traced.model
        for part, whole in change.wholes.items():
            if not change.given.keys().isdisjoint(lineage([model.rvs_to_values[part]])):
                raise ValueError(f"'{whole.rv.name}' has gaps, so it takes no batch. {_REFIT}")
        guards.joined(change, partial(self._read, forgotten), reuse=False)

    def _read(self, forgotten: Collection[str], merged: Merged) -> None:
        self._merged, model = merged, self._old.model
        merged.require(lineage([*model.basic_RVs, *model.potentials]) | self._change.responses)
        self._require_only_additions(forgotten)
        self._trace()
        if reasons := partition(self.traced).reasons:
            raise NotConjugateError(f"With this batch, {quoted(reasons)} is no longer Gaussian.")

        self._padded = self._descendants(merged.padded)
        rows = {axis for axis in merged.axes.values() if axis.kind == "rows"}
        with_rows = [data for data in model.data_vars if rows.intersection(merged.axes_of(data))]
        on_rows = self._padded | self._descendants(with_rows)
        self._require_same_latents(on_rows)
        self.terms = self._new_terms()
        names = {name for name, variable in model.named_vars.items() if variable in on_rows}
        self.forgotten = names - self.traced.variables.keys()

    def _trace(self) -> None:
        merged, model = self._merged, self._old.model
        try:
            self.traced = new = model.changed(merged.values, merged.coords()).traced()
        except ValueError as error:
            raise guards.MisfitError("The batch does not fit the model", error) from None
        rng, point = np.random.default_rng(0), {}
        for before, after in zip(self._old.inputs, new.inputs):
            point[after] = rng.standard_normal((1, *after.shape))
            point[before] = point[after][corner((1, *before.shape))]
        self._probe = guards.Probe(merged, point)
        self._changed = self._descendants(merged.values)
        used = set(ordered([*model.basic_RVs, *model.potentials], all_inputs))
        derived = self._changed - merged.values.keys()
        for variable in filter(derived.__contains__, merged.change.graph):
            if variable in used:
                guards.require_same_meaning(merged, variable, new.tracer, self._probe)
            if variable not in model.observed_RVs:
                self._require_no_summary(variable)

    def _descendants(self, variables: Any) -> set[Any]:
        """Return what depends on some variables, if only by shape or by being observed as one."""
        found, model = set(variables), self._old.model
        found |= {rv for rv in model.observed_RVs if found & lineage([model.rvs_to_values[rv]])}
        for variable in self._change.graph:
            if not found.isdisjoint(all_inputs(variable)):
                found.add(variable)
        return found

    def _require_only_additions(self, forgotten: Collection[str]) -> None:
        change, merged = self._change, self._merged
        if change.responses.isdisjoint(change.given) and not self._old.model.potentials:
            raise ValueError(
                "A batch needs its observations: hold them in a `pm.Data`, and pass them in `data`."
            )
        # What stands in for a forgotten value says nothing of whether the batch repeats it.
        uncertain = [
            data
            for data in change.responses.intersection(change.given)
            if data.name in forgotten
            and all(a and (a.placed < len(a.kept)).any() for a in merged.axes_of(data)[:1])
        ]
        if names := [data.name for data in dict.fromkeys([*merged.overwritten, *uncertain])]:
            raise ValueError(
                f"The batch changes values of {quoted(names)} that the fit has used, where it may "
                f"only add rows and labels. {_REFIT}"
            )
        for axis in merged.axes.values():
            if axis.kind == "appended":
                raise ValueError(
                    f"There are latents along {axis.name}, so the batch needs its own labels for "
                    "it in `coords`, and the model needs labels too."
                )

    def _require_no_summary(self, variable: Any) -> None:
        before, after = (traced.tracer.nodes.get(variable) for traced in (self._old, self.traced))
        if before is None or after is None:
            return
        data = self._merged.values.keys() & self._old.model.data_vars
        summarises = guards.is_summary(before, after, lineage([variable]) & data)
        if summarises and not agree((constant(before), constant(after))):
            names = sorted(v.name for v in ordered([variable], all_inputs) if v in data)
            raise ValueError(
                f"The model computes a summary of {quoted(names) or 'the rows'}, such as a mean, "
                "which the batch would change for the earlier rows too. "
                "Compute it once, outside the model."
            )

    def _require_same_latents(self, on_rows: set[Any]) -> None:
        old, new = self._old, self.traced
        rows = on_rows & {*old.model.data_vars, *old.model.observed_RVs}
        for name, variable in new.variables.items():
            for growth in np.subtract(variable.value.shape, old.variables[name].value.shape):
                if growth:
                    guards.require_told_apart(self._merged, variable.rv, growth)
            if not rows.isdisjoint(lineage(variable.rv.owner.inputs)):
                raise ValueError(f"The prior of '{name}' depends on the rows of the data. {_REFIT}")
        values = [[v.value for v in traced.variables.values()] for traced in (old, new)]
        for name, pair in zip(new.variables, self._probe.old_parts(*values)):
            if not agree(pair):
                raise ValueError(
                    f"New labels change what the known elements of '{name}' mean, as they do under "
                    f"a constraint to sum to zero. {_REFIT}"
                )

    def _new_terms(self) -> list[Term]:
        """Return the batch's part of the density, after checking that the rest is intact."""
        named = self._old.model.named_vars
        pairs = [
            (before, after)
            for before, after in zip(self._old.terms, self.traced.terms, strict=True)
            if after.role in DATA_ROLES and named[after.name] in self._changed
        ]
        parts = self._probe.old_parts([a.node for a, _ in pairs], [b.node for _, b in pairs])
        terms = []
        for (before, term), part in zip(pairs, parts):
            if part is None or not agree(part):
                raise ValueError(
                    f"The batch changes the density of the earlier rows of '{term.name}', so its "
                    f"rows are not independent given the latents. {_REFIT}"
                )
            fresh = ~is_old(part[0].shape, term.node.shape)
            if named[term.name] in self._padded:
                self._drop_skipped(fresh, before)
            terms.append(term._replace(node=ops.take(np.flatnonzero(fresh), term.node)))
        return terms

    def _drop_skipped(self, fresh: np.ndarray, before: Term) -> None:
        """Unmark the elements of a term that stand at steps without an observation."""
        for key in self._merged.steps:
            axis = self._merged.axes[key]
            lengths = enumerate(zip(before.node.shape, fresh.shape))
            along = [k for k, pair in lengths if pair == (axis.old, axis.length)]
            if len(along) != 1 and len(axis.skipped):
                raise ValueError(f"'{before.name}' needs data at every step of {axis.name}.")
            for k in along:
                fresh[(slice(None),) * k + (axis.skipped,)] = False
