"""Evaluate PyMC's covariance and mean functions, accurately and without compiling."""

from copy import copy
from functools import partial
from typing import Any

import numpy as np
from pymc.gp.cov import BaseCovariance, Stationary
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_lgs.graph import value_of
from pymc_lgs.graph.distances import Distances
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems.inputs import is_symbolic, require_finite


def with_exact_distances(part: Any) -> Any:
    """Return a copy of a covariance function that measures distances by subtracting inputs.

    PyMC expands the square instead, which keeps no digit for inputs such as timestamps.
    """
    if isinstance(part, list):
        return [with_exact_distances(item) for item in part]
    if not isinstance(part, BaseCovariance):
        return part
    duplicate = copy(part)
    vars(duplicate).update({key: with_exact_distances(item) for key, item in vars(part).items()})
    if isinstance(part, Stationary) and type(part).square_dist is Stationary.square_dist:
        duplicate.square_dist = partial(_square_distances, part)
    return duplicate


def _square_distances(kernel: Stationary, X: Any, Xs: Any) -> Any:
    return Distances(X, X if Xs is None else Xs, 1.0 / kernel.ls).exact(kernel.n_dims)


def is_random(variable: Any) -> bool:
    """Tell whether a PyTensor variable depends on a random variable."""
    return any(isinstance(source.type, RandomType) for source in ancestors([variable]))


def evaluate(result: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Return what the function `name` gave, as a new finite array of `shape`."""
    inputs = [result]
    if is_symbolic(result):
        if is_random(result):
            raise ValueError(
                f"`{name}` depends on a PyMC variable. Give numbers here, and it to `to_pymc`."
            )
        inputs = [value_of(source) for source in ancestors([result]) if source.owner is None]
        result = value_of(result)
    if np.shape(result) != shape:
        raise ValueError(f"`{name}` gave the shape {np.shape(result)}, not {shape}.")
    # The caller overwrites the result, which must not be a matrix that the user supplied.
    if any(isinstance(i, np.ndarray) and np.may_share_memory(i, result) for i in inputs):
        result = np.array(result)
    return require_finite(np.require(result, float, ["C", "W"]), name)
