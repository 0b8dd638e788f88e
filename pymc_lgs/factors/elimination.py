"""Plan a sparse Cholesky factorisation that NumPy can run on many matrices at once.

The nodes are the latents and, last, the constant. Each level eliminates latents that are not
neighbours, so that one array operation handles them all; on a chain this is cyclic reduction.
What is too well connected for that is left to LAPACK, as a dense tail.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_lgs.runtime.arrays import Array, distinct

_SECONDS_PER_PAIR = 2e-9
_SECONDS_PER_LEVEL = 2e-7
_MOST_PAIRS = 2e7
_MOST_LATER_PAIRS = 3e6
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


class EliminationPlan(NamedTuple):
    """Levels, then a dense matrix over the nodes `tail`, which end with the constant."""

    size: int
    slot_count: int
    slots: Array
    """The slot of each entry that the plan was made for."""
    levels: list[Level]
    tail: Array
    tail_slots: Array
    tail_places: Array
    """Where each of `tail_slots` lies in the lower triangle of the flattened tail."""

    @property
    def pairs(self) -> int:
        """The number of multiplications in the levels."""
        return sum(len(level.left) for level in self.levels)

    @property
    def cost(self) -> float:
        """Roughly the seconds that one matrix of a batch takes."""
        return _SECONDS_PER_PAIR * (self.pairs + 2 * self.slot_count) + dense_cost(len(self.tail))


def dense_cost(order: int) -> float:
    """Return roughly the seconds that one dense Cholesky factorisation takes."""
    return 4e-9 * order**2 + 7e-12 * order**3


def plan(size: int, row: Array, column: Array, dense: bool = False) -> EliminationPlan | None:
    """Plan for the entries at ``(row, column)`` of a lower triangle of order ``size + 1``.

    Parameters
    ----------
    size : int
        The number of latents.
    row, column : ndarray
        The pattern. Places may repeat.
    dense : bool
        Whether to leave every node to the tail.

    Returns
    -------
    EliminationPlan or None
        None if the plan would be too large.
    """
    graph = _Graph(size)
    slots = graph.slots_for(row, column)
    levels: list[Level] = []
    pairs, most = 0.0, _MOST_PAIRS
    while not dense:
        degree = graph.degrees()
        pivots = graph.cheap_independent_nodes(degree)
        new_pairs = (degree[pivots] * (degree[pivots] + 1) / 2).sum()
        order = int(graph.alive.sum())
        saving = dense_cost(order) - dense_cost(order - len(pivots))
        price = _SECONDS_PER_PAIR * new_pairs + _SECONDS_PER_LEVEL
        if saving - price < _LEAST_SAVING * dense_cost(order):
            break
        if (pairs := pairs + new_pairs) > most:
            return None
        # Much fill after the first level, as on a large grid, suits a supernodal factor better.
        most = min(most, pairs + _MOST_LATER_PAIRS + 10 * size)
        levels.append(graph.eliminate(pivots))
    tail = np.flatnonzero(graph.alive)
    rank = np.cumsum(graph.alive) - 1
    places = [rank[tail] * (len(tail) + 1), rank[graph.high] * len(tail) + rank[graph.low]]
    tail_slots = np.concatenate([tail, graph.slot])
    return EliminationPlan(
        size, graph.slot_count, slots, levels, tail, tail_slots, np.concatenate(places)
    )


class _Graph:
    """The entries below the diagonal, between nodes that are not yet eliminated."""

    def __init__(self, size: int) -> None:
        self.alive = np.ones(size + 1, bool)
        self.slot_count = size + 1
        self.high = self.low = self.slot = np.empty(0, np.intp)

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
        affordable = (2 * (dense_cost(order) - dense_cost(order - 1)) / _SECONDS_PER_PAIR) ** 0.5
        longest = self._longest_run(latents)
        # Taking a large variable whole leaves the others to the tail. Picking the lowest degrees
        # from two crossed factors would instead join the rest of both.
        whole = np.zeros_like(self.alive)
        whole[longest] = (
            3 * len(longest) > len(latents) and np.median(degree[longest]) <= 2 * typical
        )
        undecided = self.alive & (degree <= affordable) & (whole | (degree <= 2 * typical))
        undecided[-1] = False
        # Ties go to every other node, which halves a chain, and then to a scrambled order.
        rank = np.cumsum(self.alive)
        priority = degree * ~whole + (rank % 2 + rank * _GOLDEN_RATIO % 1) / 2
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

    def _longest_run(self, latents: Array) -> Array:
        """Return the most consecutive `latents` among which none are neighbours."""
        nearest = np.full(len(self.alive), -1)
        np.maximum.at(nearest, self.high, self.low)
        starts = np.searchsorted(latents, np.maximum.accumulate(nearest[latents]), side="right")
        end = np.argmax(np.arange(len(latents)) - starts)
        return latents[starts[end] : end + 1]


def pairs_in_rows(pointers: Array) -> tuple[Array, Array]:
    """Pair each entry of a CSR matrix with itself and with those before it in its row."""
    first, every = np.repeat(pointers[:-1], np.diff(pointers)), np.arange(pointers[-1])
    partners = every - first + 1
    left = np.repeat(every, partners)
    return left, np.arange(len(left)) - (np.cumsum(partners) - partners - first)[left]


def _summing(group: Array, count: int) -> sparse.csr_array:
    """Return the matrix that sums the runs of the sorted array `group`."""
    starts = np.searchsorted(group, np.arange(count + 1))
    return sparse.csr_array(
        (np.ones(len(group)), np.arange(len(group)), starts), (count, len(group))
    )
