"""From draws of a problem's unknowns to draws of the model's named variables."""

import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
import pytensor
from pymc.pytensorf import collect_default_updates
from pytensor.compile.mode import Mode
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel, side_by_side, unpacked
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import Node, ordered
from pymc_lgs.graph.trace import RANDOM
from pymc_lgs.model.lineage import is_shared_array
from pymc_lgs.model.traced import TracedModel, UnreadableModelError
from pymc_lgs.problem.parametric_map import ParametricMap
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.chunks import row_slices
from pymc_lgs.runtime.memory import require_memory

_CHUNK_ELEMENTS = 2**22


def require_counts(**counts: object) -> None:
    """Raise unless each argument is a positive integer."""
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"`{name}` must be a positive integer, not {count!r}.")


class Recorder:
    """Computes named variables, Deterministics included, for batches of draws.

    Parameters
    ----------
    split : SplitModel
        The model.
    names : sequence of str
        What to record.
    count : int
        The number of draws in all.

    Attributes
    ----------
    needs : list of Node
        The functions of the hyperparameters that `record` must be given.
    width : int
        The number of elements that one draw takes up on the way.
    filled : int
        The number of draws recorded so far.
    """

    def __init__(self, split: SplitModel, names: Sequence[str], count: int) -> None:
        self._traced, self._names = split.traced, names
        nodes = _readable(self._traced, names)
        self._left_to_pymc = [name for name in names if name not in nodes]
        if self._left_to_pymc:
            nodes |= {name: v.value for name, v in self._traced.variables.items()}
        stored = sum(node.size for node in nodes.values())
        require_memory(
            1.1 * count * stored,
            f"Storing {count:,} draws of {stored:,} values",
            "Ask for fewer draws, choose `var_names`, or read means and sds from `lgs.posterior`.",
        )
        self._values = {name: np.empty((count, *n.shape), n.dtype) for name, n in nodes.items()}
        self._forms = forms = split.recovered
        self._table = split.table_nodes if split.extraction.implied else []

        def mixed(node: Node) -> bool:
            return bool(node.sources & split.latent_bits)

        below = ordered(nodes.values(), lambda n: n.inputs if mixed(n) and n not in forms else ())
        self.needs = [*self._table, *(n for n in below if n.sources and not mixed(n))]
        self._plan = Evaluator(list(nodes.values()), [*self.needs[len(self._table) :], *forms])
        self.width = 1 + split.problem.size + self._plan.width + sum(n.size for n in self.needs)
        self.filled = 0

    def record(self, z: Array, needed: Sequence[Array]) -> None:
        """Record the next draws: the rows of `z`, with a batch for each of `needs`."""
        table, others = needed[: len(self._table)], needed[len(self._table) :]
        if table:
            coefficients = side_by_side(table, len(z))
            latents = [
                _apply(form, coefficients, z).reshape(len(z), *node.shape)
                for node, form in self._forms.items()
            ]
        else:
            latents = unpacked(z, list(self._forms))
        rows = slice(self.filled, self.filled + len(z))
        for store, batch in zip(self._values.values(), self._plan(*others, *latents)):
            store[rows] = batch
        self.filled = rows.stop

    def result(self, chains: int, draws: int) -> dict[str, Array]:
        """Return the first draws, with the axes chain and draw."""
        values = {
            name: store[: chains * draws].reshape(chains, draws, *store.shape[1:])
            for name, store in self._values.items()
        }
        if self._left_to_pymc:
            values |= _computed_by_pymc(self._traced, self._left_to_pymc, values)
        return {name: values[name] for name in self._names}


def chunks(count: int, width: int) -> list[slice]:
    """Cut `count` items of `width` elements each into batches of bounded memory."""
    return row_slices(count, _CHUNK_ELEMENTS // max(1, width))


def _readable(traced: TracedModel, names: Sequence[str]) -> dict[str, Node]:
    nodes = {}
    for name in names:
        try:
            node = traced.node(name)
        except UnreadableModelError:
            continue
        if not node.sources & RANDOM:
            nodes[name] = node
    return nodes


def _apply(form: ParametricMap, coefficients: Array, z: Array) -> Array:
    """Evaluate a form without dense products, at each row of `coefficients` and `z`."""
    row, column, value, ids = form.entries
    terms = np.hstack([z, np.ones((len(z), 1))])[:, column]
    if ids is not None:
        terms *= coefficients[:, ids]
    adder = sparse.csr_array((value, (row, np.arange(len(row)))), (form.rows, len(row)))
    return (adder @ terms.T).T


def _computed_by_pymc(
    traced: TracedModel, names: list[str], values: Mapping[str, Array]
) -> dict[str, Array]:
    """Leave to PyTensor the Deterministics that cannot be traced, such as ``z[z > 0].sum()``."""
    model = traced.model
    outputs = [model.named_vars[name] for name in names]
    # The data is given as it was traced, because the model may have changed since.
    data = [*model.observed_RVs, *(v for v in ancestors(outputs) if is_shared_array(v))]
    fixed = [constant(traced.tracer(v)).astype(v.dtype) for v in data]
    free = [values[rv.name].astype(rv.dtype, copy=False) for rv in model.free_RVs]
    # A `.dist()` draws from a new generator. Its seed follows from the draws, and so from theirs.
    rng = np.random.default_rng([zlib.crc32(np.ascontiguousarray(x)) for x in free])
    used = [v for v in ancestors(outputs) if v.owner is None and isinstance(v.type, RandomType)]
    generators = {v: pytensor.shared(own) for v, own in zip(used, rng.spawn(len(used)))}
    with pytensor.config.change_flags(cxx=""):
        blanks = {v: v.type() for v in (*model.free_RVs, *data)}
        outputs = clone_replace(outputs, blanks | generators)
        function = pytensor.function(
            list(blanks.values()),
            outputs,
            updates=collect_default_updates(outputs),
            mode=Mode(linker="py", optimizer=None),
            on_unused_input="ignore",
        )
    shape = free[0].shape[:2]
    computed = [function(*(x[(*at, ...)] for x in free), *fixed) for at in np.ndindex(shape)]
    return {
        name: np.reshape(column, (*shape, *np.shape(column[0])))
        for name, column in zip(names, zip(*computed))
    }
