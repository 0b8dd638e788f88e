"""Logarithms of expressions that saturate, against arithmetic with 600 digits."""

import mpmath as mp
import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.node import literal
from pymc_lgs.graph.trace import Tracer


def expit(x):
    return 1 / (1 + mp.exp(-x))


WIDE, NARROW = [-800.0, -40.0, -0.7, 1.3, 40.0, 800.0], [-30.0, -9.0, 0.4, 9.0, 30.0]
# The graph, its argument to the logarithm in exact arithmetic, and where to compare them.
CASES = {
    "success": (lambda x: pt.log(pt.sigmoid(x)), expit, WIDE),
    "failure": (lambda x: pt.log1p(-pt.sigmoid(x)), lambda x: expit(-x), WIDE),
    "failure by subtraction": (lambda x: pt.log(1 - pt.sigmoid(x)), lambda x: expit(-x), WIDE),
    "indexed": (lambda x: pt.log(1 - pt.sigmoid(x)[::-1])[::-1], lambda x: expit(-x), WIDE),
    "by hand": (lambda x: pt.log(1 - 1 / (1 + pt.exp(-x))), lambda x: expit(-x), WIDE[:-1]),
    "by odds": (lambda x: pt.log(1 - pt.exp(x) / (1 + pt.exp(x))), lambda x: expit(-x), WIDE),
    "softplus": (lambda x: pt.log(1 + pt.exp(x)), lambda x: 1 + mp.exp(x), WIDE),
    "log1p": (lambda x: pt.log1p(pt.exp(x)), lambda x: 1 + mp.exp(x), WIDE),
    "cloglog": (lambda x: pt.log(1 - pt.exp(-pt.exp(x))), lambda x: -mp.expm1(-mp.exp(x)), [-50.0]),
    "mixture": (
        lambda x: pt.log(0.3 * pt.exp(x) + pt.exp(2 * x) / 5),
        lambda x: mp.mpf(0.3) * mp.exp(x) + mp.exp(2 * x) / 5,
        WIDE,
    ),
    "sum": (
        lambda x: pt.log(pt.exp(x[:, None] * [1, 2]).sum(axis=1)),
        lambda x: mp.exp(x) + mp.exp(2 * x),
        WIDE,
    ),
    "softmax": (
        lambda x: pt.log(pt.special.softmax(x[:, None] * [1, 2], axis=1)[:, 0]),
        lambda x: expit(-x),
        WIDE,
    ),
    "softmax by hand": (
        lambda x: pt.log(((e := pt.exp(x[:, None] * [1, 2])) / e.sum(1, keepdims=True))[:, 0]),
        lambda x: expit(-x),
        [-800.0, -0.7, 1.3, 800.0],
    ),
    "probit": (lambda x: pt.log(0.5 * (1 + pt.erf(x))), lambda x: mp.erfc(-x) / 2, NARROW),
    "upper tail": (lambda x: pt.log(1 - pt.erf(x)), mp.erfc, NARROW),
    "ratio of gammas": (
        lambda x: pt.gammaln((x + 7) / 2) + 1.5 - pt.gammaln(0.5 * x),
        lambda x: mp.exp(1.5) * mp.gamma((x + 7) / 2) / mp.gamma(x / 2),
        [0.01, 3.0, 1.9e4, 2.1e4, 1e9, 1e18],
    ),
    "two negative factors": (
        lambda x: pt.log(pt.exp(x) * -pt.cosh(x) * -2),
        lambda x: 2 * mp.exp(x) * mp.cosh(x),
        NARROW,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_slope(name):
    graph, exact, points = CASES[name]
    x, tracer = pt.vector("x", shape=(len(points),)), Tracer()
    free = tracer.nodes[x] = tracer.input("x", (len(points),))
    node = tracer(graph(x))
    [slope] = gradients([(node, literal(np.ones(len(points))))], [free], tracer, guarded=True)
    found = Evaluator([node, slope], [free])(np.array([points]))
    with mp.workdps(600):
        expected = [
            [float(mp.diff(lambda t: mp.log(exact(t)), p, k)) for p in points] for k in (0, 1)
        ]
    np.testing.assert_allclose(np.vstack(found), expected, rtol=1e-10, atol=1e-15)
