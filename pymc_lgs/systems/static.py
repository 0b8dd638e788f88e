"""What every system with one vector of latents and one sensor can answer."""

from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_lgs.factors.base import Factor
from pymc_lgs.gaussian import Gaussian, IndependentGaussian, Layout, NoisyGaussian, SolvedGaussian
from pymc_lgs.newdata.labels import loading
from pymc_lgs.problem.fixed import AffineMap
from pymc_lgs.problem.linear_map import LinearMap
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.inputs import Dimension, layout_of
from pymc_lgs.systems.prior import Prior
from pymc_lgs.systems.sensor import Sensor
from pymc_lgs.systems.spread import Diagonal, Spread, read_spread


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
        return NoisyGaussian(both, _noise_of(self._sensor))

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
        return float(power / (_noise_of(self._sensor).sd ** 2).sum())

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
        return basis @ self._after_one_reading.solve(
            self._sensor.noise.precision_times(rows.toarray()).T
        )

    def _updated(self, y: Any, sensor: Sensor) -> Self:
        system = copy(self)
        vars(system).pop("_after_one_reading", None)
        system._prior = self._prior.absorb(sensor.observe(y))
        system._sensor, system._stated = sensor, None
        return system

    def _seen_by(self, sensor: Sensor, solution: Factor, noise: bool = True) -> Gaussian:
        view = self._prior.compose(sensor.signal)
        signal = SolvedGaussian(solution, view, self._layout(sensor.axis))
        checksums = self._sensor.checksums.for_factor(self._prior.size)
        found = NoisyGaussian(signal, _noise_of(sensor)) if noise else signal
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


def _noise_of(sensor: Sensor) -> Gaussian:
    zeros = np.zeros(sensor.axis.size)
    if isinstance(sensor.noise, Diagonal):
        return IndependentGaussian(zeros, zeros + sensor.noise.variances)
    return sensor.noise.prior(zeros, sensor.axis).gaussian()
