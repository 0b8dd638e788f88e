"""Determinants, kept as a sign and a logarithm because a large one overflows.

Those of sparse precisions come from a sparse factor, or for a small map from its eigenvalues.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import op as pytensor_op
from pytensor.graph.basic import Apply
from scipy import sparse

from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.graph.elementwise import cast
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.linalg import as_multiple, cholesky
from pymc_lgs.graph.matrices import SparseTerms, diagonals
from pymc_lgs.graph.node import FLOAT, Node, Op, literal, varying
from pymc_lgs.graph.ops import combine, log, reduced, take
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array

# Up to this order, one dense decomposition costs less than the sparse factors of a run.
_SMALL_MAP = 2000
# So it does with this share of entries, whose factor is hardly sparse.
_FILLED = 0.01
# Each eigenvalue has the rounding error of the largest, so rows may differ only so much in size.
_ROW_RATIO = 1e5


@dataclass(eq=False)
class Determinant(Op):
    """The logarithm of the absolute value of a determinant, or else its sign."""

    sign: bool = False
    name = "a determinant"
    any_leading_axes = True

    def work(self, node: Node) -> float:
        """Count twice the work of a Cholesky factor."""
        return 2 * node.inputs[0].size * (1 + node.inputs[0].shape[-1] / 50)

    def run(self, matrices: Array) -> Array:
        """Factor each member."""
        with blas.threads_for(matrices.shape[-1] ** 3):
            sign, log_size = np.linalg.slogdet(matrices)
        return sign.astype(np.int8) if self.sign else log_size

    def symbolic(self, matrices: Any) -> Any:
        """Take the one part."""
        sign, log_size = pt.linalg.slogdet(matrices)
        return sign.astype("int8") if self.sign else log_size


def determinant(matrices: Node) -> Node:
    """Return ``sign * exp(log size)``, from which `stabilised` can take either part."""
    matrices, shape = cast(matrices, FLOAT), matrices.shape[:-2]
    sign = Node(Determinant(sign=True), [matrices], shape, np.dtype(np.int8))
    scalar, rest = as_multiple(matrices) or (None, matrices)
    log_size = Node(Determinant(), [rest], shape)
    if scalar is not None:
        log_size += matrices.shape[-1] * log(combine(ps.abs, scalar))
    return sign * combine(ps.exp, log_size)


def sparse_log_determinant(terms: SparseTerms) -> Node:
    """Return the log determinant of a symmetric sum; NaN or -inf unless positive definite."""
    size = terms[0][1].shape[0]
    unknown = [term for term in terms if term[0].sources]
    fixed = [constant(scalar) * part for scalar, part in terms if not scalar.sources]
    terms = [(literal(1.0), sum(fixed[1:], fixed[0])), *unknown] if fixed else unknown
    if len(terms) == 1 and unknown:
        return size * log(terms[0][0]) + sparse_log_determinant([(literal(1.0), terms[0][1])])
    dense = size <= _SMALL_MAP or max(part.nnz for _, part in terms) > _FILLED * size**2
    if dense and not unknown:
        return 2 * reduced(log(diagonals(cholesky(literal(terms[0][1].toarray())))))
    for (first, base), (second, other) in (terms, terms[::-1]) if dense and len(terms) == 2 else ():
        if base.count_nonzero() == size and ((diagonal := base.diagonal()) > 0).all():
            scaling = sparse.diags_array(diagonal**-0.5)
            rows = abs(scaled := scaling @ other @ scaling).sum(axis=1)
            if (_ROW_RATIO * rows[rows > 0] > rows.max()).all():
                spectrum = Node(Eigenvalues(), [literal(scaled)], [size])
                return reduced(log(first + second * spectrum)) + np.log(diagonal).sum()
    scalars = take(np.arange(len(terms)), *(cast(scalar, FLOAT) for scalar, _ in terms))
    return Node(SparseLogSize(SparseLogDeterminant([part for _, part in terms])), [scalars], ())


def sparse_determinants(outputs: Iterable[Node]) -> set[Node]:
    """Return the nodes behind some outputs that cost a sparse factorisation at each point."""
    return {node for node in varying(outputs) if isinstance(node.op, SparseLogSize)}


class Eigenvalues(Op):
    """Those of a constant sparse symmetric matrix, computed when they are first needed."""

    name = "eigenvalues"

    def run(self, matrices: list[sparse.csr_array]) -> Array:
        """Decompose the one member."""
        with blas.threads_for(matrices[0].shape[0] ** 3):
            return np.linalg.eigvalsh(matrices[0].toarray())[None]

    def symbolic(self, matrix: Any) -> Any:
        """Refuse: a constant is restated by its value."""
        raise NotImplementedError


class SparseLogDeterminant(pytensor_op.Op):
    """Maps weights to the log determinant of a sum of sparse symmetric matrices, and its gradient.

    All such sums share one symbolic factor.
    """

    def __init__(self, matrices: list[sparse.csr_array]) -> None:
        self._halves = [sparse.tril(matrix, format="coo") for matrix in matrices]

    @cached_property
    def _analysed(self) -> tuple[Any, Array, Array, Array]:
        """The structure, the places in use, each matrix there, and how often each place counts."""
        from pymc_lgs.factors.supernodal.structure import Structure

        row, column = np.hstack([half.coords for half in self._halves])
        structure = Structure.of(self._halves[0].shape[0], row, column)
        places, where = np.unique(structure.places(row, column), return_inverse=True)
        which = np.repeat(np.arange(len(self._halves)), [half.nnz for half in self._halves])
        entries = np.zeros((len(self._halves), len(places)))
        np.add.at(entries, (which, where), np.concatenate([half.data for half in self._halves]))
        return structure, places, entries, 2.0 - np.isin(places, structure.diagonal_places())

    @property
    def seconds(self) -> float:
        """The cost of one factorisation."""
        structure = self._analysed[0]
        storage = costs.DETERMINANT_CALL + costs.DETERMINANT_ENTRY * structure.entries
        return storage + costs.DENSE_PRODUCT * structure.flops

    def evaluate(self, weights: Array, gradient: bool) -> Array:
        """Return for each row of weights the log determinant and, if asked, its derivatives."""
        from pymc_lgs.factors.supernodal.factor import SupernodalFactor

        structure, places, entries, counts = self._analysed
        results = np.full((len(weights), 1 + gradient * len(entries)), np.nan)

        def fill(member: int) -> None:
            values = np.zeros(structure.entries)
            values[places] = np.einsum("k,kj->j", weights[member], entries)
            with suppress(BreakdownError):
                factor = SupernodalFactor(structure, values)
                results[member, 0] = factor.log_determinant
                if gradient:
                    inverse = counts * factor.selected_inverse[places]
                    results[member, 1:] = np.einsum("kj,j->k", entries, inverse)

        chunks.run(fill, range(len(weights)), self.seconds * len(weights))
        return results

    def make_node(self, weights: Any) -> Apply:
        """Declare the two outputs."""
        return Apply(self, [weights], [pt.dscalar(), weights.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        """Compute both outputs."""
        [results] = self.evaluate(inputs[0][None], gradient=True)
        outputs[0][0], outputs[1][0] = np.array(results[0]), results[1:]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        """Use the second output. Second derivatives are not available."""
        if isinstance(cotangents[1].type, DisconnectedType):
            return [cotangents[0] * outputs[1]]
        return [grad_not_implemented(self, 0, inputs[0])]


@dataclass(eq=False)
class SparseLogSize(Op):
    """The log determinant of a sum of sparse matrices, or its gradient, given their weights."""

    sums: SparseLogDeterminant
    gradient: bool = False
    name = "a determinant"

    def work(self, node: Node) -> float:
        """Count the selected inverse as two more factorisations."""
        return self.sums.seconds / costs.ELEMENT * (3 if self.gradient else 1)

    def run(self, weights: Array) -> Array:
        """Factor each member."""
        results = self.sums.evaluate(weights, self.gradient)
        return results[:, 1:] if self.gradient else results[:, 0]

    def symbolic(self, weights: Any) -> Any:
        """Call back to the sparse factor."""
        return self.sums(weights)[self.gradient]
