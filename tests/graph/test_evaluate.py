"""Traced graphs give what PyTensor gives, one value or a batch at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.node import literal
from pymc_lgs.graph.trace import Tracer, restate
from tests.analysis.test_operations import PAIRS
from tests.oracle import PYTHON

POINTS = np.linspace(0, 4, 210)[:, None]
GRAPHS = {name: functions[1] for name, functions in PAIRS.items() if name != "mask"} | {
    "kernel": lambda z: pt.linalg.cholesky(
        pm.gp.cov.Matern52(1, pt.exp(z[0]))(POINTS) + np.eye(210)
    ),
    "crossed bounds": lambda z: pt.clip(z, 0.1, z) + pt.clip(z, 0.2, -0.2),
    "special functions": lambda z: pt.gammaln(z**2) + pt.log1mexp(-(z**2)) + pt.erfc(z),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_against_pytensor(name):
    z, batch = pt.vector("z", shape=(6,)), 0.3 * np.random.default_rng(0).normal(size=(20, 6))
    output, tracer = GRAPHS[name](z), Tracer()
    free = tracer.nodes[z] = tracer.input("z", (6,))
    with pytensor.config.change_flags(cxx=""):
        function = pytensor.function(
            [z], [output, *restate([tracer(output)], {free: z})], mode=PYTHON
        )
        expected, restated = map(np.array, zip(*map(function, batch[:3])))
    [found] = Evaluator([tracer(output)], [free])(batch)
    np.testing.assert_allclose(found[:3], expected, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(restated, expected, rtol=1e-9, atol=1e-12)


# "shape only" tells PyTensor to drop a part of its derivative.
@pytest.mark.parametrize("name", [n for n in GRAPHS if "scan" not in n and n != "shape only"])
def test_gradients_against_pytensor(name):
    z, batch = pt.vector("z", shape=(6,)), 0.3 * np.random.default_rng(0).normal(size=(3, 6))
    output, tracer = GRAPHS[name](z), Tracer()
    free = tracer.nodes[z] = tracer.input("z", (6,))
    node = tracer(output)
    weights = np.cos(np.arange(node.size)).reshape(node.shape)
    with pytensor.config.change_flags(cxx=""):
        slope = pt.grad((weights * output).sum(), z, disconnected_inputs="ignore")
        expected = list(map(pytensor.function([z], slope, mode=PYTHON), batch))
    [found] = Evaluator(gradients([(node, literal(weights))], [free], tracer), [free])(batch)
    np.testing.assert_allclose(np.broadcast_to(found, batch.shape), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-1, 1::2],
        lambda a: a[2, 3:4],
        lambda a: np.broadcast_to(a[1], (3, 6)),
        lambda a: a.ravel("K").view(np.int32)[3:],
    ],
)
def test_a_constant_is_detached_from_the_users_array(view, order):
    owner = np.array(np.arange(24.0).reshape(4, 6), order=order)
    expected, node = view(owner).copy(), Tracer()(pt.constant(view(owner)))
    owner[:] = -1
    np.testing.assert_array_equal(node.value, expected)


@pytest.mark.parametrize("reduction", ["sum", "max", "prod"])
def test_reductions_over_many_short_rows(reduction):
    z, batch = pt.matrix("z", shape=(400, 3)), np.random.default_rng(0).normal(size=(2, 400, 3))
    tracer = Tracer()
    free = tracer.nodes[z] = tracer.input("z", (400, 3))
    [found] = Evaluator([tracer(getattr(z, reduction)(axis=1))], [free])(batch)
    np.testing.assert_allclose(found, getattr(batch, reduction)(axis=2), rtol=1e-12)
