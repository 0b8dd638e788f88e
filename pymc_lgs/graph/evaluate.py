"""Evaluate traced graphs, for many values of their inputs at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import CACHED_FLOATS, slices
from pymc_lgs.runtime.memory import SMALLER_MATRIX, require_memory

_FOLD_ELEMENTS = 16
_FUSE_ELEMENTS = 2**12
_KEEP_ELEMENTS = 2**10
_THREADED_PIECES = 16
_CHECKED_ELEMENTS = 2**20


def constant(node: Node) -> Any:
    """Return the value of a node that depends on no input."""
    if node.value is None and all(isinstance(n.value, np.ndarray) for n in node.inputs):
        run = _checked(node, node.op.run)
        with np.errstate(all="ignore"):
            node.value = _only_member(run(*[n.value[None] for n in node.inputs]))
    elif node.value is None:
        order = ordered([node], lambda n: n.inputs if n.value is None else ())
        # Large intermediates are dropped as soon as they are used; small ones may be asked again.
        kept = [n for n in order if n.value is None and (n.size <= _KEEP_ELEMENTS or n is node)]
        for n, batch in zip(kept, Evaluator(kept, (), known=lambda n: n.value is not None)()):
            n.value = _only_member(batch)
    return node.value


def folded(node: Node) -> Node:
    """Return the node, evaluated at once if it is a constant that costs next to nothing."""
    if node.size <= _FOLD_ELEMENTS and all(n.value is not None for n in node.inputs):
        constant(node)
    return node


def _checked(node: Node, run: Callable[..., Any]) -> Callable[..., Any]:
    """Return `run`, after a check that the result fits in memory if the node is large."""
    if node.size < _CHECKED_ELEMENTS or node.op.may_be_view:
        return run

    def checked(*batches: Any) -> Any:
        require_memory(
            max(map(len, batches), default=1) * node.size * node.dtype.itemsize / 8,
            f"The model's {node.op.name} of shape {node.shape}",
            SMALLER_MATRIX,
        )
        return run(*batches)

    return checked


def _only_member(batch: Any) -> Any:
    return batch[0, ...] if isinstance(batch, np.ndarray) else batch[0]


class Evaluator:
    """The steps from `inputs` to `outputs`, worked out once and run on many batches.

    Any node may serve as an input: what lies above it is then not evaluated. Each member of a
    batch costs `work` elementwise operations, and stores `width` elements.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        inputs: Sequence[Node],
        known: Callable[[Node], bool] = lambda node: not node.sources,
    ) -> None:
        self._outputs, self._inputs = list(outputs), list(inputs)
        given = set(inputs)
        order = ordered(outputs, lambda n: () if n in given or known(n) else n.inputs)
        self._constants = {n: _batch_of_one(n) for n in order if n not in given and known(n)}
        computed = [n for n in order if n not in given and n not in self._constants]
        self.work = sum(node.op.work(node) for node in computed)

        steps = _fused(computed, set(outputs))
        self.width = sum(node.size for node, *_ in steps)
        last_use = {source: node for node, _, sources in steps for source in sources}
        spent = defaultdict(list)
        for source in last_use.keys() - set(outputs):
            spent[last_use[source]].append(source)
        self._steps = [(n, _checked(n, run), sources, spent[n]) for n, run, sources in steps]

    def __call__(self, *batches: Array) -> list[Any]:
        """Return one batch for each output. A constant output has a batch of length 1."""
        values = self._constants | dict(zip(self._inputs, batches))
        with np.errstate(all="ignore"):
            for node, run, sources, spent in self._steps:
                values[node] = run(*[values[source] for source in sources])
                for source in spent:
                    del values[source]
        return [values[node] for node in self._outputs]


def _batch_of_one(node: Node) -> Any:
    value = constant(node)
    return value[None] if isinstance(value, np.ndarray) else [value]


def _fused(order: list[Node], outputs: set[Node]) -> list[tuple[Node, Any, Sequence[Node]]]:
    """Return the steps, each run of large pointwise operations merged into one."""
    readers: dict[Node, set[Node]] = defaultdict(set)
    groups: dict[Node, list[Node]] = {}
    for node in reversed(order):
        head = node
        if node.size >= _FUSE_ELEMENTS and _fusable(node) and node not in outputs:
            reader, *others = readers[node]
            if not others and _fusable(reader) and reader.shape == node.shape:
                head = reader
        groups.setdefault(head, []).append(node)
        for source in node.inputs:
            readers[source].add(head)

    steps: list[tuple[Node, Any, Sequence[Node]]] = []
    for head, members in reversed(groups.items()):
        if len(members) == 1:
            steps.append((head, head.op.run, head.inputs))
        else:
            lower = head not in outputs and all(n.op.reads_lower_triangle for n in readers[head])
            fusion = _Fusion(members[::-1], lower and head.ndim == 2)
            steps.append((head, fusion, fusion.sources))
    return steps


def _fusable(node: Node) -> bool:
    return node.op.pointwise and node.dtype == FLOAT


class _Fusion:
    """Pointwise operations run on pieces that stay in cache, so that a kernel is one pass.

    With `lower`, most of what lies above the diagonal is left unset. Fusion makes
    "exact: GP, 4,000 points" 1.5 times as fast, and stores one matrix in place of many.
    """

    def __init__(self, members: list[Node], lower: bool) -> None:
        self.members, self.lower = members, lower
        self.sources = list({s: None for n in members for s in n.inputs if s not in members})
        last_use = {source: node for node in members for source in node.inputs}
        self.slots: list[int] = []
        held: dict[Node, int] = {}
        for node in members:
            held = {n: slot for n, slot in held.items() if last_use[n] is not node}
            held[node] = min(set(range(len(members))) - set(held.values()))
            self.slots.append(held[node])

    def __call__(self, *batches: Array) -> Array:
        head = self.members[-1]
        out = np.empty((max(map(len, batches)), *head.shape), head.dtype)
        pieces = [(some, *part) for some in slices(len(out), head.size) for part in self._regions]

        def fill(pieces: Sequence[tuple[slice, ...]]) -> None:
            # Reusing scratch arrays spares the allocator, which would return them to the system.
            scratch = np.empty((max(self.slots) + 1, max(out[piece].size for piece in pieces)))
            for piece in pieces:
                values = {n: _cut(batch, piece) for n, batch in zip(self.sources, batches)}
                target = out[piece]
                spaces = scratch[:, : target.size].reshape(-1, *target.shape)
                for node, slot in zip(self.members, self.slots):
                    operands = [values[source] for source in node.inputs]
                    values[node] = node.op.run_into(
                        target if node is head else spaces[slot], *operands
                    )

        if len(pieces) < _THREADED_PIECES:
            fill(pieces)
        else:
            blas.in_parallel(fill, pieces)
        return out

    @cached_property
    def _regions(self) -> list[tuple[slice, ...]]:
        """The parts of one member, each of about the size of the cache."""
        head = self.members[-1]
        count = max(1, round(head.size / (1 + self.lower) / CACHED_FLOATS))
        shares = np.linspace(0, 1, count + 1) ** (0.5 if self.lower else 1)
        bounds = pairwise(np.unique(np.rint(head.shape[0] * shares).astype(int)).tolist())
        return [(slice(a, b), slice(b)) if self.lower else (slice(a, b),) for a, b in bounds]


def _cut(batch: Array, piece: tuple[slice, ...]) -> Array:
    return batch[
        tuple(cut if length > 1 else slice(None) for cut, length in zip(piece, batch.shape))
    ]
