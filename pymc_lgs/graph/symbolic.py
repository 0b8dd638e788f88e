"""Turn traced nodes back into PyTensor variables, which can be differentiated and compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.basic import as_symbolic
from pytensor.tensor.type_other import NoneConst

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Node, ordered


def restate(outputs: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
    """Return a PyTensor variable for each output, in terms of the variables in `given`."""
    variables = dict(given)
    for node in ordered(outputs, lambda n: n.inputs if n.sources and n not in given else ()):
        if node in given:
            continue
        if node.sources:
            variable = node.op.symbolic(*(variables[source] for source in node.inputs))
            variables[node] = pt.specify_shape(variable, node.shape) if node.ndim else variable
        elif (value := constant(node)) is None:
            variables[node] = NoneConst
        elif isinstance(value, np.ndarray):
            variables[node] = pt.constant(value, dtype=value.dtype)
        else:
            variables[node] = as_symbolic(value)
    return [variables[node] for node in outputs]
