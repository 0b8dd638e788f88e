"""Where the search for the hyperparameters begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.initial_point import convert_str_to_rv_dict

from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import UntraceableError
from pymc_lgs.model.traced import TracedModel, Variable
from pymc_lgs.runtime.arrays import Array


def starting_point(
    traced: TracedModel, variables: Sequence[Variable], initvals: Any = None
) -> Array:
    """Return the variables' inputs, end to end, at `initvals` as `pm.sample` takes them.

    Others are at their own `initval` or support point, and at zero if they have neither.
    """
    model = traced.model
    asked = convert_str_to_rv_dict(model, initvals or {})
    chosen = model.rvs_to_initial_values | asked
    values = {
        v.input: np.zeros((1, *v.input.shape), v.input.dtype) for v in traced.variables.values()
    }
    for variable in variables:
        rv, free, _, transform = variable
        if variable.has_own_coordinates:
            continue  # zero is the centre in coordinates of our own
        given = chosen.get(rv)
        try:
            point = (
                support_point(rv)
                if given is None or isinstance(given, str)
                else pt.as_tensor(given)
            )
            if transform is not None:
                point = transform.forward(point, *rv.owner.inputs)
            [start] = Evaluator([traced.tracer(point)], list(values))(*values.values())
        except (NotImplementedError, UntraceableError):
            continue
        if rv in asked and not np.isfinite(start).all():
            raise ValueError(f"`initvals` puts '{rv.name}' outside its support.")
        values[free][0] = np.where(np.isfinite(start[0]), start[0], 0)
    return np.concatenate([np.empty(0), *(values[v.input].ravel() for v in variables)])
