"""A mistake in the model names its variable, and a fault of the library does not."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import pymc_lgs as lgs

MISTAKES = {
    "index": lambda u, far: u[far],
    "scalar index": lambda u, far: u[far[1]],
    "mask": lambda u, far: u[far > 0],
    "set": lambda u, far: u[far].set(1.0),
    "increment": lambda u, far: u[far].inc(1.0),
    "stacked index": lambda u, far: pt.vectorize(lambda a, i: a[i], "(n),()->()")(u, far),
    "assertion": lambda u, far: u * Assert("too far")(far, far[1] < 3)[0],
}


def indexed(read):
    with pm.Model() as model:
        u = pm.Normal("u", shape=pm.Data("length", np.array(3)))
        pm.Normal("y", read(u, pm.Data("far", np.array([0, 5]))).sum(), observed=1.0)
    return model


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_model(mistake):
    with pytest.raises(ValueError, match="'y' is not valid"):
        lgs.posterior(indexed(MISTAKES[mistake]))


@pytest.mark.parametrize("fault", [IndexError, AssertionError])
def test_a_fault_of_the_library(fault, monkeypatch):
    def broken(*arguments):
        raise fault

    monkeypatch.setattr("pymc_lgs.model.restatements.restated_density", broken)
    with pytest.raises(fault):
        lgs.posterior(indexed(lambda u, far: u))
