"""Everything that is read from PyMC and PyTensor beyond their public names.

`tests/graph/test_internals.py` checks each assumption.
"""

from typing import Any

from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle


def printed_name(op: Any) -> str:
    """Return the name under which a distribution's operation is shown."""
    return getattr(op, "_print_name", [type(op).__name__])[0]


def support_shape(apply: Any) -> list[Any]:
    """Return the lengths of one draw of a `RandomVariable`, as PyTensor variables."""
    parameters = apply.inputs[2:]
    shapes = [variable.shape for variable in parameters]
    return list(apply.op._supp_shape_from_params(parameters, param_shapes=shapes))


def is_covariance_from_chol(product: Any) -> bool:
    """Whether a matrix product is the ``L @ L.T`` that PyMC makes of ``chol=L``."""
    left, right = product.inputs
    # PyMC marks the factor by an assumption, and did so by a tag before 6.5.2.
    facts = getattr(left.owner and left.owner.op, "assumptions", ())
    assumed = any(getattr(key, "name", key) == "lower_triangular" for key, _ in facts)
    return (
        (assumed or getattr(left.tag, "lower_triangular", False))
        and right.owner is not None
        and isinstance(right.owner.op, DimShuffle)
        and right.owner.op.is_matrix_transpose
        and right.owner.inputs[0] is left
    )


def is_zero_sum_check(variable: Any) -> bool:
    """Whether a variable is the support check in the density of a ZeroSumNormal."""
    op = variable.owner and variable.owner.op
    return isinstance(op, CheckAndRaise) and op.msg == "mean(value, axis=n_zerosum_axes) = 0"
