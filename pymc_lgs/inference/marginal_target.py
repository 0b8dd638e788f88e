"""The marginal density as the samplers see it, as precise as each point's mass calls for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CholeskyCorrTransform, CholeskyCovPacked, LogExpM1
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform

from pymc_lgs.analysis.split import SplitModel, side_by_side, total
from pymc_lgs.errors import Funnel, SamplerFailed, UnidentifiedError, quoted
from pymc_lgs.graph.node import Node
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.integration.method import TOLERANCE
from pymc_lgs.model.coordinates import is_packed_factor
from pymc_lgs.model.traced import TracedModel, Variable
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient, Warmup, warm_up
from pymc_lgs.samplers.independence import sampler as independence
from pymc_lgs.samplers.independence.sampler import Chains, Integral
from pymc_lgs.samplers.modes.propriety import Improper, require_proper_beyond
from pymc_lgs.samplers.modes.search import Modes, find_modes
from pymc_lgs.samplers.target import NEGLIGIBLE_MASS, Hyperprior, Target

_ERROR_WITH_FALLBACK, _ERROR_WITHOUT_FALLBACK = 1e-3, 1e-2
_NEGLIGIBLE_DRAWS = 4  # by an estimate that errs high where the density falls
_HOPELESS_DROP = 12.0
_USUAL_POINTS = 4000
_WHOLE_STEPS = np.r_[-8:0, 1:9]
_FIRST_CHECK = 32

_ELEMENTWISE = (LogTransform, LogOddsTransform, IntervalTransform, LogExpM1)
_OF_SCALES = (LogTransform, CholeskyCorrTransform, CholeskyCovPacked)

# Against PyMC's density, which takes the logs of some constants in float32.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-3, {"float64": 1e-6, "float32": 1e-3}


@dataclass
class _Summit:
    """The highest point of the density so far, by which to judge the mass of others."""

    height: float = -np.inf
    rest: float = -np.inf  # the part of the height that is not the integral
    is_final: bool = False  # once the search for modes is over, `rest` is the least of any mode


class _Attempt:
    """The `target` for one try at a job, and how many points the fast route has `skipped` in it."""

    def __init__(self, marginal: Marginal, prior: Hyperprior, summit: _Summit, exact: bool) -> None:
        self._marginal, self._summit, self._exact, self.skipped = marginal, summit, exact, 0
        split, density = marginal.split, partial(marginal.log_density, integrate=self._integral)
        start = split.periods.wrapped(split.start)
        self.target = Target(density, start, split.discrete, marginal.cost, prior)

    def _integral(self, coefficients: Array, rest: Array) -> Array:
        integrator, summit, size = self._marginal.integrator, self._summit, len(self.target.start)
        values, errors = integrator.estimate(coefficients)
        # An error matters in proportion to the density, and not at all on a very steep slope.
        peak = summit.height if summit.is_final else -np.inf
        relaxed = np.minimum(_ERROR_WITH_FALLBACK * np.exp(peak - size - values - rest), 1)
        least = _ERROR_WITH_FALLBACK if self._exact else _ERROR_WITHOUT_FALLBACK
        failed = ~(errors < np.maximum(np.maximum(relaxed, -1e-6 * values), least))
        # Where the prior has all but vanished, only a far better fit could make up for it. Once
        # the modes are known, there is none.
        hopeless = failed & (rest < summit.rest - _HOPELESS_DROP - size)
        values[failed], values[hopeless] = np.nan, -np.inf if summit.is_final else np.nan
        self.skipped += int(np.isnan(values).sum())
        if self._exact and (precise := failed & ~hopeless).any():
            values[precise] = integrator.log_normalizer(coefficients[precise])
        heights = np.fmax(values + rest, -np.inf)
        if not summit.is_final and heights[best := heights.argmax()] > summit.height:
            summit.height, summit.rest = heights[best], rest[best]
        return values


class MarginalTarget:
    """Finds the modes of a `Marginal`, and runs samplers on it.

    The exact solver can take a thousand times as long as the fast route. So each job is first done
    with the points that need it as failures, and again only if those could hold mass.
    """

    def __init__(self, marginal: Marginal) -> None:
        self._marginal, self._prior, self._summit = marginal, _hyperprior(marginal.split), _Summit()
        self._attempt = partial(_Attempt, marginal, self._prior, self._summit)

    def independence_seconds(self, draws: int = _USUAL_POINTS) -> float:
        """Predict the time that the independence sampler takes."""
        return independence.seconds(self._attempt(exact=False).target, draws)

    def searched[T](self, search: Callable[[Target], T], is_easy: Callable[[T], bool]) -> T:
        """Return the result of a search, repeated with the exact solver if that may change it.

        It raises `UnidentifiedError` if the posterior is improper.
        """
        funnel, fast = None, self._attempt(exact=False)
        try:
            if is_easy(found := search(fast.target)):
                return found
        except SamplerFailed as failure:
            if not fast.skipped and not isinstance(failure, Improper):
                raise
            funnel = failure if isinstance(failure, Funnel) else None
        try:
            return self._precisely(search)
        except SamplerFailed as failure:
            raise funnel or failure from None

    def _precisely[T](self, search: Callable[[Target], T]) -> T:
        try:
            return search(self._attempt(exact=True).target)
        except Improper as error:
            raise UnidentifiedError(
                f"The posterior of {self.names(error.marked)} is improper, or too nearly so for "
                "float64: its density does not fall off. Give it a more informative prior."
            ) from None

    def watched(self, gradient: Gradient) -> Gradient:
        """Return the gradient, which now and then checks that its walkers are not running away."""
        calls = count(1)

        def checked(theta: Array) -> tuple[Array, Array]:
            if (number := next(calls)) >= _FIRST_CHECK and number.bit_count() == 1:
                self.searched(lambda target: require_proper_beyond(target, theta), lambda _: True)
            try:
                return gradient(theta)
            except SamplerFailed:
                self._marginal.budget.renew(0)
                self._precisely(lambda target: require_proper_beyond(target, theta))
                raise

        return checked

    def modes(self, rng: np.random.Generator, seconds: float, hints: Sequence[Array] = ()) -> Modes:
        """Return what `find_modes` does, and tune the integration to the heaviest mode."""

        def search(hints: Sequence[Array]) -> tuple[Modes, Array]:
            hints = [self._marginal.split.periods.wrapped(hint) for hint in hints]
            found = self.searched(lambda t: find_modes(t, rng, seconds, hints), self._is_easy)
            return found, np.array([mode.point for mode in found.modes])

        found, points = search(hints)
        if (gathered := self._in_one_period(points)) is not None:
            found, points = search([*hints, *gathered])
        self._marginal.settle(found.modes[0].point)
        rests, _ = self._marginal.split.evaluate(points)
        summit = self._summit
        summit.height, summit.rest, summit.is_final = found.modes[0].log_density, rests.min(), True
        return found

    def warmed_up(
        self, gradient: Gradient, starts: Array, rng: np.random.Generator, jitter: float
    ) -> Warmup:
        """Return what `warm_up` does, and tune the integration to a typical walker."""
        warmup = warm_up(gradient, starts, rng, jitter)
        if (gathered := self._in_one_period(warmup.states[-1].points)) is not None:
            warmup = warm_up(gradient, gathered, rng, 0.0)
        last = warmup.states[-1]
        self._marginal.settle(last.points[last.log_density.argsort()[len(starts) // 2]])
        return warmup

    def _in_one_period(self, points: Array) -> Array | None:
        """Return the points in periods that cut no mode in two, or None if there are no angles."""
        if not (periods := self._marginal.split.periods).angles.any():
            return None
        if not self._summit.is_final:
            periods.avoid(points)
        return periods.wrapped(points)

    def integral(self, rng: np.random.Generator) -> tuple[float, float]:
        """Return the log integral, and its error from sampling and from doubt about the modes."""
        seconds = self.independence_seconds()
        self._marginal.budget.renew(seconds)
        found = self.modes(rng, seconds)
        run = self.run(lambda target: independence.integrate(target, found.modes, rng), found)
        return run.log_integral, float(np.hypot(run.error, found.doubt(run.log_integral)))

    def run[T: (Chains, Integral)](
        self, job: Callable[[Target], T], found: Modes, draws: int = _USUAL_POINTS
    ) -> T:
        """Return the result of a sampler, once the points at which it failed are accounted for."""
        result, fast = None, self._attempt(exact=False)
        negligible = min(NEGLIGIBLE_MASS, _NEGLIGIBLE_DRAWS / draws)
        if self._is_easy(found):
            try:
                result = job(fast.target)
            except SamplerFailed:
                if not fast.skipped:
                    raise
        if result is None or (fast.skipped and result.failures.mass > negligible):
            result = job(self._attempt(exact=True).target)
        mode = found.modes[0].point
        self.judge(np.vstack([result.failures.points, self._failed_integers(mode)]), mode)
        return result

    def _failed_integers(self, mode: Array) -> Array:
        """Return failed points some whole steps from the mode, where proposals seldom go."""
        if not len(axes := np.eye(len(mode))[self._marginal.split.discrete]):
            return axes
        points = mode + np.multiply.outer(_WHOLE_STEPS, axes).reshape(-1, len(mode))
        drops = self._prior.log_density(mode[None]) - self._prior.log_density(points)
        points = points[~(drops > _HOPELESS_DROP)]
        return points[np.isnan(self._attempt(exact=True).target.evaluate(points))]

    def judge(self, failed: Array, typical: Array) -> None:
        """Raise `SamplerFailed` unless PyMC too has no density at failed points near the mass."""
        if len(failed):
            judge = CompiledDensity(self._marginal.split)
            judge.confirm_impossible(failed)
            judge.confirm(typical[None])

    def names(self, marked: Array | None = None) -> str:
        """Name the hyperparameters, or those that have a marked coordinate."""
        split = self._marginal.split
        marks = split.unpack(np.ones((1, len(split.start))) if marked is None else marked[None])
        return quoted(v.rv.name for v, own in zip(split.hyperparameters, marks) if own.any())

    def _is_easy(self, found: Modes) -> bool:
        """Whether the modes are far from the points that need the exact solver."""
        marginal = self._marginal
        coefficients = marginal.split.coefficients(np.array([m.point for m in found.modes]))
        return bool((marginal.integrator.estimate(coefficients)[1] < TOLERANCE).all())


def _hyperprior(split: SplitModel) -> Hyperprior:
    """Return the prior of ``theta``, with any Gaussian variable above it at zero."""
    variables = split.hyperparameters
    names = {v.rv.name for v in variables}
    terms = [t.node for t in split.terms if t.name in names]
    values = [v.value if isinstance(v.transform, _ELEMENTWISE) else v.input for v in variables]
    density, natural = split.at_zero_latents([total(terms)]), split.at_zero_latents(values)
    return Hyperprior(
        lambda theta: side_by_side(density(theta), len(theta))[:, 0],
        lambda theta: side_by_side(natural(theta), len(theta)),
        tuple(v.input.shape for v in variables),
        _only_scales(split),
    )


def _only_scales(split: SplitModel) -> bool:
    """Whether ``theta`` only weighs whole Gaussian terms, and shapes no kernel or design."""
    size = len(split.start)
    elsewhere = any(
        term.role in ("likelihood", "potential") and not term.node.sources & split.latent_bits
        for term in split.terms
    )
    scales = all(
        isinstance(v.transform, _OF_SCALES) or is_packed_factor(v.transform, v.value.shape)
        for v in split.hyperparameters
    )
    coefficients = sum(node.size for node in split.coefficient_nodes)
    return scales and not elsewhere and coefficients <= 2 * (size + 1) ** 2


class CompiledDensity:
    """Compares a `SplitModel` with PyMC's density, term by term, with the latents at zero.

    Compiling that takes seconds, and each point then takes one evaluation of the whole model.
    """

    def __init__(self, split: SplitModel) -> None:
        traced, model, self._split = split.traced, split.traced.model, split
        # The Jacobians of variables in coordinates of our own are left out on both sides.
        restated = {name for name, v in traced.variables.items() if v.has_own_coordinates}
        nodes: dict[str, list[Node]] = {term.name: [] for term in split.terms}
        for name, role, node in split.terms:
            if role != "jacobian" or name not in restated:
                nodes[name].append(node)
        self._names, self._terms = list(nodes), split.at_zero_latents([*map(total, nodes.values())])
        # A whitened variable's term is the density of something else.
        whitened = {name for name in restated if model.rvs_to_transforms[model[name]] is None}
        self._comparable = np.array([name not in whitened for name in nodes])

        variables = [*split.hyperparameters, *split.latents]
        self._values = split.at_zero_latents([_value_variable(v, traced) for v in variables])
        self._inputs = [model.rvs_to_values[v.rv] for v in variables]
        logps = dict[str, Any]()
        for jacobian in (True, False):
            if names := [name for name in nodes if (name in restated) != jacobian]:
                terms = model.logp([model[name] for name in names], jacobian, sum=False)
                logps.update(zip(names, terms))
        sums = [pt.as_tensor(logps[name].sum(), allow_xtensor_conversion=True) for name in nodes]
        with model:  # which says whether bounds are checked
            self._density = pm.compile(self._inputs, pt.stack(sums), on_unused_input="ignore")

    def confirm(self, theta: Array) -> None:
        """Raise `SamplerFailed` unless PyMC's density is ours at each row."""
        for point in theta:
            ours, theirs = np.concatenate(self._terms(point[None])), self._theirs(point)
            if np.isfinite(self._split.evaluate(point[None])[0][0]):
                tolerance = _RELATIVE_TOLERANCE[self._density.outputs[0].variable.dtype]
                wrong = ~np.isclose(ours, theirs, tolerance, _ABSOLUTE_TOLERANCE) & self._comparable
                if wrong.any():
                    raise SamplerFailed(f"PyMC gives {self._named(wrong)} another density")
            elif np.isfinite(theirs).all():
                raise self._cut_off(point)

    def confirm_impossible(self, theta: Array) -> None:
        """Raise `SamplerFailed` if PyMC has a density at any row."""
        for point in theta:
            if np.isfinite(self._theirs(point)).all():
                raise self._cut_off(point)

    def _cut_off(self, point: Array) -> SamplerFailed:
        failed = ~np.isfinite(np.concatenate(self._terms(point[None])))
        part = f"the density of {self._named(failed)}" if failed.any() else "the integral"
        return SamplerFailed(f"{part} cannot be evaluated at points where PyMC has a density")

    def _named(self, marked: Array) -> str:
        return quoted(name for name, mark in zip(self._names, marked) if mark)

    def _theirs(self, point: Array) -> Array:
        # A value that we failed to compute must not make PyMC fail too.
        values = [
            np.where(np.isnan(batch[0]), 0, batch[0]).astype(variable.dtype)
            for batch, variable in zip(self._values(point[None]), self._inputs)
        ]
        try:
            with np.errstate(all="ignore"):
                return self._density(*values)
        except (ArithmeticError, AssertionError, IndexError, ValueError):
            return np.full(len(self._names), np.nan)  # a failed assertion or factorisation


def _value_variable(variable: Variable, traced: TracedModel) -> Node:
    """Return PyMC's coordinates of a variable as a function of ours."""
    if not variable.has_own_coordinates:
        return variable.input
    rv, transform = variable.rv, traced.model.rvs_to_transforms[variable.rv]
    return traced.tracer(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
