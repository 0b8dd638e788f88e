"""The compiled loops of the supernodal factor. Importing this module imports Numba."""

import numpy as np

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.compiled_blas import (
    LEFT,
    LOWER,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    gemm,
    potrf,
    potri,
    symm,
    syrk,
    trsm,
)
from pymc_lgs.solvers.jit import Kernel, helper
from pymc_lgs.solvers.structure import Structure, find_row


@helper
def _shape(structure: Structure, node: int) -> tuple[int, int, int]:
    """Return a supernode's width, its height, and how many rows lie below its own."""
    width = structure.first[node + 1] - structure.first[node]
    height = structure.row_start[node + 1] - structure.row_start[node]
    return width, height, height - width


@helper
def _largest(structure: Structure) -> tuple[int, int]:
    """Return the most rows, and the most values, below the diagonal block of any supernode."""
    rows = values = 0
    for node in range(len(structure.first) - 1):
        width, _, below = _shape(structure, node)
        rows, values = max(rows, below), max(values, below * width)
    return rows, values


@helper
def _exchange(
    structure: Structure, values: Array, node: int, square: Array, found: Array, gather: bool
) -> None:
    """Subtract `square` from the entries among a supernode's rows below, or gather them into it."""
    rows, below = structure.rows, _shape(structure, node)[2]
    start = structure.row_start[node + 1] - below
    target = -1
    for a in range(below):
        column = rows[start + a]
        if structure.supernode[column] != target:
            target = structure.supernode[column]
            low, high = structure.row_start[target], structure.row_start[target + 1]
            index = low
            for b in range(a, below):
                index = find_row(rows, index, high, rows[start + b])
                found[b] = index - low
        # Unsigned indices spare the inner loops a test for wrapping around.
        there = np.uintp(structure.value_start[target] + (high - low) * np.intp(found[a]))
        here = np.uintp(a * below)
        if gather:
            for b in range(np.uintp(a), np.uintp(below)):
                square[here + b] = values[there + found[b]]
        else:
            for b in range(np.uintp(a), np.uintp(below)):
                values[there + found[b]] -= square[here + b]


@Kernel
def factorise(structure: Structure, values: Array) -> float:
    """Overwrite a matrix with its factor. Return the log determinant, or NaN on a breakdown."""
    most = _largest(structure)[0]
    square, found = np.empty(most * most), np.empty(most, np.uintp)
    failed, log_determinant = np.zeros(1, np.int64), 0.0
    for node in range(len(structure.first) - 1):
        width, height, below = _shape(structure, node)
        panel = values[structure.value_start[node] :]
        potrf(LOWER, width, panel, height, failed)
        if failed[0]:
            return np.nan
        for j in range(width):
            log_determinant += 2 * np.log(panel[j * (height + 1)])
        if below:
            tail = panel[width:]
            trsm(RIGHT, LOWER, TRANSPOSED, PLAIN, below, width, 1.0, panel, height, tail, height)
            syrk(LOWER, PLAIN, below, width, 1.0, tail, height, 0.0, square, below)
            _exchange(structure, values, node, square, found, False)
    return log_determinant


@Kernel
def invert(structure: Structure, values: Array) -> None:
    """Overwrite a factor with the matrix's inverse on the same pattern (Takahashi's recurrence)."""
    most, most_values = _largest(structure)
    square, found = np.empty(most * most), np.empty(most, np.uintp)
    slopes, failed = np.empty(most_values), np.zeros(1, np.int64)
    for node in range(len(structure.first) - 2, -1, -1):
        width, height, below = _shape(structure, node)
        panel = values[structure.value_start[node] :]
        tail = panel[width:]
        if below:
            for j in range(width):
                for b in range(below):
                    slopes[j * below + b] = tail[j * height + b]
            trsm(RIGHT, LOWER, PLAIN, PLAIN, below, width, -1.0, panel, height, slopes, below)
        potri(LOWER, width, panel, height, failed)
        if below:
            _exchange(structure, values, node, square, found, True)
            symm(LEFT, LOWER, below, width, 1.0, square, below, slopes, below, 0.0, tail, height)
            gemm(
                TRANSPOSED, PLAIN, width, width, below,
                1.0, slopes, below, tail, height, 1.0, panel, height,
            )  # fmt: skip


@Kernel
def substitute_vector(structure: Structure, lower: Array, work: Array, backward: bool) -> None:
    """Divide a vector in place by the factor, or going `backward` by its transpose."""
    count = len(structure.first) - 1
    local = np.empty(len(work))
    for step in range(count):
        node = count - 1 - step if backward else step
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


@Kernel
def substitute_matrix(structure: Structure, lower: Array, work: Array, backward: bool) -> None:
    """Do as `substitute_vector` for a C-ordered matrix, which BLAS sees as its transpose."""
    count, columns = len(structure.first) - 1, work.shape[1]
    local = np.empty((_largest(structure)[0], columns))
    for step in range(count):
        node = count - 1 - step if backward else step
        width, height, below = _shape(structure, node)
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
