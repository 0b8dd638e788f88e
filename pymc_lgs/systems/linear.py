"""The linear Gaussian system in its general form, and what a regression shares with it."""

from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_lgs.factors.base import Factor
from pymc_lgs.gaussian import Gaussian, Layout, NoisyGaussian, SolvedGaussian
from pymc_lgs.newdata.labels import loading, transposed
from pymc_lgs.problem.fixed import AffineMap, LinearMap
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.inputs import Dimension, floats, is_symbolic, layout_of
from pymc_lgs.systems.prior import Prior, Spread, identity, read_noise, read_spread, the_one_given
from pymc_lgs.systems.sensor import Sensor, read_rows, read_weights

if TYPE_CHECKING:
    import pymc as pm


@public
class StaticSystem:
    """A prior over latents ``z`` and a sensor that observes ``y``. It never changes once built."""

    def __init__(
        self, mean: Any, spread: tuple[str, Any], latents: Dimension, sensor: Sensor, scalar: bool
    ) -> None:
        centre = np.zeros(latents.size) + latents.vector(mean, "prior_mean")
        stated = read_spread(*spread, latents)
        # The prior as the caller wrote it, for `to_pymc`. After an update there is none.
        self._stated: tuple[Array, Spread] | None = (centre, stated)
        self._prior: Prior = stated.prior(centre, latents)
        self._sensor = sensor
        self._scalar = scalar

    @property
    def prior(self) -> Gaussian:
        """The distribution of the latents before `y` is seen, which must be proper."""
        return self._prior.gaussian(self._layout(self._prior.axis))

    @loading
    def posterior(self, y: Any) -> Gaussian:
        """Return the distribution of the latents given the data.

        Parameters
        ----------
        y : array_like
            One value for each row of the weights, or a row of them for each of many readings.
            NaN means missing. Labelled values are matched to the weights by label.

        Returns
        -------
        Gaussian
        """
        solution = self._prior.condition(self._sensor.observe(y))
        found = SolvedGaussian(solution, self._prior.latents, self._layout(self._prior.axis))
        return found._checking(self._sensor.checksums.for_factor(self._prior.size))

    @loading
    def log_evidence(self, y: Any) -> float:
        """Return ``log p(y)``, for `y` as in `posterior`. An improper prior raises a ValueError."""
        before = self._prior.solution.log_normalizer
        return float(self._prior.condition(self._sensor.observe(y)).log_normalizer - before)

    def marginal(self) -> Gaussian:
        """Return the distribution of one reading `y`, with the latents integrated out."""
        return self._seen_by(self._sensor, self._prior.solution)

    def joint(self) -> Gaussian:
        """Return the distribution of the latents followed by one reading, as one vector."""
        signal, size = self._sensor.signal, self._prior.axis.size
        stacked = sparse.vstack([sparse.eye_array(size), signal.matrix.tocsr()])
        view = AffineMap(LinearMap.of(stacked), np.concatenate([np.zeros(size), signal.offset]))
        both = SolvedGaussian(self._prior.solution, self._prior.compose(view))
        return NoisyGaussian(both, self._sensor.error)

    @property
    def gain(self) -> Any:
        """The matrix ``K`` in ``posterior mean = prior mean + K @ (y - expected y)``."""
        return self._table(self._gain, self._sensor.axis)

    @property
    def shrinkage(self) -> Any:
        """The weight ``I - K @ weights`` that one reading's posterior leaves on the prior mean."""
        size = self._prior.axis.size
        require_memory(3 * size**2, "The shrinkage matrix", "Compare prior and posterior sds.")
        if self._prior.basis is not None:
            moved = self._sensor.signal.matrix.transposed_times(self._gain.T).T
            return self._table(np.eye(size) - moved, self._prior.axis)
        # Posterior covariance times prior precision keeps its digits when it is tiny.
        precision = self._prior.precision()
        return self._table(self._after_one_reading.solve(precision), self._prior.axis)

    @property
    def snr(self) -> float:
        """The signal-to-noise ratio ``E|weights @ z|² / E|noise|²``."""
        rows = AffineMap(self._sensor.signal.matrix, np.zeros(self._sensor.axis.size))
        signal = SolvedGaussian(self._prior.solution, self._prior.compose(rows))
        power = (signal.mean**2 + signal.sd**2).sum()
        return float(power / (self._sensor.error.sd**2).sum())

    def __repr__(self) -> str:
        latents, rows = self._prior.axis.size, self._sensor.axis.size
        return f"{type(self).__name__}(latents={latents:,}, observations={rows:,})"

    @cached_property
    def _after_one_reading(self) -> Factor:
        return self._prior.condition(self._sensor.observe(np.zeros(self._sensor.axis.size)))

    @property
    def _gain(self) -> Array:
        rows, basis = self._prior.compose(self._sensor.signal).matrix, self._prior.latents.matrix
        require_memory(4 * rows.shape[0] * basis.shape[0], "The gain matrix", "Use `posterior`.")
        return basis @ self._after_one_reading.solve(self._sensor.precision_times(rows.toarray()).T)

    def _updated(self, y: Any, sensor: Sensor) -> Self:
        system = copy(self)
        vars(system).pop("_after_one_reading", None)
        system._prior = self._prior.absorb(sensor.observe(y))
        system._sensor, system._stated = sensor, None
        return system

    def _written(self, name: str, spreads: tuple[str, ...], y: Any, parameters: dict) -> "pm.Model":
        """Write the latents `name` and ``"y"``. `spreads` are the arguments that state a spread."""
        from pymc_lgs.systems import declare

        sensor, columns = self._sensor, self._prior.axis
        declare.check_parameters(parameters, ("prior_mean", sensor.name, "offset", *spreads))
        given = {key: declare.tensor_or_array(value) for key, value in parameters.items()}
        variables = {key: value for key, value in given.items() if is_symbolic(value)}
        numbers = {key: value for key, value in given.items() if key not in variables}
        noise = declare.spread_in(given, "noise") and declare.spread_in(numbers, "noise")
        if sensor.intercept:
            labels = None if columns.labels is None else columns.labels[1:]
            columns = Dimension(columns.size - 1, "covariate", labels)
        weights = sensor.read(numbers.get(sensor.name), columns)
        sensor = sensor.moved_to(*weights, numbers.get("offset"), noise)
        with declare.enclosing_model() as model:
            dims = None if self._scalar else declare.add_dim(self._prior.axis)
            latents = declare.declare_latents(name, self._prior, self._stated, given, dims)
            declare.declare_readings(latents, sensor, columns, y, variables)
        return model

    def _seen_by(self, sensor: Sensor, solution: Factor, noise: bool = True) -> Gaussian:
        view = self._prior.compose(sensor.signal)
        signal = SolvedGaussian(solution, view, self._layout(sensor.axis))
        checksums = self._sensor.checksums.for_factor(self._prior.size)
        found = NoisyGaussian(signal, sensor.error) if noise else signal
        return found._checking(checksums | sensor.checksums)

    def _layout(self, axis: Dimension) -> Layout:
        return Layout(()) if self._scalar and axis.size == 1 else layout_of(axis)

    def _table(self, matrix: Array, columns: Dimension) -> Any:
        rows = self._prior.axis
        if self._scalar and matrix.size == 1:
            return matrix.item()
        if rows.labels is None and columns.labels is None:
            return matrix
        return pd.DataFrame(matrix, rows.labels, columns.labels)


@public
class LinearGaussianSystem(StaticSystem):
    """The system ``z ~ N(prior_mean, prior_cov)``, ``y ~ N(weights @ z + offset, noise_cov)``.

    A covariance or precision is one number, a diagonal or a matrix. Labelled arguments are
    matched by label, and their labels appear on the results.

    Parameters
    ----------
    prior_mean : array_like, default 0
        One number, or one for each latent.
    prior_cov, prior_precision : array_like or sparse matrix
        Give one. Either may be singular, and an infinite variance is a flat prior.
    weights : array_like, sparse matrix or DataFrame, default 1
        A row for each observation and a column for each latent. One number multiplies the
        identity. A memory-mapped or Dask array is read in chunks.
    offset : array_like, default 0
        One number, or one for each observation.
    noise_cov, noise_precision : array_like or sparse matrix
        Give one. It must be positive definite.

    Examples
    --------
    >>> system = LinearGaussianSystem(prior_mean=0, prior_cov=4, noise_cov=1)
    >>> float(system.posterior([1.0, 1.25]).mean.round(6))
    1.0
    """

    @loading
    def __init__(
        self,
        *,
        prior_mean: Any = 0.0,
        prior_cov: Any = None,
        prior_precision: Any = None,
        weights: Any = 1.0,
        offset: Any = 0.0,
        noise_cov: Any = None,
        noise_precision: Any = None,
    ) -> None:
        spread = the_one_given(prior_cov=prior_cov, prior_precision=prior_precision)
        noise = the_one_given(noise_cov=noise_cov, noise_precision=noise_precision)
        weights = transposed(weights, (None, *getattr(prior_mean, "dims", ())))
        matrix = read_weights(weights, "weights")
        shape = () if matrix.ndim == 2 else _prior_shape(prior_mean, *spread)
        size = matrix.shape[1] if matrix.ndim == 2 else shape[0] if shape else 1
        if size == 0:
            raise ValueError("`weights` and the prior describe no latents.")
        latents = Dimension.of(size, "latent", (weights, 1), (prior_mean, 0), (spread[1], 0))
        matrix_rows, rows = _read_rows(latents, matrix, weights, offset, noise[1])
        sensor = Sensor(matrix_rows, rows.vector(offset, "offset"), read_noise(*noise, rows), rows)
        super().__init__(prior_mean, spread, latents, sensor, matrix.ndim == 0 and not shape)

    @loading
    def update(
        self,
        y: Any,
        *,
        weights: Any = None,
        offset: Any = None,
        noise_cov: Any = None,
        noise_precision: Any = None,
    ) -> Self:
        """Return a new system whose prior is the posterior given `y`.

        A batch need not identify the latents by itself. With up to a thousand latents, the cost
        does not grow with the data already seen.

        Parameters
        ----------
        y : array_like
            As in `posterior`.
        weights, offset, noise_cov, noise_precision : optional
            How this batch was observed, where that has changed. The new system keeps them.

        Returns
        -------
        LinearGaussianSystem
        """
        sensor, noise = self._sensor, None
        if noise_cov is not None or noise_precision is not None:
            noise = the_one_given(noise_cov=noise_cov, noise_precision=noise_precision)
        matrix, rows, latents = sensor.weights, sensor.axis, self._prior.axis
        if weights is not None:
            matrix = read_weights(weights, "weights")
            if matrix.ndim == 1 and latents.size > 1 and np.size(y) == 1:
                matrix, weights = latents.vector(weights, "weights")[None], None
            matrix, rows = _read_rows(latents, matrix, weights, offset, noise and noise[1])
        return self._updated(y, sensor.moved_to(matrix, rows, offset, noise))

    @loading
    def to_pymc(self, y: Any = None, **parameters: Any) -> "pm.Model":
        """Write the system as a plain PyMC model with the variables ``"z"`` and ``"y"``.

        Parameters
        ----------
        y : array_like, optional
            As in `posterior`. Without it, ``"y"`` is not observed.
        **parameters
            Replacements for arguments of the constructor, which may be PyMC variables.

        Returns
        -------
        pymc.Model
            The enclosing model if there is one, or else a new one.
        """
        spreads = ("prior_cov", "prior_precision", "noise_cov", "noise_precision")
        return self._written("z", spreads, y, parameters)


def _prior_shape(mean: Any, name: str, spread: Any) -> tuple[int, ...]:
    if sparse.issparse(spread):
        return spread.shape
    return floats(mean, "prior_mean").shape or floats(spread, name).shape


def _read_rows(latents: Dimension, matrix: Any, source: Any, *others: Any) -> tuple[Any, Dimension]:
    """Return the weights as a matrix, and its rows, labelled by `others` if not by itself."""
    if matrix.ndim == 0:
        rows = latents._replace(dim="observation")
        if rows.labels is None:
            rows = Dimension.of(rows.size, rows.dim, *((value, 0) for value in others))
        return matrix.item() * identity(latents.size).parts[0].values, rows
    if matrix.ndim == 1 and matrix.size and latents.size > 1:
        raise ValueError(
            f"`weights` is a vector, which for {latents.size} latents could be a row or a "
            "diagonal. Give a matrix: `weights[None, :]` or `np.diag(weights)`."
        )
    return read_rows(latents, matrix, source, "weights", *others)
