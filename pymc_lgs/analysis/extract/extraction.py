"""From terms that are quadratic in the latents to a `ParametricProblem` of Gaussian problems."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_lgs.analysis.extract.arrangement import row_groups
from pymc_lgs.analysis.extract.coefficients import Coefficients
from pymc_lgs.analysis.extract.columns import Columns
from pymc_lgs.analysis.extract.entries import coalesced, every, shifted
from pymc_lgs.analysis.extract.lowering import Bilinear, Lowering
from pymc_lgs.analysis.extract.recurrences import FillError, Substitution, as_tree, eliminate
from pymc_lgs.analysis.extract.rules import stride_of, summands
from pymc_lgs.graph import ops
from pymc_lgs.graph.linalg import kernel_roots
from pymc_lgs.graph.node import Node, sources_of
from pymc_lgs.graph.scan import State
from pymc_lgs.problem.parametric import (
    CONSTANT,
    Entries,
    ParametricBlock,
    ParametricMap,
    ParametricProblem,
)
from pymc_lgs.runtime.arrays import Array, counting, is_same, is_uniform, pick, repeated

_MERGE_BELOW = 128


class Extraction:
    """The Gaussian problem in a sum of terms, and the forms of other expressions in its unknowns.

    Parameters
    ----------
    terms : sequence of Node
        Proved to have degree at most two in the latents.
    latents : sequence of Node
        The inputs to integrate over.
    outputs : sequence of Node
        Affine nodes whose running sums and scans need columns although no term uses them.
    imply : bool
        False keeps the latents as the unknowns, even where that makes the problem dense.
    join_starts : bool
        False keeps the start of a long walk apart from its running sum.

    Attributes
    ----------
    problem : ParametricProblem
        The problem. Its unknowns are the latents' elements, unless `implied` is not empty.
    table : Coefficients
        What the problem's coefficients are. It grows when `form` meets new ones.
    implied : list of Node
        The nodes whose elements stand in for some of the latents'.
    """

    def __init__(
        self,
        terms: Sequence[Node],
        latents: Sequence[Node],
        outputs: Sequence[Node] = (),
        imply: bool = True,
        join_starts: bool = True,
    ) -> None:
        self._latents = list(latents)
        try:
            self._extract(terms, outputs, Columns(latents, imply, join_starts))
        except FillError:
            self._extract(terms, outputs, Columns(latents, imply=False))

    def _extract(self, terms: Sequence[Node], outputs: Sequence[Node], columns: Columns) -> None:
        latents = self._latents
        self.table = Coefficients()
        self._columns = columns
        self._substitution: Substitution | None = None

        total = Lowering(self._columns, self.table, rows=1, total=True)
        remainder = total.run((node, every(node.size, repeated(0, node.size))) for node in terms)
        blocks = [block for group in _grouped(total.products) for block in self._blocks(group)]
        for node in outputs:
            self.form(node)

        self.implied: list[Node] = []
        self._kept: Array | None = None
        self._volume = Entries.joined([])
        size = self._columns.count
        if len(self._columns.starts) > len(latents):
            volume = self._volume = self._eliminate([block.residual for block in blocks])
            remainder = replace(remainder, entries=Entries.joined([remainder.entries, volume]))
            remainder = self._rewritten(remainder)
            blocks = [
                block._replace(
                    residual=self._rewritten(block.residual),
                    partner=block.partner and self._rewritten(block.partner),
                )
                for block in blocks
            ]
            size = sum(node.size for node in latents)
        self._columns.closed = True
        # A method would tie a cycle, which keeps large arrays alive until a garbage collection.
        names = partial(_names, self._columns.starts, self._kept, self._latents)
        self.problem = ParametricProblem(
            size, len(self.table), tuple(blocks), remainder, names, kernel_roots(terms)
        )

    @property
    def has_joined_starts(self) -> bool:
        """Whether `join_starts` made a difference."""
        return bool(self._columns.levels)

    def form(self, node: Node) -> ParametricMap:
        """Return the elements of an affine node in terms of the problem's unknowns."""
        return self._rewritten(self._stacked([(node, counting(node.size))]))

    def pieces(self, node: Node) -> list[tuple[Array, ParametricMap]]:
        """Return `form` as sets of elements with a form for each, such as one for each response."""
        pieces = self._in_pieces(node, counting(node.size))
        return [(rows, self._rewritten(form)) for rows, form in pieces]

    def log_jacobian(self, coefficients: Array) -> float:
        """Return what the problem adds to the terms for having other unknowns than the latents."""
        return float(self._volume.values_at(coefficients).sum())

    def _in_pieces(self, node: Node, elements: Array) -> list[tuple[Array, ParametricMap]]:
        """Return the form of some elements, as sets of rows with a form for each."""
        trial = Lowering(self._columns, self.table, len(elements), trial=True)
        form = trial.run([(node, every(len(elements))._replace(column=elements))])
        found, whole = row_groups(form), counting(len(elements))
        if not (found or trial.provisional):
            return [(whole, form)]
        return [(rows, self._stacked([(node, pick(elements, rows))])) for rows in found or [whole]]

    def _stacked(self, parts: Sequence[tuple[Node, Array]]) -> ParametricMap:
        """Return the form of some elements of each node, one after another."""
        ends = np.cumsum([0, *(len(elements) for _, elements in parts)])
        selections = [
            (node, Entries(shifted(counting(b - a), a), elements, repeated(1.0, b - a)))
            for (node, elements), a, b in zip(parts, ends, ends[1:])
        ]
        return Lowering(self._columns, self.table, int(ends[-1])).run(selections)

    def _blocks(self, products: list[Bilinear]) -> list[ParametricBlock]:
        first, *others = products
        if others:
            residual = self._stacked([(p.left, p.selection.column) for p in products])
            return [self._block(products, residual)]
        pieces = self._in_pieces(first.left, first.selection.column)
        return [self._block([first.take(rows)], residual) for rows, residual in pieces]

    def _block(self, products: list[Bilinear], residual: ParametricMap) -> ParametricBlock:
        rights = [(product.right, product.right_elements) for product in products]
        partner = None if _is_square(products[0]) else self._stacked(rights)
        _, _, value, ids = Entries.joined([product.selection for product in products])
        weights = -2 * float(value[0]) if is_uniform(value) else -2 * value
        coefficient = 0 if ids is None else int(ids[0]) if is_uniform(ids) else ids
        return ParametricBlock(residual, weights, coefficient, partner)

    def _eliminate(self, residuals: list[ParametricMap]) -> Entries:
        """Trade the implied columns against others, and return the log Jacobian of that."""
        columns, pieces, sums = self._columns, list[Entries](), list[Entries]()
        # An equation may bring further implied nodes to light.
        while waiting := list(columns.starts)[len(self._latents) + len(self.implied) :]:
            for node in waiting:
                self.implied.append(node)
                own = shifted(counting(node.size), columns.starts[node])
                equations = sums if isinstance(node.op, ops.Reduce) else pieces
                equations.extend(self._definition(node, own))
                pieces.append(Entries(own, own, repeated(1.0, node.size)))
        terms = coalesced(Entries.joined(sums))
        if sums:
            sources = sources_of(self.implied)

            def make_room(size: int) -> int:
                return columns.start(Node(None, (), [size], sources=sources))

            pieces.append(as_tree(terms, columns.count, make_room, residuals))

        latents = sum(node.size for node in self._latents)
        self._substitution, volume = eliminate(
            pieces, np.unique(terms.row), latents, columns.count, self.table
        )
        self._kept = np.flatnonzero(~self._substitution.replaced[:-1])
        self._renumbered = np.full(columns.count + 1, CONSTANT)
        self._renumbered[self._kept] = counting(latents)
        return volume

    def _definition(self, node: Node, own: Array) -> list[Entries]:
        """Return minus what the elements of an implied node equal, in the rows `own`."""
        selection, earlier = every(node.size, own, -1.0), []
        if isinstance(node.op, State):
            source = node.op.recurrence.equations[node.op.output]
        elif isinstance(node.op, ops.Reduce):
            source, selection = node.inputs[0], summands(node, selection)
        else:
            source, stride = node.inputs[0], stride_of(node)
            steps = own.reshape(-1, node.shape[node.op.axis], stride)
            after, before = steps[:, 1:].ravel(), steps[:, :-1].ravel()
            earlier = [Entries(after, before, repeated(-1.0, len(after)))]
        lowering = Lowering(self._columns, self.table, node.size, dense=False)
        return [*lowering.pieces([(source, selection)]), *earlier]

    def _rewritten(self, form: ParametricMap) -> ParametricMap:
        if self._substitution is None:
            return form
        entries = self._substitution(form.entries)
        entries = entries._replace(column=self._renumbered[entries.column])
        products = tuple(p._replace(inner=self._rewritten(p.inner)) for p in form.products)
        return ParametricMap(form.rows, entries, products)


def _names(
    starts: dict[Node, int], kept: Array | None, latents: Sequence[Node], positions: Array
) -> list[str]:
    """Name the latents that some of the problem's unknowns stand for."""
    nodes, firsts = zip(*starts.items())
    columns = positions if kept is None else kept[positions]
    holders = np.unique(np.searchsorted(firsts, columns, side="right") - 1)
    sources = sources_of([nodes[k] for k in holders])
    return [node.op.name for node in latents if node.sources & sources]


def _is_square(product: Bilinear) -> bool:
    left, right = (n.inputs[0] if isinstance(n.op, ops.Reshape) else n for n in product[:2])
    return left is right and is_same(product.selection.column, product.right_elements)


def _grouped(products: list[Bilinear]) -> list[list[Bilinear]]:
    """Put the small products together, so that a thousand scalar terms make one block."""
    groups: dict[object, list[Bilinear]] = {}
    for k, product in enumerate(products):
        small = len(product.selection.row) < _MERGE_BELOW
        groups.setdefault(("small", _is_square(product)) if small else k, []).append(product)
    return list(groups.values())
