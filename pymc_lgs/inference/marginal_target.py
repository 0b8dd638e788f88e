"""The marginal density as the samplers see it, as precise as each point's mass calls for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
from pymc.distributions.transforms import CholeskyCorrTransform, CholeskyCovPacked, LogExpM1
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform

from pymc_lgs.analysis.split import SplitModel, side_by_side, total
from pymc_lgs.errors import UnidentifiedError, quoted
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.node import Node
from pymc_lgs.inference.compiled_density import CompiledDensity
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.integration.integrator import TOLERANCE
from pymc_lgs.model.coordinates import is_packed_factor
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.samplers.hmc.walkers import Gradient
from pymc_lgs.samplers.independence import sampler as independence
from pymc_lgs.samplers.independence.sampler import Chains, Integral
from pymc_lgs.samplers.modes.propriety import Improper, require_proper_beyond
from pymc_lgs.samplers.modes.search import Funnel, Modes, find_modes
from pymc_lgs.samplers.target import Hyperprior, SamplerFailed, Target

_ERROR_WITH_FALLBACK, _ERROR_WITHOUT_FALLBACK = 1e-3, 1e-2
_NEGLIGIBLE_DRAWS = 4  # by an estimate that errs high where the density falls
_HOPELESS_DROP = 12.0
_USUAL_POINTS = 4000
_WHOLE_STEPS = np.r_[-8:0, 1:9]
_FIRST_CHECK = 32

_ELEMENTWISE = (LogTransform, LogOddsTransform, IntervalTransform, LogExpM1)
_OF_SCALES = (LogTransform, CholeskyCorrTransform, CholeskyCovPacked)


class MarginalTarget:
    """Finds the modes of a `Marginal`, and runs samplers on it.

    The exact solver can take a thousand times as long as the fast route. So each job is first done
    with the points that need it as failures, and again only if those could hold mass.
    """

    def __init__(self, marginal: Marginal) -> None:
        self._marginal, self._prior = marginal, hyperprior(marginal.split)
        self._peak = self._best = self._rest_at_modes = -np.inf
        self._skipped = 0

    def target(self, fallback: bool = False) -> Target:
        """Return the density, with or without the exact solver for what the fast route declines."""
        marginal, self._skipped = self._marginal, 0
        density = partial(marginal.log_density, integrate=partial(self._integral, fallback))
        split = marginal.split
        start = split.periods.wrapped(split.start)
        return Target(density, start, split.discrete, marginal.cost, self._prior)

    def searched[T](self, search: Callable[[Target], T], is_easy: Callable[[T], bool]) -> T:
        """Return the result of a search, repeated with the exact solver if that may change it.

        Raises
        ------
        UnidentifiedError
            If the posterior is improper.
        """
        funnel = None
        try:
            if is_easy(found := search(self.target())):
                return found
        except SamplerFailed as failure:
            if not self._skipped and not isinstance(failure, Improper):
                raise
            funnel = failure if isinstance(failure, Funnel) else None
        try:
            return self._precisely(search)
        except SamplerFailed as failure:
            raise funnel or failure from None

    def _precisely[T](self, search: Callable[[Target], T]) -> T:
        try:
            return search(self.target(fallback=True))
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
                self._marginal.allow(0)
                self._precisely(lambda target: require_proper_beyond(target, theta))
                raise

        return checked

    def modes(self, rng: np.random.Generator, seconds: float, hints: Sequence[Array] = ()) -> Modes:
        """Return what `find_modes` does, and tune the integration to the heaviest mode."""
        periods = self._marginal.split.periods

        def search(hints: Sequence[Array]) -> Modes:
            hints = [periods.wrapped(hint) for hint in hints]
            return self.searched(lambda t: find_modes(t, rng, seconds, hints), self._is_easy)

        found = search(hints)
        if periods.angles.any():
            periods.avoid(points := np.array([mode.point for mode in found.modes]))
            found = search([*hints, *points])
        self._marginal.settle(found.modes[0].point)
        rests, _ = self._marginal.split.evaluate(np.array([m.point for m in found.modes]))
        self._peak, self._rest_at_modes = found.modes[0].log_density, rests.min()
        return found

    def integral(self, rng: np.random.Generator) -> tuple[float, float]:
        """Return the log integral, and its error from sampling and from doubt about the modes."""
        seconds = independence.seconds(self.target(), _USUAL_POINTS)
        self._marginal.allow(seconds)
        found = self.modes(rng, seconds)
        run = self.run(lambda target: independence.integrate(target, found.modes, rng), found)
        return run.log_integral, float(np.hypot(run.error, found.doubt(run.log_integral)))

    def run[T: (Chains, Integral)](
        self, job: Callable[[Target], T], found: Modes, draws: int = _USUAL_POINTS
    ) -> T:
        """Return the result of a sampler, once the points at which it failed are accounted for."""
        result, negligible = None, _NEGLIGIBLE_DRAWS / max(draws, _USUAL_POINTS)
        if self._is_easy(found):
            try:
                result = job(self.target())
            except SamplerFailed:
                if not self._skipped:
                    raise
        if result is None or (self._skipped and result.failures.mass > negligible):
            result = job(self.target(fallback=True))
        mode = found.modes[0].point
        self.judge(np.vstack([result.failures.points, self._failed_integers(mode)]), mode)
        return result

    def _failed_integers(self, mode: Array) -> Array:
        """Return failed points some whole steps from the mode, where proposals seldom go."""
        axes = np.eye(len(mode))[self._marginal.split.discrete]
        if not len(axes):
            return axes
        points = mode + np.multiply.outer(_WHOLE_STEPS, axes).reshape(-1, len(mode))
        drops = self._prior.log_density(mode[None]) - self._prior.log_density(points)
        points = points[~(drops > _HOPELESS_DROP)]
        return points[np.isnan(self.target(fallback=True).evaluate(points))]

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

    def _integral(self, fallback: bool, coefficients: Array, rest: Array) -> Array:
        integrator, size = self._marginal.integrator, len(self._marginal.split.start)
        values, errors = integrator.estimate(coefficients)
        # An error matters in proportion to the density, and not at all on a very steep slope.
        relaxed = np.minimum(_ERROR_WITH_FALLBACK * np.exp(self._peak - size - values - rest), 1)
        least = _ERROR_WITH_FALLBACK if fallback else _ERROR_WITHOUT_FALLBACK
        failed = ~(errors < np.maximum(np.maximum(relaxed, -1e-6 * values), least))
        # Where the prior has all but vanished, only a far better fit could make up for it. Once
        # the modes are known, there is none.
        hopeless = failed & (rest < self._rest_at_modes - _HOPELESS_DROP - size)
        searching = self._peak == -np.inf
        values[failed], values[hopeless] = np.nan, np.nan if searching else -np.inf
        self._skipped += int(np.isnan(values).sum())
        if fallback and (precise := failed & ~hopeless).any():
            values[precise] = integrator.log_normalizer(coefficients[precise])
        heights = np.fmax(values + rest, -np.inf)
        if searching and heights[best := heights.argmax()] > self._best:
            self._best, self._rest_at_modes = heights[best], rest[best]
        return values

    def _is_easy(self, found: Modes) -> bool:
        """Whether the modes are far from the points that need the exact solver."""
        marginal = self._marginal
        coefficients = marginal.split.coefficients(np.array([m.point for m in found.modes]))
        return bool((marginal.integrator.estimate(coefficients)[1] < TOLERANCE).all())


def hyperprior(split: SplitModel) -> Hyperprior:
    """Return the prior of ``theta``, with any Gaussian variable above it at zero."""
    variables = split.hyperparameters
    names = {v.rv.name for v in variables}
    terms = [t.node for t in split.terms if t.name in names]
    values = [v.value if isinstance(v.transform, _ELEMENTWISE) else v.input for v in variables]
    inputs = [v.input for v in (*variables, *split.latents)]
    zeros = [np.broadcast_to(0.0, (1, *v.input.shape)) for v in split.latents]

    def function(outputs: list[Node]) -> Callable[[Array], Array]:
        plan = Evaluator(outputs, inputs)
        return lambda theta: side_by_side(plan(*split.unpack(theta), *zeros), len(theta))

    density = function([total(terms)])
    return Hyperprior(
        lambda theta: density(theta)[:, 0],
        function(values),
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
