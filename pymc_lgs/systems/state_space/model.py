"""Write a state space system as a PyMC model: standard normal shocks through a linear scan."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_lgs.factors.kalman.steps import KalmanState
from pymc_lgs.graph.trace import Tracer
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.systems import declare
from pymc_lgs.systems.declare import Scale
from pymc_lgs.systems.inputs import Dimension, is_symbolic
from pymc_lgs.systems.state_space.parameters import Axes, read_initial, window
from pymc_lgs.systems.state_space.timeline import Schedule, Timeline


class Outline(NamedTuple):
    """The dimensions of the model, and the step of the parameters at which it starts."""

    axes: Axes
    time: Timeline
    state_axes: tuple[Dimension, ...]
    series_axes: tuple[Dimension, ...]
    elapsed: int


class Parameter(NamedTuple):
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


def replaced(
    axes: Axes, stacks: dict[str, Array], schedules: dict[str, Schedule], parameters: dict[str, Any]
) -> tuple[dict[str, Parameter], dict[str, Schedule]]:
    """Return each parameter and the schedules of those that vary, with some replaced."""
    declare.check_parameters(parameters, (*stacks, "initial_mean", "initial_cov"))
    terms, kept = {}, {name: s for name, s in schedules.items() if parameters.get(name) is None}
    for name, stack in stacks.items():
        value = declare.tensor_or_array(parameters.get(name))
        if is_symbolic(value):
            terms[name] = term = _shaped(name, value, axes)
            kept |= {name: Schedule(Tracer()(term.value).shape[0])} if term.varies else {}
            continue
        if value is not None:
            stack = axes.read(name, value)
            kept |= axes.schedule(name, value, stack)
        terms[name] = Parameter(stack, True) if len(stack) > 1 else Parameter(stack[0], False)
    return terms, kept


def write_model(
    outline: Outline,
    start: KalmanState,
    stacks: dict[str, Parameter],
    inputs: Array,
    given: dict[str, Any],
) -> pm.Model:
    """Write ``"x"`` and ``"y"`` into the enclosing model or a new one.

    Every length in time follows the dimension, so that new labels extend the model.
    """
    stacks = {name: _laid(name, term, outline) for name, term in stacks.items()}
    count, y = outline.axes.shocks.size, outline.time.values
    active = _active_shocks(stacks["transition_cov"], given.get("transition_cov"), count)
    root, multivariate = stacks["observation_cov"], bool(outline.series_axes)
    if not (is_symbolic(root.value) or (root.rank == 2 and multivariate) or root.value.all()):
        raise ValueError("PyMC needs every variance in `observation_cov` to be positive.")
    with declare.enclosing_model() as model:
        time = declare.add_dim(outline.time.axis)
        steps = model.dim_lengths[time]
        terms = {name: _held(name, term, outline, time) for name, term in stacks.items()}
        first = _declare_first(start, given, outline.axes.states)[None]
        pushes = pt.zeros((steps - 1, 1)) + terms["transition_offset"].value
        if outline.axes.controls.size:
            rows, columns = time if len(inputs) == len(y) else None, outline.axes.controls
            controls = declare.hold("controls", inputs, (rows, declare.add_dim(columns)))
            pushes += terms["control"].times(controls[pt.arange(steps - 1)])
        if active.any():
            pushes += _declare_shocks(terms, steps - 1, active)
        states = _follow(first, terms["transition"], pushes)
        dims = (time, *map(declare.add_dim, outline.state_axes))
        pm.Deterministic("x", states if outline.state_axes else states[:, 0], dims=dims)
        mean = terms["observation"].times(states) + terms["observation_offset"].value
        if not outline.series_axes:
            mean, y = mean[:, 0], y[:, 0]
        noise = _noise(terms["observation_cov"], multivariate)
        declare.declare_observed(mean, noise, y, (time, *map(declare.add_dim, outline.series_axes)))
    return model


def _laid(name: str, term: Parameter, outline: Outline) -> Parameter:
    """Return a parameter from the first step of the data on."""
    if not term.varies:
        return term
    stack = term.value[outline.time.entries(name)]
    if not is_symbolic(stack):
        steps = outline.time.axis.size - (not name.startswith("observation"))
        window(stack, name, outline.elapsed, steps)  # raises if it is too short
    return Parameter(stack[outline.elapsed :] if outline.elapsed else stack, True)


def _held(name: str, term: Parameter, outline: Outline, time: str) -> Parameter:
    """Return the entries that the model's steps use. Those that end with the data are `pm.Data`."""
    if not term.varies:
        return term
    value, is_root = term.value, name.endswith("_cov")
    if not is_symbolic(value) and len(value) == outline.time.axis.size and term.rank + is_root < 3:
        data = declare.hold(name, value**2 if is_root else value, (time, *[None] * term.rank))
        value = pt.sqrt(data) if is_root else data
    steps = pm.modelcontext(None).dim_lengths[time] - int(not name.startswith("observation"))
    # Unlike a slice, an index fails where the entries run out.
    return Parameter(pt.as_tensor(value)[pt.arange(steps)], True)


def _shaped(name: str, value: Any, axes: Axes) -> Parameter:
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
    fits = all(k in (None, s) for k, s in zip(value.type.shape[-len(sizes) :], sizes))
    if value.ndim - len(sizes) not in (0, 1) or not fits:
        raise ValueError(f"`{name}` has shape {value.type.shape}, but one step's must be {sizes}.")
    if name.endswith("_cov"):
        value = pt.sqrt(value) if is_vector else pt.linalg.cholesky(value)
    return Parameter(value, value.ndim > len(sizes))


def _noise(root: Parameter, multivariate: bool) -> Scale:
    value = root.value
    if root.rank == 2 and multivariate:
        return Scale("cov", value @ value.mT)
    value = value[..., 0] if root.rank == 2 else value
    return Scale("sigma", value if multivariate else value[..., 0])


def _declare_first(start: KalmanState, given: dict[str, Any], states: Dimension) -> Any:
    mean = declare.tensor_or_array(given.get("initial_mean", start.mean))
    cov = declare.tensor_or_array(given.get("initial_cov"))
    if not is_symbolic(mean):
        mean = states.vector(mean, "initial_mean")
    if is_symbolic(cov):
        return Scale.of_variable("initial_cov", cov).declare("x_initial", mean, shape=states.size)
    start = start if cov is None else read_initial(0.0, cov, states)
    first = pt.as_tensor(mean + np.zeros(states.size))
    for name, prior, root in [("raw", pm.Normal, start.root), ("flat", pm.Flat, start.diffuse)]:
        if (root := root[:, root.any(axis=0)]).size:
            first += pt.dot(root, prior(f"x_initial_{name}", shape=root.shape[1]))
    return first


def _active_shocks(root: Parameter, written: Any, count: int) -> Array:
    """Return which shocks are not known to be zero. `written` is a replacement as it was given."""
    if not is_symbolic(root.value):
        return root.value.reshape(-1, count).any(axis=0)
    if isinstance(written, list | tuple) and root.rank == 1 and not root.varies:
        return np.array([is_symbolic(variance) or variance != 0 for variance in written])
    return np.ones(count, bool)


def _declare_shocks(terms: dict[str, Parameter], moves: Any, active: Array) -> Any:
    """Return the noise that is added to the state at each transition."""
    root, columns = terms["transition_cov"], np.flatnonzero(active)
    shocks = pm.Normal("x_shocks", shape=(moves, len(columns)))
    noise = Parameter(root.value[..., columns], root.varies).times(shocks)
    if root.rank == 1:
        noise = Parameter(np.eye(len(active))[:, columns], False).times(noise)
    return terms["selection"].times(noise)


def _follow(first: Any, transition: Parameter, pushes: Any) -> Any:
    pushes = pushes + pt.zeros(first.type.shape)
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
