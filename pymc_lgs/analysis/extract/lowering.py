"""Read the numbers out of a graph that is known to be affine or quadratic.

A *row selection* on a node is a sparse matrix: row ``r`` of the result includes
``value * node[column]``. Each rule turns a selection on a node into selections on its inputs, as
reverse-mode differentiation does with a cotangent, until they arrive at latents and constants.
Only what is asked for is touched.
"""

import heapq
from collections.abc import Callable, Iterable
from functools import partial, singledispatch
from typing import NamedTuple

import numpy as np

from pymc_lgs.analysis.extract.arrangement import merged
from pymc_lgs.analysis.extract.coefficients import SMALL, Coefficients, Scaled
from pymc_lgs.analysis.extract.columns import Columns
from pymc_lgs.analysis.extract.entries import coalesced, every, shifted
from pymc_lgs.graph.elementwise import Elementwise, broadcast_from
from pymc_lgs.graph.linalg import MatMul
from pymc_lgs.graph.node import FLOAT, Node, Op
from pymc_lgs.graph.ops import Linear, Move, Reduce, Reshape
from pymc_lgs.problem.parametric import (
    CONSTANT,
    CoefficientMatrix,
    DenseProduct,
    Entries,
    ParametricMap,
)
from pymc_lgs.runtime.arrays import Array, counting, is_repeated, is_uniform, pick, repeated

_GROWTHS_BEFORE_COALESCING = 3
_PIECE_ENTRIES = 2**20
_TALL = 2**11


class Bilinear(NamedTuple):
    """A row selection on the product of two affine nodes, with the elements of each factor."""

    left: Node
    right: Node
    selection: Entries
    right_elements: Array

    def take(self, which: Array) -> "Bilinear":
        """Return some of the products."""
        return self._replace(
            selection=self.selection.take(which), right_elements=pick(self.right_elements, which)
        )


class Lowering:
    """One pass from selections to a map of `rows` rows, and the `products` of degree two.

    A `total` adds up a whole log density, in a single row. With `dense`, large matrices may be kept
    by reference, as dense products. A `trial` only looks for `row_groups`, so its products may
    serve few rows each. If they do, it is `provisional`, and its form is not fit to be used.
    """

    def __init__(
        self,
        columns: Columns,
        table: Coefficients,
        rows: int,
        total: bool = False,
        dense: bool = True,
        trial: bool = False,
    ) -> None:
        self.columns, self.table, self.rows = columns, table, rows
        self.total, self.dense, self.trial = total, dense, trial
        self.provisional = False
        self.products: list[Bilinear] = []
        self._dense_products: list[DenseProduct] = []
        self._arrived: list[Entries] = []
        self._waiting: dict[Node, list[Entries]] = {}
        self._growths: dict[Node, int] = {}
        self._queue: list[tuple[int, int, Node]] = []
        self._current = (0, 0)

    def run(self, selections: Iterable[tuple[Node, Entries]]) -> ParametricMap:
        """Carry the selections down to the latents."""
        entries = Entries.joined(self.pieces(selections))
        return ParametricMap(self.rows, entries, merged(self._dense_products))

    def pieces(self, selections: Iterable[tuple[Node, Entries]]) -> list[Entries]:
        """Return the entries of `run`'s form, as they arrive."""
        for node, selection in selections:
            self.ask(node, selection)
        while self._queue:
            *_, node = heapq.heappop(self._queue)
            pieces = self._waiting.pop(node)
            selection, growths = Entries.joined(pieces), self._growths.pop(node) + (len(pieces) > 1)
            # Paths that part and meet again would otherwise multiply without bound.
            if growths >= _GROWTHS_BEFORE_COALESCING:
                selection, growths = coalesced(selection), 0
            self._current = (len(selection.row), growths)
            if len(selection.row):
                lower(node.op, node, selection, self)
        return self._arrived

    def ask(self, node: Node, selection: Entries) -> None:
        """Place a row selection on a node."""
        if not len(selection.row):
            return
        if not (self.is_latent(node) or _worth_entering(node)):
            self.add_constant(self.times(selection, node, selection.column))
        elif self._is_whole_column(selection):
            self._add_column(selection, partial(self.nested, node))
        elif node in self.columns.starts:
            self.add_columns(node, selection)
        else:
            if node not in self._waiting:
                heapq.heappush(self._queue, (-node.serial, id(node), node))
            self._waiting.setdefault(node, []).append(selection)
            length, growths = self._current
            growths += 0 < length < len(selection.row)
            self._growths[node] = max(growths, self._growths.get(node, 0))

    def ask_spread(
        self, node: Node, selection: Entries, spread: Callable[[Entries], Entries], factor: float
    ) -> None:
        """Place ``spread(selection)`` on `node`, which is about `factor` times as long.

        Where rows ask for many elements each, most of that would be repeats, so it is made and
        added up a piece at a time.
        """
        length = len(selection.row)
        if length * factor < _PIECE_ENTRIES or length < 8 * self.rows or self.total:
            self.ask(node, spread(selection))
            return
        order = np.argsort(selection.row, kind="stable")
        for piece in np.array_split(order, int(length * factor // _PIECE_ENTRIES)):
            self.ask(node, coalesced(spread(selection.take(piece))))

    def ask_operand(self, operand: Node, node: Node, selection: Entries) -> None:
        """Pass a row selection on an elementwise node to one of its operands."""
        elements = broadcast_from(operand, node, selection.column)
        self.ask(operand, selection._replace(column=elements))

    def is_latent(self, node: Node) -> bool:
        """Whether the node depends on a latent."""
        return bool(node.sources & self.columns.latents)

    def factor(self, node: Node, elements: Array) -> Scaled:
        """Return elements of a node that is free of latents."""
        return self.table.factored(node).at(elements)

    def times(self, selection: Entries, node: Node, elements: Array) -> Entries:
        """Multiply a row selection by elements of a node that is free of latents."""
        factor = self.factor(node, elements)
        if is_repeated(factor.scale) and factor.scale[0] == 0:
            return Entries.joined([])
        return self.table.multiply(selection, factor)

    def add_constant(self, selection: Entries) -> None:
        """Add the selection's values to their rows."""
        entries = selection._replace(column=repeated(CONSTANT, len(selection.row)))
        if self._is_whole_column(entries):
            self._add_column(entries, lambda single: ParametricMap(1, single))
        elif len(entries.row):
            self._arrived.append(coalesced(entries) if self.total else entries)

    def add_columns(self, node: Node, selection: Entries) -> None:
        """Meet a row selection with the node's own columns."""
        start = self.columns.start(node)
        self._arrived.append(selection._replace(column=shifted(selection.column, start)))

    def add_product(
        self,
        select: Entries,
        matrix: Array | CoefficientMatrix,
        form_of: Callable[[Entries], ParametricMap],
        elements: Array,
    ) -> None:
        """Add ``select @ matrix @ v``, where `form_of` reads the `elements` of v."""
        inner = every(len(elements))._replace(column=elements)
        # What all rows share moves inside, which leaves the matrix as the user gave it.
        if is_uniform(select.value):
            inner = inner._replace(value=repeated(select.value[0], len(elements)))
            select = select._replace(value=repeated(1.0, len(select.row)))
        if select.coefficient is not None and is_uniform(select.coefficient):
            inner = inner._replace(coefficient=repeated(select.coefficient[0], len(elements)))
            select = select._replace(coefficient=None)
        self._dense_products.append(DenseProduct(select, matrix, form_of(inner)))

    def is_tall(self, selection: Entries) -> bool:
        """Whether the selection is long, and about as long as a column of the form."""
        length = len(selection.row)
        return self.dense and self.rows >= _TALL and self.rows / 2 < length <= 2 * self.rows

    def _is_whole_column(self, selection: Entries) -> bool:
        """Whether the rows of a tall form all ask for one element, as for an intercept."""
        same = self.is_tall(selection) and is_repeated(selection.column)
        return same and is_repeated(selection.coefficient_ids())

    def _add_column(self, selection: Entries, form_of: Callable[[Entries], ParametricMap]) -> None:
        """Keep the selection's values as a dense matrix of one column, which needs no indices."""
        row, column, value, ids = selection
        select = Entries(row, counting(len(row)), repeated(1.0, len(row)), ids)
        self.add_product(select, value[:, None], form_of, column[:1])

    def nested(self, node: Node, selection: Entries) -> ParametricMap:
        """Return the form of a row selection for one element of an affine node in each row."""
        return Lowering(self.columns, self.table, len(selection.row)).run([(node, selection)])


def _worth_entering(node: Node) -> bool:
    """Whether a large function of the hyperparameters is linear in smaller ones."""
    if not node.sources or node.size <= SMALL or node.dtype != FLOAT:
        return False
    match node.op, node.inputs:
        case MatMul(), (left, right):
            return not (left.sources and right.sources)
        case Elementwise(name="switch"), (condition, *_):
            return not condition.sources
        case Elementwise(name=name) | Reduce(name=name), _:
            return name in ("add", "sub", "neg", "mul", "truediv", "log", "sum")
    return isinstance(node.op, Reshape | Move | Linear)


@singledispatch
def lower(op: Op, node: Node, selection: Entries, lowering: Lowering) -> None:
    """Turn a row selection on `node` into selections on its inputs."""
    raise AssertionError(f"{op.name} was proved linear but has no rule")
