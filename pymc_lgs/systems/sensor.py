"""The observed half of a system: ``y | z ~ N(weights @ z + offset, noise)``."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from pymc_lgs.newdata.labels import transposed
from pymc_lgs.problem.fixed import AffineMap, Block
from pymc_lgs.problem.linear_map import LinearMap, Part
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.checksums import Checksums
from pymc_lgs.runtime.memory import COPIED_ELEMENTS, require_memory
from pymc_lgs.systems.inputs import Dimension, finite, floats, require_finite
from pymc_lgs.systems.out_of_core import Reduced, is_chunked, reduce_rows
from pymc_lgs.systems.prior import (
    CovarianceMatrix,
    Diagonal,
    Likelihood,
    PrecisionMatrix,
    Spread,
    read_noise,
)

_UNSEALED = Checksums()


def read_weights(value: Any, name: str) -> Any:
    """Return weights as a dense or CSR array. Dense ones are checked later, by the sensor."""
    if isinstance(value, xr.DataArray) and is_chunked(value.data):
        value = value.data
    if is_chunked(value):
        if value.dtype.kind not in "biuf":
            raise ValueError(f"`{name}` must hold real numbers, but its type is {value.dtype}.")
        if np.isnan(value.shape).any():
            raise ValueError(f"`{name}` has chunks of unknown size. Call `compute_chunk_sizes`.")
    elif sparse.issparse(value):
        value = sparse.csr_array(value)
        value = sparse.csr_array(
            (finite(value.data, name), value.indices.copy(), value.indptr.copy()), value.shape
        )
    else:
        value = floats(value, name)
    if value.ndim > 2:
        raise ValueError(f"`{name}` has shape {value.shape}, but must be a matrix.")
    return value


def read_rows(
    columns: Dimension, matrix: Any, source: Any, name: str, *others: Any
) -> tuple[Any, Dimension]:
    """Match weights to their columns, and return them with the axis of their rows.

    `matrix` was read from `source`. The rows take the labels of `others` if it has none.
    """
    if getattr(transposed(source, (None, columns.dim)), "dims", ()) != getattr(source, "dims", ()):
        matrix, source = matrix.T, source.T
    if matrix.ndim == 1 and (columns.size == 1 or not matrix.shape[0]):
        matrix = matrix.reshape(-1 if matrix.shape[0] else 0, columns.size)
    if matrix.ndim != 2 or matrix.shape[1] != columns.size:
        raise ValueError(f"`{name}` has shape {matrix.shape}, but needs {columns.size} columns.")
    rows = Dimension.of(
        matrix.shape[0], "observation", *((value, 0) for value in (source, *others))
    )
    if rows.dim == columns.dim:
        rows = rows._replace(dim=f"{rows.dim}_observed")
    return columns.align(matrix, source, 1, name), rows


@dataclass(frozen=True)
class Sensor:
    """How the latents are observed.

    Attributes
    ----------
    weights : ndarray, CSR array, memory-mapped array or Dask array
        One row for each observation.
    offset : ndarray
        One number, or one for each row.
    noise : Spread
        Positive definite.
    axis : Dimension
        The rows.
    name : str
        What the caller calls the weights.
    intercept : bool
        Whether a column of ones precedes the weights. It is never stored.
    checksums : Checksums
        Of weights that are held by reference.
    """

    weights: Any
    offset: Array
    noise: Spread
    axis: Dimension
    name: str = "weights"
    intercept: bool = False
    checksums: Checksums = _UNSEALED

    def __post_init__(self) -> None:
        if self.checksums is not _UNSEALED:
            return
        dense = type(self.weights) is np.ndarray
        borrowed = dense and self.weights.size > COPIED_ELEMENTS
        checksums = Checksums([(f"`{self.name}`", self.weights)] if borrowed else [])
        object.__setattr__(self, "checksums", checksums)
        if dense and not (borrowed and checksums.is_finite):
            require_finite(self.weights, self.name)

    @property
    def loaded_weights(self) -> Any:
        """The weights, in memory and as they were given."""
        if is_chunked(self.weights):
            return self._loaded
        self.checksums.check()
        return self.weights

    @cached_property
    def _loaded(self) -> Array:
        instead = "`posterior`, `log_evidence`, `update` and `to_pymc` read it in chunks."
        require_memory(self.weights.size, f"Loading `{self.name}`", instead)
        return require_finite(floats(self.weights, self.name), self.name)

    @property
    def signal(self) -> AffineMap:
        """The mean of ``y`` as a function of ``z``."""
        count, width = self.weights.shape
        offset = np.zeros(count) + self.offset
        if not self.intercept:
            return AffineMap(LinearMap.of(self.loaded_weights), offset)
        columns = sparse.eye_array(width + 1, format="csr")
        parts = Part(np.ones((count, 1)), columns[:1]), Part(self.loaded_weights, columns[1:])
        return AffineMap(LinearMap((count, width + 1), parts), offset)

    def moved_to(
        self, weights: Any, rows: Dimension, offset: Any, noise: tuple[str, Any] | None
    ) -> "Sensor":
        """Return the sensor for other rows. An offset or noise that is None carries over."""
        labels = self.axis.labels
        same = rows.size == self.axis.size and (
            labels is None or rows.labels is None or rows.labels.equals(labels)
        )
        uniform = isinstance(self.noise, Diagonal) and self.noise.variances.ndim == 0
        if not same and ((offset is None and self.offset.ndim) or (noise is None and not uniform)):
            what = "noise" if noise is None and not uniform else "offset"
            raise ValueError(
                f"The {what} was given row by row, and the new `{self.name}` has other rows. "
                f"Give their {what} too."
            )
        return replace(
            self,
            weights=weights,
            checksums=self.checksums
            if weights is self.weights and rows is self.axis
            else _UNSEALED,
            axis=rows,
            offset=self.offset if offset is None else rows.vector(offset, "offset"),
            noise=self.noise if noise is None else read_noise(*noise, rows),
        )

    def observe(self, y: Any) -> Likelihood:
        """Return the likelihood of one reading or many."""
        if (reduced := self.reduce(y)) is not None:
            residual = AffineMap(LinearMap.of(reduced.upper[:, :-1]), -reduced.upper[:, -1])
            return Likelihood((Block(residual),), -reduced.log_sd - reduced.rows * LOG_ROOT_2PI)
        readings = self.axis.readings(y)
        if not readings.size:
            return Likelihood((), 0.0)
        if isinstance(self.noise, Diagonal):
            return _independent(self.signal, self.noise.variances, readings)
        return _correlated(self.signal, self.noise, readings)

    def reduce(self, y: Any) -> Reduced | None:
        """Reduce chunked rows to a triangle. Return None for rows that are to be held in memory."""
        count, width = self.weights.shape
        if not (is_chunked(self.weights) and isinstance(self.noise, Diagonal) and count > width):
            return None
        if not (is_chunked(y) and y.shape in ((count,), (count, 1))):
            y = self.axis.readings(y)
            if len(y) != 1:
                return None
        columns = y.reshape(-1), self.offset, self.noise.variances
        return reduce_rows(self.weights, columns, self.intercept, self.name)


def _independent(signal: AffineMap, variances: Array, readings: Array) -> Likelihood:
    """Replace repeated readings by their mean, weighted by their number."""
    missing = np.isnan(readings)
    counts: Any = len(readings)
    if missing.any():
        counts = counts - missing.sum(axis=0)
        readings = np.where(missing, 0.0, readings)
    means, scatter = readings[0], 0.0
    if len(readings) > 1:
        means = readings.sum(axis=0) / np.maximum(counts, 1)
        scatter = (np.where(missing, 0.0, readings - means) ** 2 / variances).sum()
    log_scales = counts * (0.5 * np.log(variances) + LOG_ROOT_2PI)
    log_scale = log_scales.sum() if log_scales.ndim else log_scales * len(means)
    block = Block(AffineMap(signal.matrix, signal.offset - means), counts / variances)
    return Likelihood((block,), -0.5 * scatter - log_scale)


def _correlated(
    signal: AffineMap, noise: CovarianceMatrix | PrecisionMatrix, readings: Array
) -> Likelihood:
    """Whiten the readings, in one block for each pattern of missing values."""
    weights, size = signal.matrix.toarray(), signal.matrix.shape[1]
    patterns, which = ~np.isnan(readings), np.zeros(1, int)
    if len(readings) > 1:
        patterns, which = np.unique(patterns, axis=0, return_inverse=True)
    blocks, constant = [], 0.0
    for number, seen in enumerate(patterns):
        if not seen.any():
            continue
        group = readings[which.ravel() == number]
        mean = group.mean(axis=0)
        columns = np.column_stack([weights, signal.offset - mean, (group - mean).T])
        whitened, log_determinant = noise.whiten(columns, seen)
        residual = AffineMap(LinearMap.of(whitened[:, :size]), whitened[:, size])
        blocks.append(Block(residual, float(len(group))))
        constant += len(group) * (log_determinant - seen.sum() * LOG_ROOT_2PI)
        constant -= 0.5 * (whitened[:, size + 1 :] ** 2).sum()
    return Likelihood(tuple(blocks), constant)
