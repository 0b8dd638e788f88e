"""The observed half of a system: ``y | z ~ N(weights @ z + offset, noise)``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from pymc_lgs.gaussian import Gaussian, IndependentGaussian
from pymc_lgs.newdata.labels import transposed
from pymc_lgs.precision.qr import slabs_of, triangle
from pymc_lgs.problem.fixed import AffineMap, Block, LinearMap, Part
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.checksums import Checksums
from pymc_lgs.runtime.memory import COPIED_ELEMENTS, require_memory
from pymc_lgs.systems.inputs import Dimension, finite, floats, require_finite, responses
from pymc_lgs.systems.prior import Correlated, Diagonal, Likelihood, Spread, read_noise

_UNSEALED = Checksums()

_FAN_IN = 8


class Reduced(NamedTuple):
    """All that the likelihood needs of some rows.

    That is the triangular factor of ``[weights, y - offset] / sd``, the number of rows that were
    observed, and the sum of the logs of their noise sds.
    """

    upper: Array
    rows: int
    log_sd: float


def _is_dask(value: Any) -> bool:
    """Tell whether this is a Dask array, without importing Dask."""
    return type(value).__module__.startswith("dask.array")


def is_chunked(value: Any) -> bool:
    """Tell whether this array is to be read a piece at a time."""
    return isinstance(value, np.memmap) or _is_dask(value)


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
        stored = finite(value.data, name), value.indices.copy(), value.indptr.copy()
        value = sparse.csr_array(stored, value.shape)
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
    labelled = [(value, 0) for value in (source, *others)]
    rows = Dimension.of(matrix.shape[0], "observation", *labelled)
    if rows.dim == columns.dim:
        rows = rows._replace(dim=f"{rows.dim}_observed")
    return columns.align(matrix, source, 1, name), rows


@dataclass(frozen=True)
class Sensor:
    """How the latents are observed, along `axis`. The noise is positive definite.

    `weights`, which the caller calls `name`, is a dense, CSR, memory-mapped or Dask array. With
    `intercept`, a column of ones that is never stored precedes it. `offset` is one number, or one
    for each row. `checksums` are those of weights that are held by reference.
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

    @property
    def error(self) -> Gaussian:
        """The distribution of the noise."""
        zeros = np.zeros(self.axis.size)
        if isinstance(self.noise, Diagonal):
            return IndependentGaussian(zeros, zeros + self.noise.variances)
        return self.noise.prior(zeros, self.axis).gaussian()

    def read(self, source: Any, columns: Dimension, *others: Any) -> tuple[Any, Dimension]:
        """Return new weights and their rows as `read_rows` does, or for None the present ones."""
        if source is None:
            return self.weights, self.axis
        return read_rows(columns, read_weights(source, self.name), source, self.name, *others)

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
        unchanged = weights is self.weights and rows is self.axis
        return replace(
            self,
            weights=weights,
            checksums=self.checksums if unchanged else _UNSEALED,
            axis=rows,
            offset=self.offset if offset is None else rows.vector(offset, "offset"),
            noise=self.noise if noise is None else read_noise(*noise, rows),
        )

    def precision_times(self, columns: Array) -> Array:
        """Multiply the columns of a matrix by the precision of the noise."""
        if isinstance(self.noise, Diagonal):
            return columns / self.noise.variances[..., None]
        white, _ = self.noise.whiten(np.eye(len(columns)), np.ones(len(columns), bool))
        return white.T @ (white @ columns)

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
        reduce = partial(_reduce_chunk, self.intercept, self.name)
        if _is_dask(self.weights):
            return _reduce_by_tasks(reduce, self.weights, columns)
        return reduce(self.weights, *columns)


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


def _correlated(signal: AffineMap, noise: Correlated, readings: Array) -> Likelihood:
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


def _reduce_by_tasks(reduce: Callable[..., Reduced], weights: Any, columns: tuple) -> Reduced:
    """Reduce a Dask array by a tree of tasks on the current scheduler."""
    import dask
    import dask.array

    weights = weights.rechunk({1: -1})

    def pieces(column: Any) -> Any:
        if column.ndim == 0:
            return [column] * weights.numblocks[0]
        if not _is_dask(column):
            column = dask.array.from_array(column, chunks=weights.chunks[:1], name=False)
        return column.rechunk(weights.chunks[:1]).to_delayed(optimize_graph=False)

    # Optimising each array alone would compute twice a chunk that the weights and y share.
    chunks = zip(weights.to_delayed(optimize_graph=False).ravel(), *map(pieces, columns))
    level = [dask.delayed(reduce)(*chunk) for chunk in chunks]
    while len(level) > 1:
        level = [dask.delayed(_merge)(*group) for group in batched(level, _FAN_IN)]
    return level[0].compute()


def _reduce_chunk(
    intercept: bool, name: str, weights: Any, y: Any, offset: Array, variances: Array
) -> Reduced:
    """Read every row once. The offset and the variances are one number, or one for each row."""
    width = intercept + weights.shape[1] + 1
    offset, variances = (np.broadcast_to(column, len(y)) for column in (offset, variances))
    count, log_sd = 0, 0.0

    def slabs() -> Iterator[Array]:
        nonlocal count, log_sd
        for rows in slabs_of(len(y), width):
            target, sd = responses(y[rows]) - offset[rows], np.sqrt(variances[rows])
            slab = np.empty((len(target), width), order="F")
            slab[:, :intercept] = 1.0
            slab[:, intercept:-1] = weights[rows]
            if np.ma.is_masked(weights[rows]):
                slab[:] = np.nan
            require_finite(slab[:, :-1], name)
            slab[:, -1] = target
            slab *= 1 / sd[:, None]
            seen = ~np.isnan(target)
            count += int(seen.sum())
            log_sd += np.log(sd[seen]).sum()
            yield slab if seen.all() else slab[seen]

    upper = triangle(slabs(), width)
    return Reduced(upper, count, log_sd)


def _merge(*parts: Reduced) -> Reduced:
    uppers, counts, log_sds = zip(*parts)
    return Reduced(triangle(uppers, len(uppers[0])), sum(counts), sum(log_sds))
