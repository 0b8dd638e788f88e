"""From the `groups` that a user gives to a group for each observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.workflow.observations import Observations


def group_codes(groups: Any, observations: Observations) -> tuple[Array, Array]:
    """Return the number of each observation's group, and the groups' labels in sorted order."""
    names = list(observations.data)
    if isinstance(groups, Mapping):
        wanted = [name if name in groups else name.removesuffix("_observed") for name in names]
        if set(wanted) != set(groups):
            raise ValueError(f"`groups` must have the keys {quoted(wanted)}, not {quoted(groups)}.")
        given = [groups[name] for name in wanted]
    elif len(names) == 1:
        given = [groups]
    else:
        raise TypeError(f"`groups` must be a dict with labels for each of {quoted(names)}.")
    each = [pd.Series(_spread(labels, name, observations)) for name, labels in zip(names, given)]
    codes, labels = pd.factorize(pd.concat(each), sort=True)
    if (codes < 0).any():
        raise ValueError("`groups` has missing labels.")
    return codes, np.asarray(labels)


def _spread(labels: Any, name: str, observations: Observations) -> Array:
    """Return a label for each element of one variable, given those along its leading axes."""
    labels, present = np.asarray(labels), observations.present(name)
    shapes = [observations.data[name].shape, *([] if present is None else [present.shape])]
    # PyMC flattens what is left of a variable with gaps, so its original shape comes first.
    for shape in reversed(shapes):
        if labels.shape == shape[: labels.ndim] and (labels.ndim or not shape):
            spread = np.broadcast_to(labels.T, shape[::-1]).T
            return spread.ravel() if shape is shapes[0] else spread[present]
    raise ValueError(
        f"`groups` has shape {labels.shape}, but needs a label for each element or each row of "
        f"'{name}', which has shape {shapes[-1]}."
    )
