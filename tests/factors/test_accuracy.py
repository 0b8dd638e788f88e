"""Ill-conditioned problems come out to eight digits, and impossible ones are refused."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pymc_lgs.errors import UnidentifiedError
from pymc_lgs.factors import choose
from pymc_lgs.factors.choose import solve
from pymc_lgs.problem.fixed import Block, LinearMap
from tests.factors import models
from tests.factors.oracle import Oracle, affine, differences, normal, parts, pick, problem


def line(rows=50, origin=0.0, level=0.0, sd=1.0, prior_sd=1e12, intercepts=1):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, rows)
    X = np.column_stack([np.ones((rows, intercepts)), origin + x, rng.normal(size=rows)])
    y = level + 0.01 * x + sd * rng.normal(size=rows)
    return problem(normal(np.eye(X.shape[1]), sd=prior_sd), normal(X, y, sd))


def centred_in_parts():
    rng = np.random.default_rng(0)
    x = 1e6 + rng.normal(size=(20_000, 1))
    design = parts(1, (x, 0), (np.ones_like(x), pick([0], 1, -1e6)))
    return problem(normal(design, x[:, 0] - 1e6 + rng.normal(size=len(x))))


def nearly_cancelling():
    stiff = np.array([[1e6, 1e6], [0.0, 1e6]]) / 3
    blocks = Block(affine(stiff, 0.1), 1.0), Block(affine(stiff, 0.1), -1 + 1e-12)
    return problem(normal(np.eye(2), 1.0), *blocks)


HARD = {
    "timestamps": lambda: line(origin=1.7e9),
    "many timestamps": lambda: line(20_000, origin=1.7e9),
    "days": lambda: line(20_000, origin=1e6),
    "responses near 1e9": lambda: line(level=1e9),
    "many responses near 1e9": lambda: line(20_000, level=1e9),
    "noise sd 1e-6": lambda: line(level=5.0, sd=1e-6),
    "everything at once": lambda: line(origin=1.7e9, level=1e9, sd=1e-6),
    "two intercepts, prior sd 1e3": lambda: line(prior_sd=1e3, intercepts=2),
    "two intercepts, prior sd 1e8": lambda: line(prior_sd=1e8, intercepts=2),
    "the same with many rows": lambda: line(20_000, prior_sd=1e8, intercepts=2),
    "wide, noise sd 1e-6": lambda: models.wide(5, 40, sd=1e-6),
    "stiff walk": lambda: models.walk(60, step_sd=1e-5),
    "very stiff walk": lambda: models.walk(60, step_sd=1e-10),
    "very stiff second-order walk": lambda: models.walk(60, 2, 1e-9, covariates=1),
    "walk near 1e9": lambda: models.walk(60, level=1e9),
    "partner near 1e9": lambda: models.field(6, by_partner=True, level=1e9),
    "parts that cancel": centred_in_parts,
    "blocks that cancel": nearly_cancelling,
}


@pytest.mark.parametrize("dense_up_to", [250, 0])
@pytest.mark.parametrize("name", HARD)
def test_eight_digits(name, dense_up_to, monkeypatch):
    monkeypatch.setattr(choose, "_ALWAYS_DENSE", dense_up_to)
    stated = HARD[name]()
    oracle, solution = Oracle(stated), solve(stated)
    oracle.check(solution, 1e-8)
    for block in stated.blocks:
        rows = block.residual.matrix.rows(slice(60))
        expected = oracle.variances(rows)
        assert_allclose(solution.variances(rows), expected, rtol=2e-8)
        assert_allclose(solution.covariance(rows).diagonal(), expected, rtol=2e-8)


@pytest.mark.parametrize("intercept", [False, True])
def test_wide_stays_low_rank_under_tiny_noise(intercept):
    stated = models.wide(10, 260, sd=1e-6, intercept=intercept)
    solution, reference = solve(stated), choose.by_extended_cholesky(stated)
    assert solution.method == "diagonal with a low-rank update"
    assert_allclose(solution.mean, reference.mean, atol=1e-9)
    assert_allclose(solution.log_normalizer, reference.log_normalizer, rtol=1e-9)
    for rows in (LinearMap.identity(stated.size), stated.blocks[-1].residual.matrix):
        assert_allclose(solution.variances(rows), reference.variances(rows), rtol=1e-8)


@pytest.mark.parametrize(("gap", "sd"), [(1.0, 1e-6), (1e-8, 1e-8)])
def test_wide_rows_that_differ_in_one_latent(gap, sd):
    rows = np.random.default_rng(0).normal(size=(6, 300))
    rows[0] = rows[1] + gap * np.eye(300)[0]
    stated = problem(normal(models.eye(300)), normal(rows, np.arange(6), sd))
    every, reference = LinearMap.identity(300), choose.by_extended_cholesky(stated)
    assert_allclose(solve(stated).variances(every), reference.variances(every), rtol=1e-8)


@pytest.mark.parametrize(
    ("order", "step_sd", "method"),
    [(1, 1e-3, "banded"), (1, 1e-8, "double-double"), (2, 1e-8, "double-double")],
)
def test_long_stiff_walk_matches_its_spectrum(order, step_sd, method):
    """A walk with reflecting ends is diagonal in the cosine basis."""
    from scipy.fft import dct, idct

    steps, change = 100_000, differences(100_000)
    y = np.random.default_rng(0).normal(size=steps)
    prior = normal(change if order == 1 else change.T @ change, sd=step_sd)
    solution = solve(problem(prior, normal(models.eye(steps), y)))
    angles = np.pi * np.arange(steps) / (2 * steps)
    roughness = (2 * np.sin(angles)) ** (2 * order)
    spectrum = 1 + roughness / step_sd**2
    assert solution.method.startswith(method)
    assert_allclose(solution.mean, idct(dct(y) / spectrum), atol=1e-11)
    first = (1 + 2 * (np.cos(angles) ** 2 / spectrum)[1:].sum()) / steps
    assert_allclose(solution.variances(LinearMap.identity(steps))[[0, -1]], first, rtol=1e-8)
    contrasts = solution.variances(prior.residual.matrix)
    assert_allclose(contrasts.sum(), (roughness / spectrum).sum(), rtol=1e-8)


def test_contrast_that_cancels_in_the_selected_inverse():
    stated = models.walk(3000, step_sd=1e-3)
    rows = LinearMap.of(differences(3000))
    solution, reference = solve(stated), choose.by_extended_cholesky(stated)
    assert solution.method == "banded Cholesky"
    assert_allclose(solution.variances(rows), reference.variances(rows), rtol=1e-8)


NIST = {"norris": 8, "pontius": 8, "longley": 8, "filip": 6} | {
    f"wampler{k}": 5 for k in range(1, 6)
}


@pytest.mark.parametrize(("name", "digits"), NIST.items())
def test_nist_certified_values(reference, name, digits):
    folder = reference / "published" / "nist"
    certified = json.loads((folder / "certified.json").read_text())[name]
    table = np.genfromtxt(folder / f"{name}.csv", delimiter=",", names=True)
    size, sd = len(certified["estimate"]), certified["residual_sd"]
    if name == "longley":
        X = np.column_stack([np.ones(len(table)), *(table[f"x{k}"] for k in range(1, 7))])
    else:
        X = table["x"][:, None] ** np.arange(size)
    stated = problem(normal(X, table["y"], sd or 1.0))
    solution = solve(stated)
    Oracle(stated).check(solution, 1e-8)
    assert_allclose(solution.mean, certified["estimate"], rtol=10.0**-digits)
    if sd:
        sds = np.sqrt(solution.variances(LinearMap.identity(size)))
        assert_allclose(sds, certified["sd_of_estimate"], rtol=10.0**-digits)


def flat_columns(*columns):
    x = np.random.default_rng(0).normal(size=(2, 100))
    return problem(normal(np.column_stack([column(*x) for column in columns]), x[0]))


def walk_with_flat_intercepts(steps):
    level, ones = pick(np.arange(steps), steps + 2), np.ones((steps, 2))
    design = parts(steps + 2, (level, None), (ones, steps))
    return problem(normal(level), normal(differences(steps) @ level), normal(design, 1.0))


UNIDENTIFIED = {
    "two intercepts": (
        lambda: flat_columns(lambda a, b: a**0, lambda a, b: a, lambda a, b: a**0),
        "'z0', 'z2'",
    ),
    "collinear to rounding": (
        lambda: flat_columns(
            lambda a, b: a, lambda a, b: a * b, lambda a, b: b, lambda a, b: a / 3 + b / 7
        ),
        "'z0', 'z2', 'z3'",
    ),
    "latent in no block": (lambda: problem(normal(pick([0, 2], 3))), "'z1'"),
    "no blocks": (lambda: problem(size=1), "'z0'"),
    "sparse, latent in no block": (
        lambda: problem(normal(pick(np.arange(1, 3000), 3000))),
        "'z0'",
    ),
    "sparse, two intercepts": (lambda: walk_with_flat_intercepts(3000), "'z3000', 'z3001'"),
    "indefinite": (
        lambda: problem(normal(np.eye(3)), Block(affine(pick([0], 3)), 4.0, affine(pick([2], 3)))),
        "'z0', 'z2'",
    ),
    "negative": (lambda: problem(Block(affine(np.eye(2)), np.array([1.0, -1.0]))), "'z1'"),
}


@pytest.mark.parametrize("name", UNIDENTIFIED)
def test_unidentified_variables_are_named(name):
    stated, names = UNIDENTIFIED[name]
    with pytest.raises(UnidentifiedError, match=f"identify {names}:"):
        solve(stated())


@pytest.mark.parametrize("side", [5, 20, 46])
def test_improper_field_is_refused(side):
    with pytest.raises(UnidentifiedError):
        solve(problem(normal(models.edges(side) / 3)))


def test_improper_problem_too_large_to_examine_is_refused():
    total = sparse.csr_array(np.r_[np.ones(20_000), 0, 0][None])
    stated = problem(*walk_with_flat_intercepts(20_000).blocks, normal(total))
    with pytest.raises(UnidentifiedError, match="20,002 latents takes too long"):
        solve(stated)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["values", "offset", "weights", "linear", "constant", "partner"])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "size"), [(5, 3), (9000, 3), (5, 400)])
def test_numbers_that_are_not_finite(rows, size, kind, where, bad):
    given = {name: np.ones(rows) for name in ("offset", "weights")}
    given |= {name: np.ones((rows, size)) for name in ("values", "partner")}
    given |= {"linear": np.ones(size), "constant": np.ones(1)}
    given[where].flat[0] = bad
    partner = affine(kind(given["partner"])) if where == "partner" else None
    block = Block(affine(kind(given["values"]), given["offset"]), given["weights"], partner)
    terms = {"linear": given["linear"], "constant": given["constant"][0]}
    with pytest.raises(FloatingPointError):
        solve(problem(normal(models.eye(size)), block, **terms))
