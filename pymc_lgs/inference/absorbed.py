"""Convert a `Posterior` that version 0.2.0 pickled to the first format of `storage`.

Such a pickle calls ``inference.posterior._loaded``. If it was updated, it also names
``inference.updating.History`` and this module's `Absorbed`, so those three cannot move.
"""

import io
import pickle
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from pymc_lgs.inference.storage import plain_history
from pymc_lgs.inference.updating import History


class Absorbed(NamedTuple):
    """The `PastLikelihood` of version 0.2.0."""

    root: Any
    form: Any
    linear: Any


class _SnapshotReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("pymc_lgs.inference.snapshot", "Snapshot"):
            return SimpleNamespace
        return super().find_class(module, name)


def migrated(
    snapshot: bytes, kept: list[bool], history: History | None
) -> tuple[bytes, dict[str, Any]]:
    """Return the model and the record. `kept` marks the terms in use: all, unless it is a prior."""
    record = {
        "format": 1,
        "written_by": "0.2.0",
        "prior": not all(kept),
        "history": history and plain_history(history),
        "probe": None,
    }
    return cloudpickle.dumps(vars(_SnapshotReader(io.BytesIO(snapshot)).load())), record
