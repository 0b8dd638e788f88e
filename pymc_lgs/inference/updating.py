"""Add a batch of rows to an exact posterior, without going back to the rows already seen."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.factors.accuracy import TOLERANCE
from pymc_lgs.graph import ops
from pymc_lgs.inference.past_likelihood import PastLikelihood, posterior_over_prior
from pymc_lgs.inference.solving import NO_THETA, Solved
from pymc_lgs.model.traced import Term, TracedModel
from pymc_lgs.newdata.batch import DATA_ROLES, Batch, inputs_of
from pymc_lgs.newdata.change import Change
from pymc_lgs.newdata.merging import is_old
from pymc_lgs.problem.parametric import ParametricProblem
from pymc_lgs.runtime import blas

_ALWAYS_DENSE = 128
_MOST_ERROR = TOLERANCE / 10


class History(NamedTuple):
    """What stands in for rows that are no longer held. `absorbed` relies on its place and order.

    Attributes
    ----------
    likelihood : PastLikelihood
        Of those rows.
    forgotten : frozenset of str
        The named variables that depend on them.
    error : float
        The relative error that quotients have added up to.
    """

    likelihood: PastLikelihood
    forgotten: frozenset[str] = frozenset()
    error: float = 0.0

    @classmethod
    def of(cls, fit: Solved, earlier: "History | None") -> "History":
        """Reduce all the data of a fit, which includes any `earlier` history."""
        split = fit.split
        traced, (forgotten, error) = (
            split.traced,
            earlier[1:] if earlier else (frozenset(), 0.0),
        )
        if _is_dense(split.problem) and not split.extraction.implied:
            terms = [term for term in split.terms if term.role not in DATA_ROLES]
            prior = SplitModel(traced, split.gaussian, terms, imply=False)
            [prior_rest], [coefficients] = prior.evaluate(NO_THETA)
            shift = split.evaluate(NO_THETA)[0][0] - prior_rest
            with np.errstate(all="ignore"), blas.threads_for(10 * prior.problem.size**3):
                likelihood, loss = posterior_over_prior(
                    fit.solution, prior.problem.at(coefficients), shift
                )
            if error + loss < _MOST_ERROR:
                return cls(likelihood, forgotten, error + loss)
        terms = [term for term in split.terms if term.role in DATA_ROLES]
        return cls(_absorbed(traced, terms), forgotten, error)

    def split(self, traced: TracedModel, batch: Sequence[Term] = ()) -> SplitModel:
        """Return the model with this history and a batch in place of its own data."""
        terms = [term for term in traced.terms if term.role not in DATA_ROLES]
        nodes = self.likelihood.nodes(inputs_of(traced))
        terms += [Term("the data", "likelihood", node) for node in nodes]
        return SplitModel(traced, list(traced.variables), [*terms, *batch])


def updated(
    old: TracedModel, history: History, data: Mapping[str, Any], coords: Mapping[str, Any] | None
) -> tuple[SplitModel, History]:
    """Return the model after a batch, and the history in it. `old` must be from a `Snapshot`."""
    batch, likelihood = Batch(Change(old, data, coords), history.forgotten), history.likelihood
    new = batch.traced
    if any(a.shape != b.shape for a, b in zip(inputs_of(old), inputs_of(new))):
        likelihood = likelihood.substituted(_embedding(old, new))
    history = History(likelihood, history.forgotten | batch.forgotten, history.error)
    return history.split(new, batch.terms), history


def _is_dense(problem: ParametricProblem) -> bool:
    """Whether a dense root would cost little more than one that follows the sparsity."""
    products = [product for block in problem.blocks for product in block.residual.products]
    widest = max((min(product.matrix.shape) for product in products), default=0)
    return 0 < problem.size <= max(_ALWAYS_DENSE, 2 * widest)


def _absorbed(traced: TracedModel, terms: Sequence[Term]) -> PastLikelihood:
    """Reduce terms to a function of the latents' inputs, whatever unknowns suit them best."""
    split = SplitModel(traced, list(traced.variables), terms)
    problem, extraction = split.problem, split.extraction
    rest, [coefficients] = split.evaluate(NO_THETA)
    shift = rest[0] - extraction.log_jacobian(coefficients)
    with np.errstate(all="ignore"):
        absorbed = PastLikelihood.of(problem.at(coefficients), shift)
    if not all(np.isfinite(part.sum()) for part in absorbed):
        raise split.not_finite()
    if not extraction.implied:
        return absorbed
    every = ops.take(np.arange(problem.size), *inputs_of(traced))
    matrix, offset = extraction.form(every).at(coefficients, problem.size)
    to_inputs = sparse.block_array([[matrix.tocsr(), offset[:, None]], [None, [[1.0]]]])
    return absorbed.substituted(sparse.csr_array(sparse.linalg.inv(to_inputs.tocsc())))


def _embedding(old: TracedModel, new: TracedModel) -> sparse.csr_array:
    """Return the matrix that picks the old latents, and the final 1, from the new ones."""
    masks = [is_old(a.shape, b.shape).ravel() for a, b in zip(inputs_of(old), inputs_of(new))]
    mask = np.concatenate([*masks, [True]])
    return sparse.eye_array(len(mask), format="csr")[mask]
