"""Write a state space system as a PyMC model: standard normal shocks through a linear scan."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_lgs.arrays import Array
from pymc_lgs.systems import declare
from pymc_lgs.systems.declare import Scale
from pymc_lgs.systems.inputs import Axis, is_symbolic
from pymc_lgs.systems.state_space.parameters import Axes, State, read_initial, window


class Outline(NamedTuple):
    """The dimensions of the model, and the step of the parameters at which it starts."""

    axes: Axes
    time: Axis
    state_axes: tuple[Axis, ...]
    series_axes: tuple[Axis, ...]
    elapsed: int


class Term(NamedTuple):
    """A parameter, as an array or a PyMC variable. One that varies has time as its first axis."""

    value: Any
    varies: bool

    @property
    def rank(self) -> int:
        """The number of dimensions at one step."""
        return self.value.ndim - self.varies

    def times(self, rows: Any) -> Any:
        """Multiply each step's row by that step's matrix, or by its diagonal."""
        if self.rank < 2:
            return self.value * rows
        if self.varies:
            return (self.value * rows[:, None, :]).sum(axis=-1)
        return rows if self.is_identity else pt.dot(rows, self.value.T)

    @property
    def is_identity(self) -> bool:
        """Whether this is known to be the identity matrix at every step."""
        value = self.value
        return isinstance(value, np.ndarray) and np.array_equal(value, np.eye(len(value)))


def write_model(
    outline: Outline,
    start: State,
    stacks: dict[str, Array],
    y: Array,
    inputs: Array,
    parameters: dict[str, Any],
) -> pm.Model:
    """Write ``"x"`` and ``"y"`` into the enclosing model or a new one."""
    declare.check_parameters(parameters, (*stacks, "initial_mean", "initial_cov"))
    given = {name: declare.tensor_or_array(value) for name, value in parameters.items()}
    terms = {name: _term(name, given.get(name), stacks[name], outline) for name in stacks}
    noise = _noise(terms["observation_cov"], bool(outline.series_axes))
    with declare.enclosing_model() as model:
        time = declare.add_dim(outline.time)
        states = _declare_first(start, given, outline.axes.states)[None]
        if len(y) > 1:
            written, count = parameters.get("transition_cov"), outline.axes.shocks.size
            active = _active_shocks(terms["transition_cov"], written, count)
            states = _follow(states, terms, _declare_pushes(terms, inputs, len(y) - 1, active))
        dims = (time, *map(declare.add_dim, outline.state_axes))
        pm.Deterministic("x", states if outline.state_axes else states[:, 0], dims=dims)
        mean = terms["observation"].times(states) + terms["observation_offset"].value
        if not outline.series_axes:
            mean, y = mean[:, 0], y[:, 0]
        declare.declare_observed(mean, noise, y, (time, *map(declare.add_dim, outline.series_axes)))
    return model


def _term(name: str, replacement: Any, stack: Array, outline: Outline) -> Term:
    steps = outline.time.size - (not name.startswith("observation"))
    if is_symbolic(replacement):
        value, varies = _shaped(name, replacement, outline.axes)
        return Term(value[outline.elapsed : outline.elapsed + steps] if varies else value, varies)
    stack = stack if replacement is None else outline.axes.read(name, replacement)
    used = window(stack, name, outline.elapsed, steps)
    return Term(used, True) if len(used) > 1 else Term(used[0], False)


def _shaped(name: str, value: Any, axes: Axes) -> Term:
    """Give a PyMC variable the form in which `Axes.read` returns numbers."""
    sizes = tuple(axis.size for axis in axes.of(name))
    is_vector = len(sizes) == 1 or (name.endswith("_cov") and value.ndim < 2)
    if is_vector and sizes[0] == 1 and value.ndim == 1 and value.type.shape != (1,):
        value = value[:, None]
    elif value.ndim == 0 and (is_vector or sizes[0] == sizes[1]):
        value = value * (np.ones(sizes[0]) if is_vector else np.eye(sizes[0]))
    elif value.ndim == 1 and not is_vector and 1 in sizes:
        value = value.reshape(sizes)
    sizes = sizes[:1] if is_vector else sizes
    known = value.type.shape[-len(sizes) :]
    if value.ndim - len(sizes) not in (0, 1) or any(
        k not in (None, s) for k, s in zip(known, sizes)
    ):
        raise ValueError(f"`{name}` has shape {value.type.shape}, but one step's must be {sizes}.")
    if name.endswith("_cov"):
        value = pt.sqrt(value) if is_vector else pt.linalg.cholesky(value)
    return Term(value, value.ndim > len(sizes))


def _noise(root: Term, has_series_axis: bool) -> Scale:
    value = root.value
    if root.rank == 2 and has_series_axis:
        return Scale("cov", value @ value.mT)
    if not is_symbolic(value) and not value.all():
        raise ValueError("PyMC needs every variance in `observation_cov` to be positive.")
    value = value[..., 0] if root.rank == 2 else value
    return Scale("sigma", value if has_series_axis else value[..., 0])


def _declare_first(start: State, given: dict[str, Any], states: Axis) -> Any:
    mean, cov = given.get("initial_mean", start.mean), given.get("initial_cov")
    if not is_symbolic(mean):
        mean = states.vector(mean, "initial_mean")
    if is_symbolic(cov):
        return Scale.of_variable("initial_cov", cov).declare("x_initial", mean, shape=states.size)
    start = start if cov is None else read_initial(0.0, cov, states)
    first = pt.as_tensor(mean + np.zeros(states.size))
    for name, family, root in [("raw", pm.Normal, start.root), ("flat", pm.Flat, start.diffuse)]:
        if (root := root[:, root.any(axis=0)]).size:
            first += pt.dot(root, family(f"x_initial_{name}", shape=root.shape[1]))
    return first


def _active_shocks(root: Term, written: Any, count: int) -> Array:
    """Return which shocks are not known to be zero. `written` is a replacement as it was given."""
    if not is_symbolic(root.value):
        return root.value.reshape(-1, count).any(axis=0)
    if isinstance(written, list | tuple) and root.rank == 1 and not root.varies:
        return np.array([is_symbolic(variance) or variance != 0 for variance in written])
    return np.ones(count, bool)


def _declare_pushes(terms: dict[str, Term], inputs: Array, moves: int, active: Array) -> Any:
    """Return all that is added to the state at each transition."""
    pushes = pt.zeros((moves, 1)) + terms["transition_offset"].value
    if inputs.size:
        pushes += terms["control"].times(pt.as_tensor(inputs))
    if not active.any():
        return pushes
    root, columns = terms["transition_cov"], np.flatnonzero(active)
    shocks = pm.Normal("x_shocks", shape=(moves, len(columns)))
    noise = Term(root.value[..., columns], root.varies).times(shocks)
    if root.rank == 1:
        noise = Term(np.eye(len(active))[:, columns], False).times(noise)
    return pushes + terms["selection"].times(noise)


def _follow(first: Any, terms: dict[str, Term], pushes: Any) -> Any:
    transition = terms["transition"]
    if transition.is_identity:
        return pt.concatenate([first, pushes]).cumsum(axis=0)

    def step(push: Any, second: Any, third: Any) -> Any:
        # Scan passes sequences first, then the state, then constants.
        matrix, state = (second, third) if transition.varies else (third, second)
        return pt.specify_shape(pt.dot(matrix, state) + push, first.type.shape[1:])

    matrices = [pt.as_tensor(transition.value)]
    sequences, constants = (matrices, []) if transition.varies else ([], matrices)
    later = pytensor.scan(step, [pushes, *sequences], [first[0]], constants, return_updates=False)
    return pt.concatenate([first, later])
