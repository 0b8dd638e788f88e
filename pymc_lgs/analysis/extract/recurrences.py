"""Keep recurrences and long sums sparse, by making their states the unknowns.

For ``x = cumsum(e)`` the equations are ``x[t] - x[t - 1] - e[t] = 0``. Solving them for ``x`` would
make every row dense, so they are solved for ``e`` wherever that is possible.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.analysis.extract.coefficients import Coefficients, Scaled
from pymc_lgs.analysis.extract.entries import coalesced, copies, negated, nonzero, shifted, spans
from pymc_lgs.problem.parametric import CONSTANT, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array, counting, pick, repeated, run_of, tally

_TINY = 1e-6
"""No equation is solved for a column this much weaker than the other pivots."""

_MOST_ROUNDS = 32
_CHEAP_DENSE = 2000
_MOST_FILL = 8
_ALWAYS_FILL = 100_000
_LONG_PIECE = 4096


class FillError(Exception):
    """The equations have no sparse and accurate solution, so a dense form is better."""


@dataclass
class Substitution:
    """Says what each eliminated column equals. The row of an entry is the column it replaces."""

    table: Coefficients
    replaced: Array
    entries: Entries
    budget: float
    """The most entries that one rewriting may make."""

    @cached_property
    def _by_row(self) -> tuple[Entries, Array, Array]:
        counts = np.bincount(self.entries.row, minlength=len(self.replaced))
        order = np.argsort(self.entries.row, kind="stable")
        return self.entries.take(order), np.cumsum(counts) - counts, counts

    def __call__(self, entries: Entries) -> Entries:
        """Rewrite entries without the eliminated columns."""
        hit = pick(self.replaced, entries.column)
        if not hit.any():
            return entries
        spread, new = self._matched(entries.take(hit))
        factor = Scaled(new.value, new.coefficient_ids())
        rewritten = self.table.multiply(spread._replace(column=new.column), factor)
        return rewritten if hit.all() else Entries.joined([entries.take(~hit), rewritten])

    def _matched(self, old: Entries) -> tuple[Entries, Entries]:
        """Return a copy of an old entry for each entry that replaces its column, and those."""
        row = self.entries.row
        # A whole variable, as its own prior asks for it, is matched without sorting. That saves a
        # third on the benchmark "local level as a cumsum".
        if (run := run_of(old.column)) is not None:
            new = self.entries.take((row >= run.start) & (row < run.stop))
            if len(new.row) > self.budget:
                raise FillError
            return old.take(shifted(new.row, -run.start)), new
        sorted_entries, starts, counts = self._by_row
        counts = counts[old.column]
        if counts.sum() > self.budget:
            raise FillError
        return copies(old, counts), sorted_entries.take(spans(starts[old.column], counts))


def eliminate(
    equations: list[Entries], totals: Array, latents: int, count: int, table: Coefficients
) -> tuple[Substitution, Entries]:
    """Solve each equation for one column.

    `equations` are the pieces of a matrix, left apart because each tends to be a run of rows and
    columns. Each row sums to zero, and is numbered by the implied column that it defines, in which
    its coefficient is 1. The rows in `totals` are solved for those columns. Of the `count` columns,
    the first `latents` are the model's own.

    Returns the substitution, and the log Jacobian of the change as constants in row 0.
    """
    budget = _MOST_FILL * sum(len(piece.row) for piece in equations) + _ALWAYS_FILL
    remaining, rounds, volumes = _short_joined(equations), [], []
    for attempt in range(_MOST_ROUNDS):
        uses = _uses(remaining, count)
        # Repeats may hide pivots. Adding them up takes a sort, which most equations never need.
        if attempt == 1 or (attempt == 0 and uses[:latents].max(initial=0) > 1):
            remaining = [coalesced(Entries.joined(remaining))]
            uses = _uses(remaining, count)
        pivots = _pivots(remaining, uses, totals, latents, table)
        if len(pivots.row):
            solution, remaining = _solved_for(pivots, remaining, count, table)
            rounds.append((pivots.column, solution))
            volumes.append(_log_volume(pivots, table))
        if not remaining or (attempt and not len(pivots.row)):
            break

    substitution = _forward(Entries.joined(remaining), count, table, budget)
    for columns, pieces in reversed(rounds):
        replaced = substitution.replaced.copy()
        replaced[columns] = True
        rewritten = [substitution(piece) for piece in pieces]
        changed = [new if new is old else coalesced(new) for new, old in zip(rewritten, pieces)]
        joined = Entries.joined([substitution.entries, *changed])
        substitution = Substitution(table, replaced, joined, budget)
    return replace(substitution, budget=np.inf), Entries.joined(volumes)


def _short_joined(pieces: list[Entries]) -> list[Entries]:
    """Join the short pieces. Leaving the others saves a third on "local level as a scan"."""
    short = Entries.joined([piece for piece in pieces if len(piece.row) < _LONG_PIECE])
    return [*(piece for piece in pieces if len(piece.row) >= _LONG_PIECE), short]


def _uses(equations: list[Entries], count: int) -> Array:
    """Return how many entries each column has. The last place answers for CONSTANT."""
    uses = np.zeros(count + 1, int)
    for piece in equations:
        tally(uses, piece.column)
    return uses


def _pivots(
    equations: list[Entries], uses: Array, totals: Array, latents: int, table: Coefficients
) -> Entries:
    """Choose, for as many equations as possible, a column that stands in no other."""
    alone, is_open = uses == 1, np.ones(len(uses), bool)
    alone[CONSTANT] = is_open[totals] = False
    own = [piece.column == piece.row for piece in equations]
    found = [
        piece.take(pick(alone, piece.column) & pick(is_open, piece.row) & ~mask)
        for piece, mask in zip(equations, own)
    ]
    candidates = nonzero(Entries.joined(found))
    if candidates.coefficient is not None:
        candidates = candidates.take(table.never_zero(candidates.coefficient))
    implied = candidates.column >= latents
    # A few pivots on implied columns would run a recurrence backwards, which is not stable.
    if np.count_nonzero(implied) < max(64, sum(map(np.count_nonzero, own)) // _MOST_ROUNDS):
        candidates = candidates.take(~implied)
    return _without_tiny(_one_in_each_row(candidates, len(uses)), latents)


def _one_in_each_row(candidates: Entries, count: int) -> Entries:
    """Keep the largest, and a constant rather than one that varies."""
    rivals = np.flatnonzero(np.bincount(candidates.row, minlength=count)[candidates.row] > 1)
    row, _, value, _ = contested = candidates.take(rivals)
    order = np.lexsort((-abs(value), contested.coefficient_ids() != 0, row))
    kept = np.ones(len(candidates.row), bool)
    kept[rivals[order[1:]]] = np.diff(row[order]) > 0
    return candidates.take(kept)


def _solved_for(
    pivots: Entries, equations: list[Entries], count: int, table: Coefficients
) -> tuple[list[Entries], list[Entries]]:
    """Return what the pivots' columns equal, and the equations that have no pivot."""
    pivot_of, is_pivot = np.full(count, -1), np.zeros(count + 1, bool)
    pivot_of[run_of(pivots.row) or pivots.row] = counting(len(pivots.row))
    is_pivot[pivots.column] = True
    inverses = table.reciprocal(Scaled(negated(pivots.value), pivots.coefficient_ids()))
    solution, unsolved = [], []
    for piece in equations:
        solved = pick(pivot_of, piece.row) >= 0
        if len((others := piece.take(solved & ~pick(is_pivot, piece.column))).row):
            which = pick(pivot_of, others.row)
            moved = others._replace(row=pick(pivots.column, which))
            solution.append(table.multiply(moved, inverses.at(which)))
        if not solved.all():
            unsolved.append(piece.take(~solved))
    return solution, unsolved


def _without_tiny(pivots: Entries, latents: int) -> Entries:
    """Drop the pivots that would make a latent a difference of nearly equal states."""
    plain = pivots.coefficient_ids() == 0
    sizes = abs(pivots.take(plain).value)
    if not len(sizes) or sizes.min() > _TINY * sizes.max():
        return pivots
    if latents <= _CHEAP_DENSE:
        raise FillError
    return pivots.take(~plain | (abs(pivots.value) > _TINY * np.quantile(sizes, 0.1)))


def _log_volume(pivots: Entries, table: Coefficients) -> Entries:
    ids = pivots.coefficient_ids()
    varying, counts = np.unique(ids[ids != 0], return_counts=True)
    logs = table.apply(ps.log, table.apply(ps.abs, varying))
    value = np.append(-counts, -np.log(abs(pivots.value)).sum())
    row, column = repeated(0, len(value)), repeated(CONSTANT, len(value))
    return Entries(row, column, value, np.append(logs, 0))


def _forward(equations: Entries, count: int, table: Coefficients, budget: int) -> Substitution:
    """Solve each equation for its own column, doubling the reach until none refers to another."""
    own = equations.column == equations.row
    replaced = np.zeros(count + 1, bool)  # the last place answers for CONSTANT
    replaced[equations.row[own]] = True
    rest = equations.take(~own)
    substitution = Substitution(table, replaced, rest._replace(value=-rest.value), budget)
    while replaced[substitution.entries.column].any():
        substitution = replace(substitution, entries=coalesced(substitution(substitution.entries)))
    return substitution


def as_tree(
    sums: Entries, count: int, make_room: Callable[[int], int], forms: Sequence[ParametricMap]
) -> Entries:
    """Rewrite equations with long sums as short ones, through partial sums over a tree.

    The tree follows the links that `forms` make between columns, so that it adds few new ones.
    `sums` are the summands, negated, in the rows of their totals, which are themselves left out.
    `make_room` adds implied columns to the `count` so far, and returns the first.
    """
    largest = np.zeros(count)
    np.maximum.at(largest, sums.row, abs(sums.value))
    # A summand that hardly counts would be lost in a difference of partial sums.
    in_tree = (sums.column != CONSTANT) & (abs(sums.value) > 100 * _TINY * largest[sums.row])
    direct, sums = sums.take(~in_tree), sums.take(in_tree)
    size = len(sums.row)
    first, count = make_room(size), count + size
    summand_of = np.full(count + 1, -1)
    summand_of[sums.column] = np.arange(size)
    links = [np.empty((2, 0), int)]
    for form in forms:
        inside = form.entries.take(summand_of[form.entries.column] >= 0)
        order = np.argsort(inside.row, kind="stable")
        members = summand_of[inside.column[order]]
        pairs = np.stack([members[:-1], members[1:]])
        linked = (np.diff(inside.row[order]) == 0) & (sums.row[pairs[0]] == sums.row[pairs[1]])
        links.append(pairs[:, linked])
    parent = _forest(np.hstack(links), sums.row)

    own = first + np.arange(size)
    above = np.where(parent < 0, sums.row, first + parent)
    steps = Entries(np.concatenate([own, above]), np.tile(own, 2), np.repeat([1.0, -1.0], size))
    return Entries.joined([steps, sums._replace(row=own), direct])


def _forest(links: Array, group: Array) -> Array:
    """Return each node's parent in one shallow spanning tree for each group; -1 for its root."""
    size = len(group)
    graph = sparse.coo_array((np.ones(links.shape[1]), tuple(links)), (size + 1, size + 1))
    _, component = sparse.csgraph.connected_components(graph, directed=False)
    roots = np.unique(component[:size], return_index=True)[1]
    roots = roots[np.argsort(group[roots], kind="stable")]
    hub = sparse.coo_array((np.ones(len(roots)), (np.full(len(roots), size), roots)), graph.shape)
    _, predecessors = sparse.csgraph.breadth_first_order(graph + hub, size, directed=False)
    parent = predecessors[:size].astype(int)
    # The components of a group hang together as a binary heap.
    start = np.searchsorted(group[roots], group[roots])
    rank = np.arange(len(roots)) - start
    parent[roots] = np.where(rank > 0, roots[start + (rank - 1) // 2], -1)
    return parent
