"""Carry derivatives with respect to the numbers of a problem back to its coefficients."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from pymc_lgs.problem.dense_map import DenseMap
from pymc_lgs.problem.parametric import ParametricBlock, forms_of
from pymc_lgs.problem.parametric_map import CoefficientMatrix, Entries, ParametricMap
from pymc_lgs.runtime.arrays import Array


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
