"""Add a batch of rows to an exact posterior, without going back to the rows already seen."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.partition import partition
from pymc_lgs.analysis.traced_model import Term, TracedModel
from pymc_lgs.arrays import Array
from pymc_lgs.errors import NotConjugateError, quoted
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import Plan, constant
from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.inference.absorbed import Absorbed
from pymc_lgs.inference.quotient import quotient
from pymc_lgs.inference.solving import NO_THETA, Solved
from pymc_lgs.newdata.change import Change
from pymc_lgs.newdata.lineage import all_inputs, lineage
from pymc_lgs.newdata.merging import Merged, agree, corner, is_old
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.accuracy import TOLERANCE
from pymc_lgs.solvers.parametric.family import Family

_DATA_ROLES = ("likelihood", "potential")
_ALWAYS_DENSE = 128
_MOST_ERROR = TOLERANCE / 10
_REFIT = "Fit the model to all the data instead."


class History(NamedTuple):
    """What stands in for rows that are no longer held.

    Attributes
    ----------
    likelihood : Absorbed
        Of those rows.
    forgotten : frozenset of str
        The named variables that depend on them.
    error : float
        The relative error that quotients have added up to.
    """

    likelihood: Absorbed
    forgotten: frozenset[str] = frozenset()
    error: float = 0.0

    @classmethod
    def of(cls, fit: Solved, earlier: "History | None") -> "History":
        """Reduce all the data of a fit, which includes any `earlier` history."""
        conditional = fit.conditional
        traced, (forgotten, error) = (
            conditional.traced,
            earlier[1:] if earlier else (frozenset(), 0.0),
        )
        if _is_dense(conditional.family) and not conditional.extraction.implied:
            terms = [term for term in conditional.terms if term.role not in _DATA_ROLES]
            prior = Conditional(traced, conditional.gaussian, terms, imply=False)
            [prior_rest], [coefficients] = prior.evaluate(NO_THETA)
            shift = conditional.evaluate(NO_THETA)[0][0] - prior_rest
            with np.errstate(all="ignore"), blas.threads_for(10 * prior.family.size**3):
                likelihood, loss = quotient(fit.solution, prior.family.at(coefficients), shift)
            if error + loss < _MOST_ERROR:
                return cls(likelihood, forgotten, error + loss)
        terms = [term for term in conditional.terms if term.role in _DATA_ROLES]
        return cls(_absorbed(traced, terms), forgotten, error)

    def conditional(self, traced: TracedModel, batch: Sequence[Term] = ()) -> Conditional:
        """Return the model with this history and a batch in place of its own data."""
        terms = [term for term in traced.terms if term.role not in _DATA_ROLES]
        nodes = self.likelihood.nodes(_inputs(traced))
        terms += [Term("the data", "likelihood", node) for node in nodes]
        return Conditional(traced, list(traced.variables), [*terms, *batch])


def updated(
    old: TracedModel, history: History, data: Mapping[str, Any], coords: Mapping[str, Any] | None
) -> tuple[Conditional, History]:
    """Return the model after a batch, and the history in it. `old` must be from a `Snapshot`."""
    merged = Merged(Change(old, data, coords), reuse=False)
    model = old.model
    merged.require(lineage([*model.basic_RVs, *model.potentials]) | merged.change.responses)
    _require_only_additions(merged)
    try:
        new = model.changed(merged.values, merged.coords()).traced()
    except ValueError as error:
        raise ValueError(
            f"The batch does not fit the model: {error} Hold all that has one value for each row, "
            "the response included, in `pm.Data`, and give each group a label in `coords`."
        ) from None
    if reasons := partition(new).reasons:
        raise NotConjugateError(f"With this batch, {quoted(reasons)} is no longer Gaussian.")

    on_rows = _descendants(merged, [data for data in model.data_vars if _has_rows(merged, data)])
    changed = _descendants(merged, list(merged.values))
    _require_no_summaries(merged, new, changed)
    _require_same_latents(merged, new, on_rows)
    batch, likelihood = _new_terms(merged, new, changed), history.likelihood
    if any(a.shape != b.shape for a, b in zip(_inputs(old), _inputs(new))):
        likelihood = likelihood.substituted(_embedding(old, new))
    names = {name for name, variable in model.named_vars.items() if variable in on_rows}
    history = History(likelihood, history.forgotten | (names - new.variables.keys()), history.error)
    return history.conditional(new, batch), history


def _is_dense(family: Family) -> bool:
    """Whether a dense root would cost little more than one that follows the sparsity."""
    products = [product for block in family.blocks for product in block.residual.products]
    widest = max((min(product.matrix.shape) for product in products), default=0)
    return 0 < family.size <= max(_ALWAYS_DENSE, 2 * widest)


def _inputs(traced: TracedModel) -> list[Node]:
    return [variable.input for variable in traced.variables.values()]


def _absorbed(traced: TracedModel, terms: Sequence[Term]) -> Absorbed:
    """Reduce terms to a function of the latents' inputs, whatever unknowns suit them best."""
    conditional = Conditional(traced, list(traced.variables), terms)
    family, extraction = conditional.family, conditional.extraction
    rest, [coefficients] = conditional.evaluate(NO_THETA)
    shift = rest[0] - extraction.log_jacobian(coefficients)
    with np.errstate(all="ignore"):
        absorbed = Absorbed.of(family.at(coefficients), shift)
    if not all(np.isfinite(part.sum()) for part in absorbed):
        raise conditional.not_finite()
    if not extraction.implied:
        return absorbed
    every = ops.take(np.arange(family.size), *_inputs(traced))
    matrix, offset = extraction.form(every).at(coefficients, family.size)
    to_inputs = sparse.block_array([[matrix.tocsr(), offset[:, None]], [None, [[1.0]]]])
    return absorbed.substituted(sparse.csr_array(sparse.linalg.inv(to_inputs.tocsc())))


def _embedding(old: TracedModel, new: TracedModel) -> sparse.csr_array:
    """Return the matrix that picks the old latents, and the final 1, from the new ones."""
    masks = [is_old(a.shape, b.shape).ravel() for a, b in zip(_inputs(old), _inputs(new))]
    mask = np.concatenate([*masks, [True]])
    return sparse.eye_array(len(mask), format="csr")[mask]


def _has_rows(merged: Merged, data: Any) -> bool:
    return any(axis and axis.kind == "rows" for axis in merged.axes_of(data))


def _descendants(merged: Merged, variables: list[Any]) -> set[Any]:
    """Return what depends on these variables, if only by its shape or by being observed as one."""
    found, model = set(variables), merged.change.traced.model
    found |= {rv for rv in model.observed_RVs if found & lineage([model.rvs_to_values[rv]])}
    for variable in merged.change.graph:
        if not found.isdisjoint(all_inputs(variable)):
            found.add(variable)
    return found


def _require_only_additions(merged: Merged) -> None:
    change = merged.change
    if change.responses.isdisjoint(change.given) and not change.traced.model.potentials:
        raise ValueError(
            "A batch needs its observations: hold them in a `pm.Data`, and pass them in `data`."
        )
    if names := [data.name for data in merged.overwritten]:
        raise ValueError(
            f"The batch changes values of {quoted(names)} that the fit has used, where it may "
            f"only add rows and labels. {_REFIT}"
        )
    for axis in merged.axes.values():
        if axis.kind == "appended":
            raise ValueError(
                f"There are latents along {axis.name}, so the batch needs its own labels for it "
                "in `coords`, and the model needs labels too."
            )


def _require_no_summaries(merged: Merged, new: TracedModel, changed: set[Any]) -> None:
    old = merged.change.traced
    data = merged.values.keys() & old.model.data_vars
    derived = changed - {*old.model.observed_RVs, *merged.values}
    for variable in filter(derived.__contains__, merged.change.graph):
        before, after = old.tracer.nodes.get(variable), new.tracer.nodes.get(variable)
        if before is None or after is None or before.sources or before.shape != after.shape:
            continue
        is_summary = before.dtype == FLOAT or (
            before.dtype != object and lineage([variable]) & data
        )
        if is_summary and not agree((constant(before), constant(after))):
            names = sorted(v.name for v in ordered([variable], all_inputs) if v in data)
            raise ValueError(
                f"The model computes a summary of {quoted(names) or 'the rows'}, such as a mean, "
                "which the batch would change for the earlier rows too. "
                "Compute it once, outside the model."
            )


def _require_same_latents(merged: Merged, new: TracedModel, on_rows: set[Any]) -> None:
    old = merged.change.traced
    rows = on_rows & {*old.model.data_vars, *old.model.observed_RVs}
    growths = {axis.growth for axis in merged.axes.values() if axis.kind == "labelled"}
    for name, variable in new.variables.items():
        changes = np.subtract(variable.value.shape, old.variables[name].value.shape)
        if not {0, *growths}.issuperset(changes):
            raise ValueError(
                f"'{name}' changes its size with the batch but has no labels, so its old and new "
                "elements cannot be told apart. Give it `dims`, and pass `coords`."
            )
        if not rows.isdisjoint(lineage(variable.rv.owner.inputs)):
            raise ValueError(f"The prior of '{name}' depends on the rows of the data. {_REFIT}")
    values = [[variable.value for variable in traced.variables.values()] for traced in (old, new)]
    for name, pair in zip(new.variables, _old_parts(merged, new, *values)):
        if not agree(pair):
            raise ValueError(
                f"New labels change what the known elements of '{name}' mean, as they do under a "
                f"constraint to sum to zero. {_REFIT}"
            )


def _new_terms(merged: Merged, new: TracedModel, changed: set[Any]) -> list[Term]:
    """Return the batch's part of the density, after checking that the earlier part is intact."""
    pairs = [
        (before, after)
        for before, after in zip(merged.change.traced.terms, new.terms, strict=True)
        if after.role in _DATA_ROLES and new.model.named_vars[after.name] in changed
    ]
    parts = _old_parts(merged, new, [a.node for a, _ in pairs], [b.node for _, b in pairs])
    terms = []
    for (_, term), part in zip(pairs, parts):
        if part is None or not agree(part):
            raise ValueError(
                f"The batch changes the density of the earlier rows of '{term.name}', so its rows "
                f"are not independent given the latents. {_REFIT}"
            )
        fresh = np.flatnonzero(~is_old(part[0].shape, term.node.shape))
        terms.append(term._replace(node=ops.take(fresh, term.node)))
    return terms


def _old_parts(
    merged: Merged, new: TracedModel, before: list[Node], after: list[Node]
) -> list[tuple[Array, Array] | None]:
    """Evaluate nodes of both models at an arbitrary point, and pair their common elements."""
    old_inputs, rng = _inputs(merged.change.traced), np.random.default_rng(0)
    point = [rng.standard_normal((1, *node.shape)) for node in _inputs(new)]
    old_point = [x[corner((1, *node.shape))] for x, node in zip(point, old_inputs)]
    values = zip(Plan(before, old_inputs)(*old_point), Plan(after, _inputs(new))(*point))
    return [merged.old_part(a[0, ...], b[0, ...]) for a, b in values]
