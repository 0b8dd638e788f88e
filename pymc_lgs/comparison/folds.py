"""The density of each point, or group of points, given all the others and the hyperparameters.

In units where the noise is white, a fold has independent directions. The latents explain a share
of each, its leverage ``h``, and leave the precision ``1 - h``, its slack. Its pull is minus the
slope of the log density along it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from pymc_lgs.comparison.joint import Joint
from pymc_lgs.problem.fixed import LinearMap, Part
from pymc_lgs.runtime.arrays import LOG_ROOT_2PI, Array
from pymc_lgs.runtime.chunks import BATCH_FLOATS, batches
from pymc_lgs.runtime.memory import require_memory

_BATCH_POINTS = 256
_DIRECTIONS_AT_ONCE = 64

# Where `1 - h` is below these it is computed again without the subtraction: always below the
# first, and below the second too if that takes few enough operations.
_CANCELLED = 1e-6
_DOUBTFUL = 1e-2
_CHEAP_REPAIR = 1e6
_MOST_CANCELLATION = 1e3


class ImproperFoldError(Exception):
    """Without each of `folds` the latents have no proper posterior."""

    def __init__(self, folds: Array) -> None:
        self.folds = folds


def point_scores(joint: Joint) -> Array:
    """Return each point's held-out log density, fitted log density and held-out z-score."""
    count, root = len(joint.pull), np.sqrt(joint.diagonal)
    chunks = batches(count, joint.width)
    leverage = np.concatenate([joint.solution.variances(joint.coupling(c)) for c in chunks])
    slack, pull = 1 - leverage / joint.diagonal, joint.pull / root
    doubtful = np.flatnonzero(slack < _least_trusted(joint, slack))
    improper = np.zeros(count, bool)
    for chunk in batches(len(doubtful), max(joint.rows, BATCH_FLOATS / _DIRECTIONS_AT_ONCE)):
        points = doubtful[chunk]
        precision, pull[points], floor = joint.along(points, np.diag(1 / root[points]))
        slack[points], improper[points] = precision.diagonal(), precision.diagonal() <= floor
    if improper.any():
        raise ImproperFoldError(np.flatnonzero(improper))
    return whitened_scores(root, slack, pull)


def whitened_scores(root: Array, slack: Array, pull: Array) -> Array:
    """Return the scores of points whose noise has the sd ``1 / root``, from units where it is 1."""
    log_scale = np.log(root) - LOG_ROOT_2PI
    held_out, fitted = log_scale + _held_out(slack, pull), log_scale + _fitted(slack, pull)
    return np.stack([held_out, fitted, pull / np.sqrt(slack)])


class Groups:
    """Points that are left out together. `codes` numbers their groups from 0, without gaps."""

    def __init__(self, codes: Array) -> None:
        self._sizes = np.bincount(codes)
        self._by_size = np.argsort(self._sizes, kind="stable")
        self._points = np.lexsort((codes, self._sizes[codes]))

    def scores(self, joint: Joint) -> Array:
        """Return each group's held-out and fitted log density."""
        scores, improper = np.empty((2, len(self._sizes))), []
        for groups, points, (log_scale, slack, pull, basis, rotation) in self._decomposed(joint):
            scores[1, groups] = log_scale + _fitted(slack, pull).sum(axis=1)
            doubtful = slack < _least_trusted(joint, slack, len(self._sizes) / len(groups))
            for k in np.flatnonzero(doubtful.any(axis=1)).tolist():
                moves = basis[k] @ rotation[k][:, doubtful[k]]
                try:
                    slack[k, doubtful[k]], pull[k, doubtful[k]] = _repaired(joint, points[k], moves)
                except np.linalg.LinAlgError:
                    improper.append(groups[k])
            if not improper:
                scores[0, groups] = log_scale + _held_out(slack, pull).sum(axis=1)
        if improper:
            raise ImproperFoldError(np.sort(improper))
        return scores

    def _decomposed(self, joint: Joint) -> Iterator[tuple[Array, Array, "_Directions"]]:
        """Yield groups of one size, their points a group to a row, and their directions."""
        sizes = self._sizes[self._by_size]
        ends = np.cumsum(sizes)
        # Small groups share the work that goes through sparse matrices and the solver.
        shared = np.where(sizes > _BATCH_POINTS, -ends, ends // _BATCH_POINTS)
        for batch in _runs(shared):
            first = ends[batch[0]] - sizes[batch[0]]
            points = self._points[first : ends[batch[-1]]]
            coupling = _Coupling(joint, points)
            curvature, pull = joint.curvature(points), joint.pull[points]
            tall = len(batch) == 1 and len(points) > coupling.rows.shape[1] + 1
            if tall and sparse.issparse(curvature) and curvature.nnz == len(points):  # diagonal
                directions = _of_tall_group(curvature.diagonal(), coupling, pull)
                yield self._by_size[batch], points[None], directions
                continue
            _require_room(6 * len(points) ** 2, len(points))
            curvature = curvature.toarray() if sparse.issparse(curvature) else curvature
            explained = coupling.covariance(coupling.rows, curvature.diagonal())
            for run in _runs(sizes[batch]):
                alike, size = batch[run], sizes[batch[run[0]]]
                own = (ends[alike] - size - first)[:, None] + np.arange(size)
                pairs = own[:, :, None], own[:, None, :]
                directions = _of_groups(curvature[pairs], explained[pairs], pull[own])
                yield self._by_size[alike], points[own], directions


class _Coupling:
    """The rows of ``Q_yz`` for some points, over only the latents that they read."""

    def __init__(self, joint: Joint, points: Array) -> None:
        whole = joint.coupling(points).tocsr()
        used = np.unique(whole.indices)
        _require_room(4 * len(used) * (len(points) + len(used)), len(points))
        self.rows, self._solution = whole[:, used].toarray(), joint.solution
        selection = (np.ones(len(used)), used, np.arange(len(used) + 1))
        self._selection = sparse.csr_array(selection, (len(used), whole.shape[1]))

    def covariance(self, rows: Array, scale: float | Array) -> Array:
        """Return the covariance of `rows` times those latents, accurate relative to `scale`."""
        inner = self._solution.covariance(LinearMap.of(self._selection))
        if ((abs(rows) @ np.sqrt(inner.diagonal())) ** 2 <= _MOST_CANCELLATION * scale).all():
            return rows @ inner @ rows.T
        shape = (len(rows), self._selection.shape[1])
        return self._solution.covariance(LinearMap(shape, (Part(rows, self._selection),)))


class _Directions(NamedTuple):
    """For each of some groups: the noise's log normaliser, and directions ``basis @ rotation``."""

    log_scale: Array
    slack: Array
    pull: Array
    basis: Array
    rotation: Array


def _of_groups(curvature: Array, explained: Array, pull: Array) -> _Directions:
    root = np.linalg.cholesky(curvature)
    basis = np.linalg.inv(root).mT
    log_scale = (np.log(np.diagonal(root, 0, 1, 2)) - LOG_ROOT_2PI).sum(axis=1)
    return _rotated(log_scale, basis.mT @ explained @ basis, pull, basis)


def _of_tall_group(diagonal: Array, coupling: _Coupling, pull: Array) -> _Directions:
    """Only directions that the latents or the pull reach differ from white noise."""
    root = np.sqrt(diagonal)[:, None]
    span, triangle = linalg.qr(np.column_stack([coupling.rows, pull]) / root, mode="economic")
    explained = coupling.covariance(triangle[:, :-1], 1.0)
    log_scale = (np.log(root) - LOG_ROOT_2PI).sum(axis=0)
    return _rotated(log_scale, explained[None], pull[None], (span / root)[None])


def _rotated(log_scale: Array, explained: Array, pull: Array, basis: Array) -> _Directions:
    leverage, rotation = np.linalg.eigh(explained)
    pull = (pull[:, None] @ basis @ rotation)[:, 0]
    return _Directions(log_scale, 1 - leverage, pull, basis, rotation)


def _repaired(joint: Joint, points: Array, moves: Array) -> tuple[Array, Array]:
    """Return the slack and pull of directions that span `moves` and are independent."""
    precision, pull, floor = joint.along(points, moves)
    root = np.linalg.cholesky(precision)
    if (root.diagonal() ** 2 <= floor).any():
        raise np.linalg.LinAlgError
    return root.diagonal() ** 2, root.diagonal() * linalg.solve_triangular(root, pull, lower=True)


def _require_room(floats: float, points: int) -> None:
    require_memory(floats, f"Leaving out {points:,} points at once", "Use smaller groups.")


def _runs(values: Array) -> list[Array]:
    """Return the positions of each run of equal values."""
    return np.split(np.arange(len(values)), np.flatnonzero(np.diff(values)) + 1)


def _least_trusted(joint: Joint, slack: Array, repeats: float = 1) -> float:
    cheap = repeats * np.count_nonzero(slack < _DOUBTFUL) * joint.rows < _CHEAP_REPAIR
    return _DOUBTFUL if cheap else _CANCELLED


def _held_out(slack: Array, pull: Array) -> Array:
    """Return a direction's log density given all others, but for the noise's normaliser."""
    return (np.log(slack) - pull**2 / slack) / 2


def _fitted(slack: Array, pull: Array) -> Array:
    """Return the same under the posterior of all the data, where its variance is ``1 + h``."""
    precision = 1 / (2 - slack)
    return _held_out(precision, pull * precision)
