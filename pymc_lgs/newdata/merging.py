"""Old and new data side by side, the old first, so that one model describes both."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Shape
from pymc_lgs.newdata.change import Change, Key
from pymc_lgs.newdata.lineage import kernel_inputs

_WITNESSES = 16


@dataclass(frozen=True, eq=False)
class Axis:
    """How old and new positions share an axis.

    Attributes
    ----------
    name : str
        What messages call it.
    kind : {"rows", "labelled", "appended"}
        Rows are independent, so only a few old ones stay, in reverse order, as witnesses that
        the others do not matter. Otherwise all old positions stay, and a new one is either found
        among them by its label or put after them.
    old : int
        The length in the fit.
    kept : ndarray
        The old positions that stand first.
    placed : ndarray
        Where each new position stands.
    """

    name: str
    kind: Literal["rows", "labelled", "appended"]
    old: int
    kept: Array
    placed: Array

    @property
    def length(self) -> int:
        """The length of old and new together."""
        return max(len(self.kept), int(self.placed.max(initial=-1)) + 1)

    @property
    def growth(self) -> int:
        """How much longer than before it is. No other axis shares this number with one of rows."""
        return self.length - self.old


class Merged:
    """The data of a model that holds both the fit and a change to it.

    Parameters
    ----------
    change : Change
        What is new.
    whole : collection of keys
        Axes whose positions are known to depend on each other. Those of latents always count.
    fixed : collection of keys
        Axes whose length the model fixes, so that new values must take the places of old ones.
    reuse : bool
        Whether data without new values may repeat its old ones on new rows.

    Attributes
    ----------
    axes : dict of key to Axis
        The axes that the change concerns.
    values : dict
        The merged data and lengths of dimensions, where they differ from the fit's.
    overwritten : dict
        Data whose new values contradict old ones, as it would be if the old ones prevailed.
    missing : set
        Data that lacks values for some new positions.
    """

    def __init__(
        self,
        change: Change,
        whole: Collection[Key] = (),
        fixed: Collection[Key] = (),
        reuse: bool = True,
    ) -> None:
        self.change, model = change, change.traced.model
        self._targets = {
            data: change.targets(data)
            for data, value in change.given.items()
            if value.dtype.kind in "iu" and change.new_lengths
        }
        tied = {*whole, *fixed, *change.latent_keys}.union(*self._targets.values())
        self.axes = {k: self._whole(k, k in fixed) for k in change.new_lengths if k in tied}
        for key in change.new_lengths:
            if key not in tied:
                self.axes[key] = self._rows(key)

        self.values: dict[Any, Any] = {
            model.dim_lengths[key]: np.array(axis.length)
            for key, axis in self.axes.items()
            if isinstance(key, str) and axis.growth
        }
        self.overwritten: dict[Any, Array] = {}
        self.missing: set[Any] = set()
        for data in model.data_vars:
            if data in change.given or any(self.axes_of(data)):
                self._merge(data, reuse)

    def axes_of(self, variable: Any) -> list[Axis | None]:
        """Return the `Axis` of each axis of a named variable, or None where it has none."""
        return [None if key is None else self.axes.get(key) for key in self.change.keys[variable]]

    def coords(self) -> dict[str, tuple | None]:
        """Return the labels of old and new together; None for rows."""
        coords: dict[str, tuple | None] = {}
        for dim, old in self.change.traced.model.coords.items():
            if (axis := self.axes.get(dim)) is not None and axis.growth:
                labelled = axis.kind == "labelled"
                new = zip(self.change.labels[dim], axis.placed) if labelled else ()
                coords[dim] = (*old, *(x for x, at in new if at >= axis.old)) if labelled else None
        return coords

    def old_part(self, before: Array, after: Array) -> tuple[Array, Array] | None:
        """Return the elements that an array has in both the fit and the merged model."""
        rows = {(a.old, a.length): a.kept for a in self.axes.values() if a.kind == "rows"}
        for k, lengths in enumerate(zip(before.shape, after.shape)):
            if lengths in rows:
                before = before.take(rows[lengths], k)
            elif lengths[0] > lengths[1]:
                return None
        return before, after[corner(before.shape)]

    def require(self, needed: Iterable[Any]) -> None:
        """Raise if any of these variables lacks new values."""
        if lacking := sorted(data.name for data in self.missing.intersection(needed)):
            raise ValueError(
                f"`data` needs a finite value of {quoted(lacking)} for every new row or label."
            )

    def _rows(self, key: Key) -> Axis:
        old, new = self.change.old_lengths[key], self.change.new_lengths[key]
        taken = {0, *(axis.growth for axis in self.axes.values())}
        count = min(old, _WITNESSES)
        while count + new - old in taken or count + new == 1:
            count += 1
        kept = np.linspace(old - 1, 0, count if old else 0).round().astype(int)
        return Axis(self._name(key), "rows", old, kept, len(kept) + np.arange(new))

    def _whole(self, key: Key, fixed: bool) -> Axis:
        old, new = self.change.old_lengths[key], self.change.new_lengths[key]
        placed = self._known_positions(key)
        if placed is not None and not (fixed and (placed < 0).any()):
            placed[placed < 0] = old + np.arange((placed < 0).sum())
        else:
            placed = np.arange(new) if new == old and (fixed or isinstance(key, str)) else None
        if placed is None or (not fixed and self._moves_kernel_inputs(key, placed)):
            return Axis(self._name(key), "appended", old, np.arange(old), old + np.arange(new))
        return Axis(self._name(key), "labelled", old, np.arange(old), placed)

    def _known_positions(self, key: Key) -> Array | None:
        """Return the old position of each new label, with -1 for an unknown one."""
        old = self.change.traced.model.coords.get(key)
        if not isinstance(key, str) or old is None or key not in self.change.labels:
            return None
        before, after = (pd.Index(x, tupleize_cols=False) for x in (old, self.change.labels[key]))
        if not (before.is_unique and after.is_unique):
            raise ValueError(f"The labels of '{key}' repeat, so they cannot be matched.")
        positions = before.get_indexer(after)
        if (positions < 0).all() and before.astype(str).isin(after.astype(str)).any():
            raise ValueError(f"The new labels of '{key}' are of another type than the old ones.")
        return positions

    def _moves_kernel_inputs(self, key: Key, placed: Array) -> bool:
        """Whether known labels get other inputs to a GP, which makes them other points."""
        change, known = self.change, np.flatnonzero(placed < self.change.old_lengths[key])
        inputs = set().union(*map(kernel_inputs, change.graph))
        return any(
            not np.array_equal(value[known], constant(change.traced.tracer(data))[placed[known]])
            for data, value in change.given.items()
            if data in inputs and change.keys[data].count(key) == 1 and change.keys[data][0] == key
        )

    def _name(self, key: Key) -> str:
        if isinstance(key, str):
            return f"'{key}'"
        along = [data.name for data in self.change.given if key in self.change.keys[data]]
        return f"the rows of {quoted(along)}"

    def _merge(self, data: Any, reuse: bool) -> None:
        before, axes = constant(self.change.traced.tracer(data)), self.axes_of(data)
        if data in self.change.given:
            new = self._recoded(data)
        elif not any(axis and axis.growth for axis in axes):
            return
        else:
            new = self._reused(data, before) if reuse else None
        if sparse.issparse(before):
            self.values[data] = self._stacked(data, before, new)
            return

        kept = before
        for k, axis in enumerate(axes):
            kept = kept.take(axis.kept, k) if axis and axis.kind == "rows" else kept
        # Where old rows meet new labels, zero is what a design matrix would hold.
        merged = np.zeros([a.length if a else n for a, n in zip(axes, before.shape)], before.dtype)
        merged[corner(kept.shape)] = kept
        pairs = any(a and axes.count(a) > 1 and a.growth and len(a.placed) < a.length for a in axes)
        if new is None or pairs or not np.isfinite(new).all():
            self.missing.add(data)
        if new is not None:
            merged[_cells([a and a.placed for a in axes], before.shape)] = new
        if not np.array_equal(merged[corner(kept.shape)], kept):
            self.overwritten[data] = merged.copy()
            self.overwritten[data][corner(kept.shape)] = kept
        elif merged.shape == before.shape:
            return
        self.values[data] = merged

    def _recoded(self, data: Any) -> Any:
        """Return new data, with positions among the new labels turned into merged positions."""
        value, targets = self.change.given[data], self._targets.get(data, set())
        axes = [self.axes[key] for key in targets if key in self.axes]
        moved = [a for a in axes if not np.array_equal(a.placed, np.arange(len(a.placed)))]
        if len(targets) > 1 and moved:
            raise ValueError(
                f"'{data.name}' may point into {moved[0].name}, but not as a plain index such as "
                f"`effect[{data.name}]`, so it cannot follow labels that move. "
                "List the known labels first, in their old order."
            )
        if len(targets) != 1 or not axes:
            return value
        try:
            return axes[0].placed[value]
        except IndexError:
            raise ValueError(
                f"'{data.name}' points beyond the {len(axes[0].placed)} positions of "
                f"{axes[0].name}. Pass the labels that it refers to in `coords`."
            ) from None

    def _reused(self, data: Any, before: Any) -> Any:
        """Return old values for the new rows, if it is clear which those are."""
        change = self.change
        for k, (key, axis) in enumerate(zip(change.keys[data], self.axes_of(data))):
            if key is None or axis is None:
                continue
            if axis.kind == "labelled":
                sources = None if axis.growth else axis.placed
            elif any(key in change.keys[other] for other in change.given):
                sources = np.arange(axis.old) if len(axis.placed) == axis.old else None
            else:
                sources = self._known_positions(key)
            if sources is None or (sources < 0).any():
                return None
            before = before[(slice(None),) * k + (sources,)]
        return before

    def _stacked(self, data: Any, before: Any, new: Any) -> Any:
        rows, columns = self.axes_of(data)
        if rows is None or rows.kind == "labelled" or columns is not None:
            raise ValueError(f"'{data.name}' is sparse, so it can only take new rows.")
        if new is None:
            self.missing.add(data)
            new = sparse.csr_array((len(rows.placed), before.shape[1]))
        return type(before)(sparse.vstack([before.tocsr()[rows.kept], new]))


def corner(shape: Shape) -> tuple[slice, ...]:
    """Return the index of the old elements of a merged array, given their shape."""
    return tuple(map(slice, shape))


def is_old(before: Shape, after: Shape) -> Array:
    """Return a mask of the old elements of a merged array."""
    mask = np.zeros(after, bool)
    mask[corner(before)] = True
    return mask


def agree(pair: tuple[Array, Array] | None) -> bool:
    """Whether two arrays differ by no more than rounding in a Cholesky factor explains."""
    if pair is None:
        return False
    before, after = (np.asarray(array, float) for array in pair)
    finite = before[np.isfinite(before)]
    slack = 1e-7 * np.ptp(finite) + 1e-10 * abs(finite).max() if finite.size else 0.0
    return bool(np.allclose(before, after, rtol=0, atol=slack, equal_nan=True))


def _cells(positions: list[Any], shape: Shape) -> tuple:
    """Return the index that takes the given positions along some axes, and all along the others."""
    if sum(p is not None for p in positions) > 1:
        return np.ix_(*(np.arange(n) if p is None else p for p, n in zip(positions, shape)))
    return tuple(slice(None) if p is None else p for p in positions)
