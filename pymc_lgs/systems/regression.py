"""Linear regression with a known noise scale."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from pymc_lgs.gaussian import Gaussian
from pymc_lgs.newdata.labels import loading
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.inputs import Dimension
from pymc_lgs.systems.linear import StaticSystem
from pymc_lgs.systems.prior import read_noise, the_one_given
from pymc_lgs.systems.sensor import Sensor, read_rows, read_weights

if TYPE_CHECKING:
    import pymc as pm


@public
class LinearRegression(StaticSystem):
    """The regression ``y ~ N(X @ beta, noise_sd²)``.

    It answers all that a `LinearGaussianSystem` does, and predicts at new rows. For an unknown
    noise scale, give `to_pymc` a PyMC variable.

    Parameters
    ----------
    X : array_like, sparse matrix or DataFrame
        A row for each observation. A memory-mapped or Dask array is read in chunks.
    noise_sd : array_like
        One number, or one for each row.
    prior_mean : array_like, default 0
        One number, or one for each coefficient.
    prior_sd, prior_cov : array_like, optional
        Give at most one. Without either the prior is flat, which gives least squares.
    intercept : bool, default False
        Whether to put a coefficient ``"Intercept"`` first. The prior covers it too.
    """

    @loading
    def __init__(
        self,
        X: Any,
        *,
        noise_sd: Any,
        prior_mean: Any = 0.0,
        prior_sd: Any = None,
        prior_cov: Any = None,
        intercept: bool = False,
    ) -> None:
        if prior_sd is None and prior_cov is None:
            prior_sd = np.inf
        spread = the_one_given(prior_sd=prior_sd, prior_cov=prior_cov)
        matrix, intercept = read_weights(X, "X"), bool(intercept)
        width = matrix.shape[1] if matrix.ndim == 2 else 1
        self._columns = Dimension.of(width, "coefficient", (X, 1))
        matrix, rows = read_rows(self._columns, matrix, X, "X", noise_sd)
        noise = read_noise("noise_sd", noise_sd, rows)
        sensor = Sensor(matrix, np.zeros(()), noise, rows, "X", intercept)
        size, dim, labels = self._columns
        if size + intercept == 0:
            raise ValueError("`X` has no columns.")
        if labels is None:
            latents = Dimension.of(size + intercept, dim, (prior_mean, 0), (spread[1], 0))
        elif intercept and "Intercept" in labels:
            raise ValueError("`X` has a column 'Intercept' already. Use `intercept=False`.")
        else:
            labels = pd.Index(["Intercept", *labels], tupleize_cols=False) if intercept else labels
            latents = Dimension(size + intercept, dim, labels)
        super().__init__(prior_mean, spread, latents, sensor, scalar=False)

    @loading
    def predict(self, y: Any, X: Any, *, noise: bool = False, noise_sd: Any = None) -> Gaussian:
        """Return the posterior of the regression line at new rows, or of new observations.

        Parameters
        ----------
        y : array_like
            The responses at the rows that the regression was built with.
        X : array_like, sparse matrix or DataFrame
            The new rows. Labelled columns are matched by label.
        noise : bool, default False
            Whether to include observation noise.
        noise_sd : array_like, optional
            The noise at the new rows, where it differs. Giving it includes the noise.

        Returns
        -------
        Gaussian
        """
        noise = noise or noise_sd is not None
        sensor = self._sensor_at(X, noise_sd if noise else 1.0)
        return self._seen_by(sensor, self._prior.condition(self._sensor.observe(y)), noise)

    @loading
    def update(self, y: Any, *, X: Any = None, noise_sd: Any = None) -> Self:
        """Return a new regression whose prior is the posterior given `y`.

        Parameters
        ----------
        y : array_like
            The responses of this batch.
        X, noise_sd : optional
            The rows and noise of this batch, where they have changed.

        Returns
        -------
        LinearRegression
        """
        return self._updated(y, self._sensor_at(X, noise_sd))

    @loading
    def to_pymc(self, y: Any = None, **parameters: Any) -> "pm.Model":
        """Write the regression as a plain PyMC model with the variables ``"beta"`` and ``"y"``.

        Parameters
        ----------
        y : array_like, optional
            As in `posterior`. Without it, ``"y"`` is not observed.
        **parameters
            Replacements for `X`, `noise_sd`, `prior_mean`, `prior_sd` or `prior_cov`, or an
            `offset` to add to the line. Each may be a PyMC variable.

        Returns
        -------
        pymc.Model
            The enclosing model if there is one, or else a new one.
        """
        return self._written("beta", ("prior_sd", "prior_cov", "noise_sd"), y, parameters)

    def _sensor_at(self, X: Any, noise_sd: Any) -> Sensor:
        noise = None if noise_sd is None else ("noise_sd", noise_sd)
        return self._sensor.moved_to(*self._sensor.read(X, self._columns, noise_sd), None, noise)
