"""Images of a mode under the changes that often leave a likelihood nearly as it was."""

from collections.abc import Iterator
from itertools import combinations, islice
from math import prod

import numpy as np

from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.target import Target

_RATIOS = np.array([2, 3, 4, 5, 1 / 2, 1 / 3, 1 / 4, 1 / 5, 3 / 2, 2 / 3])
_MOST_LABELS = 12
_MOST_PAIRED = 30
_MOST_DIFFERENCES = 5
_MOST_ELEMENTS = 50_000
_FARTHEST, _BISECTIONS = 30.0, 32  # on the scale of arcsinh


def images(
    target: Target,
    point: Array,
    sds: Array,
    others: Array,
    seconds: float,
    rng: np.random.Generator,
) -> Array:
    """Return the images of a mode that lie beyond a valley, the highest first.

    They are the changes of sign, the swaps, the multiples and the fractions of the variables'
    values, and the steps that lead from one of the `others` to another. `sds` are the widths of the
    continuous coordinates.
    """
    size, blocks = len(point), _blocks(target)
    most = max(_MOST_ELEMENTS // size, 10)  # of each kind
    with np.errstate(all="ignore"):
        [values] = target.prior.values(point[None])
        groups = islice(_groups(blocks, size), most)
        wanted = [np.where(np.isin(np.arange(size), group), -values, values) for group in groups]
        # Changes of sign that lead from one mode to another are likely to do so from here too.
        signs = np.sign(target.prior.values(others))
        wanted[:0] = values * signs * signs[0]
        wanted += [values[order] for order in islice(_swaps(blocks, size), most)]
        for axis in range(min(size, most // len(_RATIOS), _MOST_PAIRED)):
            wanted.extend(values * np.where(np.arange(size) == axis, _RATIOS[:, None], 1))
        points = _coordinates(target, np.array(wanted), values, point)
    peaks = others[:_MOST_DIFFERENCES]
    # A step from the mode itself would only copy another, and pass for finding it a second time.
    steps = peaks[:, None] - peaks[(peaks != point).any(axis=1)]
    points = np.vstack([point + steps.reshape(-1, size), points])
    points = target.rounded(points[np.isfinite(points).all(axis=1)])
    gaps = np.abs(points - point)
    apart = (gaps[:, ~target.discrete] > 2 * sds).any(axis=1)
    points = points[apart | gaps[:, target.discrete].any(axis=1)]
    points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
    points = points[: target.affordable(seconds / 2, 4 * min(size, _MOST_PAIRED), 5000)]
    heights = target.height(points)
    order = np.argsort(-heights)[: np.count_nonzero(heights > -np.inf)]
    shares = rng.uniform(0.4, 0.6, (len(order), 1))
    between = target.height(point + shares * (points[order] - point))
    return points[order[between < heights[order]]]


def _blocks(target: Target) -> list[Array]:
    """Return the numbers of each variable's coordinates, in the variable's shape."""
    shapes = target.prior.shapes or (target.start.shape,)
    ends = np.cumsum([prod(shape) for shape in shapes])
    return [np.arange(end - prod(shape), end).reshape(shape) for shape, end in zip(shapes, ends)]


def _slices(blocks: list[Array]) -> dict[int, list[Array]]:
    """Return the variables by the length of each of their short axes, which is put first."""
    found: dict[int, list[Array]] = {}
    for block in blocks:
        for axis, length in enumerate(block.shape):
            if 1 < length <= _MOST_LABELS:
                found.setdefault(length, []).append(np.moveaxis(block, axis, 0).reshape(length, -1))
    return found


def _groups(blocks: list[Array], size: int) -> Iterator[Array]:
    """Yield the sets of coordinates that might change sign together, the likelier first."""
    yield from blocks
    for alike in _slices(blocks).values():
        yield from (part for each in alike for part in each)
        yield from np.hstack(alike)
    yield from (np.append(*pair) for pair in combinations(blocks[:_MOST_PAIRED], 2))
    if size <= _MOST_PAIRED:
        yield from (np.arange(*ends) for ends in combinations(range(size + 1), 2))
        yield from map(np.array, combinations(range(size), 2))
    else:
        yield from np.arange(size)[:, None]


def _swaps(blocks: list[Array], size: int) -> Iterator[Array]:
    """Yield orders of the coordinates in which two labels, variables or elements change places."""
    pairs: list[tuple[Array, ...]] = []
    for alike in _slices(blocks).values():
        for rows in (np.hstack(alike), *alike):
            pairs.extend(combinations(rows, 2))
    # Components may be written out one after the other, or one parameter after the other.
    for first, second in combinations(range(size * (size <= _MOST_PAIRED)), 2):
        for run in range(1, min(second - first, size - second, 3) + 1):
            pairs.append((first + np.arange(run), second + np.arange(run)))
    for left, right in pairs:
        order = np.arange(size)
        order[left], order[right] = right, left
        yield order


def _coordinates(target: Target, wanted: Array, values: Array, point: Array) -> Array:
    """Return points that have the wanted values, or NaN. `point` has the given `values`."""
    changed, guess = wanted != values, np.zeros(wanted.shape)
    for step in _FARTHEST / 2.0 ** np.arange(1, _BISECTIONS + 1):
        found = target.prior.values(np.where(changed, np.sinh(guess), point))
        guess += np.where(found < wanted, step, -step)
    missed = ~np.isclose(found, wanted, rtol=1e-3, atol=1e-6) & ~target.discrete
    guess = np.where(target.discrete, wanted, np.where(missed, np.nan, np.sinh(guess)))
    return np.where(changed, guess, point)
