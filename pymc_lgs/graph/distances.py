"""Squared distances by subtracting inputs.

PyMC's kernels expand the square instead, which keeps no digit for inputs such as timestamps.
"""

from typing import Any, NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape

# With more input dimensions than this, one matrix product beats a pass for each.
_MOST_DIFFERENCES = 8


class Distances(NamedTuple):
    """The squared distances between the rows of ``left * rates`` and of ``right * rates``."""

    left: Any
    right: Any
    rates: Any

    def exact(self, columns: int) -> Any:
        """Return them as a PyTensor matrix, given the number of columns."""
        centre = self.left.mean(axis=0, dtype="float64")
        left, right = ((rows - centre) * self.rates for rows in (self.left, self.right))
        if not 0 < columns <= _MOST_DIFFERENCES:
            lengths = pt.square(left).sum(axis=1)[:, None] + pt.square(right).sum(axis=1)
            return pt.maximum(lengths - 2 * (left @ right.T), 0.0)
        first, *others = (pt.square(left[:, k, None] - right[None, :, k]) for k in range(columns))
        return sum(others, first)


def expanded_distances(variable: Any) -> Distances | None:
    """Recognise what a kernel's `square_dist` makes: ``clip(-2 A B' + (|A|² + |B|²), 0, inf)``."""
    match _operands(variable, ps.Clip):
        case (total, lower, upper) if (_number(lower), _number(upper)) == (0, float("inf")):
            terms = _operands(total, ps.Add)
        case _:
            return None
    match [_operands(term, kind) for term, kind in zip(terms, (ps.Mul, ps.Add))]:
        case [(weight, product), (rows, columns)] if _number(weight) == -2 and len(terms) == 2:
            left, right = _summed_squares(rows, 1), _summed_squares(columns, 0)
        case _:
            return None
    match _operands(product, Dot):
        case (first, second) if first is left and _operands(second, DimShuffle) == [right]:
            return _unscaled(left, right) if second.owner.op.is_matrix_transpose else None
    return None


def _operands(variable: Any, kind: type) -> list[Any]:
    """Return the inputs of a variable that this kind of operation made, and otherwise none."""
    op = variable.owner and variable.owner.op
    made = isinstance(op, kind) or isinstance(getattr(op, "scalar_op", None), kind)
    return variable.owner.inputs if made else []


def _number(variable: Any) -> Any:
    value = pt.get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return None if isinstance(value, Variable) else value


def _summed_squares(variable: Any, short_axis: int) -> Any:
    """Return the matrix whose rows' squared lengths this column, or row, holds."""
    if variable.ndim != 2 or variable.type.shape[short_axis] != 1:
        return None
    for kind in (Reshape, Sum, ps.Sqr):
        if not (operands := _operands(variable, kind)):
            return None
        if kind is Sum and variable.owner.op.axis != (1,):
            return None
        variable = operands[0]
    return variable


def _unscaled(left: Any, right: Any) -> Distances:
    """Take out the inverse length scales, whose product with a timestamp is rounded already."""
    match _operands(left, ps.Mul), _operands(right, ps.Mul):
        case (rows, rates), (columns, same) if rates.type.shape[0] == 1:
            if equal_computations([rates], [same]):
                return Distances(rows, columns, rates)
    return Distances(left, right, 1.0)
