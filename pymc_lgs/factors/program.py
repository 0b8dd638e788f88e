"""A small factorisation written out as scalar updates, for compiled code to run at one point.

Samplers of other libraries ask for one gradient at a time, where NumPy's overhead would be twenty
times the arithmetic. This gains over 5x on the benchmark's "`marginalize`, nutpie, `recover`".
"""

from typing import NamedTuple

import numpy as np

from pymc_lgs.factors.elimination import EliminationPlan
from pymc_lgs.precision.gram import Terms
from pymc_lgs.runtime.arrays import EPSILON, Array

_MOST_OPERATIONS = 200_000


class Program(NamedTuple):
    """The arrays that `run` takes. The last slot of the diagonal is the constant's."""

    table: Array
    """The coefficients in each product, as rows."""
    places: Array
    numbers: Array
    """For each term, its slot and product; and its value and magnitude."""
    updates: Array
    """Slots ``t, l, r, p``, each for ``M[t] -= M[l] * M[r] / M[p]``."""
    counts: Array
    """The numbers of latents and of slots."""
    copies: Array
    """How many identical latents each one stands for."""
    offset: Array
    """A number to add to the log normaliser."""


NO_PROGRAM = Program(
    np.empty((0, 1), np.int32),
    np.empty((0, 2), np.int32),
    np.empty((0, 2)),
    np.empty((0, 4), np.int32),
    np.array([0, 1], np.int32),
    np.empty(0),
    np.array(np.nan),
)
"""One that always gives NaN."""


def program(terms: Terms, plan: EliminationPlan) -> Program | None:
    """Return the program that `plan` stands for, or None if it is better left to BLAS."""
    order = len(plan.tail)
    if len(terms.value) + plan.pairs + order**3 / 6 > _MOST_OPERATIONS:
        return None
    updates = [
        [
            level.updated,
            level.slots[level.left],
            level.slots[level.right],
            level.pivots[level.owner[level.left]],
        ]
        for level in plan.levels
    ]
    tail = plan.slot_count + np.arange(order**2).reshape(order, order)
    tail.flat[plan.tail_places] = plan.tail_slots
    for k in range(order - 1):
        i, j = np.add(np.tril_indices(order - k - 1), k + 1)
        updates.append([tail[i, j], tail[i, k], tail[j, k], np.full(len(i), tail[k, k])])
    return Program(
        np.ascontiguousarray(terms.table.T, np.int32),
        np.column_stack([plan.pattern.find(terms.row, terms.column), terms.monomial]).astype(
            np.int32
        ),
        np.column_stack([terms.value, terms.magnitude]),
        np.ascontiguousarray(np.hstack([np.empty((4, 0)), *updates]).T, np.int32),
        np.array([plan.pattern.size, plan.slot_count + order**2], np.int32),
        np.ones(plan.pattern.size),
        np.array(0.0),
    )


def run(
    coefficients: Array,
    table: Array,
    places: Array,
    numbers: Array,
    updates: Array,
    counts: Array,
    copies: Array,
    offset: Array,
) -> tuple[float, float, Array]:
    """Return the log normaliser, its estimated error and its gradient. Meant for Numba."""
    size, slots = counts[0], counts[1]
    products, matrix = np.ones(len(table)), np.zeros(slots)
    for k in range(len(table)):
        for factor in range(table.shape[1]):
            products[k] *= coefficients[table[k, factor]]
    for k in range(len(places)):
        matrix[places[k, 0]] += numbers[k, 0] * products[places[k, 1]]
    for k in range(len(updates)):
        target, left, right, pivot = updates[k, 0], updates[k, 1], updates[k, 2], updates[k, 3]
        matrix[target] -= matrix[left] * matrix[right] / matrix[pivot]

    value, adjoint = offset.item() - matrix[size] / 2, np.zeros(slots)
    adjoint[size] = -0.5
    for k in range(size):
        value += copies[k] * np.log(2 * np.pi / matrix[k]) / 2
        adjoint[k] = -0.5 * copies[k] / matrix[k]

    # Every operand of an update is final by then, so the way back needs no record.
    for k in range(len(updates) - 1, -1, -1):
        target, left, right, pivot = updates[k, 0], updates[k, 1], updates[k, 2], updates[k, 3]
        share = adjoint[target] / matrix[pivot]
        adjoint[left] -= share * matrix[right]
        adjoint[right] -= share * matrix[left]
        adjoint[pivot] += share * matrix[left] * matrix[right] / matrix[pivot]
    error, weights, gradient = 0.0, np.zeros(len(table)), np.zeros(len(coefficients))
    for k in range(len(places)):
        slot, product = places[k, 0], places[k, 1]
        weights[product] += numbers[k, 0] * adjoint[slot]
        error += 2 * EPSILON * numbers[k, 1] * abs(products[product] * adjoint[slot])
    for k in range(len(table)):
        for factor in range(table.shape[1]):
            part = weights[k]
            for other in range(table.shape[1]):
                if other != factor:
                    part *= coefficients[table[k, other]]
            gradient[table[k, factor]] += part
    gradient[0] = 0.0
    return value, error, gradient
