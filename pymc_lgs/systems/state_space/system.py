"""The state space builder."""

from copy import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pymc_lgs.factors.kalman.factor import KalmanFactor
from pymc_lgs.factors.kalman.steps import Keep, Measurements, Transitions
from pymc_lgs.gaussian import Layout
from pymc_lgs.newdata.labels import loading
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import require_memory
from pymc_lgs.runtime.process import public
from pymc_lgs.systems.inputs import Dimension, floats, layout_of
from pymc_lgs.systems.state_space.parameters import Axes, as_matrices, read_initial, window
from pymc_lgs.systems.state_space.results import Filtered, Forecast, Path, Readings
from pymc_lgs.systems.state_space.timeline import Past, Schedule, Timeline

if TYPE_CHECKING:
    import pymc as pm


@public
class StateSpaceSystem:
    """A linear Gaussian state space model. It never changes once built.

    ::

        x[0]   ~ N(initial_mean, initial_cov)
        y[t]   = observation @ x[t] + observation_offset + N(0, observation_cov)
        x[t+1] = transition @ x[t] + transition_offset + control @ controls[t]
                 + selection @ N(0, transition_cov)

    A covariance is one number, a diagonal or a matrix. Every parameter but the initial ones
    varies in time if it has an extra first axis, which may reach beyond the data for a forecast.

    Parameters
    ----------
    transition : array_like, default 1
        A square matrix. One number means one state, and results without an axis for states.
    transition_cov : array_like
        It may be singular.
    observation : array_like, default 1
        A row for each series. One number multiplies the identity.
    observation_cov : array_like
        A diagonal may hold zeros. A full matrix must be positive definite.
    initial_mean : array_like, default 0
        The mean of the first state.
    initial_cov : array_like, default inf
        It may be singular. An infinite variance gives that state an exact diffuse start.
    transition_offset, observation_offset : array_like, default 0
        Constant terms.
    control : array_like, optional
        A column for each control input.
    selection : array_like, default 1
        A column for each element of the transition noise.
    """

    @loading
    def __init__(
        self,
        *,
        transition: Any = 1.0,
        transition_cov: Any,
        observation: Any = 1.0,
        observation_cov: Any,
        initial_mean: Any = 0.0,
        initial_cov: Any = np.inf,
        transition_offset: Any = 0.0,
        observation_offset: Any = 0.0,
        control: Any = None,
        selection: Any = 1.0,
    ) -> None:
        square = floats(transition, "transition").shape
        seen = floats(observation, "observation").shape
        size = square[-1] if square else 1
        states = Dimension.of(size, "state", (transition, -1), (observation, -1), (initial_mean, 0))
        series = states._replace(dim="series")
        if seen:
            rows = seen[-2] if len(seen) > 1 else 1
            series = Dimension.of(rows, "series", (observation, -2), (observation_cov, -1))
        control = np.zeros((size, 0)) if control is None else control
        shocks = _columns_of(selection, "selection", states)
        self._axes = Axes(states, series, shocks, _columns_of(control, "control", states))
        given = {
            "transition": transition,
            "transition_cov": transition_cov,
            "transition_offset": transition_offset,
            "selection": selection,
            "control": control,
            "observation": observation,
            "observation_cov": observation_cov,
            "observation_offset": observation_offset,
        }
        self._stacks = {name: self._axes.read(name, value) for name, value in given.items()}
        self._state = read_initial(initial_mean, initial_cov, states)
        self._schedules: dict[str, Schedule] = {}
        for name, value in given.items():
            self._schedules |= self._axes.schedule(name, value, self._stacks[name])
        self._elapsed = 0
        self._past: Past | None = None
        # The axes that results have beside time.
        self._state_axes = (states,) if square else ()
        self._series_axes = (series,) if len(seen) > 1 or (square and not seen) else ()

    @loading
    def filter(self, y: Any, controls: Any = None) -> Filtered:
        """Return the state at each step, given the observations up to that step.

        Parameters
        ----------
        y : array_like
            A row for each step and a column for each series. NaN means missing, and so does a
            step that the index skips.
        controls : array_like, optional
            A row for each step. Row ``t`` moves the state from step ``t`` to the next.

        Returns
        -------
        Filtered
            With `mean`, `sd`, `step_cov` and `log_likelihood`.
        """
        return Filtered(*self._run(y, controls, "states"))

    @loading
    def smooth(self, y: Any, controls: Any = None) -> Path:
        """Return the joint posterior of all the states, for arguments as in `filter`.

        Returns
        -------
        Gaussian
            Of shape ``(steps, states)``, with `step_cov` and `log_likelihood` in addition.
        """
        return Path(*self._run(y, controls, "tape"))

    @loading
    def log_likelihood(self, y: Any, controls: Any = None) -> float:
        """Return the log density of `y`, for arguments as in `filter`.

        Diffuse states are integrated against a flat density of one, as `pymc.Flat` has.
        """
        return self._run(y, controls, "last")[0].log_normalizer

    @loading
    def update(self, y: Any, controls: Any = None) -> Self:
        """Return the system that starts at the step after `y`, which is one step or many.

        Filtering the next observations with it continues where `y` ended.
        """
        time = self._timeline(y)
        inputs = time.controls(controls, self._axes.controls, time.axis.size)
        system = copy(self)
        system._state = self._on(time)._after(time.values, inputs)._state
        system._elapsed, system._past = self._elapsed + len(time.rows), time.recent
        return system

    @loading
    def forecast(self, y: Any, steps: int, controls: Any = None) -> Forecast:
        """Return the states and observations of the steps after `y`.

        Parameters
        ----------
        y : array_like
            As in `filter`. It may be empty.
        steps : int
            How far to look ahead.
        controls : array_like, optional
            A row for each step of `y`, then one for each step ahead.

        Returns
        -------
        Forecast
            With `states` and `observations`, each a `Gaussian`.
        """
        if not isinstance(steps, int | np.integer) or steps < 1:
            raise ValueError(f"`steps` must be a positive integer, not {steps!r}.")
        size = 4 * steps * self._axes.series.size
        require_memory(size, f"A {steps:,}-step forecast", "Shorten it.")
        time = self._timeline(y, steps)
        values, future, moves = time.values, time.future, time.axis.size + steps - 1
        inputs = time.controls(controls, self._axes.controls, moves)
        ahead = self._on(time)._after(values, inputs[: len(values)])
        unseen = np.full((steps, values.shape[1]), np.nan)
        factor = ahead._factor(unseen, inputs[len(values) : moves], steps - 1, "tape")
        readings = Readings(
            factor,
            ahead._window("observation", steps),
            ahead._window("observation_offset", steps),
            as_matrices(ahead._window("observation_cov", steps)),
            layout_of(future, *self._series_axes),
        )
        return Forecast(Path(factor, layout_of(future, *self._state_axes)), readings)

    @loading
    def to_pymc(self, y: Any, controls: Any = None, **parameters: Any) -> "pm.Model":
        """Write the system as a plain PyMC model with the states ``"x"`` and the data ``"y"``.

        Parameters
        ----------
        y, controls : array_like
            As in `filter`.
        **parameters
            Replacements for arguments of the constructor, which may be PyMC variables.

        Returns
        -------
        pymc.Model
            The enclosing model if there is one, or else a new one.
        """
        from pymc_lgs.systems.state_space.model import Outline, replaced, write_model

        stacks, schedules = replaced(self._axes, self._stacks, self._schedules, parameters)
        time = Timeline(y, self._axes.series, schedules, self._elapsed, self._past)
        inputs = self._controls(time, controls)
        outline = Outline(self._axes, time, self._state_axes, self._series_axes, self._elapsed)
        return write_model(outline, self._state, stacks, inputs, parameters)

    def __repr__(self) -> str:
        return f"StateSpaceSystem(states={self._axes.states.size}, series={self._axes.series.size})"

    def _timeline(self, y: Any, ahead: int = 0) -> Timeline:
        return Timeline(y, self._axes.series, self._schedules, self._elapsed, self._past, ahead)

    def _on(self, time: Timeline) -> Self:
        """Return the system whose parameters have an entry for each step of a series."""
        system = copy(self)
        system._stacks = {name: stack[time.entries(name)] for name, stack in self._stacks.items()}
        return system

    def _controls(self, time: Timeline, controls: Any) -> Array:
        if not time.axis.size:
            raise ValueError("`y` has no steps. Use NaN for a step without an observation.")
        return time.controls(controls, self._axes.controls, time.axis.size - 1)

    def _run(self, y: Any, controls: Any, keep: Keep) -> tuple[KalmanFactor, Layout]:
        time = self._timeline(y)
        inputs, moves = self._controls(time, controls), time.axis.size - 1
        factor = self._on(time)._factor(time.values, inputs[:moves], moves, keep)
        return factor, layout_of(time.axis, *self._state_axes)

    def _after(self, values: Array, inputs: Array) -> Self:
        system = copy(self)
        system._state = self._factor(values, inputs, len(values), "last").end
        system._elapsed += len(values)
        return system

    def _window(self, name: str, steps: int) -> Array:
        return window(self._stacks[name], name, self._elapsed, steps)

    def _factor(self, y: Array, inputs: Array, moves: int, keep: Keep) -> KalmanFactor:
        offset = self._window("observation_offset", len(y))
        observed = Measurements(
            y - offset if offset.any() else y,
            self._window("observation", len(y)),
            self._window("observation_cov", len(y)),
        )
        drift = self._window("transition_offset", moves)
        if inputs.size:
            drift = drift + np.einsum("...ij,...j", self._window("control", moves), inputs)
        selection, spread = (self._window(name, moves) for name in ("selection", "transition_cov"))
        shocks = selection * spread[:, None] if spread.ndim == 2 else selection @ spread
        if not shocks[:1].any(axis=(0, 1)).all():
            shocks = shocks[:, :, shocks.any(axis=(0, 1))]
        moving = Transitions(moves, self._window("transition", moves), drift, shocks)
        return KalmanFactor(self._state, observed, moving, keep)


def _columns_of(matrix: Any, name: str, states: Dimension) -> Dimension:
    """Return the axis of the columns of a matrix that has a row for each state."""
    shape = floats(matrix, name).shape
    if len(shape) > 1:
        return Dimension.of(shape[-1], name, (matrix, -1))
    return Dimension(1, name) if shape else states
