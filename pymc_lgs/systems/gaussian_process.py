"""Gaussian process regression from a PyMC covariance function."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise

from pymc_lgs.factors.covariance_form import KernelFactor
from pymc_lgs.gaussian import Gaussian, IndependentGaussian, NoisyGaussian
from pymc_lgs.model.lineage import FACTORED
from pymc_lgs.newdata.labels import loading
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public
from pymc_lgs.systems import declare
from pymc_lgs.systems.declare import Scale
from pymc_lgs.systems.function_values import (
    FunctionValues,
    evaluate,
    is_random,
    resolved_factor,
    with_exact_distances,
)
from pymc_lgs.systems.inputs import Dimension, finite, is_symbolic, layout_of
from pymc_lgs.systems.prior import checked_root, read_noise
from pymc_lgs.systems.sensor import read_rows


@public
class GaussianProcessRegression:
    """The model ``f ~ GP(mean_func, cov_func)``, ``y ~ N(f(X), noise_sd²)``, with no jitter.

    Parameters
    ----------
    X : array_like or DataFrame
        A row for each observation. A vector is one input dimension.
    cov_func : pymc.gp.cov.Covariance
        With known parameters. For unknown ones, give `to_pymc` another.
    noise_sd : array_like
        One number, or one for each row.
    mean_func : pymc.gp.mean.Mean or float, default 0
        The prior mean.
    """

    @loading
    def __init__(self, X: Any, cov_func: Any, *, noise_sd: Any, mean_func: Any = 0.0) -> None:
        values = finite(X, "X")
        self._columns = Dimension.of(values.shape[1] if values.ndim == 2 else 1, "input", (X, 1))
        self._inputs, self._rows = read_rows(self._columns, values, X, "X", noise_sd)
        self._noise = _noise_variances(noise_sd, self._rows)
        self._cov_func, self._mean_func = self._checked(cov_func), mean_func
        self._prior_mean = _mean_at(mean_func, self._inputs)
        self._last_factor: tuple[Array, KernelFactor] | None = None

    @loading
    def posterior(self, y: Any) -> Gaussian:
        """Return the distribution of the function at the rows of `X`.

        Parameters
        ----------
        y : array_like
            One value for each row. NaN means missing.

        Returns
        -------
        Gaussian
        """
        seen, residuals, factor = self._fit(y)
        coefficients = factor.solve(residuals)
        prior_cov = partial(self._kernel, self._inputs)
        if seen.all() and (factor.noise < 1e4 * factor.prior_variances).all():
            # This needs no kernel matrix, but would cancel where the noise dwarfs the function.
            shift, variances = residuals - factor.noise * coefficients, factor.prior_variances
        else:
            kernel = prior_cov()
            shift, variances = kernel[:, seen] @ coefficients, kernel.diagonal().copy()
        mean = self._prior_mean + shift
        cross_cov, layout = partial(self._kernel_columns, seen), layout_of(self._rows)
        observed = np.flatnonzero(seen)
        return FunctionValues(mean, layout, factor, variances, prior_cov, cross_cov, observed)

    @loading
    def predict(self, y: Any, X: Any, *, noise: bool = False, noise_sd: Any = None) -> Gaussian:
        """Return the distribution of the function at new inputs, or of new observations.

        Parameters
        ----------
        y : array_like
            As in `posterior`.
        X : array_like or DataFrame
            The new inputs. Labelled columns are matched by label.
        noise : bool, default False
            Whether to include observation noise.
        noise_sd : array_like, optional
            The noise at the new inputs, where it differs. Giving it includes the noise.

        Returns
        -------
        Gaussian
        """
        inputs, rows = read_rows(self._columns, finite(X, "X"), X, "X")
        if noise and noise_sd is None and self._noise.ndim:
            raise ValueError("The noise was given row by row. Give `noise_sd` for the new rows.")
        seen, residuals, factor = self._fit(y)
        cross = self._kernel(inputs, self._inputs[seen])
        shift = np.einsum("ij,j->i", cross, factor.solve(residuals))
        mean = _mean_at(self._mean_func, inputs) + shift
        prior_cov, cross_cov = partial(self._kernel, inputs), partial(np.asarray, cross)
        layout, diagonal = layout_of(rows), self._variances(inputs)
        function = FunctionValues(mean, layout, factor, diagonal, prior_cov, cross_cov)
        if not noise and noise_sd is None:
            return function
        variances = self._noise if noise_sd is None else _noise_variances(noise_sd, rows)
        zeros = np.zeros(rows.size)
        return NoisyGaussian(function, IndependentGaussian(zeros, zeros + variances))

    @loading
    def log_evidence(self, y: Any) -> float:
        """Return ``log p(y)``, for `y` as in `posterior`."""
        _, residuals, factor = self._fit(y)
        return factor.log_density(residuals)

    @loading
    def to_pymc(
        self,
        y: Any = None,
        *,
        cov_func: Any = None,
        noise_sd: Any = None,
        mean_func: Any = None,
        marginal: bool = False,
        jitter: float = 1e-6,
    ) -> pm.Model:
        """Write the regression as a plain PyMC model with the variables ``"f"`` and ``"y"``.

        Parameters
        ----------
        y : array_like, optional
            As in `posterior`. Without it, ``"y"`` is not observed.
        cov_func, noise_sd, mean_func : optional
            Replacements, which may be or hold PyMC variables.
        marginal : bool, default False
            Whether to integrate ``"f"`` out, as `pymc.gp.Marginal` does.
        jitter : float, default 1e-6
            Added to the kernel's diagonal, as `pymc.gp.Latent` does, only where ``"f"`` is kept
            and `cov_func` holds PyMC variables. PyMC cannot factor such a kernel without it.

        Returns
        -------
        pymc.Model
            The enclosing model if there is one, or else a new one.
        """
        cov_func = self._cov_func if cov_func is None else self._checked(cov_func)
        mean_func = self._mean_func if mean_func is None else mean_func
        if is_symbolic(noise_sd):
            sd = Scale.of_variable("noise_sd", noise_sd).value
        else:
            given = self._noise if noise_sd is None else _noise_variances(noise_sd, self._rows)
            sd = np.sqrt(given)
        values = None if y is None else self._responses(y)
        rows, kept = self._rows.labelled_by(y), np.arange(self._rows.size)
        if marginal and values is not None and np.isnan(values).any():
            kept = np.flatnonzero(~np.isnan(values))
            rows, values = Dimension(len(kept), rows.dim, pd.Index(rows.coords)[kept]), values[kept]
            sd = sd[kept] if sd.ndim else sd
        with declare.enclosing_model() as model:
            dims = (declare.add_dim(rows),)
            inputs = declare.hold("X", self._inputs[kept], (*dims, declare.add_dim(self._columns)))
            sd = declare.hold("noise_sd", sd, dims) if sd.ndim and not is_symbolic(sd) else sd
            if isinstance(mean_func, pm.gp.mean.Mean):
                mean = mean_func(inputs)
            else:
                mean = mean_func(self._inputs) if callable(mean_func) else mean_func
                mean = mean if is_symbolic(mean) else finite(mean, "mean_func")
                mean = mean[kept] if mean.ndim else mean
            size, kernel = inputs.shape[0], cov_func(inputs)
            mean = pt.broadcast_to(mean, (size,))
            if marginal:
                cov = kernel + pt.eye(size) * sd**2
                declare.declare_observed(mean, Scale("cov", cov), values, dims)
                return model
            if is_random(kernel):
                root = pt.linalg.cholesky(kernel + jitter * pt.eye(size))
            else:
                root = _constant_root(kernel, inputs, self._inputs)
            raw = pm.Normal("f_raw", shape=root.shape[1])
            function = pm.Deterministic("f", mean + pt.dot(root, raw), dims=dims)
            declare.declare_observed(function, Scale("sigma", sd), values, dims)
        return model

    def __repr__(self) -> str:
        return "GaussianProcessRegression(observations={:,}, inputs={})".format(*self._inputs.shape)

    def _checked(self, cov_func: Any) -> Any:
        if not isinstance(cov_func, pm.gp.cov.BaseCovariance):
            raise ValueError(
                "`cov_func` must be one of PyMC's, such as `pm.gp.cov.Matern52(1, 2)`."
            )
        if getattr(cov_func, "input_dim", self._columns.size) != self._columns.size:
            raise ValueError(
                f"`X` has {self._columns.size} columns, but the `input_dim` of `cov_func` is "
                f"{cov_func.input_dim}."
            )
        return with_exact_distances(cov_func)

    def _responses(self, y: Any) -> Array:
        readings = self._rows.readings(y) if self._rows.size else np.empty((1, 0))
        if readings.size != self._rows.size or np.size(y) != self._rows.size:
            raise ValueError("`y` must have one value for each row of `X`. Repeat rows if needed.")
        return readings[0]

    def _fit(self, y: Any) -> tuple[Array, Array, KernelFactor]:
        """Return which rows were seen, their residuals from the prior mean, and their factor."""
        values = self._responses(y)
        seen, last = ~np.isnan(values), self._last_factor
        if last is None or not np.array_equal(last[0], seen):
            noise = np.broadcast_to(self._noise, seen.shape)[seen]
            factor = resolved_factor(self._kernel(self._inputs[seen]), noise)
            last = self._last_factor = seen, factor
        return seen, (values - self._prior_mean)[seen], last[1]

    def _kernel(self, rows: Array, columns: Array | None = None) -> Array:
        shape = len(rows), len(rows if columns is None else columns)
        what = "A kernel matrix of {:,} by {:,}".format(*shape)
        require_memory(2.5 * shape[0] * shape[1], what, "Use `pymc.gp.HSGP`, or fewer inputs.")
        if 0 in shape:
            return np.zeros(shape)
        return evaluate(self._cov_func(rows, columns), "cov_func", shape)

    def _kernel_columns(self, which: Array) -> Array:
        return self._kernel(self._inputs)[:, which]

    def _variances(self, rows: Array) -> Array:
        """Return the kernel's diagonal. PyMC's ``diag=True`` differs from it for Matérn kernels."""
        blocks = np.array_split(rows, 1 + len(rows) // 500)
        return np.concatenate([self._kernel(block).diagonal().copy() for block in blocks])


def _constant_root(kernel: Any, inputs: Any, values: Array) -> Any:
    """Return a root with as few columns as the kernel's rank, which holds for `values` alone."""
    count = len(values)
    root = checked_root(evaluate(kernel, "cov_func", (count, count)), "cov_func")[1]
    moved = abs(inputs[np.arange(count) % inputs.shape[0]] - values).sum()
    check = CheckAndRaise(ValueError, FACTORED)
    return check(pytensor.shared(root, borrow=True), moved <= 0, pt.eq(kernel.shape[0], count))


def _noise_variances(noise_sd: Any, rows: Dimension) -> Array:
    return read_noise("noise_sd", noise_sd, rows)[0]


def _mean_at(mean_func: Any, inputs: Array) -> Array:
    if callable(mean_func):
        return evaluate(mean_func(inputs), "mean_func", (len(inputs),))
    if (constant := finite(mean_func, "mean_func")).ndim:
        raise ValueError("`mean_func` must be a function of the inputs, or one number.")
    return np.full(len(inputs), constant)
