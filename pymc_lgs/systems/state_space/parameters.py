"""Read the parameters of a state space model as stacks, whose first axis is time.

A stack of length one holds at every step.
"""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_lgs.factors.kalman.steps import KalmanState
from pymc_lgs.newdata.labels import labels_of, transposed
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems.inputs import Dimension, finite, floats
from pymc_lgs.systems.prior import CovarianceMatrix, checked_root, read_spread
from pymc_lgs.systems.state_space.timeline import Schedule, ordered_times, time_first


class Axes(NamedTuple):
    """The dimensions against which parameters are read."""

    states: Dimension
    series: Dimension
    shocks: Dimension
    controls: Dimension

    def of(self, name: str) -> tuple[Dimension, ...]:
        """Return the axes of one step's value of a parameter."""
        return {
            "transition": (self.states, self.states),
            "transition_offset": (self.states,),
            "transition_cov": (self.shocks, self.shocks),
            "selection": (self.states, self.shocks),
            "control": (self.states, self.controls),
            "observation": (self.series, self.states),
            "observation_offset": (self.series,),
            "observation_cov": (self.series, self.series),
        }[name]

    def schedule(self, name: str, value: Any, stack: Array) -> dict[str, Schedule]:
        """Return the schedule of a parameter under its name, if it varies in time."""
        value = time_first(value)
        if isinstance(value, xr.DataArray):
            value = transposed(value, [None, *(axis.dim for axis in self.of(name))])
        return {name: Schedule(len(stack), labels_of(value, 0))} if len(stack) > 1 else {}

    def read(self, name: str, value: Any) -> Array:
        """Return a parameter as a stack. Covariances become sds, or Cholesky-like roots."""
        axes, value = self.of(name), time_first(value)
        dims = [axis.dim for axis in axes]
        value = transposed(transposed(value, dims), [None, *dims])
        values = finite(value, name)
        if name.endswith("_cov"):
            return _read_roots(name, value, values, axes[0])
        sizes = tuple(axis.size for axis in axes)
        if values.ndim == 0 and (len(axes) == 1 or sizes[0] == sizes[1]):
            return values * (np.ones(sizes) if len(axes) == 1 else np.eye(sizes[0]))[None]
        if values.ndim == 1 and len(axes) == 2 and 1 in sizes:
            long = axes[sizes[0] == 1]
            if len(values) == long.size:
                return long.align(values, value, 0, name).reshape(1, *sizes)
        if len(axes) == 1 and values.shape == (*sizes, 1) and sizes[0] > 1:
            return axes[0].arrange(values, value, name)[None]
        if sizes == (1,) and values.ndim == 1 and len(values) > 1:
            ordered_times(labels_of(value, 0), name)
            return values[:, None]
        return _aligned_stack(name, value, values, axes)


def _aligned_stack(name: str, value: Any, values: Array, axes: tuple[Dimension, ...]) -> Array:
    sizes = tuple(axis.size for axis in axes)
    if sizes not in (values.shape, values.shape[1:]) or not (len(values) or values.shape == sizes):
        raise ValueError(
            f"`{name}` has shape {values.shape}. It must be {sizes}, or "
            f"(steps, {', '.join(map(str, sizes))}) if it varies in time."
        )
    if values.shape != sizes:
        ordered_times(labels_of(value, 0), name)
    for position, axis in enumerate(axes, -len(axes)):
        values = axis.align(values, value, position, name)
    return np.ascontiguousarray(values[None] if values.shape == sizes else values)


def _read_roots(name: str, value: Any, values: Array, axis: Dimension) -> Array:
    if values.ndim == 1 and axis.size == 1 and len(values) > 1:
        ordered_times(labels_of(value, 0), name)
        variances = values[:, None]
    elif values.ndim < 2 or values.shape == (axis.size, 1):
        variances = np.zeros((1, axis.size)) + axis.arrange(values, value, name)
    else:
        matrices = _aligned_stack(name, value, values, (axis, axis))
        variances = matrices.diagonal(axis1=1, axis2=2)
        if np.count_nonzero(matrices) > np.count_nonzero(variances):
            return _matrix_roots(matrices, name)
    if (variances < 0).any():
        raise ValueError(f"`{name}` holds a negative variance.")
    return np.sqrt(variances, order="C")


def _matrix_roots(matrices: Array, name: str) -> Array:
    roots, doubtful = _cholesky_factors(matrices)
    distinct, which = np.unique(matrices[doubtful], axis=0, return_inverse=True)
    checked = np.zeros(distinct.shape)
    for padded, matrix in zip(checked, distinct):
        root = checked_root(matrix, name)[1]
        if name == "observation_cov" and root.shape[1] < len(root):
            raise ValueError(f"`{name}` is singular, which only a diagonal one may be.")
        padded[:, : root.shape[1]] = root
    roots[doubtful] = checked[which.ravel()]
    return roots


def _cholesky_factors(matrices: Array) -> tuple[Array, Array]:
    """Factor a stack at once, and mark what is not clearly symmetric and positive definite."""
    stack = np.ascontiguousarray(np.moveaxis(matrices, 0, -1))
    lower, clear = np.zeros_like(stack), np.ones(len(matrices), bool)
    with np.errstate(all="ignore"):
        scales = np.sqrt(stack.diagonal().T)
        for j in range(len(stack)):
            column = stack[j:, j] - np.einsum("ikt,kt->it", lower[j:, :j], lower[j, :j])
            lower[j:, j] = column / np.sqrt(column[0])
            clear &= column[0] > 1e-6 * stack[j, j]
            asymmetry = abs(stack[j:, j] - stack[j, j:])
            clear &= (asymmetry <= 1e-13 * scales[j:] * scales[j]).all(axis=0)
    return np.ascontiguousarray(np.moveaxis(lower, -1, 0)), ~clear


def as_matrices(roots: Array) -> Array:
    """Return a stack of sds or of roots as a stack of roots."""
    return roots if roots.ndim == 3 else roots[:, None, :] * np.eye(roots.shape[1])


def read_initial(mean: Any, cov: Any, states: Dimension) -> KalmanState:
    """Return the first state. An infinite variance makes that element diffuse."""
    size, name = states.size, "initial_cov"
    values = floats(cov, name)
    if values.shape == (size, size):
        values = states.align(states.align(values, cov, 0, name), cov, 1, name)
        flat = np.isposinf(values.diagonal())
        values = np.where(np.diag(flat), 0.0, values)
    else:
        values = np.zeros(size) + states.arrange(values, cov, name)
        flat = np.isposinf(values)
        values[flat] = 0.0
    spread = read_spread(name, values, states)
    root = spread.root if isinstance(spread, CovarianceMatrix) else np.diag(np.sqrt(spread[0]))
    centre = np.zeros(size) + states.vector(mean, "initial_mean")
    return KalmanState(centre, root, np.eye(size)[:, flat], int(flat.sum()))


def window(stack: Array, name: str, start: int, steps: int) -> Array:
    """Return the part of a stack that some steps use."""
    if len(stack) == 1 or steps == 0:
        return stack[:1]
    if len(stack) < start + steps:
        raise ValueError(
            f"`{name}` varies over {len(stack):,} steps, and {start + steps:,} are needed."
        )
    return stack[start : start + steps]
