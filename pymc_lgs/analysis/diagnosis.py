"""Find the variable to blame when a problem turns out not to be finite."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import issparse

from pymc_lgs.analysis.extract.extraction import Extraction
from pymc_lgs.graph.degree import parents
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.model.traced import Term, TracedModel


def not_finite(traced: TracedModel, terms: Sequence[Term], latents: int) -> ValueError | None:
    """Return an error for the first term whose fixed numbers are not all finite, if any."""
    inputs = [v.input for v in traced.variables.values() if v.input.sources & latents]
    for term in terms:
        if (cause := _cause(traced, term.node, inputs)) is not None:
            return ValueError(f"'{term.name}' is not valid: {cause}.")
    return None


def _cause(traced: TracedModel, term: Node, latents: list[Node]) -> str | None:
    with np.errstate(all="ignore"):
        try:
            parametric = Extraction([term], latents).problem
        except FloatingPointError as error:
            return f"its density inverts {error}"
        problem = parametric.at(np.ones(parametric.coefficient_count))
        if np.isfinite(problem.log_density(np.ones(problem.size))):
            return None
    names = {traced.tracer(data): f"the data '{data.name}'" for data in traced.model.data_vars}
    for node in _bad_constants(term):
        if isinstance(node.op, Cholesky):
            return "its covariance is not positive semi-definite"
        if node.op is None and (node.size > 1 or node in names or np.isnan(node.value)):
            return f"{names.get(node, 'its data or a covariate')} holds NaN or infinite values"
    return (
        "its log density is not finite; check that the data is in its support and no scale is zero"
    )


def _bad_constants(term: Node) -> list[Node]:
    nodes = [n for n in ordered([term], parents) if not n.sources and n.dtype == FLOAT]
    values = [(n, constant(n)) for n in nodes if n.op is None or isinstance(n.op, Cholesky)]
    return [
        n for n, value in values if not np.isfinite(value.data if issparse(value) else value).all()
    ]
