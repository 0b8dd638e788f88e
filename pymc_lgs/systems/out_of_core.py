"""Reduce rows that do not fit in memory to one small triangle with the same likelihood."""

from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from pymc_lgs.precision.qr import slabs_of, triangle
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems.inputs import require_finite, responses

_FAN_IN = 8


class Reduced(NamedTuple):
    """All that the likelihood needs of some rows.

    Attributes
    ----------
    upper : ndarray
        The triangular factor of ``[weights, y - offset] / sd``.
    rows : int
        How many rows were observed.
    log_sd : float
        The sum of the logs of their noise sds.
    """

    upper: Array
    rows: int
    log_sd: float


def is_dask(value: Any) -> bool:
    """Tell whether this is a Dask array, without importing Dask."""
    return type(value).__module__.startswith("dask.array")


def is_chunked(value: Any) -> bool:
    """Tell whether this array is to be read a piece at a time."""
    return isinstance(value, np.memmap) or is_dask(value)


def reduce_rows(weights: Any, columns: tuple[Any, Any, Any], intercept: bool, name: str) -> Reduced:
    """Read every row once.

    Parameters
    ----------
    weights : memory-mapped or Dask array
        A Dask array is reduced by a tree of tasks on the current scheduler.
    columns : tuple
        The responses, the offset and the noise variance: each one number, or one for each row.
    intercept : bool
        Whether a column of ones precedes the weights.
    name : str
        What the caller calls the weights.
    """
    if not is_dask(weights):
        return _reduce_chunk(weights, *columns, intercept, name)
    import dask
    import dask.array

    weights = weights.rechunk({1: -1})

    def pieces(column: Any) -> Any:
        if column.ndim == 0:
            return [column] * weights.numblocks[0]
        if not is_dask(column):
            column = dask.array.from_array(column, chunks=weights.chunks[:1], name=False)
        return column.rechunk(weights.chunks[:1]).to_delayed(optimize_graph=False)

    # Optimising each array alone would compute twice a chunk that the weights and y share.
    chunks = zip(weights.to_delayed(optimize_graph=False).ravel(), *map(pieces, columns))
    level = [dask.delayed(_reduce_chunk)(*chunk, intercept, name) for chunk in chunks]
    while len(level) > 1:
        level = [dask.delayed(_merge)(*group) for group in batched(level, _FAN_IN)]
    return level[0].compute()


def _reduce_chunk(
    weights: Any, y: Any, offset: Array, variances: Array, intercept: bool, name: str
) -> Reduced:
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
