"""Problems shaped as the analyzer emits them, each with a typical vector of coefficients."""

from typing import NamedTuple

import numpy as np

from pymc_lgs.problem.parametric import (
    CONSTANT,
    CoefficientMatrix,
    DenseProduct,
    Entries,
    ParametricBlock,
    ParametricMap,
    ParametricProblem,
)


class Case(NamedTuple):
    problem: ParametricProblem
    reference: np.ndarray

    def points(self, count, spread=0.2, seed=1):
        noise = np.random.default_rng(seed).normal(0, spread, (count, len(self.reference)))
        noise[:, 0] = 0
        return self.reference * np.exp(noise)


def entries(rows, *terms):
    """Each term is (column, value, coefficient) and has an entry in every row."""
    row = np.arange(rows)
    return Entries.joined([Entries(*np.broadcast_arrays(row, *term)) for term in terms])


def form(rows, *terms, products=()):
    return ParametricMap(rows, entries(rows, *terms), tuple(products))


def diagonal(columns, value=1.0, coefficient=0):
    return form(len(columns), (np.asarray(columns), value, coefficient))


def times(matrix, inner, coefficient=None):
    every = np.arange(matrix.shape[0])
    return DenseProduct(Entries(every, every, np.ones(len(every)), coefficient), matrix, inner)


def case(size, blocks, coefficients, remainder=None):
    blocks = tuple(
        ParametricBlock(each, 1.0) if isinstance(each, ParametricMap) else each for each in blocks
    )
    remainder = remainder or form(1, (CONSTANT, -3.0, 1))
    reference = np.array([1.0, *coefficients])
    return Case(
        ParametricProblem(size, len(reference), blocks, remainder, lambda _: ["z"]), reference
    )


def linear_model(X, y, intercept_sd=5.0, slope_sd=2.0):
    """Coefficient 1 is 1 / sigma."""
    rows, columns = X.shape
    slopes = times(X, diagonal(1 + np.arange(columns), -1.0, 1))
    data = form(rows, (CONSTANT, y, 1), (0, -1.0, 1), products=[slopes])
    prior = diagonal(np.arange(columns + 1), 1 / np.r_[intercept_sd, np.full(columns, slope_sd)])
    return case(columns + 1, [prior, data], [1.4])


def _data(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, 2 + X @ rng.normal(size=columns) / np.sqrt(columns) + 0.7 * rng.normal(size=rows)


def regression(rows=2000, columns=24):
    return linear_model(*_data(rows, columns))


def shrinkage(rows=80, columns=20, scales=1, centred=False):
    """Ridge regression with one unknown scale, or a horseshoe with one for each column."""
    X, y = _data(rows, columns)
    slopes, scale = 1 + np.arange(columns), 2 + np.arange(columns) % scales
    inner = diagonal(slopes, -1.0, 1 if centred else scale)
    data = form(rows, (CONSTANT, y, 1), (0, -1.0, 1), products=[times(X, inner)])
    prior = form(columns, (slopes, 1.0, scale if centred else 0), (CONSTANT, 0.1, 1))
    blocks = [form(1, (0, 0.2, 0), (CONSTANT, -0.4, 0)), prior, data]
    return case(columns + 1, blocks, [1.4, *np.linspace(0.5, 1.5, scales)])


def noise_by_group(rows=600, columns=12, groups=3, in_weights=False):
    X, y = _data(rows, columns)
    noise = 1 + np.arange(rows) % groups
    inner = diagonal(1 + np.arange(columns), -1.0)
    if in_weights:
        plain = form(rows, (CONSTANT, y, 0), (0, -1.0, 0), products=[times(X, inner)])
        data = ParametricBlock(plain, np.linspace(0.5, 2, rows), noise)
    else:
        data = form(rows, (CONSTANT, y, noise), (0, -1.0, noise), products=[times(X, inner, noise)])
    return case(columns + 1, [diagonal(range(columns + 1), 0.5), data], np.linspace(1, 2, groups))


def lagged_errors(rows=200, columns=5, scales=1):
    """Regression with AR(1) errors. Each scale has two coefficients: 1 / sigma, rho / sigma."""
    X, y = _data(rows + 1, columns)
    now = 1 + 2 * (np.arange(rows) % scales)
    select = entries(rows, (np.arange(rows) + 1, 1.0, now), (np.arange(rows), -1.0, now + 1))
    slopes = DenseProduct(select, X, diagonal(range(columns), -1.0))
    data = form(rows, (CONSTANT, y[1:], now), (CONSTANT, -y[:-1], now + 1), products=[slopes])
    return case(columns, [diagonal(range(columns), 0.5), data], np.tile([1.4, 0.8], scales))


def negated(build):
    """The same problem, its priors having a negative weight and a negative coefficient."""
    problem, reference = build()
    prior = problem.blocks[0]._replace(weights=-1.0, coefficient=len(reference))
    return case(problem.size, [prior, *problem.blocks[1:]], [*reference[1:], -1.3])


def all_dense(size=30):
    """Even the linear term passes through a matrix of coefficients, so nothing can be reduced."""
    matrix, inner = CoefficientMatrix(1, (size, size)), diagonal(range(size))
    every = np.arange(size)
    total = DenseProduct(Entries(0 * every, every, np.ones(size)), matrix, inner)
    data = form(size, (CONSTANT, 1.0, 0), products=[times(matrix, inner)])
    remainder = form(1, (CONSTANT, 1.0, 0), products=[total])
    return case(size, [data], (np.eye(size) + 0.01).ravel(), remainder)


def crossed(rows=1500, users=150, items=40, centred=False, data=None):
    """The coefficients are 1 / sigma and then each factor's sd / sigma, or 1 / sd if centred."""
    rng = np.random.default_rng(0)
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    y = (
        3
        + rng.normal(0, 0.5, users)[user]
        + rng.normal(0, 0.3, items)[item]
        + rng.normal(size=rows)
    )
    user, item, y = data or (user, item, y)
    size = 1 + users + items
    effects = [(1 + user, -1.0, 1 if centred else 2), (1 + users + item, -1.0, 1 if centred else 3)]
    if not centred:
        prior = diagonal(range(size), np.r_[0.2, np.ones(size - 1)])
        return case(
            size, [prior, form(rows, (CONSTANT, y, 1), (0, -1.0, 1), *effects)], [1, 0.5, 0.3]
        )
    priors = [
        diagonal([0], 0.2),
        form(users, (1 + np.arange(users), 1.0, 2), (0, -1.0, 2)),
        diagonal(range(1 + users, size), 1.0, 3),
    ]
    return case(size, [*priors, form(rows, (CONSTANT, y, 1), *effects)], [1, 2, 3.3])


def balanced(kind, centred=False):
    """Many groups with equally many rows, whose effects are exchangeable."""
    row = np.arange(660)
    user, item = {
        "nested": (row % 220, row % 220 // 55),
        "uneven": (np.where(row < 600, row % 220, row % 7), 0 * row),
        "complete": (row % 220, row // 220),
    }[kind]
    y = np.random.default_rng(0).normal(3, 1, len(row))
    return crossed(len(row), 220, item.max() + 1, centred, (user, item, y))


def alone(groups=210):
    """Nothing but one exchangeable class."""
    y = np.random.default_rng(0).normal(size=groups)
    data = form(groups, (CONSTANT, y, 1), (np.arange(groups), -1.0, 1))
    return case(groups, [diagonal(range(groups), 1.0, 2), data], [1.2, 0.7])


def weighted_groups(rows=400, columns=16, groups=200):
    """A weight for each row, over dense columns and the effects of groups with an sd."""
    X, y = _data(rows, columns)
    effects = (columns + np.arange(rows) % groups, -1.0, 1)
    slopes = times(X, diagonal(range(columns), -1.0))
    residual = form(rows, (CONSTANT, y, 0), effects, products=[slopes])
    data = ParametricBlock(residual, np.linspace(0.5, 2, rows), 2 + np.arange(rows))
    size = columns + groups
    return case(size, [diagonal(range(size), 0.5), data], [0.6, *np.linspace(1, 2, rows)])


def autoregression(steps=150, level=0.0, share=0.25):
    """The coefficients are 1 / sigma, 1 / sd and one that multiplies a share of the lag."""
    rng = np.random.default_rng(0)
    y = level + np.cumsum(0.1 * rng.normal(size=steps)) + rng.normal(size=steps)
    step = np.arange(steps)
    prior = form(steps - 1, (step[1:], 1.0, 2), (step[:-1], share - 1, 2), (step[:-1], -share, 3))
    return case(steps, [prior, form(steps, (CONSTANT, y, 1), (step, -1.0, 1))], [1, 10, 10])


def lattice(side=12):
    """A proper CAR prior, written with a partner, and an ICAR one, written with weights."""
    node = np.arange(side**2).reshape(side, side)
    first = np.r_[node[1:].ravel(), node[:, 1:].ravel()]
    second = np.r_[node[:-1].ravel(), node[:, :-1].ravel()]
    y = np.random.default_rng(0).normal(size=side**2)
    blocks = [
        ParametricBlock(form(len(first), (first, 1.0, 0), (second, -1.0, 0)), 1.0, 2),
        ParametricBlock(diagonal(first), -2.0, 3, diagonal(second)),
        form(side**2, (CONSTANT, y, 1), (node.ravel(), -1.0, 1)),
    ]
    return case(side**2, blocks, [2, 3, 0.1])


def gaussian_process(points=25, marginal=False):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, points))
    y = np.sin(x) + 0.3 * rng.normal(size=points)
    kernel = np.exp(-np.abs(x[:, None] - x))
    matrix = CoefficientMatrix(2, (points, points))
    if marginal:
        root = np.linalg.inv(np.linalg.cholesky(kernel + 0.1 * np.eye(points)))
        line = times(np.vander(x, 3), diagonal(range(3), -1.0))
        inner = form(points, (CONSTANT, y, 0), products=[line])
        data = form(points, products=[times(matrix, inner)])
        return case(3, [diagonal(range(3)), data], [1, *root.ravel()])
    data = form(
        points, (CONSTANT, y, 1), products=[times(matrix, diagonal(range(points), -1.0, 1))]
    )
    return case(points, [diagonal(range(points)), data], [3, *np.linalg.cholesky(kernel).ravel()])


def random_family(seed):
    """Any mix of the features of a form, under a prior that keeps the whole definite."""
    rng = np.random.default_rng(seed)
    size, scalars = int(rng.choice([1, 4, 15, 40])), 6
    count = scalars + 64

    def ids(length):
        choices = [None, np.full(length, rng.integers(scalars)), rng.integers(scalars, size=length)]
        return choices[rng.integers(3)]

    def some(rows, low, high, length):
        row, column = rng.integers(rows, size=length), rng.integers(low, high, length)
        return Entries(row, column, rng.normal(size=length), ids(length))

    def product(rows, depth):
        shape = (int(rng.choice([min(rows, 8), 3])), int(rng.integers(1, 9)))
        matrix = CoefficientMatrix(scalars, shape) if rng.random() < 0.3 else rng.normal(size=shape)
        select = some(rows, 0, shape[0], rng.integers(rows + 1))
        if rng.random() < 0.6:
            select = Entries(np.arange(rows), np.arange(rows) % shape[0], np.ones(rows), ids(rows))
        return DenseProduct(select, matrix, any_form(shape[1], depth + 1))

    def any_form(rows, depth=0):
        products = tuple(product(rows, depth) for _ in range(rng.integers(3 - depth)))
        own = some(rows, CONSTANT, size, rng.integers(2 * rows + 1))
        return ParametricMap(rows, own._replace(value=own.value / 4**depth), products)

    blocks = [diagonal(range(size), 3.0, 1)]
    for rows in rng.choice([1, 6, 50, 700], rng.integers(1, 4)):
        weights = rng.uniform(0.5, 1, rows if rng.random() < 0.5 else None) / rows
        coefficient = ids(rows)
        block = ParametricBlock(any_form(rows), weights, 2 if coefficient is None else coefficient)
        if rng.random() < 0.3:
            block = block._replace(weights=-1e-3 * weights, partner=any_form(rows))
        blocks.append(block)
    return case(size, blocks, rng.uniform(0.5, 1, count - 1), any_form(1))
