"""What a pickled `Posterior` holds: its model, and one versioned record of plain arrays.

Neither names a class of this library. Factors and traced nodes are not stored, but made again.
"""

import pickle
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
from scipy import sparse

from pymc_lgs.analysis.split import SplitModel, unpacked
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.inference.results import VERSION
from pymc_lgs.inference.updating import History, PastLikelihood
from pymc_lgs.model.copies import Snapshot
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.arrays import Array

FORMAT = 1
"""Raise it with any change to the record or to `Snapshot`, and convert older ones in `restored`."""

# Wide enough for the rounding in the root of a kernel with PyMC's jitter, on another processor.
_PROBE_TOLERANCE = 1e-5


def stored(split: SplitModel, history: History | None) -> tuple[bytes, dict[str, Any]]:
    """Return the model and the record, for a density that was traced from a `Snapshot`."""
    traced = split.traced
    record = {
        "format": FORMAT,
        "written_by": VERSION,
        "prior": not any(term.role == "likelihood" for term in split.terms),
        "history": history and plain_history(history),
        "probe": history and _probe(traced),
    }
    return cloudpickle.dumps(vars(traced.model)), record


def restored(model: bytes, record: Mapping[str, Any]) -> tuple[SplitModel, History | None]:
    """Undo `stored`."""
    if record["format"] > FORMAT:
        raise ValueError(
            f"This posterior was saved by pymc_lgs {record['written_by']} in format "
            f"{record['format']}, and {VERSION} reads formats up to {FORMAT}. Upgrade pymc_lgs."
        )
    traced = Snapshot(**pickle.loads(model)).traced()
    if (past := record["history"]) is None:
        terms = [t for t in traced.terms if not (record["prior"] and t.role == "likelihood")]
        return SplitModel(traced, list(traced.variables), terms), None
    if record["probe"] is not None and not _is_same(record["probe"], _probe(traced)):
        raise ValueError(
            f"This posterior was updated by pymc_lgs {record['written_by']} in other coordinates "
            "than its variables get here. Load it where it was saved, or fit the model again."
        )
    likelihood = PastLikelihood(_matrix(past["root"]), _matrix(past["form"]), past["linear"])
    history = History(likelihood, frozenset(past["forgotten"]), past["error"])
    return history.split(traced), history


def plain_history(history: History) -> dict[str, Any]:
    """Return a history as arrays and builtins."""
    (root, form, linear), forgotten, error = history
    matrices = {"root": _plain_matrix(root), "form": _plain_matrix(form)}
    return matrices | {"linear": linear, "forgotten": sorted(forgotten), "error": float(error)}


def _plain_matrix(matrix: Array | sparse.csr_array) -> Array | tuple:
    if isinstance(matrix, np.ndarray):
        return matrix
    rows = matrix.tocsr()
    return (rows.data, rows.indices, rows.indptr), tuple(map(int, rows.shape))


def _matrix(plain: Array | tuple) -> Any:
    return plain if isinstance(plain, np.ndarray) else sparse.csr_array(*plain)


def _probe(traced: TracedModel) -> dict[str, Array]:
    """Return how variables move with coordinates of our own, in which a history is written."""
    inputs = traced.inputs
    points = np.outer([0, 1], np.cos(np.arange(sum(node.size for node in inputs)) ** 2.0))
    own = {name: v.value for name, v in traced.variables.items() if v.has_own_coordinates}
    values = Evaluator(list(own.values()), inputs)(*unpacked(points, inputs))
    return {name: batch[-1] - batch[0] for name, batch in zip(own, values)}


def _is_same(saved: Mapping[str, Array], found: Mapping[str, Array]) -> bool:
    return saved.keys() == found.keys() and all(
        np.allclose(move, found[name], rtol=0, atol=_PROBE_TOLERANCE * abs(move).max(initial=0))
        for name, move in saved.items()
    )
