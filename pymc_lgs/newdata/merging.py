"""Old and new data side by side, the old first, so that one model describes both."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Shape
from pymc_lgs.model.lineage import kernel_inputs
from pymc_lgs.newdata.change import Change, Key
from pymc_lgs.newdata.labels import conformed, positions
from pymc_lgs.runtime.arrays import Array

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
    added : pandas.Index or None
        The labels that follow the old ones, steps that the new ones skip included.
    """

    name: str
    kind: Literal["rows", "labelled", "appended"]
    old: int
    kept: Array
    placed: Array
    added: pd.Index | None = None

    @property
    def skipped(self) -> Array:
        """The steps that are neither old nor asked for."""
        return np.setdiff1d(np.arange(len(self.kept), self.length), self.placed)

    @property
    def length(self) -> int:
        """The length of old and new together."""
        return max(len(self.kept), int(self.placed.max(initial=-1)) + 1)

    @property
    def growth(self) -> int:
        """How much longer than before it is. No other axis shares this number with one of rows."""
        return self.length - self.old


class Merged:
    """The data of the fit and of a change to it together, with the `axes` that this concerns.

    Parameters
    ----------
    whole : collection of keys
        Axes whose positions are known to depend on each other. Those of latents always count.
    fixed : collection of keys
        Axes whose length the model fixes, so that new values must take the places of old ones.
    steps : mapping
        For axes of time, every label from the old ones to the last new one.
    reuse : bool
        Whether data without new values may repeat its old ones on new rows.

    Attributes
    ----------
    values : dict
        The merged data and lengths of dimensions, where they differ from the fit's.
    overwritten : dict
        Data whose new values contradict old ones, as it would be if the old ones prevailed.
    missing : set
        Data that lacks values for some new positions.
    padded : set
        Data that holds a stand-in at skipped steps.
    """

    def __init__(
        self, change: Change, whole: set[Key], fixed: set[Key], steps: dict, reuse: bool
    ) -> None:
        self.change, self.steps, model = change, dict(steps), change.traced.model
        self._targets = {
            data: change.targets(data)
            for data, value in change.given.items()
            if value.dtype.kind != "b" and change.new_lengths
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
        self.padded: set[Any] = set()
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
                coords[dim] = None if axis.added is None else (*old, *axis.added)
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

    def may_be_old(self, key: Key) -> bool:
        """Whether the new positions along an axis can stand in the places of old ones."""
        axis, known = self.axes[key], self.known_positions(key)
        return len(axis.placed) == axis.old if known is None else bool((known >= 0).all())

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
        placed, added = self.known_positions(key), None
        if placed is not None and (fresh := placed < 0).any():
            known, what = self.change.known_labels(key), self._name(key)
            labels = conformed(self.change.labels[key], known, what)[fresh]
            if labels.hasnans or not labels.is_unique:
                raise ValueError(f"The labels of {what} repeat or are missing.")
            added = self.steps.get(key, labels)
            placed[fresh] = old + added.get_indexer(labels)
        elif placed is None and new == old and (fixed or isinstance(key, str)):
            placed = np.arange(new)
        if placed is None or (not fixed and self._moves_kernel_inputs(key, placed)):
            return Axis(self._name(key), "appended", old, np.arange(old), old + np.arange(new))
        return Axis(self._name(key), "labelled", old, np.arange(old), placed, added)

    def known_positions(self, key: Key) -> Array | None:
        """Return the old position of each new label, with -1 for an unknown one."""
        labels = self.change.labels.get(key)
        if labels is None or (known := self.change.known_labels(key)) is None:
            return None
        if not labels.is_unique:
            raise ValueError(f"The labels of '{key}' repeat, so they cannot be matched.")
        return positions(labels, known, f"'{key}'")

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
        shape = [a.length if a else n for a, n in zip(axes, before.shape)]
        merged = np.zeros(shape, before.dtype if new is None else np.result_type(before, new))
        merged[corner(kept.shape)] = kept
        pairs = any(a and axes.count(a) > 1 and a.growth and len(a.placed) < a.length for a in axes)
        if new is None or pairs or not np.isfinite(new).all():
            self.missing.add(data)
        if new is not None:
            merged[_cells([a and a.placed for a in axes], before.shape)] = new
        for k, axis in enumerate(axes):
            if axis and axis.added is not None and len(skipped := axis.skipped):
                # Any value in the model's domain will do, since no result may depend on it.
                merged[(slice(None),) * k + (skipped,)] = merged.take([-1], k)
                self.padded.add(data)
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
        count = len(axes[0].placed)
        if not ((value == np.round(value)) & (value < count)).all():
            raise ValueError(
                f"'{data.name}' points beyond, or between, the {count} positions of "
                f"{axes[0].name}. Pass the labels that it refers to in `coords`."
            )
        # A negative code stays as it is, to be judged where it is used.
        codes = np.where(value < 0, value, axes[0].placed[np.maximum(value, 0).astype(int)])
        return codes.astype(value.dtype if value.dtype.kind == "f" else int)

    def _reused(self, data: Any, before: Any) -> Any:
        """Return old values for the new rows, if it is clear which those are."""
        change = self.change
        for k, (key, axis) in enumerate(zip(change.keys[data], self.axes_of(data))):
            if key is None or axis is None:
                continue
            if axis.kind == "labelled":
                sources = None if axis.growth else axis.placed
            elif key in change.labels and not change.labels[key].equals(change.known_labels(key)):
                sources = self.known_positions(key)
                sources = self._same_rows(key) if sources is None else sources
            else:
                sources = self._same_rows(key)
            if sources is None or (sources < 0).any():
                return None
            before = before[(slice(None),) * k + (sources,)]
        return before

    def _same_rows(self, key: Key) -> Array | None:
        """Return the old rows, if other data has new values for just as many."""
        change, axis = self.change, self.axes[key]
        changed = any(key in change.keys[other] for other in change.given)
        return np.arange(axis.old) if changed and len(axis.placed) == axis.old else None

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


def _cells(places: list[Any], shape: Shape) -> tuple:
    """Return the index that takes the given positions along some axes, and all along the others."""
    if sum(p is not None for p in places) > 1:
        return np.ix_(*(np.arange(n) if p is None else p for p, n in zip(places, shape)))
    return tuple(slice(None) if p is None else p for p in places)
