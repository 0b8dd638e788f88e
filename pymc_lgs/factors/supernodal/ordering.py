"""A fill-reducing order by approximate minimum degree (Amestoy, Davis and Duff, 1996).

Eliminating a variable joins its neighbours into a clique, which is stored as one *element* with a
list of members. Variables that come to have the same neighbours merge, and are eliminated together.
"""

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.jit import Kernel, helper

# The columns of the table of nodes. A node is a variable until it is eliminated, then an element.
_WEIGHT = 0  # variables merged into this one; 0 once gone; negated while in the pivot's clique
_DEGREE = 1  # a bound on the weight of a variable's neighbours; the weight of an element's members
_START = 2  # where its list begins: in `adjacent` for a variable, in `members` for an element
_LENGTH = 3  # of that list; 0 for an element that another has absorbed
_ELEMENTS = 4  # how many elements lead a variable's list
_SEEN = 5  # the last pivot for which an element's `_OUTSIDE` was set
_OUTSIDE = 6  # the weight of an element's members outside the pivot's clique
_NEXT = 7  # in a list of equal degree, or of equal hash
_PREVIOUS = 8
_HASH = 9
_MARK = 10  # the variable whose list, when last compared, held this node
_FOLLOWER = 11  # the next of the variables that are eliminated together
_LAST = 12
_FIELDS = 13


@Kernel
def minimum_degree(
    starts: Array, adjacent: Array, postponed: Array, most: float
) -> tuple[Array, Array, float]:
    """Order the nodes of a symmetric graph without loops. `adjacent` is overwritten.

    Returns the order, the bounds of the groups in it that are eliminated together, and an estimate
    of the factor's entries. It stops early if that passes `most`. `postponed` nodes form the last
    group.
    """
    size = len(postponed)
    node = np.full((size, _FIELDS), -1, np.int32)
    by_degree, by_hash = np.full(size + 1, -1, np.int32), np.full(size, -1, np.int32)
    remaining = 0
    for i in range(size):
        node[i, _START], node[i, _LENGTH] = starts[i], starts[i + 1] - starts[i]
        node[i, _WEIGHT], node[i, _ELEMENTS], node[i, _LAST] = not postponed[i], 0, i
        if not postponed[i]:
            _link(node, by_degree, i, node[i, _LENGTH])
            remaining += 1
    members = np.empty(2 * len(adjacent) + 2 * size, np.int32)
    order, bounds = np.empty(size, np.intp), np.zeros(size + 1, np.intp)
    used = placed = groups = least = 0
    entries = 0.0
    while remaining:
        while by_degree[least] < 0:
            least += 1
        if entries + 0.5 * least * remaining > most:
            return order, bounds, entries + 0.5 * least * remaining
        pivot = by_degree[least]
        if used + remaining > len(members):
            used = _compact(node, members, order, bounds, groups)
        end = _gather_clique(node, by_degree, adjacent, members, pivot, used)
        clique = members[used:end]
        _measure_elements(node, adjacent, clique, pivot)
        _update_lists(node, by_hash, adjacent, clique, pivot)
        _merge_twins(node, by_hash, adjacent, clique)
        i = pivot
        while i >= 0:
            order[placed] = i
            placed, remaining, i = placed + 1, remaining - 1, node[i, _FOLLOWER]
        groups += 1
        bounds[groups] = placed
        least = min(least, _finish_element(node, by_degree, clique, pivot, remaining))
        node[pivot, _START] = used
        used += int(node[pivot, _LENGTH])
        entries += float(node[pivot, _DEGREE]) * (placed - bounds[groups - 1])
    if placed < size:
        order[placed:] = np.flatnonzero(postponed)
        groups += 1
        bounds[groups] = size
    return order, bounds[: groups + 1], entries


@helper
def _link(node: Array, by_degree: Array, i: int, degree: int) -> None:
    head = by_degree[degree]
    node[i, _DEGREE], node[i, _NEXT], node[i, _PREVIOUS] = degree, head, -1
    if head >= 0:
        node[head, _PREVIOUS] = i
    by_degree[degree] = i


@helper
def _unlink(node: Array, by_degree: Array, i: int) -> None:
    before, after = node[i, _PREVIOUS], node[i, _NEXT]
    if after >= 0:
        node[after, _PREVIOUS] = before
    if before >= 0:
        node[before, _NEXT] = after
    else:
        by_degree[node[i, _DEGREE]] = after


@helper
def _merge(node: Array, kept: int, gone: int) -> None:
    node[node[kept, _LAST], _FOLLOWER] = gone
    node[kept, _LAST] = node[gone, _LAST]
    node[gone, _WEIGHT] = 0


@helper
def _compact(node: Array, members: Array, order: Array, bounds: Array, groups: int) -> int:
    """Close the gaps that absorbed elements left in `members`, and return the room in use."""
    used = 0
    for group in range(groups):
        element = order[bounds[group]]
        start = node[element, _START]
        node[element, _START] = used
        for k in range(start, start + node[element, _LENGTH]):
            members[used] = members[k]
            used += 1
    return used


@helper
def _gather_clique(
    node: Array, by_degree: Array, adjacent: Array, members: Array, pivot: int, end: int
) -> int:
    """Append the pivot's neighbours to `members`, absorbing its elements, and return the end."""
    _unlink(node, by_degree, pivot)
    node[pivot, _WEIGHT] = 0
    start = node[pivot, _START]
    for k in range(node[pivot, _LENGTH]):
        other = adjacent[start + k]
        is_element = k < node[pivot, _ELEMENTS]
        for m in range(node[other, _LENGTH] if is_element else 1):
            i = members[node[other, _START] + m] if is_element else other
            if node[i, _WEIGHT] > 0:
                node[i, _WEIGHT] = -node[i, _WEIGHT]
                _unlink(node, by_degree, i)
                members[end] = i
                end += 1
        if is_element:
            node[other, _LENGTH] = 0
    return end


@helper
def _measure_elements(node: Array, adjacent: Array, clique: Array, pivot: int) -> None:
    """Find how much of each neighbouring element lies outside the clique."""
    for i in clique:
        weight, start = -node[i, _WEIGHT], node[i, _START]
        for k in range(start, start + node[i, _ELEMENTS]):
            element = adjacent[k]
            if node[element, _SEEN] != pivot:
                node[element, _SEEN], node[element, _OUTSIDE] = pivot, node[element, _DEGREE]
            node[element, _OUTSIDE] -= weight


@helper
def _update_lists(node: Array, by_hash: Array, adjacent: Array, clique: Array, pivot: int) -> None:
    """Drop from each member's list what the clique now covers, and bound its outside degree."""
    for i in clique:
        start = end = node[i, _START]
        degree = checksum = 0
        for k in range(start, start + node[i, _ELEMENTS]):
            element = adjacent[k]
            if node[element, _LENGTH] and node[element, _OUTSIDE]:
                adjacent[end] = element
                end += 1
                degree += node[element, _OUTSIDE]
                checksum += element
            else:
                node[element, _LENGTH] = 0
        first_variable = end
        for k in range(start + node[i, _ELEMENTS], start + node[i, _LENGTH]):
            other = adjacent[k]
            if node[other, _WEIGHT] > 0:
                adjacent[end] = other
                end += 1
                degree += node[other, _WEIGHT]
                checksum += other
        if not degree:
            _merge(node, pivot, i)
            continue
        # There is room, because the pivot or one of its elements has just left this list.
        adjacent[end] = adjacent[first_variable]
        adjacent[first_variable] = adjacent[start]
        adjacent[start] = pivot
        node[i, _ELEMENTS], node[i, _LENGTH] = first_variable - start + 1, end - start + 1
        node[i, _DEGREE] = min(node[i, _DEGREE], degree)
        bucket = checksum % len(by_hash)
        node[i, _HASH], node[i, _NEXT] = bucket, by_hash[bucket]
        by_hash[bucket] = i


@helper
def _merge_twins(node: Array, by_hash: Array, adjacent: Array, clique: Array) -> None:
    """Merge members of the clique whose lists are the same."""
    for member in clique:
        if not node[member, _WEIGHT]:
            continue
        i = by_hash[node[member, _HASH]]
        by_hash[node[member, _HASH]] = -1
        while i >= 0 and node[i, _NEXT] >= 0:
            start, length = node[i, _START], node[i, _LENGTH]
            for k in range(start, start + length):
                node[adjacent[k], _MARK] = i
            before, j = i, node[i, _NEXT]
            while j >= 0:
                same = node[j, _LENGTH] == length
                for k in range(node[j, _START], node[j, _START] + length):
                    same = same and node[adjacent[k], _MARK] == i
                if same:
                    node[i, _WEIGHT] += node[j, _WEIGHT]
                    _merge(node, i, j)
                    node[before, _NEXT] = node[j, _NEXT]
                else:
                    before = j
                j = node[j, _NEXT]
            for k in range(start, start + length):
                node[adjacent[k], _MARK] = -1
            i = node[i, _NEXT]


@helper
def _finish_element(
    node: Array, by_degree: Array, clique: Array, pivot: int, remaining: int
) -> int:
    """Keep the clique's surviving members, file them by degree, and return the least degree."""
    total = length = 0
    for i in clique:
        total -= node[i, _WEIGHT]
    least = remaining
    for i in clique:
        weight = -node[i, _WEIGHT]
        if weight:
            node[i, _WEIGHT] = weight
            degree = min(node[i, _DEGREE] + total, remaining) - weight
            _link(node, by_degree, i, degree)
            least = min(least, degree)
            clique[length] = i
            length += 1
    node[pivot, _DEGREE], node[pivot, _LENGTH] = total, length
    return least
