"""The one result type: a multivariate normal whose parts are computed on first use."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import linalg
from typing_extensions import TypeVar

from pymc_lgs.factors.base import Factor
from pymc_lgs.newdata.labels import as_index, positions
from pymc_lgs.problem.fixed import AffineMap, LinearMap
from pymc_lgs.runtime import blas, chunks
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.checksums import Checksums
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public

_MOST_LATENTS_FOR_QR = 1000
_SHARED_DRAWS = 2**18
_FEWEST_DRAWS = 64
_MOST_CHUNK_FLOATS = 2**21

Shown = TypeVar("Shown", default=Any)
"""The type of `mean` and `sd`. From a builder it depends on whether the input has labels."""


class Layout(NamedTuple):
    """How a flat vector is shown: as an array of `shape`, labelled where `dims` is given."""

    shape: tuple[int, ...]
    dims: tuple[str, ...] | None = None
    coords: Mapping[str, Any] | None = None
    name: str | None = None

    def show(self, flat: Array, copy: bool = True) -> Any:
        """Return the vector shaped and labelled, as a copy unless it may be given away."""
        shaped = (np.array(flat) if copy else flat).reshape(self.shape)
        if self.dims is None:
            return shaped
        return xr.DataArray(shaped, dims=self.dims, coords=self.coords, name=self.name)

    def read(self, x: Any) -> Array:
        """Return points as an array, in the order of the labels where both have them."""
        dims, coords = self.dims or (), self.coords or {}
        if isinstance(x, pd.Series | pd.DataFrame) and 0 < len(dims) <= x.ndim:
            names = ("point", *dims)[-x.ndim :]
            x = xr.DataArray(x.to_numpy(float), dict(zip(names, map(list, x.axes))), names)
        if isinstance(x, xr.DataArray) and set(dims) <= set(x.dims):
            x = x.transpose(..., *dims)
            for dim in set(dims) & set(coords) & set(x.indexes):
                theirs, ours = as_index(x.indexes[dim]), as_index(coords[dim])
                if theirs.equals(ours):
                    continue
                order = positions(ours, theirs, "`x`")
                if len(theirs) != len(ours) or (order < 0).any():
                    raise ValueError(f"The '{dim}' labels of `x` are not those of `mean`.")
                x = x.isel({dim: order})
        return np.asarray(x, dtype=float)


@public
class Gaussian(ABC, Generic[Shown]):
    """A multivariate normal distribution. Each attribute is computed on first use.

    Posteriors and builders return these; they are not constructed by hand.

    Attributes
    ----------
    mean, sd : xarray.DataArray or ndarray
        In the variable's shape, and labelled wherever there are labels.
    cov, precision : ndarray
        Dense matrices over the elements in C order.
    """

    _checksums = Checksums()

    def __init__(self, mean: Array, layout: Layout | None = None) -> None:
        self._mean = mean
        self._layout = layout or Layout(mean.shape)

    def _checking(self, checksums: Checksums) -> Self:
        """Make the parts that are computed later check the arrays that they may read."""
        self._checksums = checksums
        return self

    @abstractmethod
    def _variances(self) -> Array:
        """Return the flat vector of variances."""

    @abstractmethod
    def _covariance(self) -> Array:
        """Return the dense covariance, in an array of its own."""

    @abstractmethod
    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        """Return ``(count, size)`` draws less the mean."""

    @cached_property
    def mean(self) -> Shown:
        """The mean of each element."""
        return self._layout.show(self._mean)

    @cached_property
    def sd(self) -> Shown:
        """The standard deviation of each element."""
        self._checksums.check()
        return self._layout.show(np.sqrt(self._variances()), copy=False)

    @cached_property
    def cov(self) -> Array:
        """The covariance of the elements in C order."""
        self._require_matrices(2, "covariance")
        self._checksums.check()
        return self._covariance()

    @cached_property
    def precision(self) -> Array:
        """The inverse of `cov`. A singular distribution has none, and raises a ValueError."""
        root = self._root
        self._require_matrices(2, "precision")
        with blas.threads_for(self._mean.size**3):
            return linalg.cho_solve((root, True), np.eye(self._mean.size))

    def _require_matrices(self, count: int, what: str) -> None:
        require_memory(
            count * self._mean.size**2,
            f"The {what} of {self._mean.size:,} elements",
            "Use `.sd`, or take a smaller variable.",
        )

    def _cholesky(self) -> Array | None:
        """Return the lower Cholesky factor of `cov`, or None if rounding hides it."""
        cov = self.cov
        self._require_matrices(1, "Cholesky factor")
        root, failed = linalg.lapack.dpotrf(cov, lower=True)
        return None if failed or (np.diag(root) ** 2 < 1e-10 * np.diag(cov)).any() else root

    @cached_property
    def _root(self) -> Array:
        self._checksums.check()
        with blas.threads_for(self._mean.size**3):
            root = self._cholesky()
        if root is None:
            raise ValueError(
                "This Gaussian is singular to working precision: some elements are fixed by the "
                "others, so it has no precision matrix and no density. Use `.cov` or `.sample`."
            )
        return root

    def logpdf(self, x: ArrayLike) -> Any:
        """Return the log density.

        Parameters
        ----------
        x : array_like
            One point in the shape of `mean`, or many along leading axes.

        Returns
        -------
        float or ndarray
            One value for each point.
        """
        points, shape = self._layout.read(x), self._layout.shape
        leading = points.shape[: points.ndim - len(shape)]
        if points.shape != (*leading, *shape):
            raise ValueError(f"`x` has shape {points.shape}, which must end in {shape}.")
        deviations = points.reshape(-1, self._mean.size) - self._mean
        with blas.threads_for(self._mean.size * deviations.size):
            whitened = linalg.solve_triangular(self._root, deviations.T, lower=True)
        log_scale = np.log(np.sqrt(2 * np.pi) * np.diag(self._root)).sum()
        return (-0.5 * (whitened**2).sum(axis=0) - log_scale).reshape(leading)[()]

    def sample(self, draws: int = 1000, random_seed: Seed = None) -> Array:
        """Return independent draws.

        Parameters
        ----------
        draws : int
            How many.
        random_seed : int or numpy.random.Generator, optional
            The same seed gives the same draws.

        Returns
        -------
        ndarray
            Of shape ``(draws, *mean.shape)``.
        """
        size = self._mean.size
        require_memory(2 * draws * size, f"{draws:,} draws of {size:,} elements", "Ask for fewer.")
        self._checksums.check()
        flat = self._deviations(draws, np.random.default_rng(random_seed))
        flat += self._mean
        return flat.reshape(draws, *self._layout.shape)

    def __repr__(self) -> str:
        mean, sd = (
            np.array2string(np.asarray(values), precision=4, threshold=6)
            for values in (self.mean, self.sd)
        )
        return f"Gaussian(mean={mean}, sd={sd})"


class SolvedGaussian(Gaussian):
    """An affine function of a solved problem's latents."""

    def __init__(self, solution: Factor, view: AffineMap, layout: Layout | None = None) -> None:
        # BLAS threads spin after their work, which would halve the speed of the pass for the sds.
        with blas.threads_for(view.matrix.shape[0] * min(view.matrix.shape[1], 30)):
            super().__init__(view(solution.mean), layout)
        self._solution = solution
        self._matrix = view.matrix

    def _variances(self) -> Array:
        return self._solution.variances(self._matrix)

    def _covariance(self) -> Array:
        return self._solution.covariance(self._matrix)

    def _cholesky(self) -> Array | None:
        size, latents = self._matrix.shape
        if size > latents:
            return None
        if latents > _MOST_LATENTS_FOR_QR:
            return super()._cholesky()
        # Forming the covariance first would square the condition number.
        root = self._matrix @ self._solution.colour(np.eye(latents))
        lower = np.linalg.qr(root.T, mode="r").T
        resolved = np.abs(np.diag(lower)) > 1e-9 * np.linalg.norm(lower, axis=1)
        return lower * np.sign(np.diag(lower)) if resolved.all() else None

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return deviations(self._solution, count, rng, self._matrix)


def deviations(
    solution: Factor, count: int, rng: np.random.Generator, matrix: LinearMap | None = None
) -> Array:
    """Return a row for each draw of the latents less their mean, or of `matrix` times those."""
    size = len(solution.mean)
    result = np.empty((count, size if matrix is None else matrix.shape[0]))

    def fill(rows: slice, rng: np.random.Generator) -> None:
        drawn = solution.colour(rng.standard_normal((rows.stop - rows.start, size)).T)
        result[rows] = (drawn if matrix is None else matrix @ drawn).T

    width = max(size, result.shape[1])
    if count * width < _SHARED_DRAWS:
        fill(slice(0, count), rng)
    else:
        # A dense factor is read once for each chunk, so a chunk must be worth that.
        fewest = min(_FEWEST_DRAWS, -(-count // 2), max(_MOST_CHUNK_FLOATS // width, 1))
        chunks.run_random(fill, chunks.slices(count, width, fewest), np.inf, rng)
    return result


class IndependentGaussian(Gaussian):
    """A Gaussian with a diagonal covariance."""

    def __init__(self, mean: Array, variances: Array) -> None:
        super().__init__(mean)
        self._diagonal = variances

    def _variances(self) -> Array:
        return self._diagonal

    def _covariance(self) -> Array:
        return np.diag(self._diagonal)

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((count, self._mean.size)) * np.sqrt(self._diagonal)


class NoisyGaussian(Gaussian):
    """A signal with independent noise of mean zero added to its last elements, or to all."""

    def __init__(self, signal: Gaussian, noise: Gaussian) -> None:
        super().__init__(signal._mean, signal._layout)
        self._signal, self._noise = signal, noise
        self._padding = (signal._mean.size - noise._mean.size, 0)

    def _variances(self) -> Array:
        return self._signal._variances() + np.pad(self._noise._variances(), self._padding)

    def _covariance(self) -> Array:
        cov, first = self._signal._covariance(), self._padding[0]
        cov[first:, first:] += self._noise._covariance()
        return cov

    def _deviations(self, count: int, rng: np.random.Generator) -> Array:
        noise = np.pad(self._noise._deviations(count, rng), ((0, 0), self._padding))
        return self._signal._deviations(count, rng) + noise
