"""What the variables of a PyTensor graph are computed from."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import pytensor.scalar as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables
from pytensor.xtensor.indexing import Index

from pymc_lgs.graph.node import ordered

FACTORED = "The kernel was factored for other inputs. Use `lgs.predict`, or call `to_pymc` again."
"""Marks the check on a constant root. Its last condition reads the shape of the kernel matrix."""


def all_inputs(variable: Any) -> Sequence[Any]:
    """Return the inputs of the operation that gives a variable."""
    return variable.owner.inputs if variable.owner else ()


def is_shared_array(variable: Any) -> bool:
    """Whether a variable holds numbers that the user can replace."""
    return isinstance(variable, SharedVariable) and hasattr(variable.type, "dtype")


def operation(variable: Any) -> Any:
    """Return the operation that gives a variable, without the wrapper that broadcasts it."""
    op = variable.owner and variable.owner.op
    return getattr(op, "core_op", getattr(op, "scalar_op", op))


def value_inputs(variable: Any) -> Sequence[Any]:
    """Return the inputs of which more than the shape matters."""
    op = operation(variable)
    if isinstance(op, Shape | Shape_i):
        return ()
    return all_inputs(variable)[isinstance(op, ps.Second) :]


def lineage(outputs: Iterable[Any], stop: Container[Any] = ()) -> set[Any]:
    """Return `outputs` and the variables whose values they read, going no further than `stop`."""
    return set(ordered(outputs, lambda v: () if v in stop else value_inputs(v)))


def unwrapped(variable: Any) -> Any:
    """Return what a variable is a view, a cast or a transpose of."""
    while isinstance(operation(variable), TypeCastingOp | DimShuffle | SpecifyShape | ps.Cast):
        variable = variable.owner.inputs[0]
    return variable


def indices(variable: Any) -> Iterator[tuple[int, Any]]:
    """Yield each axis that an indexing operation picks from, with the index."""
    op, (_, *inputs) = operation(variable), all_inputs(variable) or [None]
    if isinstance(op, Subtensor | AdvancedSubtensor):
        inputs = unflatten_index_variables(inputs, op.idx_list)
    elif not isinstance(op, Index):
        return
    yield from ((axis, index) for axis, index in enumerate(inputs) if hasattr(index, "dtype"))


def factored_kernel(variable: Any) -> Any:
    """Return the kernel matrix, if this is the constant root that a builder has made of one."""
    op = operation(variable)
    if not isinstance(op, CheckAndRaise) or op.msg != FACTORED:
        return None
    below = ordered(variable.owner.inputs[-1:], all_inputs)
    return [v for v in below if isinstance(operation(v), Shape)][-1].owner.inputs[0]


def kernel_inputs(variable: Any) -> set[Any]:
    """Return what the covariance is computed from, if this is an MvNormal or a root of one."""
    if isinstance(operation(variable), Cholesky | MvNormalRV):
        return lineage(variable.owner.inputs[-1:])
    return set() if (kernel := factored_kernel(variable)) is None else lineage([kernel])
