"""Everything that is read from PyMC and PyTensor beyond their public names.

`tests/graph/test_internals.py` checks each assumption.
"""

from typing import Any

from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable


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


def has_users_density(op: Any) -> bool:
    """Whether a distribution's density is a user's function, which PyMC did not derive."""
    if isinstance(op, CustomDistRV | CustomSymbolicDistRV):
        return type(op) in _logprob.registry
    is_foreign = not type(op).__module__.startswith(("pytensor.", "pymc."))
    return is_foreign and type(op) in _logprob.registry


def _default(rv: Any) -> Any:
    op = getattr(rv.owner.op, "core_op", rv.owner.op)
    # PyMC would warn about a mixture, and reads the inputs of the others as plain tensors.
    readable = op is rv.owner.op or isinstance(op, RandomVariable)
    return _default_transform(op, rv) if readable and not isinstance(op, MixtureRV) else None


def default_transform_name(rv: Any) -> str | None:
    """Return the name of the transform that PyMC gives a distribution, if it gives one."""
    return getattr(_default(rv), "name", None)


def is_default_transform(transform: Any, rv: Any) -> bool:
    """Whether a transform is known to be the one that covers a distribution's support."""
    if isinstance(rv.owner.op, MixtureRV):
        return all(is_default_transform(transform, part) for part in rv.owner.inputs[2:])
    if (default := _default(rv)) is None or not type(transform).__module__.startswith("pymc."):
        return False
    # An interval's bounds are a closure, which is made anew each time from the same code.
    ours, theirs = (getattr(getattr(t, "args_fn", 0), "__code__", 0) for t in (transform, default))
    return transform.name == default.name and ours is theirs


def is_zero_sum_check(variable: Any) -> bool:
    """Whether a variable is the support check in the density of a ZeroSumNormal."""
    op = variable.owner and variable.owner.op
    return isinstance(op, CheckAndRaise) and op.msg == "mean(value, axis=n_zerosum_axes) = 0"
