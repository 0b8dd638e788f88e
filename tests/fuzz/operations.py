"""Affine operations that add, scale and move elements. Each maps a draft and a twin to a twin."""

import numpy as np
import pytensor.tensor as pt

from tests.fuzz.parameters import coefficient, scale
from tests.fuzz.shaping import as_matrix, as_vector, at_most, broadcast, companion, with_axis
from tests.fuzz.twin import aligned, alike, derived, fixed, with_module


def shift(draft, x):
    offset = coefficient(draft, x.shape)
    return x + offset if draft.one_in(2) else offset - x


def multiply(draft, x):
    factor = coefficient(draft, x.shape)
    return x * factor if draft.one_in(2) else factor * x


def divide(draft, x):
    return x / scale(draft, x.shape)


def add(draft, x):
    other = companion(draft, draft.part_of(x.shape))
    return x + other if draft.one_in(2) else other - x


def outer_sum(draft, x):
    return as_vector(x)[:, None] + companion(draft, (draft.integer(1, 3),))


def disguised_identity(draft, x):
    spelling = draft.pick(
        lambda m, x: -x,
        lambda m, x: x**1,
        lambda m, x: (x + x + x) / 3,
        lambda m, x: x + m.ones_like(m.tanh(x)),
        lambda m, x: x.astype("float64").copy(),
    )
    return with_module(spelling, x)


def switch(draft, x):
    other = companion(draft, x.shape) if draft.one_in(2) else coefficient(draft, x.shape)
    test = coefficient(draft, x.shape)
    return with_module(lambda m, t, a, b: m.where(t > 0.05, a, b), test, x, other)


def _slice(draft, length):
    start = draft.integer(0, min(length - 1, 3))
    stop = length - draft.integer(0, min(length - 1 - start, 2))
    return draft.pick(
        slice(start, stop),
        slice(start - length, None),
        slice(start, None, 2),
        slice(None, None, -1),
        slice(stop - 1, None, -3),
    )


def _index(draft, shape, axis):
    """Return an index of any kind that selects at least one element."""
    rng, length, before = draft.rng, shape[axis], (slice(None),) * axis
    count = draft.length(draft.size.most_elements * length // np.prod(shape))
    match draft.step(["slice", "integer", "array", "table", "mask", "full mask", "pairs", "apart"]):
        case "slice":
            return (*before, *(_slice(draft, n) for n in shape[axis:]))
        case "integer":
            return (*before, draft.integer(-length, length - 1))
        case "array":
            return (*before, rng.integers(-length, length, count))
        case "table":
            return (*before, rng.integers(length, size=(2, 1 + count // 2)))
        case "mask":
            return (*before, _mask(rng, (length,)))
        case "full mask":
            return (_mask(rng, shape),)
        case "pairs":
            return tuple(rng.integers(n, size=count) for n in shape)
    return tuple(
        _slice(draft, n) if k == 1 else rng.integers(n, size=3) for k, n in enumerate(shape)
    )


def _mask(rng, shape):
    mask = rng.random(shape) < 0.6
    mask.flat[rng.integers(mask.size)] = True
    return mask


def index(draft, x):
    x, axis = with_axis(draft, x)
    return x[_index(draft, x.shape, axis)]


def take(draft, x):
    x, axis = with_axis(draft, x)
    count = draft.length(draft.size.most_elements * x.shape[axis] // x.size)
    places = draft.rng.integers(x.shape[axis], size=count)
    symbolic = draft.data(places).symbolic
    return derived(lambda x: pt.take(x, symbolic, axis), lambda x: np.take(x, places, axis), x)


def update(draft, x):
    x, axis = with_axis(draft, x)
    where, mode = _index(draft, x.shape, axis), draft.step(["set", "inc"])
    shape = np.empty(x.shape)[where].shape
    target = draft.pick(x, x, fixed(np.zeros(x.shape)))
    constant = target is x and draft.one_in(4)
    values = coefficient(draft, shape) if constant else companion(draft, draft.part_of(shape))
    if x.ndim == 1 and values.ndim == 1 and len(shape) == 2:
        # `np.add.at` misreads a vector that it should broadcast, so PyMC would be no reference.
        values = broadcast(values, shape)

    def numeric(target, values):
        target, values = aligned(target, values)
        result = target.copy()
        if mode == "set":
            result[where] = values
        else:
            np.add.at(result, where, values)
        return result

    updated = derived(lambda x, values: getattr(x[where], mode)(values), numeric, target, values)
    return updated if target is x else updated + x


def stack(draft, x):
    axis, other = draft.integer(0, x.ndim), companion(draft, x.shape)
    return with_module(lambda m, a, b: m.stack([a, b], axis=axis), x, other)


def stack_scalars(draft, x):
    x = as_vector(x)
    scalars = [x[draft.integer(0, x.size - 1)], coefficient(draft), companion(draft, ())]
    return with_module(lambda m, *parts: m.stack(parts), *scalars)


def concatenate(draft, x):
    x, axis = with_axis(draft, x)
    shape = (*x.shape[:axis], draft.integer(1, 3), *x.shape[axis + 1 :])
    other = companion(draft, shape) if draft.one_in(2) else draft.noise(shape)
    parts = draft.pick((other, x), (x, other), (x, other, x))
    return with_module(lambda m, *parts: m.concatenate(parts, axis=axis), *parts)


def split(draft, x):
    x, axis = with_axis(draft, x)
    cut = draft.integer(0, x.shape[axis] - 1)
    return derived(
        lambda v: pt.split(v, [cut, x.shape[axis] - cut], n_splits=2, axis=axis)[1],
        lambda v: np.split(v, [cut], axis)[1],
        x,
    )


def reshape(draft, x):
    return x.ravel() if x.ndim > 1 else as_matrix(draft, x)


def transpose(draft, x):
    x = x if x.ndim > 1 else as_matrix(draft, x)
    order = draft.rng.permutation(x.ndim).tolist() if x.ndim > 2 else [1, 0]
    return derived(lambda v: v.transpose(order), lambda v: v.transpose(*order, x.ndim), x)


def expand(draft, x):
    return broadcast(x, (draft.integer(1, 3), *x.shape))


def tile(draft, x):
    counts = [draft.integer(1, 2) for _ in range(max(x.ndim, 1))]
    return derived(lambda x: pt.tile(x, counts), lambda x: np.tile(x, [*counts, 1]), x)


def repeat(draft, x):
    x, axis = with_axis(draft, x)
    counts = draft.pick(2, np.append(1, draft.rng.integers(3, size=x.shape[axis] - 1)))
    return with_module(lambda m, x: m.repeat(x, counts, axis=axis), x)


def roll(draft, x):
    (x, axis), distance = with_axis(draft, x), draft.integer(-2, 2)
    return with_module(lambda m, x: m.roll(x, distance, axis=axis), x)


def diagonal(draft, x):
    if x.ndim == 2:
        return derived(pt.diagonal, lambda x: np.diagonal(x).T, x)
    x = as_vector(at_most(draft, x, 12))
    return derived(pt.diag, lambda v: np.eye(x.size)[..., None] * v, x)


def triangle(draft, x):
    x = as_matrix(draft, x)
    return derived(pt.tril, lambda v: np.tri(*x.shape)[..., None] * v, x)


def _reduction(draft, x, keepdims):
    x, axis = with_axis(draft, x)
    axes, name = draft.pick((axis,), tuple(range(x.ndim))), draft.step(["sum", "mean"])
    result = alike(lambda x: getattr(x, name)(axis=axes, keepdims=keepdims), x)
    return result / (x.size / result.size) ** 0.5 if name == "sum" else result


def reduce(draft, x):
    return _reduction(draft, x, keepdims=draft.one_in(3))


def weighted_sum(draft, x):
    return _reduction(draft, x * coefficient(draft, x.shape), keepdims=False)


def centre(draft, x):
    return x - _reduction(draft, x, keepdims=True)


def cumsum(draft, x):
    x, axis = with_axis(draft, x)
    spelling = draft.pick(axis, axis - x.ndim)
    steps = x * draft.pick(scale, coefficient)(draft, x.shape) if draft.one_in(2) else x
    sums = derived(lambda x: pt.cumsum(x, spelling), lambda x: np.cumsum(x, axis), steps)
    return sums / x.shape[axis] ** 0.5


def diff(draft, x):
    x, axis = with_axis(draft, x)
    order = min(draft.integer(1, 2), x.shape[axis] - 1)
    return with_module(lambda m, x: m.diff(x, order, axis=axis), x)


ARITHMETIC = [shift, multiply, divide, add, outer_sum, disguised_identity, switch]
INDEXING = [index, take, update]
MOVES = [stack, stack_scalars, concatenate, split, reshape, transpose, expand, tile, repeat, roll]
MOVES += [diagonal, triangle]
SUMS = [cumsum, cumsum, reduce, weighted_sum, centre, diff]
