"""The reasons why new data cannot be joined to a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pymc.distributions.transforms import _default_transform
from pytensor.tensor.elemwise import CAReduce

from pymc_lgs.analysis.partition import distribution_name
from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import Plan
from pymc_lgs.graph.node import Node, Shape
from pymc_lgs.newdata.change import Change, Key
from pymc_lgs.newdata.continuation import Fresh
from pymc_lgs.newdata.lineage import all_inputs, kernel_inputs, lineage, unwrapped
from pymc_lgs.newdata.merging import Merged, agree


class MisfitError(ValueError):
    """The shapes in the graph do not go with the merged data."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(
            f"'{name}' cannot be computed from the new data: {cause}. Hold all that has one value "
            "for each row in `pm.Data`, and give each group a label in `coords`."
        )


class ReinterpretedError(ValueError):
    """The merged data changes something that the fit has already used."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The new data would change '{name}' where it has been fitted, because its elements "
            "depend on each other or on their number, as in `u - u.mean()`. If they form a "
            "series, give the old and the new ones labels in `coords`."
        )


class EntangledError(ValueError):
    """An axis that was taken for independent rows is not."""

    def __init__(self, name: str, key: Key) -> None:
        super().__init__(f"The elements of '{name}' depend on each other.")
        self.key = key


class Probe:
    """One value of every input, at which the merged model must reproduce the fitted one."""

    def __init__(self, merged: Merged, point: Mapping[Node, Array]) -> None:
        self._merged, self._point, self._rng = merged, dict(point), np.random.default_rng(0)

    def __call__(self, nodes: Sequence[Node]) -> list[Array]:
        """Return a batch of one for each node."""
        return Plan(nodes, list(self._point))(*self._point.values())

    def draw(self, fresh: Fresh) -> None:
        """Give a fresh input a value."""
        size = (1, *fresh.input.shape)
        try:
            self._point[fresh.input] = fresh.draw(self._rng, size, self(fresh.needs))
        except NotImplementedError:
            raise ValueError(
                f"New elements of '{fresh.input.op.name}' cannot be drawn from its prior, "
                "which is improper or has no sampler."
            ) from None

    def observe(self, redrawn: Node, data: Node) -> None:
        """Hold a variable at its data, as it was for whatever depended on it in the fit."""
        [before], after = self([data]), np.zeros((1, *redrawn.shape), redrawn.dtype)
        if pair := self._merged.old_part(before[0, ...], after[0, ...]):
            pair[1][...] = pair[0]
        self._point[redrawn] = after

    def require_same(self, name: str, before: Sequence[Node], after: Sequence[Node]) -> None:
        """Raise unless the old elements of each node are what they were."""
        values = self([node for pair in zip(before, after) if len(set(pair)) > 1 for node in pair])
        for old, new in zip(values[::2], values[1::2]):
            if not agree(self._merged.old_part(old[0, ...], new[0, ...])):
                raise ReinterpretedError(name)


def require_covariates(variable: Any, node: Node, altered: set[Any], is_free: bool) -> None:
    """Let other values for known elements through only where they act as covariates."""
    if is_free:
        what = f"the prior of '{variable.name}'"
    elif altered & kernel_inputs(variable):
        what = "a covariance, and so what the latents under it mean"
    elif isinstance(variable.owner.op, CAReduce) and not node.sources:
        what = "a summary of the data, such as a mean"
    else:
        return
    raise ValueError(
        f"The new values of {quoted(sorted(v.name for v in altered))} replace ones that the fit "
        f"has used, and would change {what}. Give new points labels of their own in `coords`, or "
        "fit the model again."
    )


def require_told_apart(merged: Merged, rv: Any, growth: int) -> None:
    """Refuse unless it is certain which elements of a variable are new along a growing axis."""
    axes = {key: axis for key, axis in merged.axes.items() if axis.growth == growth}
    for key, axis in axes.items():
        if axis.kind == "rows":
            raise EntangledError(rv.name, key)
    own = [a for a in axes.values() if a in merged.axes_of(rv)] or list(axes.values())
    if not own or not (all(a.kind == "labelled" for a in own) or _is_a_gp(merged.change, rv)):
        raise ValueError(
            f"'{rv.name}' changes its size with the new data but has no labels there, so its known "
            "and new elements cannot be told apart. Give it `dims` with labels, and pass the "
            "labels that you want in `coords`."
        )


def _is_a_gp(change: Change, rv: Any) -> bool:
    """Whether the new data says where the variable's elements lie, so that labels need not."""
    operands = (list(map(unwrapped, all_inputs(v))) for v in change.graph)
    partners = [other for inputs in operands if rv in inputs for other in inputs]
    return any(not kernel_inputs(v).isdisjoint(change.given) for v in (rv, *partners))


def require_free_to_grow(model: Any, rv: Any, elementwise: bool) -> None:
    """Refuse new elements of a free variable whose distribution is not its whole prior."""
    transform = model.rvs_to_transforms.get(rv)
    usual = elementwise and type(transform) is type(_default_transform(rv.owner.op, rv))
    if transform is not None and not usual:
        raise ValueError(
            f"'{rv.name}' cannot gain elements: the {transform.name} constraint on its "
            f"{distribution_name(rv)} prior would change what the known ones mean."
        )
    if tied := [p.name for p in model.potentials if rv in lineage([p], set(model.free_RVs))]:
        raise ValueError(
            f"'{rv.name}' cannot gain elements, because the Potential {quoted(tied)} may be part "
            "of their prior."
        )


def require_next_steps(merged: Merged, before: Shape, after: Shape, timed: bool) -> None:
    """Refuse new times that are not the next steps of a series, since each counts as one step.

    With `timed`, the series reads data that may give each step its own length.
    """
    growths = set(np.subtract(after, before))
    for dim, labels in merged.coords().items():
        axis, times = merged.axes[dim], pd.Index(labels or ())
        if axis.growth not in growths or times.dtype.kind not in "iufmM":
            continue
        steps = (times[1:] - times[:-1]).to_numpy().astype(float)
        old, new = steps[: axis.old - 1], steps[axis.old - 1 :]
        if not len(old) or len(set(np.sign(old))) > 1:
            continue
        even = not timed and np.allclose(old, old[0], atol=0)
        if (new * old[0] <= 0).any() or (even and not np.allclose(new, old[0], atol=0)):
            raise ValueError(
                f"The model takes one step for each label of '{dim}', so the new labels must "
                f"follow {times[axis.old - 1]} in order and without gaps."
            )


def require_same_past(rv: Any, changing: set[Any], free: set[Any]) -> None:
    """Refuse to condition on old elements whose parents no longer have their fitted values."""
    if parents := lineage(rv.owner.inputs, free) & changing:
        raise ValueError(
            f"The new elements of '{rv.name}' follow from its old ones, which were fitted with "
            f"other values of {quoted(sorted(v.name for v in parents))} than the prediction has."
        )
