"""Plan a sparse Cholesky factorisation that NumPy can run on many matrices at once.

The nodes are the latents and, last, the constant. Each level eliminates latents that are not
neighbours, so that one array operation handles them all; on a chain this is cyclic reduction.
What is too well connected for that is left to LAPACK, as a dense tail.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pymc_lgs.factors.levels import LevelFactor
from pymc_lgs.precision.parametric import Pattern, Values
from pymc_lgs.runtime import costs
from pymc_lgs.runtime.arrays import Array, distinct, pairs_in_rows

# Beyond these, and a few for each place of the pattern, planning alone would take long.
_MOST_PAIRS, _MOST_LATER_PAIRS, _PAIRS_PER_PLACE = 5e5, 3e5, 4
_LEAST_SAVING = 0.02
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class Level:
    """Pivots, the entries of their columns, and the products of pairs of those entries.

    Numbers live in slots. The slot of a diagonal entry is the number of its node.
    """

    pivots: Array
    slots: Array
    """The slot of each entry."""
    owner: Array
    """The position in `pivots` of each entry's column."""
    neighbour: Array
    """The node of each entry's row."""
    by_pivot: sparse.csr_array
    """Sums entries by `owner`."""
    left: Array
    right: Array
    """The positions of the two entries of each pair, ordered by the slot that they update."""
    targets: Array
    by_target: sparse.csr_array
    """Sums pairs into the slots `targets`."""

    @property
    def updated(self) -> Array:
        """The slot that each pair updates."""
        return np.repeat(self.targets, np.diff(self.by_target.indptr))

    @cached_property
    def products(self) -> tuple[sparse.csr_array, Array, Array]:
        """The terms of a symmetric matrix, at the slots of the pairs, times each column.

        They are a matrix that sums the terms by entry, and each term's slot and other entry.
        """
        slots, apart = self.updated, self.left != self.right
        entry = np.concatenate([self.left, self.right[apart]])
        order = np.argsort(entry, kind="stable")
        return (
            _summing(entry[order], len(self.slots)),
            np.concatenate([slots, slots[apart]])[order],
            np.concatenate([self.right, self.left[apart]])[order],
        )


class EliminationPlan:
    """Levels, then a dense matrix over the nodes `tail`, which end with the constant.

    The first slots are the places of the pattern, and the others hold the fill.

    Attributes
    ----------
    tail_slots, tail_places : ndarray
        The slots of the tail, and where each lies in the lower triangle of the flattened tail.
    depth : ndarray
        The level of each latent. Those of the tail come after all levels.
    pairs : int
        The number of multiplications in the levels.
    """

    def __init__(self, pattern: Pattern, levels: list[Level], graph: "_Graph") -> None:
        self.pattern, self.levels, self.slot_count = pattern, levels, graph.slot_count
        self.tail = tail = np.flatnonzero(graph.alive)
        rank, order = np.cumsum(graph.alive) - 1, len(tail)
        self.tail_slots = np.append(tail, graph.slot)
        self.tail_places = np.append(
            rank[tail] * (order + 1), rank[graph.high] * order + rank[graph.low]
        )
        self.depth = np.full(pattern.size, len(levels))
        for k, level in enumerate(levels):
            self.depth[level.pivots] = k
        self.pairs = sum(len(level.left) for level in levels)
        self.method = f"batched {'sparse' if levels else 'dense'} Cholesky"
        self.floats: float = max(self.slot_count, order**2, *(len(level.left) for level in levels))
        self.cost = costs.LEVEL_PAIR * (self.pairs + 2 * self.slot_count) + costs.cholesky(order)
        self.solve_cost = costs.SPARSE_PRODUCT * sum(len(level.slots) for level in levels)
        self.solve_cost += costs.DENSE_PRODUCT * order**2 + 5 * costs.ELEMENT * pattern.size

    def factor(self, values: Values) -> LevelFactor:
        """Factorise a batch of matrices, whose `values` are overwritten."""
        return LevelFactor(self, values)


def elimination_plan(pattern: Pattern, dense: bool = False) -> EliminationPlan | None:
    """Return a plan, without levels if it is to be `dense`. None if it would fill in too much."""
    graph, levels = _Graph(pattern), list[Level]()
    pairs, most = 0.0, _MOST_PAIRS + _PAIRS_PER_PLACE * len(pattern)
    while not dense:
        degree = graph.degrees()
        pivots = graph.cheap_independent_nodes(degree)
        new_pairs = (degree[pivots] * (degree[pivots] + 1) / 2).sum()
        order = int(graph.alive.sum())
        saving = costs.cholesky(order) - costs.cholesky(order - len(pivots))
        price = costs.LEVEL_PAIR * new_pairs + costs.LEVEL
        if saving - price < _LEAST_SAVING * costs.cholesky(order):
            break
        if (pairs := pairs + new_pairs) > most:
            return None
        # Much fill after the first level, as on a grid, suits a supernodal factor better.
        most = min(most, pairs + _MOST_LATER_PAIRS + _PAIRS_PER_PLACE * len(pattern))
        levels.append(graph.eliminate(pivots))
    return EliminationPlan(pattern, levels, graph)


class _Graph:
    """The entries below the diagonal, between nodes that are not yet eliminated."""

    def __init__(self, pattern: Pattern) -> None:
        nodes, self.slot_count = pattern.size + 1, len(pattern)
        self.alive, self.slot = np.ones(nodes, bool), np.arange(nodes, len(pattern))
        self.high, self.low = pattern.row[nodes:], pattern.column[nodes:]

    def degrees(self) -> Array:
        nodes = len(self.alive)
        return np.bincount(self.high, minlength=nodes) + np.bincount(self.low, minlength=nodes)

    def slots_for(self, high: Array, low: Array) -> Array:
        """Return the slots of some places, and add the places that are new."""
        slots, below, known = high.astype(np.intp), high != low, len(self.slot)
        high, low = np.concatenate([self.high, high[below]]), np.concatenate([self.low, low[below]])
        rank = np.cumsum(self.alive) - 1
        example, label = distinct([rank[high], rank[low]])
        slot = np.full(len(example), -1)
        slot[label[:known]] = self.slot
        first, self.slot_count = self.slot_count, self.slot_count + len(slot) - known
        slot[slot < 0] = np.arange(first, self.slot_count)
        self.high, self.low, self.slot = high[example], low[example], slot
        slots[below] = slot[label[known:]]
        return slots

    def cheap_independent_nodes(self, degree: Array) -> Array:
        """Return a maximal set of latents of low degree, no two of them neighbours."""
        latents = np.flatnonzero(self.alive[:-1])
        if not len(latents):
            return latents
        typical = np.partition(degree[latents], len(latents) // 2)[len(latents) // 2]
        order = len(latents) + 1
        affordable = (
            2 * (costs.cholesky(order) - costs.cholesky(order - 1)) / costs.LEVEL_PAIR
        ) ** 0.5
        undecided = self.alive & (degree <= min(affordable, 2 * typical))
        undecided[-1] = False
        # Ties go to every other node, which halves a chain, and then to a scrambled order.
        rank = np.cumsum(self.alive)
        priority = degree + (rank % 2 + rank * _GOLDEN_RATIO % 1) / 2
        chosen, high, low = np.zeros_like(undecided), self.high, self.low
        while undecided.any():
            contested = undecided[high] & undecided[low]
            high, low = high[contested], low[contested]
            winner = undecided.copy()
            winner[np.where(priority[high] < priority[low], low, high)] = False
            chosen |= winner
            undecided &= ~winner
            undecided[high[winner[low]]] = undecided[low[winner[high]]] = False
        return np.flatnonzero(chosen)

    def eliminate(self, pivots: Array) -> Level:
        self.alive[pivots] = False
        kept = self.alive[self.high] & self.alive[self.low]
        high, low, slots = self.high[~kept], self.low[~kept], self.slot[~kept]
        self.high, self.low, self.slot = self.high[kept], self.low[kept], self.slot[kept]
        neighbour = np.where(self.alive[high], high, low)
        owner = np.searchsorted(pivots, high + low - neighbour)
        order = np.argsort(owner * len(self.alive) + neighbour)
        slots, owner, neighbour = slots[order], owner[order], neighbour[order]
        by_pivot = _summing(owner, len(pivots))

        left, right = pairs_in_rows(by_pivot.indptr)
        updated = self.slots_for(neighbour[left], neighbour[right])
        example, target = distinct([updated])
        # A CSC to CSR conversion is a counting sort, which is faster than argsort.
        every = np.arange(len(target) + 1)
        by_target = sparse.csc_array(
            (np.ones(len(target)), target, every), (len(example), len(target))
        ).tocsr()
        left, right = left[by_target.indices], right[by_target.indices]
        by_target.indices[:] = every[:-1]
        return Level(
            pivots, slots, owner, neighbour, by_pivot, left, right, updated[example], by_target
        )


def _summing(group: Array, count: int) -> sparse.csr_array:
    """Return the matrix that sums the runs of the sorted array `group`."""
    starts = np.searchsorted(group, np.arange(count + 1))
    return sparse.csr_array(
        (np.ones(len(group)), np.arange(len(group)), starts), (count, len(group))
    )
