"""Read the numbers out of a graph that is known to be affine or quadratic.

A *demand* on a node is a sparse matrix: row ``r`` of the result includes ``value * node[column]``.
Each rule turns a demand on a node into demands on its inputs, as reverse-mode differentiation does
with a cotangent, until they arrive at latents and constants. Only what is asked for is touched.
"""

import heapq
from collections.abc import Callable, Iterable
from functools import partial, singledispatch
from typing import NamedTuple

import numpy as np

from pymc_lgs.analysis.arrangement import merged
from pymc_lgs.analysis.coefficients import SMALL, Coefficients, Scaled, broadcast_from
from pymc_lgs.analysis.columns import Columns
from pymc_lgs.analysis.entries import coalesced, every, shifted
from pymc_lgs.arrays import Array
from pymc_lgs.graph.elementwise import Elementwise
from pymc_lgs.graph.linalg import MatMul
from pymc_lgs.graph.node import FLOAT, Node, Op
from pymc_lgs.graph.ops import Linear, Move, Reduce, Reshape
from pymc_lgs.indices import counting, is_repeated, is_uniform, pick, repeated
from pymc_lgs.solvers.parametric.form import (
    CONSTANT,
    CoefficientMatrix,
    DenseProduct,
    Entries,
    Form,
)

_GROWTHS_BEFORE_COALESCING = 3
_PIECE_ENTRIES = 2**20
_TALL = 2**11


class Product(NamedTuple):
    """A demand on the product of two affine nodes, with the elements of each factor."""

    left: Node
    right: Node
    demand: Entries
    right_elements: np.ndarray

    def take(self, which: Array) -> "Product":
        """Return some of the products."""
        return self._replace(
            demand=self.demand.take(which), right_elements=pick(self.right_elements, which)
        )


class Lowering:
    """One pass from demands to a `Form` of `rows` rows, and the `products` of degree two.

    Parameters
    ----------
    total : bool
        Whether the pass adds up a whole log density, and so has a single row.
    dense : bool
        Whether large matrices may be kept by reference, as dense products.
    trial : bool
        Whether the pass only looks for `row_groups`, so that products may serve few rows each.

    Attributes
    ----------
    provisional : bool
        Whether a trial made such products, so that its form is not fit to be used.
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
        self.products: list[Product] = []
        self._dense_products: list[DenseProduct] = []
        self._arrived: list[Entries] = []
        self._waiting: dict[Node, list[Entries]] = {}
        self._growths: dict[Node, int] = {}
        self._queue: list[tuple[int, int, Node]] = []
        self._current = (0, 0)

    def run(self, demands: Iterable[tuple[Node, Entries]]) -> Form:
        """Carry the demands down to the latents."""
        entries = Entries.joined(self.pieces(demands))
        return Form(self.rows, entries, merged(self._dense_products))

    def pieces(self, demands: Iterable[tuple[Node, Entries]]) -> list[Entries]:
        """Return the entries of `run`'s form, as they arrive."""
        for node, demand in demands:
            self.ask(node, demand)
        while self._queue:
            *_, node = heapq.heappop(self._queue)
            pieces = self._waiting.pop(node)
            demand, growths = Entries.joined(pieces), self._growths.pop(node) + (len(pieces) > 1)
            # Paths that part and meet again would otherwise multiply without bound.
            if growths >= _GROWTHS_BEFORE_COALESCING:
                demand, growths = coalesced(demand), 0
            self._current = (len(demand.row), growths)
            if len(demand.row):
                lower(node.op, node, demand, self)
        return self._arrived

    def ask(self, node: Node, demand: Entries) -> None:
        """Place a demand on a node."""
        if not len(demand.row):
            return
        if not (self.is_latent(node) or _worth_entering(node)):
            self.add_constant(self.times(demand, node, demand.column))
        elif self._is_whole_column(demand):
            self._add_column(demand, partial(self.nested, node))
        elif node in self.columns.starts:
            self.add_columns(node, demand)
        else:
            if node not in self._waiting:
                heapq.heappush(self._queue, (-node.serial, id(node), node))
            self._waiting.setdefault(node, []).append(demand)
            length, growths = self._current
            growths += 0 < length < len(demand.row)
            self._growths[node] = max(growths, self._growths.get(node, 0))

    def ask_spread(
        self, node: Node, demand: Entries, spread: Callable[[Entries], Entries], factor: float
    ) -> None:
        """Place on `node` the demand ``spread(demand)``, which is about `factor` times as long.

        Where rows ask for many elements each, most of that would be repeats, so it is made and
        added up a piece at a time.
        """
        length = len(demand.row)
        if length * factor < _PIECE_ENTRIES or length < 8 * self.rows or self.total:
            self.ask(node, spread(demand))
            return
        order = np.argsort(demand.row, kind="stable")
        for piece in np.array_split(order, int(length * factor // _PIECE_ENTRIES)):
            self.ask(node, coalesced(spread(demand.take(piece))))

    def ask_operand(self, operand: Node, node: Node, demand: Entries) -> None:
        """Pass a demand on an elementwise node to one of its operands."""
        self.ask(operand, demand._replace(column=broadcast_from(operand, node, demand.column)))

    def is_latent(self, node: Node) -> bool:
        """Whether the node depends on a latent."""
        return bool(node.sources & self.columns.latents)

    def factor(self, node: Node, elements: np.ndarray) -> Scaled:
        """Return elements of a node that is free of latents."""
        return self.table.factored(node).at(elements)

    def times(self, demand: Entries, node: Node, elements: np.ndarray) -> Entries:
        """Multiply a demand by elements of a node that is free of latents."""
        factor = self.factor(node, elements)
        if is_repeated(factor.scale) and factor.scale[0] == 0:
            return Entries.joined([])
        return self.table.multiply(demand, factor)

    def add_constant(self, demand: Entries) -> None:
        """Add the demand's values to their rows."""
        entries = demand._replace(column=repeated(CONSTANT, len(demand.row)))
        if self._is_whole_column(entries):
            self._add_column(entries, lambda single: Form(1, single))
        elif len(entries.row):
            self._arrived.append(coalesced(entries) if self.total else entries)

    def add_columns(self, node: Node, demand: Entries) -> None:
        """Meet a demand with the node's own columns."""
        start = self.columns.start(node)
        self._arrived.append(demand._replace(column=shifted(demand.column, start)))

    def add_product(
        self,
        select: Entries,
        matrix: Array | CoefficientMatrix,
        form_of: Callable[[Entries], Form],
        elements: Array,
    ) -> None:
        """Add ``select @ matrix @ v``, where `form_of` meets a demand for the `elements` of v."""
        inner = every(len(elements))._replace(column=elements)
        # What all rows share moves inside, which leaves the matrix as the user gave it.
        if is_uniform(select.value):
            inner = inner._replace(value=repeated(select.value[0], len(elements)))
            select = select._replace(value=repeated(1.0, len(select.row)))
        if select.coefficient is not None and is_uniform(select.coefficient):
            inner = inner._replace(coefficient=repeated(select.coefficient[0], len(elements)))
            select = select._replace(coefficient=None)
        self._dense_products.append(DenseProduct(select, matrix, form_of(inner)))

    def is_tall(self, demand: Entries) -> bool:
        """Whether the demand is long, and about as long as a column of the form."""
        length = len(demand.row)
        return self.dense and self.rows >= _TALL and self.rows / 2 < length <= 2 * self.rows

    def _is_whole_column(self, demand: Entries) -> bool:
        """Whether the rows of a tall form all ask for one element, as for an intercept."""
        same = self.is_tall(demand) and is_repeated(demand.column)
        return same and is_repeated(demand.coefficient_ids())

    def _add_column(self, demand: Entries, form_of: Callable[[Entries], Form]) -> None:
        """Keep the demand's values as a dense matrix of one column, which needs no indices."""
        row, column, value, ids = demand
        select = Entries(row, counting(len(row)), repeated(1.0, len(row)), ids)
        self.add_product(select, value[:, None], form_of, column[:1])

    def nested(self, node: Node, demand: Entries) -> Form:
        """Return the form of a demand for one element of an affine node in each row."""
        return Lowering(self.columns, self.table, len(demand.row)).run([(node, demand)])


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
def lower(op: Op, node: Node, demand: Entries, lowering: Lowering) -> None:
    """Turn a demand on `node` into demands on its inputs."""
    raise AssertionError(f"{op.name} was proved linear but has no rule")
