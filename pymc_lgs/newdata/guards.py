"""How new data joins a fit, and the checks of it that `predict` and `update` share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.scalar as ps
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pymc.distributions.transforms import _default_transform
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.subtensor import Subtensor
from pytensor.xtensor.reduction import XCumReduce

from pymc_lgs.analysis.priors import distribution_name
from pymc_lgs.errors import quoted
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import FLOAT, Node, ordered
from pymc_lgs.graph.trace import Tracer
from pymc_lgs.model.lineage import all_inputs, indices, kernel_inputs, lineage, operation, unwrapped
from pymc_lgs.newdata.calendar import future_steps
from pymc_lgs.newdata.change import Change, Key
from pymc_lgs.newdata.continuation import Fresh
from pymc_lgs.newdata.merging import Merged, agree
from pymc_lgs.runtime.arrays import Array

_UNTOLD = (
    "'{}' changes its size with the new data but has no labels there, so its known and new "
    "elements cannot be told apart. Give it `dims` with labels, and pass the labels that you want "
    "in `coords`."
)


class MisfitError(ValueError):
    """The shapes in the graph do not go with the merged data."""

    def __init__(self, headline: str, cause: Exception) -> None:
        super().__init__(
            f"{headline}: {str(cause).rstrip('.')}. Hold all that has one value for each row or "
            "label in `pm.Data`, and give each group a label in `coords`."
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
        super().__init__(_UNTOLD.format(name))
        self.key = key


class SkippedStepsError(Exception):
    """An axis that was taken for a set of labels is one of time, with these further `steps`."""

    def __init__(self, key: Key, steps: pd.Index) -> None:
        self.key, self.steps = key, steps


class Probe:
    """One value of every input, at which the merged model must reproduce the fitted one."""

    def __init__(self, merged: Merged, point: Mapping[Node, Array]) -> None:
        self._merged, self._point, self._rng = merged, dict(point), np.random.default_rng(0)

    def __call__(self, nodes: Sequence[Node]) -> list[Array]:
        """Return a batch of one for each node."""
        return Evaluator(nodes, list(self._point))(*self._point.values())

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

    def old_parts(
        self, before: Sequence[Node], after: Sequence[Node]
    ) -> list[tuple[Array, Array] | None]:
        """Pair the elements that each node has in both the fit and the merged model."""
        values = self([*before, *after])
        pairs = zip(values, values[len(before) :])
        return [self._merged.old_part(old[0, ...], new[0, ...]) for old, new in pairs]

    def require_same(self, name: str, before: Sequence[Node], after: Sequence[Node]) -> None:
        """Raise unless the old elements of each node are what they were."""
        changed = [pair for pair in zip(before, after) if pair[0] is not pair[1]]
        if changed and not all(map(agree, self.old_parts(*zip(*changed)))):
            raise ReinterpretedError(name)


def require_same_meaning(merged: Merged, variable: Any, tracer: Tracer, probe: Probe) -> None:
    """Refuse new data that one operation would misread: as codes, HSGP inputs or steps of time."""
    require_known_codes(merged.change, variable, tracer)
    require_within_boundary(merged.change, variable, tracer, probe)
    for series, k in time_axes(variable):
        growth = tracer(series).shape[k] - merged.change.shape(series)[k]
        keys = {key for key, a in merged.axes.items() if a.added is not None and a.growth == growth}
        # Another dimension may have gained as many labels.
        for key in keys & merged.change.keys_along(series, k) or keys if len(keys) > 1 else keys:
            _require_every_step(merged, key, series)


def time_axes(variable: Any) -> Iterator[tuple[Any, int]]:
    """Yield each variable and axis along which the operation that gives this one counts steps."""
    op, inputs = variable.owner.op, variable.owner.inputs
    if isinstance(op, RandomWalkRV | AutoRegressiveRV | EulerMaruyamaRV) and variable.ndim:
        yield variable, variable.ndim - op.ndim_supp
    elif isinstance(op, CumOp):
        yield variable, op.axis or 0
    elif isinstance(op, XCumReduce):
        yield from ((variable, variable.type.dims.index(dim)) for dim in op.dims)
    elif isinstance(op, Scan) and op.info.n_mit_sot + op.info.n_sit_sot:
        yield variable, 0
    elif isinstance(op, CustomSymbolicDistRV):
        inner = ordered(op.inner_outputs, all_inputs)
        if any(v.owner and any(time_axes(v)) for v in inner):
            yield from ((variable, axis) for axis in range(getattr(variable, "ndim", 0)))
    elif isinstance(operation(variable), Convolve1d):
        yield variable, variable.ndim - 1
    elif isinstance(op, Subtensor):  # a lag, as in `shock[:-1]`
        cuts = enumerate(op.idx_list)
        yield from ((inputs[0], k) for k, c in cuts if isinstance(c, slice) and c != slice(None))
    elif isinstance(op, Elemwise) and variable.dtype.startswith("float"):  # `slope * arange(n)`
        counters = ordered(inputs, _integer_operands)
        yield from ((v, 0) for v in counters if isinstance(operation(v), ARange))


def _integer_operands(variable: Any) -> Iterable[Any]:
    arithmetic = variable.owner and isinstance(variable.owner.op, Elemwise | DimShuffle)
    if not arithmetic or isinstance(operation(variable), ps.EQ):
        return ()
    return [
        v
        for v in all_inputs(variable)
        if "float" not in v.dtype or isinstance(operation(v), ARange)
    ]


def _require_every_step(merged: Merged, key: Key, series: Any) -> None:
    axis, above = merged.axes[key], lineage([series])
    read = [data for data in above & merged.values.keys() if key in merged.change.keys[data]]
    if key not in merged.steps:
        known, inputs = merged.change.known_labels(key), [merged.values[v].squeeze() for v in read]
        if (steps := future_steps(known, axis.added, str(key), inputs)) is not None:
            raise SkippedStepsError(key, steps)
    elif names := sorted(data.name for data in merged.padded.intersection(read)):
        raise ValueError(
            f"The series reads {quoted(names)} at every step of {axis.name}, so none can be "
            "skipped. Pass all the labels up to the last that you want, with their data."
        )


def is_summary(before: Node, after: Node, reads: Collection[Any]) -> bool:
    """Whether this is the like of ``x.mean()``: a constant of the data that keeps its shape."""
    if after.sources or after.dtype == object or not (reads or after.dtype == FLOAT):
        return False
    return after.shape == before.shape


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


def require_old_rows(merged: Merged, name: str, growth: int) -> None:
    """Raise if an axis that grows by so much holds only witnesses of its old positions."""
    for key, axis in merged.axes.items():
        if axis.kind == "rows" and axis.growth == growth:
            raise EntangledError(name, key)


def require_told_apart(merged: Merged, rv: Any, growth: int) -> None:
    """Refuse unless it is certain which elements of a variable are new along a growing axis."""
    require_old_rows(merged, rv.name, growth)
    axes = {key: axis for key, axis in merged.axes.items() if axis.growth == growth}
    own = [a for a in axes.values() if a in merged.axes_of(rv)] or list(axes.values())
    if not own or not (all(a.kind == "labelled" for a in own) or _is_a_gp(merged.change, rv)):
        raise ValueError(_UNTOLD.format(rv.name))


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


def require_same_past(rv: Any, changing: set[Any], free: set[Any]) -> None:
    """Refuse to condition on old elements whose parents no longer have their fitted values."""
    if parents := lineage(rv.owner.inputs, free) & changing:
        raise ValueError(
            f"The new elements of '{rv.name}' follow from its old ones, which were fitted with "
            f"other values of {quoted(sorted(v.name for v in parents))} than the prediction has."
        )


def require_known_codes(change: Change, variable: Any, tracer: Tracer) -> None:
    """Refuse a negative code, which pandas gives an unseen level and NumPy reads as the last."""
    codes, inputs = [index for _, index in indices(variable)], all_inputs(variable)
    if codes and isinstance(operation(unwrapped(inputs[0])), Join):
        return  # a table may be given a last entry for just this purpose
    if isinstance(operation(variable), ps.EQ) and all(tracer(v).size > 1 for v in inputs):
        codes = list(inputs)
    for code in codes:
        before, after = change.traced.tracer(code), tracer(code)
        if after.sources or not (names := _given_in(change, code)):
            continue
        if (lowest := constant(after).min(initial=0)) < 0 <= constant(before).min(initial=0):
            raise ValueError(
                f"{names} gives the code {lowest:g}, which stands for no level of the model. List "
                "a new level in `coords`, and give its rows its position there."
            )


def require_within_boundary(
    change: Change, variable: Any, tracer: Tracer, evaluate: Callable[[Sequence[Node]], list[Array]]
) -> None:
    """Refuse inputs beyond the boundary of an HSGP, where its basis mirrors what lies inside."""
    if (found := _hsgp_input(variable)) is None or not (names := _given_in(change, found[0])):
        return
    before, after, boundary = evaluate([change.traced.tracer(found[0]), *map(tracer, found)])
    farthest = abs(after).max(initial=0)
    if farthest > max(boundary.max(), abs(before).max(initial=0)) * (1 + 1e-12):
        raise ValueError(
            f"{names} reaches {farthest:g} from the centre of an HSGP, beyond its boundary at "
            f"{boundary.max():g}. Fit the model with an `L` or `c` that covers the new inputs."
        )


def _hsgp_input(variable: Any) -> list[Any] | None:
    """Return ``x`` and ``L``, if this is PyMC's ``sin(sqrt(eigenvalues[:, d]) * (x + L))``."""
    if not isinstance(operation(variable), ps.Sin | ps.Cos):
        return None
    factors = _operands(all_inputs(variable)[0], ps.Mul)
    if len(factors) != 2 or not (roots := _operands(factors[0], ps.Sqrt)):
        return None
    terms = _operands(factors[1], ps.Add)
    return terms if len(terms) == 2 and _operands(roots[0], Subtensor) else None


def _operands(variable: Any, kind: type) -> list[Any]:
    variable = unwrapped(variable)
    return list(all_inputs(variable)) if isinstance(operation(variable), kind) else []


def _given_in(change: Change, variable: Any) -> str:
    return quoted(sorted(data.name for data in lineage([variable]) & change.given.keys()))


def joined[T](change: Change, read: Callable[[Merged], T], reuse: bool) -> T:
    """Return what `read` makes of old and new data together.

    Each axis is first taken for independent rows, which costs nothing for the rows of the fit.
    Where a check in `read` shows otherwise, the data is merged again: with all old positions, or
    with the steps that new labels skip. With `reuse`, new rows may take values from old ones.
    """
    whole: set[Key] = set()
    fixed: set[Key] = set()
    steps: dict[Key, pd.Index] = {}
    while True:
        merged = Merged(change, whole, fixed, steps, reuse)
        rows = {key for key, axis in merged.axes.items() if axis.kind == "rows"}
        try:
            return read(merged)
        except EntangledError as error:
            whole.add(error.key)
        except SkippedStepsError as error:
            steps[error.key] = error.steps
        except MisfitError:
            if not (reuse and (same := set(filter(merged.may_be_old, rows)))):
                raise
            fixed |= same
        except ReinterpretedError:
            if not (labelled := {key for key in rows if merged.known_positions(key) is not None}):
                raise
            whole |= labelled
