"""From draws of a problem's unknowns to draws of the model's named variables."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel, side_by_side
from pymc_lgs.factors.base import Factor
from pymc_lgs.gaussian import deviations
from pymc_lgs.graph import ops
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.inference.forward import Forward, traceable
from pymc_lgs.problem.linear_map import LinearMap
from pymc_lgs.problem.parametric_map import ParametricMap
from pymc_lgs.runtime.arrays import Array, run_of
from pymc_lgs.runtime.chunks import batches
from pymc_lgs.runtime.memory import fits, require_memory

_MOST_ALONE = 400  # the QR of more takes as long as the usual number of draws


def require_counts(**counts: object) -> None:
    """Raise unless each argument is a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"`{name}` must be a positive integer, not {count!r}.")


class Recorder:
    """Computes named variables, Deterministics included, for batches of draws, and stores them.

    Parameters
    ----------
    split : SplitModel
        The model.
    names : sequence of str
        What to record.
    count : int
        The number of draws in all.
    rng : numpy.random.Generator
        For the predictive variables.

    Attributes
    ----------
    wanted : ndarray
        The positions of the unknowns that `record` must be given, in order.
    needs : list of Node
        The functions of the hyperparameters that it must be given.
    width : int
        The number of elements that one draw takes up on the way.
    filled : int
        The number of draws recorded so far.
    """

    def __init__(
        self, split: SplitModel, names: Sequence[str], count: int, rng: np.random.Generator
    ) -> None:
        traced, self._names, self._count, self._rng = split.traced, names, count, rng
        nodes = traceable(traced, names)
        stored = sum(node.size for node in nodes.values())
        require_memory(
            1.1 * count * stored,
            f"Storing {count:,} draws of {stored:,} values",
            "Ask for fewer draws, choose `var_names`, or read means and sds from `lgs.posterior`.",
        )
        fitted = sum(variable.input.sources for variable in traced.variables.values())
        self._direct = [name for name, node in nodes.items() if not node.sources & ~fitted]
        outputs = [nodes[name] for name in self._direct]
        self._later = [name for name in names if name not in self._direct]
        if self._later:
            self._forward = Forward(traced, self._later)
            outputs += [variable.value for variable in self._forward.parents]

        def mixed(node: Node) -> bool:
            return bool(node.sources & split.latent_bits)

        implied = split.extraction.implied
        known: dict[Node, Any] = split.recovered if implied else _selections(split, outputs)
        below = ordered(outputs, lambda n: n.inputs if mixed(n) and n not in known else ())
        self._read = read = {node: known[node] for node in below if node in known}
        self._table = split.table_nodes if read and implied else []
        used = np.zeros(split.problem.size + 1, bool)  # the last is the constant's
        for source in read.values():
            used[source.entries.column if self._table else source] = True
        self.wanted, self._places = np.flatnonzero(used[:-1]), used.cumsum() - 1
        self._places[-1] = len(self.wanted)

        self.needs = [*self._table, *(n for n in below if n.sources and not mixed(n))]
        self._plan = Evaluator(outputs, [*self.needs[len(self._table) :], *read])
        sizes = [
            *(node.size for node in self.needs),
            *(nodes[k].size for k in nodes.keys() & self._later),
        ]
        self.width = 1 + len(self.wanted) + self._plan.width + sum(sizes)
        self._values: dict[str, Array] = {}
        self.filled = 0

    def record(self, rows: slice, z: Array, needed: Sequence[Array]) -> None:
        """Record the next draws: the rows of `z`, with a batch for each of `needs`."""
        table, others = needed[: len(self._table)], needed[len(self._table) :]
        if table:
            coefficients = side_by_side(table, len(z))
            flat = [_apply(form, self._places, coefficients, z) for form in self._read.values()]
        else:
            places = [self._places[positions] for positions in self._read.values()]
            flat = [z[:, run_of(own) or own] for own in places]
        latents = [batch.reshape(len(z), *node.shape) for node, batch in zip(self._read, flat)]
        values, first = self._plan(*others, *latents), len(self._direct)
        if self._later:
            values[first:] = self._forward.draw(values[first:], len(z), self._rng)
        for name, batch in zip([*self._direct, *self._later], values):
            if name not in self._values:
                self._values[name] = np.empty((self._count, *batch.shape[1:]), batch.dtype)
            self._values[name][rows] = batch
        self.filled = rows.stop

    def result(self, chains: int, draws: int) -> dict[str, Array]:
        """Return the first draws, with the axes chain and draw."""
        stores = {name: self._values[name][: chains * draws] for name in self._names}
        return {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in stores.items()}


def record_exact(
    recorder: Recorder,
    solution: Factor,
    needed: Sequence[Array],
    count: int,
    rng: np.random.Generator,
) -> None:
    """Record `count` draws of a model that is Gaussian throughout."""
    wanted, size = recorder.wanted, len(solution.mean)
    few, selection, root = len(wanted), None, np.empty((0, 0))
    if few < size:
        picks = sparse.csr_array((np.ones(few), wanted, np.arange(few + 1)), (few, size))
        selection = LinearMap.of(picks)
    # A few unknowns take one solve each for their own covariance, in place of one for each draw.
    alone = few <= min(size / 2, count / 4, _MOST_ALONE) and fits(3 * few * size)
    if alone and few:
        root = np.linalg.qr(solution.roots(picks.T.toarray()), mode="r")
    for rows in batches(count, recorder.width):
        if alone:
            z = rng.standard_normal((rows.stop - rows.start, len(root))) @ root
        else:
            z = deviations(solution, rows.stop - rows.start, rng, selection)
        z += solution.mean[wanted]
        recorder.record(rows, z, needed)


def _selections(split: SplitModel, outputs: Sequence[Node]) -> dict[Node, Array]:
    """Return the positions of the unknowns in each latent, and in each part that is read of one."""
    ends = np.cumsum([variable.input.size for variable in split.latents], dtype=int)
    found = {v.input: np.arange(end - v.input.size, end) for v, end in zip(split.latents, ends)}
    for node in ordered(outputs, lambda n: n.inputs if n.sources & split.latent_bits else ()):
        if len(node.inputs) == 1 and (whole := found.get(node.inputs[0])) is not None:
            if isinstance(node.op, ops.Label | ops.Reshape):
                found[node] = whole
            elif isinstance(node.op, ops.Move) and node.size < len(whole):
                found[node] = whole[node.op.positions.ravel()]
    return found


def _apply(form: ParametricMap, places: Array, coefficients: Array, z: Array) -> Array:
    """Evaluate a form without dense products, at each row of `coefficients` and `z`."""
    row, column, value, ids = form.entries
    terms = np.hstack([z, np.ones((len(z), 1))])[:, places[column]]
    if ids is not None:
        terms *= coefficients[:, ids]
    adder = sparse.csr_array((value, (row, np.arange(len(row)))), (form.rows, len(row)))
    return (adder @ terms.T).T
