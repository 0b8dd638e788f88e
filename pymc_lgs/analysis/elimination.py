"""Use the equations of implied nodes to remove as many columns as they added.

For ``x = cumsum(e)`` the equations are ``x[t] - x[t - 1] - e[t] = 0``. Solving them for ``x`` would
make every row dense, so they are solved for ``e`` wherever that is possible.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.scalar as ps
from scipy import sparse

from pymc_lgs.analysis.coefficients import Coefficients, Scaled
from pymc_lgs.analysis.entries import coalesced, copies, spans
from pymc_lgs.arrays import Array
from pymc_lgs.indices import repeated
from pymc_lgs.solvers.parametric.form import CONSTANT, Entries, Form

_MOST_ROUNDS = 32
_TINY = 1e-6
_CHEAP_DENSE = 2000
_MOST_FILL = 8
_ALWAYS_FILL = 100_000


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
        hit = self.replaced[entries.column]
        if not hit.any():
            return entries
        old, (sorted_entries, starts, counts) = entries.take(hit), self._by_row
        counts = counts[old.column]
        if counts.sum() > self.budget:
            raise FillError
        spread = copies(old, counts)
        new = sorted_entries.take(spans(starts[old.column], counts))
        factor = Scaled(new.value, new.coefficient_ids())
        rewritten = self.table.multiply(spread._replace(column=new.column), factor)
        return rewritten if hit.all() else Entries.joined([entries.take(~hit), rewritten])


def eliminate(
    equations: Entries, totals: Array, latents: int, count: int, table: Coefficients
) -> tuple[Substitution, Entries]:
    """Solve each equation for one column.

    Parameters
    ----------
    equations : Entries
        Each row sums to zero, and is numbered by the implied column that it defines, in which its
        coefficient is 1.
    totals : ndarray
        The rows that are to be solved for their own columns.
    latents, count : int
        The columns below `latents` are the model's own; `count` is the number of all.

    Returns
    -------
    Substitution
        For the eliminated columns.
    Entries
        The log Jacobian of the change, as constants in row 0.
    """
    budget = _MOST_FILL * len(equations.row) + _ALWAYS_FILL
    remaining, rounds, volumes = coalesced(equations), [], []
    for _ in range(_MOST_ROUNDS):
        pivots = _pivots(remaining, totals, latents, count, table)
        if not len(pivots.row):
            break
        pivot_of = np.full(count, -1)
        pivot_of[pivots.row] = np.arange(len(pivots.row))
        solved = pivot_of[remaining.row] >= 0
        is_pivot = np.zeros(count + 1, bool)
        is_pivot[pivots.column] = True
        others = remaining.take(solved & ~is_pivot[remaining.column])
        which = pivot_of[others.row]
        inverse = table.reciprocal(Scaled(-pivots.value, pivots.coefficient_ids())).at(which)
        rounds.append(
            (pivots.column, table.multiply(others._replace(row=pivots.column[which]), inverse))
        )
        volumes.append(_log_volume(pivots, table))
        remaining = remaining.take(~solved)

    substitution = _forward(remaining, count, table, budget)
    for columns, entries in reversed(rounds):
        replaced = substitution.replaced.copy()
        replaced[columns] = True
        rewritten = substitution(entries)
        rewritten = entries if rewritten is entries else coalesced(rewritten)
        joined = Entries.joined([substitution.entries, rewritten])
        substitution = Substitution(table, replaced, joined, budget)
    return replace(substitution, budget=np.inf), Entries.joined(volumes)


def _pivots(
    equations: Entries, totals: Array, latents: int, count: int, table: Coefficients
) -> Entries:
    """Choose, for as many equations as possible, a column that stands in no other."""
    row, column = equations.row, equations.column
    alone = (np.bincount(column + 1, minlength=1)[column + 1] == 1) & (column != CONSTANT)
    candidates = equations.take(alone & (column != row) & ~np.isin(row, totals))
    if candidates.coefficient is not None:
        candidates = candidates.take(table.never_zero(candidates.coefficient))
    implied = candidates.column >= latents
    # A few pivots on implied columns would run a recurrence backwards, which is not stable.
    if implied.sum() < max(64, (column == row).sum() // _MOST_ROUNDS):
        candidates = candidates.take(~implied)
    if np.bincount(candidates.row, minlength=1).max() > 1:
        preference = (-abs(candidates.value), candidates.coefficient_ids() != 0, candidates.row)
        candidates = candidates.take(np.lexsort(preference))
        candidates = candidates.take(np.diff(candidates.row, prepend=-1) > 0)
    return _without_tiny(candidates, latents)


def _without_tiny(pivots: Entries, latents: int) -> Entries:
    """Drop the pivots that would make a latent a difference of nearly equal states."""
    plain = pivots.coefficient_ids() == 0
    sizes = abs(pivots.value[plain])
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
    return Entries(
        repeated(0, len(value)), repeated(CONSTANT, len(value)), value, np.append(logs, 0)
    )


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
    sums: Entries, count: int, make_room: Callable[[int], int], forms: Sequence[Form]
) -> Entries:
    """Rewrite equations with long sums as short ones, through partial sums over a tree.

    The tree follows the links that `forms` make between columns, so that it adds few new ones.

    Parameters
    ----------
    sums : Entries
        The summands, negated, in the rows of their totals. The totals themselves are left out.
    count : int
        The number of columns so far.
    make_room : callable
        Adds as many implied columns as it is asked for, and returns the first.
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
    parent = sparse.csgraph.breadth_first_order(graph + hub, size, directed=False)[1][:size].astype(
        int
    )
    # The components of a group hang together as a binary heap.
    start = np.searchsorted(group[roots], group[roots])
    rank = np.arange(len(roots)) - start
    parent[roots] = np.where(rank > 0, roots[start + (rank - 1) // 2], -1)
    return parent
