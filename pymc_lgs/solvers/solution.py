"""What every solver returns."""

from abc import ABC, abstractmethod

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.linear_map import LinearMap


class Solution(ABC):
    """The Gaussian that a `Problem` defines, held as a factorisation.

    Attributes
    ----------
    mean : ndarray
        The mean of ``z``.
    log_normalizer : float
        The log of the density's integral over ``z``.
    method : str
        The factorisation that was used, in words.
    """

    mean: Array
    log_normalizer: float
    method: str

    @abstractmethod
    def variances(self, rows: LinearMap) -> Array:
        """Return the variance of each element of ``rows @ z``."""

    @abstractmethod
    def covariance(self, rows: LinearMap) -> Array:
        """Return the dense covariance of ``rows @ z``."""

    @abstractmethod
    def solve(self, columns: Array) -> Array:
        """Multiply a vector or the columns of a matrix by the covariance of ``z``."""

    @abstractmethod
    def colour(self, noise: Array) -> Array:
        """Turn standard normal columns, ``(size, draws)``, into deviations from the mean.

        `noise` may be overwritten.
        """
