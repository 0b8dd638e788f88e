"""A parametric map as a stack of dense matrices, and derivatives carried back through it."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from pymc_lgs.problem.parametric import (
    CONSTANT,
    CoefficientMatrix,
    DenseProduct,
    Entries,
    ParametricBlock,
    ParametricMap,
    forms_of,
)
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory

_SCATTERED_FLOATS = 20_000


class DenseMap:
    """A `ParametricMap` prepared for repeated evaluation as a matrix over ``append(z, 1)``.

    Parameters
    ----------
    form : ParametricMap
        The form.
    width : int
        The length of ``append(z, 1)``.
    """

    def __init__(self, form: ParametricMap, width: int) -> None:
        self._entries = form.entries
        self._shape = (form.rows, width)
        self._products = [_PreparedProduct(product, *self._shape) for product in form.products]

    def at(self, coefficients: Array) -> Array:
        """Return a new matrix for each row of `coefficients`."""
        total = _scattered(self._entries, coefficients, self._shape)
        for product in self._products:
            product.add_to(total, coefficients)
        return total


class _PreparedProduct:
    """A dense product whose sparse sides gather and scale, where that is all that they do."""

    def __init__(self, product: DenseProduct, rows: int, width: int) -> None:
        self._select, self._matrix, inner = product
        self._select_shape = (rows, self._matrix.shape[0])
        self._gathers = _all_differ(self._select.row)
        self._sources, self._targets = _index(self._select.column), _index(self._select.row)
        self._in_order = isinstance(self._targets, slice) and len(self._select.row) == rows
        self._only_gathers = (
            self._in_order and self._select.coefficient is None and (self._select.value == 1).all()
        )
        constant = inner.entries.column == CONSTANT
        self._placed, self._offset = inner.entries.take(~constant), inner.entries.take(constant)
        self._from, self._to = _index(self._placed.row), _index(self._placed.column)
        places = not inner.products and _all_differ(self._placed.column)
        self._inner = None if places else DenseMap(inner, width)

    def add_to(self, total: Array, coefficients: Array) -> None:
        left = self._selected(coefficients)
        if self._inner is not None:
            total += left @ self._inner.at(coefficients)
            return
        scales = _values(self._placed, coefficients)[:, None, :]
        total[:, :, self._to] += left[..., self._from] * scales
        if len(self._offset.row):
            total[:, :, -1:] += left @ _scattered(self._offset, coefficients, (left.shape[-1], 1))

    def _selected(self, coefficients: Array) -> Array:
        matrix = self._matrix
        dense = matrix.at(coefficients) if isinstance(matrix, CoefficientMatrix) else matrix
        if self._only_gathers:
            return dense[..., self._sources, :]
        if not self._gathers:
            return self._mixed(coefficients, dense)
        scaled = dense[..., self._sources, :] * _values(self._select, coefficients)[:, :, None]
        if self._in_order:
            return scaled
        selected = np.zeros((len(coefficients), self._select_shape[0], dense.shape[-1]))
        selected[:, self._targets] = scaled
        return selected

    def _mixed(self, coefficients: Array, dense: Array) -> Array:
        select, shape = self._select, self._select_shape
        if shape[0] * shape[1] < _SCATTERED_FLOATS + 10 * len(select.row):
            return _scattered(select, coefficients, shape) @ dense
        stack = np.broadcast_to(dense, (len(coefficients), *dense.shape[-2:]))
        places = (select.row, select.column)
        return np.array(
            [
                sparse.coo_array((values, places), shape) @ matrix
                for values, matrix in zip(_values(select, coefficients), stack)
            ]
        )


def _values(entries: Entries, coefficients: Array) -> Array:
    return entries.value * coefficients[:, entries.coefficient_ids()]


def _scattered(entries: Entries, coefficients: Array, shape: tuple[int, int]) -> Array:
    count, area = len(coefficients), shape[0] * shape[1]
    require_memory(2 * count * area, f"A dense design of shape {shape}", "Use fewer columns.")
    places = entries.row * shape[1] + entries.column % shape[1] + area * np.arange(count)[:, None]
    total = np.bincount(places.ravel(), _values(entries, coefficients).ravel(), count * area)
    return total.astype(float, copy=False).reshape(count, *shape)


def _all_differ(positions: Array) -> bool:
    return bool(np.bincount(positions, minlength=1).max() <= 1)


def _index(positions: Array) -> Array | slice:
    """Return consecutive positions as a slice, which NumPy indexes without a copy."""
    if len(positions) and (np.diff(positions) == 1).all():
        return slice(positions[0], positions[-1] + 1)
    return positions


def add_block_gradient(
    gradient: Array,
    block: ParametricBlock,
    coefficients: Array,
    matrices: list[Array],
    times_covariance: Callable[[Array], Array],
    mean: Array,
) -> None:
    """Add the posterior expectation of the gradient of a block's log density to `gradient`.

    Parameters
    ----------
    gradient : ndarray
        One number per coefficient.
    block : ParametricBlock
        The block.
    coefficients : ndarray
        Where to differentiate.
    matrices : list of ndarray
        The block's forms as dense matrices over ``append(z, 1)``.
    times_covariance : callable
        Multiplies such a matrix by the covariance of ``append(z, 1)``.
    mean : ndarray
        The mean of ``append(z, 1)``.
    """
    forms = forms_of(block)
    weights = np.reshape(block.weights * coefficients[block.coefficient], (-1, 1))
    for form, other in zip(forms, reversed(matrices)):
        means, covariances = other @ mean, times_covariance(other)
        adjoint = (covariances + np.outer(means, mean)) * (-weights / len(forms))
        pull_back(gradient, form, coefficients, adjoint)
    expected = np.einsum("ij,ij->i", matrices[-1], covariances) + (matrices[-1] @ mean) * means
    add_weight_gradient(gradient, block, expected)


def add_weight_gradient(gradient: Array, block: ParametricBlock, expected: Array) -> None:
    """Add the part due to the weights, given each row's expected residual times partner."""
    ids = np.broadcast_to(block.coefficient, expected.shape)
    gradient -= 0.5 * np.bincount(ids, block.weights * expected, len(gradient))


def add_entry_gradient(gradient: Array, entries: Entries, adjoint: Array) -> None:
    """Add the part due to `entries`, given the derivative with respect to each of them."""
    gradient += np.bincount(entries.coefficient_ids(), entries.value * adjoint, len(gradient))


def pull_back(gradient: Array, form: ParametricMap, coefficients: Array, adjoint: Array) -> None:
    """Add to `gradient`, given the derivative with respect to the dense matrix of `form`."""
    width = adjoint.shape[1]
    add_entry_gradient(gradient, form.entries, adjoint[form.entries.row, form.entries.column])
    for select, matrix, inner in form.products:
        dense = matrix.at(coefficients) if isinstance(matrix, CoefficientMatrix) else matrix
        selected = _sparse(select, coefficients, (form.rows, len(dense))).T @ adjoint
        if inner.products:
            right = DenseMap(inner, width).at(coefficients[None])[0]
            pull_back(gradient, inner, coefficients, dense.T @ selected)
        else:
            right = _sparse(inner.entries, coefficients, (inner.rows, width))
            row, column, _, _ = inner.entries
            each = np.einsum("ij,ij->j", dense[:, row], selected[:, column])
            add_entry_gradient(gradient, inner.entries, each)
        if isinstance(matrix, CoefficientMatrix):
            matrix.at(gradient)[...] += selected @ right.T
        if select.coefficient is not None:
            each = np.einsum("ij,ij->i", adjoint[select.row], (dense @ right)[select.column])
            add_entry_gradient(gradient, select, each)


def _sparse(entries: Entries, coefficients: Array, shape: tuple[int, int]) -> sparse.coo_array:
    places = (entries.row, entries.column % shape[1])
    return sparse.coo_array((entries.values_at(coefficients), places), shape)
