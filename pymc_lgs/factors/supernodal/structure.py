"""The order and the pattern of a sparse Cholesky factor, which serve any values."""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from pymc_lgs.factors.supernodal.ordering import minimum_degree
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.jit import Kernel, allocating_helper, helper
from pymc_lgs.runtime.memory import available_bytes, require_memory

_COPIES = 2.5  # of the factor's entries: itself, its selected inverse and scratch space


class Structure(NamedTuple):
    """Where the entries of a Cholesky factor lie, in supernodes: columns that share their rows.

    Each supernode is one dense panel in column-major order. Its rows are its own columns and then
    those below them, ascending. The part above the diagonal is unused.

    Attributes
    ----------
    rank : ndarray
        The position of each latent in the order of elimination. The other arrays hold positions.
    supernode : ndarray
        The supernode of each position.
    first, row_start, value_start : ndarray
        Where each supernode's columns, rows and values begin, and where the last ones end.
    rows : ndarray
        The rows of all supernodes.
    """

    rank: Array
    supernode: Array
    first: Array
    row_start: Array
    value_start: Array
    rows: Array

    @classmethod
    def of(cls, size: int, row: Array, column: Array) -> Self:
        """Order and analyse a symmetric pattern.

        Parameters
        ----------
        size : int
            The order of the matrix.
        row, column : ndarray
            Its entries, in either triangle. Repeats and diagonal entries make no difference.

        Raises
        ------
        TooLargeError
            If the factor would not fit in memory.
        """
        off = row != column
        half = sparse.csr_array((np.ones(off.sum(), bool), (row[off], column[off])), (size, size))
        graph = half + half.T
        starts, adjacent = graph.indptr.astype(np.intp), graph.indices.astype(np.int32, copy=False)
        steps = 40 * (size + len(adjacent))
        # Nodes with very many neighbours would make every elimination slow.
        postponed = np.diff(starts) > 10 * np.sqrt(size)
        available = available_bytes()
        most = available / (8 * _COPIES)
        order, first, estimate = minimum_degree(
            starts, adjacent.copy(), postponed, most, steps=steps
        )
        if estimate > most:
            _require_factor_memory("Even a part of the", size, estimate, available)
        rank, supernode, first, below = _group(starts, adjacent, order, first, steps=steps)
        width = np.diff(first)
        _require_factor_memory("The", size, ((width + below) * width).sum(), available)
        row_start, value_start = _starts(width + below), _starts((width + below) * width)
        rows = _list_rows(starts, adjacent, rank, supernode, row_start, steps=steps)
        return cls(rank, supernode, first, row_start, value_start, rows)

    @property
    def entries(self) -> int:
        """How many values the factor stores."""
        return int(self.value_start[-1])

    @property
    def flops(self) -> float:
        """Roughly how many operations a factorisation takes."""
        width, height = np.diff(self.first).astype(float), np.diff(self.row_start)
        return float((width * (height * (height - width) + width**2 / 3)).sum())

    def places(self, row: Array, column: Array) -> Array:
        """Return where entries, of either triangle, lie among the values, or -1 if nowhere."""
        return _places(self, self.rank[row], self.rank[column], steps=100 * len(row))

    def diagonal_places(self) -> Array:
        """Return where each latent's diagonal entry lies among the values."""
        node = self.supernode[self.rank]
        step = np.diff(self.row_start)[node] + 1
        return self.value_start[node] + (self.rank - self.first[node]) * step

    def placed(self, columns: Array) -> Array:
        """Return a C-ordered copy of a vector or matrix, its rows in the order of elimination."""
        moved = np.empty(columns.shape)
        moved[self.rank] = columns
        return moved


def _require_factor_memory(share: str, size: int, entries: float, available: int) -> None:
    require_memory(
        _COPIES * entries,
        f"{share} Cholesky factor of {size:,} latents, which fills in heavily,",
        "Couple fewer of the latents, or sample the model with `pm.sample`.",
        available,
    )


def _starts(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])


@helper
def find_row(rows: Array, low: int, high: int, row: int) -> int:
    """Return the first index from `low` whose row is not less than `row`, or else ``high - 1``."""
    # Rows ascend strictly, so this bounds the answer, and is the answer in a run without gaps.
    high = min(high - 1, low + max(row - rows[low], 0))
    if high > low and rows[high - 1] < row:
        return high
    while low < high:
        middle = (low + high) >> 1
        if rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def column_span(structure: Structure, column: int) -> tuple[int, int, int]:
    """Return a column's range in `rows`, from the diagonal down, and the shift to its values."""
    node = structure.supernode[column]
    start, end = structure.row_start[node], structure.row_start[node + 1]
    within = column - structure.first[node]
    return start + within, end, structure.value_start[node] + within * (end - start) - start


@helper
def place(structure: Structure, one: int, other: int) -> int:
    """Return where the entry of two positions lies among the values, or -1."""
    low, high, shift = column_span(structure, min(one, other))
    found = find_row(structure.rows, low, high, max(one, other))
    return found + shift if structure.rows[found] == max(one, other) else -1


@Kernel
def _places(structure: Structure, row: Array, column: Array) -> Array:
    places = np.empty(len(row), np.intp)
    for k in range(len(row)):
        places[k] = place(structure, row[k], column[k])
    return places


@allocating_helper
def _trace_rows(
    starts: Array, adjacent: Array, order: Array, node_of: Array, cursor: Array, rows: Array
) -> Array:
    """Advance each supernode's `cursor` past its rows below the diagonal, and return its parent.

    A row of the factor is nonzero along the tree's paths from its entries to its diagonal. The
    rows are written into `rows` unless that is empty.
    """
    parent, visited = np.full(len(cursor), -1), np.full(len(cursor), -1)
    for position in range(len(order)):
        latent = order[position]
        own = node_of[latent]
        for k in range(starts[latent], starts[latent + 1]):
            node = node_of[adjacent[k]]
            while node < own and visited[node] != position:
                visited[node] = position
                if len(rows):
                    rows[cursor[node]] = position
                cursor[node] += 1
                if parent[node] < 0:
                    parent[node] = own
                node = parent[node]
    return parent


@allocating_helper
def _absorb_children(parent: Array, width: Array, below: Array) -> Array:
    """Widen supernodes by the children that add few zeros, and return which were absorbed."""
    absorbed, zeros = np.zeros(len(parent), np.bool_), np.zeros(len(parent))
    for node in range(len(parent)):
        above = parent[node]
        if above < 0:
            continue
        joint = width[node] + width[above]
        added = width[node] * (width[above] + below[above] - below[node])
        padding = zeros[node] + zeros[above] + added
        tolerated = 0.6 if joint <= 8 else 0.3 if joint <= 24 else 0.1 if joint <= 64 else 0.03
        if padding <= tolerated * joint * (joint / 2 + below[above]):
            absorbed[node], width[above], zeros[above] = True, joint, padding
    return absorbed


@Kernel
def _group(
    starts: Array, adjacent: Array, order: Array, bounds: Array
) -> tuple[Array, Array, Array, Array]:
    """Merge the order's groups into supernodes, and renumber so that subtrees are contiguous."""
    size, count = len(order), len(bounds) - 1
    node_of, width = np.empty(size, np.intp), np.empty(count, np.intp)
    for node in range(count):
        width[node] = bounds[node + 1] - bounds[node]
        for position in range(bounds[node], bounds[node + 1]):
            node_of[order[position]] = node
    below = np.zeros(count, np.intp)
    parent = _trace_rows(starts, adjacent, order, node_of, below, np.empty(0, np.int32))
    subtree = width.copy()
    absorbed = _absorb_children(parent, width, below)
    for node in range(count):
        if parent[node] >= 0:
            subtree[parent[node]] += subtree[node]

    # From the roots down, each supernode takes the last free positions of its parent's subtree.
    rank, below_at = np.empty(size, np.intp), np.full(size, -1)
    host, own_end, free_end = np.arange(count), np.empty(count, np.intp), np.full(count + 1, size)
    for node in range(count - 1, -1, -1):
        above = count if parent[node] < 0 else host[parent[node]]
        if absorbed[node]:
            host[node] = above
        else:
            own_end[node], free_end[node] = free_end[above], free_end[above] - width[node]
            free_end[above] -= subtree[node]
            below_at[free_end[node]] = below[node]
        for position in range(bounds[node + 1] - 1, bounds[node] - 1, -1):
            own_end[host[node]] -= 1
            rank[order[position]] = own_end[host[node]]

    supernode, first, count = np.empty(size, np.intp), np.full(count + 1, size), 0
    for position in range(size):
        if below_at[position] >= 0:
            first[count], below[count] = position, below_at[position]
            count += 1
        supernode[position] = count - 1
    return rank, supernode, first[: count + 1], below[:count]


@Kernel
def _list_rows(
    starts: Array, adjacent: Array, rank: Array, supernode: Array, row_start: Array
) -> Array:
    rows, cursor = np.empty(row_start[-1], np.int32), row_start[:-1].copy()
    order, node_of = np.empty_like(rank), np.empty_like(rank)
    for position in range(len(rank)):
        rows[cursor[supernode[position]]] = position
        cursor[supernode[position]] += 1
    for latent in range(len(rank)):
        order[rank[latent]], node_of[latent] = latent, supernode[rank[latent]]
    _trace_rows(starts, adjacent, order, node_of, cursor, rows)
    return rows
