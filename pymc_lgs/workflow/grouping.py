"""From the `groups` that a user gives to a group for each observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.newdata.alignment import order_of
from pymc_lgs.newdata.labels import as_index, conformed
from pymc_lgs.newdata.tables import labels_of, loaded, transposed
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
    each = [as_index(_spread(labels, name, observations)) for name, labels in zip(names, given)]
    every = each[0]
    for name, labels in zip(names[1:], each[1:]):
        every = every.append(conformed(labels, every.unique(), f"the groups of '{name}'"))
    codes, labels = pd.factorize(every, sort=True)
    if (codes < 0).any():
        raise ValueError("`groups` has missing labels.")
    return codes, np.asarray(labels)


def _aligned(groups: Any, name: str, observations: Observations) -> Array:
    """Return groups in the order of the labels of an observed variable, where both have any."""
    model, whole = observations.traced.model, observations.outline(name)
    dims = model.named_vars_to_dims.get(whole, ())
    groups = transposed(groups, dims[: getattr(groups, "ndim", 0)])
    # A list may mix 1 with '1', which NumPy would make alike.
    values = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    for axis, dim in enumerate(dims[: values.ndim]):
        own, known = labels_of(groups, axis), model.coords.get(dim)
        if own is None or known is None:
            continue
        wanted, present = as_index(known), observations.present(name)
        if present is not None and present.ndim == 1 and len(own) < len(wanted):
            wanted = wanted[present]
        order = order_of(as_index(own), wanted, "groups", f"'{dim}'")
        values = values if order is None else values.take(order, axis)
    return values


def _spread(labels: Any, name: str, observations: Observations) -> Array:
    """Return a label for each element of one variable, given those along its leading axes."""
    labels, present = _aligned(loaded(labels), name, observations), observations.present(name)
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
