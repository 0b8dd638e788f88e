"""The function: its prior, from PyMC's covariance and mean functions, and its posterior.

Those are evaluated accurately and without compiling.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
from pymc.gp.cov import BaseCovariance, Stationary
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors.base import BreakdownError
from pymc_lgs.factors.covariance_form import KernelFactor
from pymc_lgs.factors.dense import pivoted_root
from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.graph import value_of
from pymc_lgs.graph.distances import Distances
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import EPSILON, Array
from pymc_lgs.systems.inputs import is_symbolic, require_finite

# A variance that is a smaller part than this of the one that it was subtracted from has fewer
# than five digits, because the kernel's entries are rounded.
_LEAST_REMAINDER = 1e5 * EPSILON
_TOO_LITTLE_NOISE = (
    "float64 cannot resolve 'f': `noise_sd` is too small beside `cov_func` for inputs this close "
    "together, or `cov_func` is not positive semidefinite."
)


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


def resolved_factor(kernel: Array, noise: Array) -> KernelFactor:
    """Factorise, or raise `UnidentifiedError` where the kernel's rounding swamps the noise."""
    try:
        factor = KernelFactor(kernel, noise)
    except BreakdownError:
        raise UnidentifiedError(_TOO_LITTLE_NOISE) from None
    # The noise bounds the inverse, so the inverse is needed only when the noise is tiny.
    doubtful = (noise < _LEAST_REMAINDER * (factor.prior_variances + noise)).any()
    if doubtful and factor.inflations.max() > 1 / _LEAST_REMAINDER:
        raise UnidentifiedError(_TOO_LITTLE_NOISE)
    return factor


class FunctionValues(Gaussian):
    """The posterior of a function at some inputs, given the `factor` of the observed ones.

    `prior_cov` and `cross_cov` return the prior covariance of these inputs with themselves, and
    with the observed ones. `observed` says where those stand among these, if they do.
    """

    def __init__(
        self,
        mean: Array,
        layout: Layout,
        factor: KernelFactor,
        prior_variances: Array,
        prior_cov: Callable[[], Array],
        cross_cov: Callable[[], Array],
        observed: Array | None = None,
    ) -> None:
        super().__init__(mean, layout)
        self._factor, self._prior_variances = factor, prior_variances
        self._prior_cov, self._cross_cov, self._observed = prior_cov, cross_cov, observed

    def _variances(self) -> Array:
        return self._diagonal

    @cached_property
    def _diagonal(self) -> Array:
        variances, pending = np.empty(self._mean.size), np.ones(self._mean.size, bool)
        if self._observed is not None:
            variances[self._observed] = fitted = self._factor.fitted_variances()
            pending[self._observed] = fitted < 1e-5 * self._factor.noise
        if pending.any():
            rows = slice(None) if pending.all() else pending
            prior = self._prior_variances[rows]
            variances[rows] = self._factor.variances(prior, self._cross_cov()[rows].T)
            if (variances[rows] < _LEAST_REMAINDER * prior).any():
                raise UnidentifiedError(_TOO_LITTLE_NOISE)
        return variances

    def _covariance(self) -> Array:
        self._require_matrices(4, "covariance")
        cov = self._factor.covariance(self._prior_cov(), self._cross_cov().T, self._observed)
        np.fill_diagonal(cov, self._diagonal)
        return cov

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        random = self._diagonal > 0
        cancelled = (self._prior_variances[random] / self._diagonal[random]).max(initial=1.0)
        root = pivoted_root(self.cov, min(cancelled * EPSILON, 1e-5))
        with blas.threads_for(count * root.size):
            return rng.standard_normal((count, root.shape[1])) @ root.T
