"""PyTensor expressions, each with a NumPy function that computes the same thing.

NumPy values carry one extra axis, the last, over many points at once. Indices and non-negative
axes therefore mean the same on both sides. The extra axis has length 1 where all points agree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt


@dataclass(eq=False)
class Twin:
    symbolic: Any
    compute: Callable
    shape: tuple

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return prod(self.shape)

    def __call__(self, points):
        """Evaluate at a dict of the free variables' values, which also serves as the cache."""
        if self not in points:
            points[self] = self.compute(points)
        return points[self]

    def __getitem__(self, index):
        return alike(lambda x: x[index], self)

    def __add__(self, other):
        return alike(lambda x, y: x + y, self, other)

    def __sub__(self, other):
        return alike(lambda x, y: x - y, self, other)

    def __mul__(self, other):
        return alike(lambda x, y: x * y, self, other)

    def __truediv__(self, other):
        return alike(lambda x, y: x / y, self, other)

    def reshape(self, *shape):
        return derived(lambda x: x.reshape(shape), lambda x: x.reshape(*shape, x.shape[-1]), self)

    def ravel(self):
        return derived(lambda x: x.ravel(), flat, self)


def fixed(value, symbolic=None):
    array = np.asarray(value, float)
    symbolic = pt.as_tensor(value) if symbolic is None else symbolic
    return Twin(symbolic, lambda points: array[..., None], array.shape)


def derived(symbolic, numeric, *operands):
    operands = [x if isinstance(x, Twin) else fixed(x) for x in operands]
    with np.errstate(all="ignore"):
        shape = numeric(*(np.ones((*x.shape, 1)) for x in operands)).shape[:-1]
    return Twin(
        symbolic(*(x.symbolic for x in operands)),
        lambda points: numeric(*(x(points) for x in operands)),
        shape,
    )


def alike(function, *operands):
    """Apply code that reads the same in PyTensor and NumPy."""
    return derived(function, function, *operands)


def with_module(function, *operands):
    """Apply code that reads the same given `pt` or `np` as its first argument."""
    return derived(lambda *x: function(pt, *x), lambda *x: function(np, *aligned(*x)), *operands)


def flat(array):
    return array.reshape(-1, array.shape[-1])


def aligned(*arrays):
    count = max(array.shape[-1] for array in arrays)
    return [np.broadcast_to(array, (*array.shape[:-1], count)) for array in arrays]


def contract(subscripts, left, right):
    """`np.einsum` of two arrays that end in the axis over points."""
    first, second, result = subscripts.replace("->", ",").split(",")
    if left.shape[-1] == 1:
        return np.einsum(f"{first},{second}Z->{result}Z", left[..., 0], right, optimize=True)
    if right.shape[-1] == 1:
        return contract(f"{second},{first}->{result}", right, left)
    return np.einsum(f"{first}Z,{second}Z->{result}Z", left, right)


def product(subscripts, symbolic, left, right):
    return derived(symbolic, lambda x, y: contract(subscripts, x, y), left, right)
