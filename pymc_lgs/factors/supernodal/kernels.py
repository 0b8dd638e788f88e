"""The compiled loops of the supernodal factor. Importing this module imports Numba."""

import numpy as np

from pymc_lgs.factors.supernodal.fronts import (
    LOWER,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    eliminate_front,
    gemm,
    invert_front,
    trsm,
)
from pymc_lgs.factors.supernodal.structure import Structure, find_row
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.jit import Kernel, helper

_FEW_COLUMNS = 6


@helper
def _shape(structure: Structure, node: int) -> tuple[int, int, int]:
    """Return a supernode's width, its height, and how many rows lie below its own."""
    width = structure.first[node + 1] - structure.first[node]
    height = structure.row_start[node + 1] - structure.row_start[node]
    return width, height, height - width


@helper
def _largest(structure: Structure, nodes: Array) -> tuple[int, int]:
    """Return the most rows below the diagonal block of these supernodes, and the most values."""
    rows = values = 0
    for node in nodes:
        width, height, below = _shape(structure, node)
        rows, values = max(rows, below), max(values, height * width)
    return rows, values


@Kernel
def divide_tree(structure: Structure, threads: int) -> Array:
    """Give whole subtrees to threads, and return each supernode's thread, or -1 for the top."""
    count = len(structure.first) - 1
    parent, cost = np.full(count, count), np.zeros(count + 1)
    for node in range(count):
        width, height, below = _shape(structure, node)
        if below:
            parent[node] = structure.supernode[structure.rows[structure.row_start[node] + width]]
        # A call to BLAS, and moving an entry, each cost as much as many flops.
        cost[node] += 30_000 + (width + 20.0) * height**2
        cost[parent[node]] += cost[node]
    owner, load, most = np.full(count, -1), np.zeros(threads), cost[count] / (2 * threads)
    # The large subtrees go first, and the small ones even out the loads.
    for least in (most / 2, most / 8, 0.0):
        for node in range(count - 1, -1, -1):
            if owner[node] >= 0 or cost[node] > most:
                continue
            if parent[node] < count and cost[parent[node]] <= most:
                owner[node] = owner[parent[node]]
            elif cost[node] >= least:
                owner[node] = load.argmin()
                load[owner[node]] += cost[node]
    return owner


@helper
def _exchange(
    structure: Structure,
    values: Array,
    origins: Array,
    node: int,
    square: Array,
    found: Array,
    gather: bool,
) -> None:
    """Subtract `square` from the entries among a supernode's rows below, or gather them into it.

    `origins` says where in `values` each supernode's panel begins. Those at -1 are left out.
    """
    rows, below = structure.rows, _shape(structure, node)[2]
    start = structure.row_start[node + 1] - below
    target = -1
    for a in range(below):
        column = rows[start + a]
        if origins[structure.supernode[column]] < 0:
            continue
        if structure.supernode[column] != target:
            target = structure.supernode[column]
            low, high = structure.row_start[target], structure.row_start[target + 1]
            index = low
            for b in range(a, below):
                if rows[index] != rows[start + b]:
                    index = find_row(rows, index, high, rows[start + b])
                found[b] = index - low
                index += 1
        # Unsigned indices spare the inner loops a test for wrapping around.
        there = np.uintp(origins[target] + (high - low) * np.intp(found[a]))
        here = np.uintp(a * below)
        if gather:
            for b in range(np.uintp(a), np.uintp(below)):
                square[here + b] = values[there + found[b]]
        else:
            for b in range(np.uintp(a), np.uintp(below)):
                values[there + found[b]] -= square[here + b]


@Kernel
def factorise(
    structure: Structure,
    nodes: Array,
    values: Array,
    origins: Array,
    top: Array,
    top_origins: Array,
) -> float:
    """Eliminate some supernodes in place. Return their log determinant, or NaN on a breakdown.

    Updates to supernodes that other threads also reach go into `top`, unless it is empty.
    """
    most = _largest(structure, nodes)[0]
    square, found = np.empty(most * most), np.empty(most, np.uintp)
    failed, log_determinant = np.zeros(1, np.int64), 0.0
    for node in nodes:
        width, height, below = _shape(structure, node)
        panel = values[structure.value_start[node] :]
        if not eliminate_front(panel, width, height, square, failed):
            return np.nan
        for j in range(width):
            log_determinant += 2 * np.log(panel[j * (height + 1)])
        if below:
            _exchange(structure, values, origins, node, square, found, False)
            if len(top):
                _exchange(structure, top, top_origins, node, square, found, False)
    return log_determinant


@Kernel
def add_panels(values: Array, starts: Array, lengths: Array, packed: Array) -> None:
    """Add consecutive runs of `packed` to `values` at `starts`."""
    taken = 0
    for k in range(len(starts)):
        for offset in range(lengths[k]):
            values[starts[k] + offset] += packed[taken + offset]
        taken += lengths[k]


@Kernel
def invert(structure: Structure, nodes: Array, lower: Array, inverse: Array) -> None:
    """Fill in the inverse at supernodes whose ancestors are done (Takahashi's recurrence)."""
    most, most_values = _largest(structure, nodes)
    square, found = np.empty(most * most), np.empty(most, np.uintp)
    scratch, failed = np.empty(most_values), np.zeros(1, np.int64)
    for node in nodes[::-1]:
        width, height, _ = _shape(structure, node)
        start = structure.value_start[node]
        _exchange(structure, inverse, structure.value_start, node, square, found, True)
        invert_front(lower[start:], inverse[start:], width, height, square, scratch, failed)


@Kernel
def substitute_vector(
    structure: Structure, nodes: Array, lower: Array, work: Array, backward: bool
) -> None:
    """Divide a vector in place by some supernodes, or going `backward` by their transpose."""
    local = np.empty(len(work))
    for step in range(len(nodes)):
        node = nodes[len(nodes) - 1 - step if backward else step]
        width, height, _ = _shape(structure, node)
        rows = structure.rows[structure.row_start[node] :]
        for b in range(height):
            local[b] = work[rows[b]]
        for k in range(width):
            j = width - 1 - k if backward else k
            column = np.uintp(structure.value_start[node] + j * height)
            if backward:
                total = local[j]
                for b in range(np.uintp(j + 1), np.uintp(height)):
                    total -= lower[column + b] * local[b]
                local[j] = total / lower[column + np.uintp(j)]
            else:
                local[j] = solved = local[j] / lower[column + np.uintp(j)]
                for b in range(np.uintp(j + 1), np.uintp(height)):
                    local[b] -= lower[column + b] * solved
        for b in range(width if backward else height):
            work[rows[b]] = local[b]


@helper
def _substitute_narrow(
    structure: Structure, node: int, lower: Array, work: Array, backward: bool
) -> None:
    """Divide by one supernode without gathering its rows, which would cost more than the sums."""
    width, height, _ = _shape(structure, node)
    rows = structure.rows[structure.row_start[node] :]
    for k in range(width):
        j = width - 1 - k if backward else k
        column, own = lower[structure.value_start[node] + j * height :], work[rows[j]]
        if backward:
            for b in range(j + 1, height):
                _subtract_row(own, work[rows[b]], column[b])
        scale = 1 / column[j]
        for c in range(len(own)):
            own[c] *= scale
        if not backward:
            for b in range(j + 1, height):
                _subtract_row(work[rows[b]], own, column[b])


@helper
def _subtract_row(target: Array, source: Array, factor: float) -> None:
    for c in range(len(target)):
        target[c] -= factor * source[c]


@Kernel
def substitute_matrix(structure: Structure, lower: Array, work: Array, backward: bool) -> None:
    """Divide a C-ordered matrix, which BLAS sees as its transpose, by the whole factor."""
    count, columns = len(structure.first) - 1, work.shape[1]
    local = np.empty((_largest(structure, np.arange(count))[0], columns))
    for step in range(count):
        node = count - 1 - step if backward else step
        width, height, below = _shape(structure, node)
        if width <= _FEW_COLUMNS:
            _substitute_narrow(structure, node, lower, work, backward)
            continue
        panel, own = lower[structure.value_start[node] :], work[structure.first[node] :]
        tail, rows = panel[width:], structure.rows[structure.row_start[node] + width :]
        if backward and below:
            for b in range(below):
                for c in range(columns):
                    local[b, c] = work[rows[b], c]
            gemm(
                PLAIN, PLAIN, columns, width, below,
                -1.0, local, columns, tail, height, 1.0, own, columns,
            )  # fmt: skip
        transpose = PLAIN if backward else TRANSPOSED
        trsm(RIGHT, LOWER, transpose, PLAIN, columns, width, 1.0, panel, height, own, columns)
        if below and not backward:
            gemm(
                PLAIN, TRANSPOSED, columns, below, width,
                1.0, own, columns, tail, height, 0.0, local, columns,
            )  # fmt: skip
            for b in range(below):
                for c in range(columns):
                    work[rows[b], c] -= local[b, c]
