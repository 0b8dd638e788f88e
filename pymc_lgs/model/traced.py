"""A PyMC model read into nodes: its free variables and the terms of its log density."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.initial_point import convert_str_to_rv_dict

from pymc_lgs.graph.degree import Degrees
from pymc_lgs.graph.evaluate import Evaluator, constant
from pymc_lgs.graph.node import Node, Shape, UntraceableError, literal, ordered, sources_of
from pymc_lgs.graph.ops import Label
from pymc_lgs.graph.trace import RANDOM, Tracer
from pymc_lgs.model import coordinates, restatements
from pymc_lgs.model.densities import log_densities
from pymc_lgs.runtime.arrays import Array


class PyMCModel(Protocol):
    """A `pm.Model` or a frozen one. PyMC publishes no types, so mypy would read those as `Any`."""

    @property
    def basic_RVs(self) -> Sequence[Any]:
        """The free and the observed variables."""


class BambiModel(Protocol):
    """A `bambi.Model`, for type checkers. Bambi need not be installed."""

    def build(self) -> None:
        """Make the PyMC model."""


class Variable(NamedTuple):
    """A free variable.

    Attributes
    ----------
    rv : TensorVariable
        The model's own variable.
    input : Node
        Its unconstrained coordinates.
    value : Node
        The variable itself, as a function of `input`.
    transform : Transform or None
        PyMC's transform, where `value` is not affine in `input`.
    """

    rv: Any
    input: Node
    value: Node
    transform: Any

    @property
    def has_own_coordinates(self) -> bool:
        """Whether `input` is something other than PyMC's value variable."""
        if self.transform is None:
            return self.value.inputs[0] is not self.input
        return coordinates.is_packed_factor(self.transform, self.value.shape)

    @property
    def is_periodic(self) -> bool:
        """Whether `value` repeats itself as `input` grows by two pi."""
        return coordinates.is_circular(self.transform)


class Term(NamedTuple):
    """A part of the log density: the sum of the elements of `node`."""

    name: str
    role: Literal["prior", "likelihood", "potential", "jacobian"]
    node: Node


class UnreadableModelError(Exception):
    """Part of a model cannot be traced, so nothing can be proved about the whole."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"'{name}' cannot be analyzed: {reason}")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Put a variable's name on what is wrong with it. Any other error is the library's own."""
    try:
        yield
    except UntraceableError as error:
        raise UnreadableModelError(name, str(error)) from None
    except (NotImplementedError, TypeError) as error:
        reason = f"an operation in it could not be read ({error})"
        raise UnreadableModelError(name, reason) from None
    except ValueError as error:
        raise ValueError(f"'{name}' is not valid: {error}.") from error


def root_model(model: Any) -> Any:
    """Return the whole model that `model`, or the enclosing one, belongs to."""
    model = pm.modelcontext(model)
    if any(kind.__module__.startswith("bambi.") for kind in type(model).__mro__):
        raise TypeError(
            "This call does not take a Bambi model, because the intercept in its graph is not the "
            "one that Bambi reports. Use `lgs.sample(model=model)`, then the model's own methods."
        )
    if not hasattr(model, "free_RVs"):
        raise TypeError(f"`model` must be a PyMC model, not {type(model).__name__}.")
    return model.root


def _parents_first(model: Any) -> list[Any]:
    registered = set(model.basic_RVs)
    graph = ordered(model.basic_RVs, lambda v: v.owner.inputs[::-1] if v.owner else ())
    return [v for v in graph if v in registered]


class TracedModel:
    """A snapshot of a model. Data is read now, and the model is never altered.

    `data` takes the place of the values of shared variables: data and lengths of dimensions.
    The observed variables that `unobserved` names are read as free ones.

    Attributes
    ----------
    variables : dict of str to Variable
        The free variables, in the model's order.
    terms : list of Term
        The log density over the variables' inputs, Jacobians included.
    predictive : dict
        The variables that a fit has set aside, each with its terms. None, as the model is read.
    """

    def __init__(
        self, model: Any, data: Mapping[Any, Any] | None = None, unobserved: Collection[str] = ()
    ) -> None:
        self.model = model
        self.tracer = Tracer()
        self.variables: dict[str, Variable] = {}
        self.terms: list[Term] = []
        self.predictive: dict[str, tuple[Variable, list[Node]]] = {}
        self._whitened: set[Any] = set()
        self._data_bearing = set(model.observed_RVs)

        self.tracer.nodes |= {shared: literal(value) for shared, value in (data or {}).items()}
        for shared in model.data_vars:
            self.tracer(shared)
        observed = {rv for rv in model.observed_RVs if rv.name not in unobserved}
        for rv in _parents_first(model):
            with reading(rv.name):
                (self._bind_observed if rv in observed else self._bind_free)(rv)

        siblings: dict[Any, list[Any]] = {}
        for rv in model.basic_RVs:
            if rv not in self._whitened:
                siblings.setdefault(rv.owner, []).append(rv)
        for rvs in siblings.values():
            with reading(rvs[0].name):
                self._add_densities(sorted(rvs, key=lambda rv: rv.index))
        for potential in model.potentials:
            with reading(potential.name):
                self._add(potential.name, "potential", self.tracer(potential))

    @property
    def inputs(self) -> list[Node]:
        """The coordinates of each free variable."""
        return [variable.input for variable in self.variables.values()]

    def node(self, name: str) -> Node:
        """Return the node of any named variable."""
        with reading(name):
            return self.tracer(self.model.named_vars[name])

    def _role(self, rv: Any) -> str:
        return "likelihood" if rv in self._data_bearing else "prior"

    def _add(self, name: str, role: Any, node: Node) -> None:
        if node.sources & RANDOM:
            raise UntraceableError(
                "its density depends on a random draw that is no variable of the model, such as a "
                "`pm.Minibatch` or a `.dist()`; pass the full data, or give the draw a name"
            )
        self.terms.append(Term(name, role, node))

    def _bind_observed(self, rv: Any) -> None:
        data = self.model.rvs_to_values[rv]
        if self.model.rvs_to_transforms.get(rv) is not None:
            raise UntraceableError("it is observed and has a transform; remove the transform")
        node = self.tracer.nodes[rv] = self.tracer(data)
        if not node.sources and np.isnan(constant(node)).any():
            raise ValueError(
                "its data has NaN or masked values. PyMC imputes missing values only in an array "
                "that is passed straight to `observed=`"
            )

    def _bind_free(self, rv: Any) -> None:
        tracer, name, shape = self.tracer, rv.name, self.shape(rv)
        transform = self.model.rvs_to_transforms.get(rv)
        if axes := coordinates.zero_sum_axes(rv, transform):
            free, value, jacobian = coordinates.zero_sum(name, shape, axes, tracer)
            self._add(name, "jacobian", jacobian)
            transform = None
        elif coordinates.is_packed_factor(transform, shape):
            free, value, jacobian = coordinates.packed_factor(name, shape, tracer)
            self._add(name, "jacobian", jacobian)
        elif transform is not None:
            blank, unconstrained = rv.type(), self.model.rvs_to_values[rv]
            tracer.nodes[blank] = tracer.input(name, shape, rv.dtype)
            forward = tracer(transform.forward(blank, *rv.owner.inputs))
            free = tracer.nodes[unconstrained] = tracer.input(name, forward.shape, forward.dtype)
            value = tracer(transform.backward(unconstrained, *rv.owner.inputs))
            jacobian = tracer(transform.log_jac_det(unconstrained, *rv.owner.inputs))
            self._add(name, "jacobian", jacobian)
        elif rv not in self._data_bearing and (
            whitened := restatements.whitened(rv, shape, tracer)
        ):
            free, value, density = whitened
            self._add(name, self._role(rv), density)
            self._whitened.add(rv)
        else:
            free = value = tracer.input(name, shape, rv.dtype)
        value = tracer.nodes[rv] = Node(Label(), [value], value.shape, value.dtype)
        self.variables[name] = Variable(rv, free, value, transform)

    def shape(self, rv: Any) -> Shape:
        """Return the shape of a random variable whose parents have been read."""
        if None not in rv.type.shape:
            return rv.type.shape
        parameters = {variable: self.tracer(variable) for variable in rv.owner.inputs}
        copy = rv.owner.clone().outputs[rv.index]
        copy.name = None
        return self.tracer.call([copy], parameters)[0].shape

    def _add_densities(self, rvs: list[Any]) -> None:
        first = rvs[0]
        if (density := restatements.restated_density(first, self.tracer)) is not None:
            densities = [density]
        else:
            axes = coordinates.zero_sum_axes(first, self.model.rvs_to_transforms.get(first))
            support = getattr(first.owner.op, "ndim_supp", None)
            covered = support is None or axes == list(range(first.ndim - support, first.ndim))
            derive = partial(log_densities, rvs, self.tracer, sums_to_zero=bool(axes) and covered)
            densities = derive([self._value_in_own_density(rv, derive) for rv in rvs])
        for rv, density in zip(rvs, densities):
            self._add(rv.name, self._role(rv), density)

    def _value_in_own_density(self, rv: Any, derive: Callable[[], list[Node]]) -> Node:
        """Return a variable's value, unlabelled where a logarithm may then cancel its transform.

        A prior with a latent in it is also evaluated from draws of the value, and needs the label.
        """
        value, own = self.tracer(rv), self.variables.get(rv.name)
        if own is None or own.transform is None:
            return value
        sources = sources_of([self.tracer(x) for x in rv.owner.inputs])
        bits = [v.input.sources & sources for v in self.variables.values() if not v.transform]
        densities = derive() if any(bits) else []
        latent = any(not Degrees(bit).faults(node, 2) for bit in bits if bit for node in densities)
        return value if latent else value.inputs[0]


def starting_point(
    traced: TracedModel, variables: Sequence[Variable], initvals: Any = None
) -> Array:
    """Return the variables' inputs, end to end, at `initvals` as `pm.sample` takes them.

    Others are at their own `initval` or support point, and at zero if they have neither.
    """
    model = traced.model
    asked = convert_str_to_rv_dict(model, initvals or {})
    chosen = model.rvs_to_initial_values | asked
    values = {node: np.zeros((1, *node.shape), node.dtype) for node in traced.inputs}
    for variable in variables:
        rv, free, _, transform = variable
        if variable.has_own_coordinates:
            continue  # zero is the centre in coordinates of our own
        given = chosen.get(rv)
        try:
            point = support_point(rv) if isinstance(given, str | None) else pt.as_tensor(given)
            if transform is not None:
                point = transform.forward(point, *rv.owner.inputs)
            [start] = Evaluator([traced.tracer(point)], list(values))(*values.values())
        except (NotImplementedError, UntraceableError):
            continue
        if rv in asked and not np.isfinite(start).all():
            raise ValueError(f"`initvals` puts '{rv.name}' outside its support.")
        values[free][0] = np.where(np.isfinite(start[0]), start[0], 0)
    return np.concatenate([np.empty(0), *(values[v.input].ravel() for v in variables)])
