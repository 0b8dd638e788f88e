"""Keep a long sum sparse, as a tree of partial sums."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.elimination import TINY
from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.form import CONSTANT, Entries, Form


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
    in_tree = (sums.column != CONSTANT) & (abs(sums.value) > 100 * TINY * largest[sums.row])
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
