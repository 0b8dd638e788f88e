"""How operations with inner graphs, named dimensions or randomness are restated."""

from functools import partial
from typing import Any

import numpy as np
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type_other import SliceType, make_slice
from pytensor.xtensor.basic import XOp

from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.internals import support_shape
from pymc_lgs.graph.node import Node, Nodes, UntraceableError, ordered, sources_of, widened
from pymc_lgs.graph.ops import Input
from pymc_lgs.graph.scan import Loop, Recurrence
from pymc_lgs.graph.trace import RANDOM, Tracer, nothing, shape_varies, translate


@translate.register
def _(op: OpFromGraph, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    return tracer.call(op.inner_outputs, dict(zip(op.inner_inputs, inputs)))


@translate.register
def _(op: TruncatedRV, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    """Take the shape from the whole distribution, and leave the rejection loop unread."""
    whole = op.base_rv_op.make_node(*apply.inputs[:-2])
    draws = translate(whole.op, whole, inputs[:-2], tracer)
    return [draws[whole.default_output().index], *(nothing() for _ in apply.outputs[1:])]


@translate.register
def _(op: XOp, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    blanks = [_blank(v, node) for v, node in zip(apply.inputs, inputs)]
    outputs = apply.clone_with_new_inputs(blanks).outputs
    lowered = rewrite_graph(outputs, include=("lower_xtensor",), clone=False)
    if any(v.owner is not None and v.owner.op == op for v in lowered):
        raise UntraceableError(f"{op} has no counterpart without named dimensions")
    return tracer.call(lowered, dict(zip(blanks, inputs)))


def _blank(variable: Any, node: Node) -> Any:
    """Return a stand-in for lowering, which may need to see an integer or a slice but no data."""
    if getattr(variable, "data", None) is not None and node.size <= 1:
        return variable
    if isinstance(variable.type, SliceType) and not node.sources:
        return make_slice(
            *(None if n.dtype == object or not n.size else int(constant(n)) for n in node.inputs)
        )
    return variable.type()


@translate.register
def _(op: RandomVariable, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    """Keep only the shape. A density that needs the values is refused."""
    _, size, *parameters = inputs
    if size.sources:
        raise UntraceableError(shape_varies(f"{op.name} draw"))
    leading, lengths = [], dict[str, int]()
    for node, core in zip(parameters, op.inputs_sig):
        leading.append(node.shape[: node.ndim - len(core)])
        lengths.update(zip(core, node.shape[node.ndim - len(core) :]))
    batch = np.broadcast_shapes(*leading) if size.dtype == object else constant(size).tolist()
    if lengths.keys() >= set(op.output_sig):
        support = [lengths[name] for name in op.output_sig]
    else:
        support = [int(constant(tracer(length))) for length in support_shape(apply)]
    dtype = widened(apply.outputs[1].type.dtype)
    return [nothing(), Node(Input(f"a {op.name} draw"), (), (*batch, *support), dtype, RANDOM)]


@translate.register
def _(op: Scan, apply: Any, inputs: Nodes, tracer: Tracer) -> Nodes:
    info = op.info
    hidden = op.outer_untraced_sit_sot(inputs)
    if info.as_while or info.n_mit_mot or any(node.dtype != object for node in hidden):
        raise UntraceableError("its scan has a stopping condition or a state that is not traced")
    if inputs[0].sources:
        raise UntraceableError(shape_varies("scan"))

    sequences, fixed = op.outer_seqs(inputs), op.outer_non_seqs(inputs)
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    taps = list(info.tap_array)
    read = [*sequences, *(buffer for buffer, lags in zip(buffers, taps) for _ in lags)]
    rows = [tracer.input("a row of a scan", node.shape[1:], node.dtype) for node in read]
    body = tracer.call(op.inner_outputs, dict(zip(op.inner_inputs, [*rows, *hidden, *fixed])))
    body = body[: len(buffers) + info.n_nit_sot]
    steps = int(constant(inputs[0]))
    # Tracing may look through a fixed input to its parents, so the loop takes whatever it reads.
    stepping = sources_of(rows)
    below = ordered(body, lambda node: node.inputs if node.sources & stepping else ())
    fixed = [*fixed, *(n for n in below if n.sources and not n.sources & stepping)]
    recurrence = Recurrence(steps, sequences, buffers, fixed, taps, rows, body, tracer.new_bit())
    if not buffers:
        return [*recurrence.equations, *hidden]

    shapes = [node.shape for node in buffers] + [(steps, *n.shape) for n in body[len(buffers) :]]
    random = sources_of(body) & RANDOM
    restate = partial(_restate_scan, apply, steps)
    recurrence.outputs = [
        Node(Loop(recurrence, k, restate), recurrence.inputs, shape, row.dtype, random)
        for k, (shape, row) in enumerate(zip(shapes, body))
    ]
    return [*recurrence.outputs, *hidden]


def _restate_scan(apply: Any, steps: int, *variables: Any) -> list[Any]:
    op, info = apply.op, apply.op.info
    leading = info.n_seqs + info.n_mit_sot + info.n_sit_sot
    hidden = op.outer_untraced_sit_sot(apply.inputs)
    inputs = [steps, *variables[:leading], *hidden, *[steps] * info.n_nit_sot, *variables[leading:]]
    typed = [old.type.filter_variable(new) for old, new in zip(apply.inputs, inputs)]
    return op.make_node(*typed).outputs
