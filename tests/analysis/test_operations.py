"""Each affine spelling is solved exactly, and its near miss is refused."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as pts
import pytensor.tensor as pt
import pytest
from scipy import sparse

import pymc_lgs as lgs
from tests.oracle import assert_matches

rng = np.random.default_rng(0)
X, TALL, WIDE = rng.normal(size=(5, 6)), rng.normal(size=(600, 6)), rng.normal(size=(6, 40))
A = rng.normal(size=(6, 6)) + 3 * np.eye(6)
SPD = A @ A.T
w, index = rng.normal(size=6), np.array([0, 2, 2, 5, 1, 0, 0])
mask = w > 0
SPARSE = sparse.csr_matrix(X * (X > 0))


def grid(z):
    return z.reshape((2, 3))


def scan(step, **arguments):
    return pytensor.scan(step, return_updates=False, **arguments)


# name: (an affine function of six latents, a near miss)
PAIRS = {
    "arithmetic": (lambda z: -(2.3 * z - w) / 1.7 + z[0], lambda z: z + 1e-4 * z**3),
    "division": (lambda z: z / w, lambda z: w / (z + 9)),
    "first power": (lambda z: z**1, lambda z: z**2),
    "matmul": (lambda z: X @ z, lambda z: X @ (z * z)),
    "tall": (lambda z: TALL @ z + z[0], lambda z: pt.tanh(TALL @ z)),
    "tall gathered": (lambda z: (TALL @ z)[index] * index, lambda z: abs(TALL @ z)[index]),
    "tall summed": (lambda z: (TALL * z).sum(axis=1), lambda z: (TALL * z).max(axis=1)),
    "stack summed": (
        lambda z: pt.stack([z[k] * TALL[:, k] for k in range(3)], 1).sum(axis=1),
        lambda z: pt.stack([z, z[::-1]]).prod(axis=0),
    ),
    "join summed": (lambda z: pt.concatenate([grid(z), X[:1, :3]]).sum(0), lambda z: z**3),
    "broadcast and summed": (
        lambda z: (X[:, :2, None] * grid(z)).sum(axis=1) + (grid(z).T[:, None] * X[:, :2]).sum(2).T,
        lambda z: (grid(z).T[:, :, None] * grid(z)).sum(axis=1),
    ),
    "tall twice": (lambda z: WIDE.T @ (WIDE @ (WIDE.T @ z + 1)) / 40, lambda z: z @ z),
    "from the right": (lambda z: z @ WIDE, lambda z: z @ (z[:, None] * w)),
    "many vectors": (lambda z: TALL[:50, :2] @ grid(z), lambda z: grid(z).T @ grid(z)),
    "batched": (lambda z: X.reshape(5, 3, 2) @ grid(z), lambda z: pt.linalg.det(grid(z)[:, :2])),
    "einsum": (
        lambda z: pt.einsum("nij,ij->n", X.reshape(5, 2, 3), grid(z)),
        lambda z: pt.einsum("ij,ij->i", grid(z), grid(z)),
    ),
    "einsum outer": (lambda z: pt.einsum("j,ij->ji", w[:3], grid(z)), lambda z: z * z[::-1]),
    "tensordot": (lambda z: pt.tensordot(X.reshape(5, 2, 3), grid(z)), lambda z: z.prod()),
    "kron": (lambda z: pt.linalg.kron(X[:2, :2], grid(z)), lambda z: pt.outer(z, z)),
    "slices": (lambda z: z[::-2] + z[1:4], lambda z: pt.sort(z)),
    "indices": (lambda z: z[index], lambda z: z[pt.argmax(z)]),
    "pairs": (lambda z: grid(z)[index % 2, index % 3], lambda z: grid(z)[0] * grid(z)[1]),
    "mask": (lambda z: z[mask], lambda z: z[z > 0].sum()),
    "set": (lambda z: pt.zeros(6)[[4, 0, 2]].set(z[3:]), lambda z: z[0].set(pt.exp(z[1]))),
    "inc": (lambda z: z[index[:6]].inc(z * w), lambda z: z[index[:6]].inc(pt.sign(z))),
    "inc broadcast": (lambda z: grid(z)[:, 1:].inc(z[0]), lambda z: pt.floor(z)),
    "stack": (lambda z: pt.stack([z[0], 1.5, z[3] - z[1]]), lambda z: pt.stack([z[0], z.min()])),
    "join": (lambda z: pt.concatenate([w, z, -z]), lambda z: pt.concatenate([z, pt.sin(z)])),
    "split": (lambda z: pt.split(z, [2, 4], n_splits=2)[1], lambda z: pt.round(z)),
    "transpose": (lambda z: grid(z).T.ravel() * w, lambda z: z.astype("int64") * 1.0),
    "tile": (lambda z: pt.tile(grid(z), (2, 2)), lambda z: pt.maximum(z, 0)),
    "repeat": (lambda z: pt.repeat(z, [1, 0, 2, 1, 3, 1]), lambda z: pt.softplus(z)),
    "roll and diff": (lambda z: pt.diff(pt.roll(z, 2)), lambda z: pt.special.softmax(z, axis=0)),
    "pad": (lambda z: pt.pad(z, 1, mode="edge"), lambda z: pt.pad(z, 2, mode="maximum")),
    "diagonals": (lambda z: pt.diag(pt.diag(z) @ A) + pt.trace(A * z), lambda z: z.std()),
    "triangle": (lambda z: pt.tril(A * z), lambda z: pt.linalg.inv(A + pt.diag(z))),
    "sums": (lambda z: grid(z).sum(0) - z.mean(), lambda z: z - z.var()),
    "cumsum": (lambda z: grid(z).cumsum(axis=1), lambda z: z.cumprod()),
    "long cumsum": (lambda z: (WIDE.T @ z).cumsum() / 9, lambda z: pt.exp(z).cumsum()),
    "switch": (lambda z: pt.switch(mask, z, 2 - z[0]), lambda z: pt.switch(z > 0, z, 0)),
    "clip": (lambda z: z * pt.clip(w, 0, 1), lambda z: pt.clip(z, -50, 50)),
    "interpolation": (
        lambda z: pt.interp(np.linspace(-1, 7, 6), np.arange(6.0), z),
        lambda z: pt.interp(z, np.arange(6.0), np.arange(6.0) ** 2),
    ),
    "shape only": (
        lambda z: z / z.shape[0] + pt.ones_like(pt.exp(z)),
        lambda z: z + pytensor.gradient.zero_grad(z**2),
    ),
    "sparse": (lambda z: pts.dot(SPARSE, z), lambda z: pts.dot(SPARSE, pt.exp(z))),
    "structured": (
        lambda z: pts.structured_dot(SPARSE[:, :2], grid(z)),
        lambda z: pts.structured_dot(SPARSE[:, :2], grid(z)) ** 2,
    ),
    "solve": (lambda z: pt.linalg.solve(A, z), lambda z: pt.linalg.solve(A + pt.diag(z), w)),
    "solve triangular": (
        lambda z: pt.linalg.solve_triangular(np.triu(A), z, lower=False),
        lambda z: pt.linalg.cholesky(SPD + pt.diag(z)),
    ),
    "cho_solve": (
        lambda z: pt.linalg.cho_solve((np.linalg.cholesky(SPD), True), z),
        lambda z: pt.linalg.eigvalsh(SPD + pt.diag(z)),
    ),
    "convolution": (
        lambda z: pt.signal.convolve1d(z, w[:3]),
        lambda z: pt.signal.convolve1d(z, z[:3]),
    ),
    "scan": (
        lambda z: scan(lambda e, x: 0.7 * x + e, sequences=z, outputs_info=z[0]),
        lambda z: scan(lambda e, x: pt.tanh(x) + e, sequences=z, outputs_info=z[0]),
    ),
    "scan with taps": (
        lambda z: scan(
            lambda e, a, b: 0.3 * a - 0.6 * b + e,
            sequences=z[2:],
            outputs_info={"initial": z[:2], "taps": [-2, -1]},
        ),
        lambda z: scan(lambda e, x: x * e, sequences=z, outputs_info=z[0]),
    ),
    "scan without noise": (
        lambda z: scan(lambda x: A @ x / 4, outputs_info=z, n_steps=7),
        lambda z: scan(lambda x, a: a * x, outputs_info=z, non_sequences=z[0], n_steps=3),
    ),
    "map": (
        lambda z: scan(lambda row, b: row @ b, sequences=pt.as_tensor(X), non_sequences=z),
        lambda z: scan(lambda e: e**2, sequences=z),
    ),
}


def model_with(function):
    with pm.Model() as model:
        mean = pm.Deterministic("mean", function(pm.Normal("z", w, 1.3, shape=6)).ravel()[:, None])
        pm.Normal("y", mean, 0.7, shape=(mean.shape[0], 2), observed=np.array([[0.4, -1.1]]))
    return model


@pytest.mark.parametrize("name", PAIRS)
def test_affine_code_is_exact(name):
    model = model_with(PAIRS[name][0])
    assert_matches(lgs.posterior(model), model)


@pytest.mark.parametrize("name", PAIRS)
def test_near_miss_is_refused(name):
    model = model_with(PAIRS[name][1])
    assert lgs.analyze(model).kind == "none"
    with pytest.raises(lgs.NotConjugateError, match=r"'z'.*'y'"):
        lgs.posterior(model)


def test_branch_not_taken_may_hold_nan():
    x = np.array([1.0, np.nan, 2.0])
    with pm.Model() as model:
        slope = pm.Normal("slope")
        pm.Normal("y", pt.switch(np.isnan(x), 0, slope * x), 1, observed=[1.0, 5.0, 4.0])
    assert lgs.posterior(model)["slope"].mean == pytest.approx(9 / 6)


def test_repeated_indices_overwrite_under_set():
    with pm.Model() as model:
        z = pm.Normal("z", shape=2)
        pm.Normal("y", pt.zeros(1)[[0, 0]].set(z), 1, observed=[4.0])
    np.testing.assert_allclose(lgs.posterior(model)["z"].mean, [0, 2])
