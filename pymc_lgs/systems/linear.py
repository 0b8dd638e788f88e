"""The linear Gaussian system in its general form."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse

from pymc_lgs.newdata.labels import loading, transposed
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.inputs import Dimension, floats
from pymc_lgs.systems.prior import identity
from pymc_lgs.systems.sensor import Sensor, read_rows, read_weights
from pymc_lgs.systems.spread import read_noise, the_one_given
from pymc_lgs.systems.static import StaticSystem

if TYPE_CHECKING:
    import pymc as pm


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
        from pymc_lgs.systems.static_model import write_model

        spreads = ("prior_cov", "prior_precision", "noise_cov", "noise_precision")
        return write_model(
            "z", self._prior, self._stated, self._sensor, y, parameters, spreads, self._scalar
        )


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
