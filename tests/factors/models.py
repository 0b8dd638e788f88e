"""Problems of each structure. The last block of each is its likelihood."""

import numpy as np
from scipy import sparse

from pymc_lgs.problem.fixed import Block
from tests.factors.oracle import affine, differences, normal, parts, pick, problem


def eye(size):
    return sparse.eye_array(size, format="csr")


def regression(rows, columns, order="C", per_row=False, groups=0):
    rng, size = np.random.default_rng(0), 1 + columns + groups
    X = np.asarray(rng.normal(size=(rows, columns)), order=order)
    pieces = [(X, 1), (np.ones((rows, 1)), 0)]
    if groups:
        pieces.append((pick(1 + columns + rng.integers(groups, size=rows), size, 0.4), None))
    y = 2 + X @ rng.normal(size=columns) + 0.7 * rng.normal(size=rows)
    sd = rng.uniform(0.5, 1, rows) if per_row else 0.7
    return problem(normal(eye(size), 0.1, 2.0), normal(parts(size, *pieces), y, sd))


def wide(rows, columns, sd=0.5, intercept=False, walk=False):
    rng, size = np.random.default_rng(1), columns + intercept
    prior = differences(columns) if walk else eye(columns)
    pieces = [(rng.normal(size=(rows, columns)), 0)] + [(np.ones((rows, 1)), columns)] * intercept
    design = parts(size, *pieces)
    return problem(normal(parts(size, (prior, 0))), normal(design, rng.normal(size=rows), sd))


def kernel(points, observed=None, intercept=False):
    rng, size = np.random.default_rng(2), points + intercept
    x = np.sort(rng.uniform(0, 10, points))
    root = np.linalg.cholesky(np.exp(-np.abs(x[:, None] - x)) + 1e-6 * np.eye(points))
    root = root if observed is None else root[rng.permutation(points)[:observed]]
    pieces = [(root, 0)] + [(np.ones((len(root), 1)), points)] * intercept
    y = rng.normal(size=len(root))
    return problem(normal(eye(size)), normal(parts(size, *pieces), y, 0.3))


def walk(steps, order=1, step_sd=0.1, covariates=0, level=0.0):
    rng, size = np.random.default_rng(3), steps + covariates
    y = level + np.cumsum(0.1 * rng.normal(size=steps)) + rng.normal(size=steps)
    pieces = [(pick(np.arange(steps), size), None)]
    if covariates:
        pieces.append((rng.normal(size=(steps, covariates)), steps))
    prior = normal(differences(steps, order) @ pick(np.arange(steps), size), sd=step_sd)
    return problem(prior, normal(parts(size, *pieces), y))


def trend(steps):
    """A level and a slope, with all the levels before all the slopes."""
    change, previous = differences(steps), eye(steps)[:-1]
    moves = sparse.block_array([[change, -previous], [None, 3 * change]], format="csr")
    y = np.random.default_rng(4).normal(size=steps)
    return problem(normal(moves, sd=0.3), normal(pick(np.arange(steps), 2 * steps), y))


def crossed(rows, *levels):
    rng, size = np.random.default_rng(5), 1 + sum(levels)
    starts = 1 + np.cumsum([0, *levels])
    effects = sum(pick(s + rng.integers(n, size=rows), size, 0.5) for s, n in zip(starts, levels))
    design = parts(size, (effects, None), (np.ones((rows, 1)), 0))
    return problem(normal(eye(size)), normal(design, 3 + rng.normal(size=rows)))


def edges(side):
    change = differences(side)
    return sparse.vstack([sparse.kron(change, eye(side)), sparse.kron(eye(side), change)]).tocsr()


def field(side, by_partner=False, level=0.0):
    rng, size, change = np.random.default_rng(6), side**2, edges(side)
    seen = np.flatnonzero(rng.random(size) < 2 / 3)
    smooth = normal(change, sd=0.2)
    if by_partner:
        smooth = Block(affine(eye(size)), 25.0, affine(change.T @ change))
    return problem(smooth, normal(pick(seen, size), level + rng.normal(size=len(seen)), 0.5))


def icar(side, dense_sum=False):
    """An intrinsic field that sums to nearly zero, under a flat intercept."""
    areas, size = side**2, side**2 + 1
    total = np.ones((1, areas))
    total = parts(size, (total if dense_sum else sparse.csr_array(total), 0))
    design = parts(size, (eye(areas), 0), (np.ones((areas, 1)), areas))
    y = np.random.default_rng(7).normal(size=areas)
    smooth = normal(parts(size, (edges(side), 0)))
    return problem(smooth, normal(total, sd=0.001 * areas), normal(design, y))


def zero_sum(rows, groups):
    """Group effects less their mean, which stays a product of a column and a row."""
    rng, size = np.random.default_rng(8), groups + 1
    mean = sparse.csr_array(np.r_[0, np.full(groups, 1 / groups)][None])
    ones, effects = np.ones((rows, 1)), pick(1 + rng.integers(groups, size=rows), size)
    design = parts(size, (effects, None), (-ones, mean), (ones, 0))
    return problem(normal(eye(size), sd=2.0), normal(design, rng.normal(size=rows)))


def assorted(rows, size, seed=9):
    """Partners, negative weights, general mixings and a linear term."""
    rng = np.random.default_rng(seed)

    def scattered(count, entries):
        return sparse.random_array((count, size), density=entries / size, rng=rng, format="csr")

    def side():
        dense = (rng.normal(size=(rows, 3)), scattered(3, 2))
        return affine(parts(size, dense, (scattered(rows, 2), None)), rng.normal(size=rows))

    return problem(
        normal(eye(size), sd=0.2),
        Block(side(), rng.normal(size=rows) / rows, side()),
        Block(affine(scattered(rows, 1)), 1 / rows, side()),
        Block(side(), -0.1 / rows),
        Block(side(), rng.uniform(-0.1, 1, rows)),
        linear=rng.normal(size=size),
        constant=1.5,
    )
