"""The density of the hyperparameters with the latents integrated out, and the way back."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pymc_lgs.analysis.split import SplitModel, side_by_side, unpacked
from pymc_lgs.analysis.support import not_finite
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.factors.choose import solve
from pymc_lgs.graph.determinant import sparse_determinants
from pymc_lgs.graph.evaluate import Evaluator
from pymc_lgs.graph.gradient import gradients
from pymc_lgs.graph.node import Node, literal, ordered, varying
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.integration.integrator import Integrator
from pymc_lgs.problem.parametric import ParametricProblem
from pymc_lgs.runtime import blas, chunks, costs
from pymc_lgs.runtime.arrays import Array

_THREADED_SECONDS = 0.1
_COSTLY_WIDTH = 2**15
_LEAST_PATIENCE, _PATIENCE = 5.0, 5  # seconds, and times the predicted time

type Integrate = Callable[[Array, Array], Array]
"""Maps coefficients, and the rest of each point's log density, to integrals over the latents."""


class Budget:
    """The work that the exact solver may still do, in seconds by a count of operations."""

    _left = np.inf

    def renew(self, seconds: float) -> None:
        """Begin a job that is predicted to take `seconds`."""
        self._left = _LEAST_PATIENCE + _PATIENCE * seconds

    def charge(self, seconds: float) -> None:
        """Take some work off the budget, and raise `SamplerFailed` once it is spent."""
        self._left -= seconds
        if self._left < 0:
            raise SamplerFailed("too many points need the exact solver or extended precision")


class Marginal:
    """Integrates a `SplitModel` over its latents, for batches of hyperparameters.

    `reference` holds typical coefficients. `problem` is another one in the same coefficients, to
    integrate in place of the model's own. `budget` has no limit until it is renewed, and once it is
    spent any method may raise `SamplerFailed`.
    """

    def __init__(
        self,
        split: SplitModel,
        reference: Array | None = None,
        problem: ParametricProblem | None = None,
    ) -> None:
        self.split, self.budget, self._problem = split, Budget(), problem or split.problem
        if reference is None:
            # The centre itself is often special: a multiplier of exactly zero hides its latents.
            theta = split.start + 0.1 * ~split.discrete
            reference = split.coefficients(theta[None])[0]
        self.integrator = Integrator(self._problem, reference, self.budget.charge)
        if not np.isfinite(self.integrator.log_normalizer(reference[None])[0]):
            # Raise the error that an exact model would get, for bad data or an improper posterior.
            if error := not_finite(split.traced, split.terms, split.latent_bits):
                raise error
            if np.isfinite(reference).all():
                solve(self._problem.at(reference))

    @property
    def cost(self) -> float:
        """Roughly the seconds that the density of one point of a batch takes."""
        return self.integrator.cost + costs.ELEMENT * self.split.evaluation.work

    def threads(self) -> AbstractContextManager[Any]:
        """Return the context to work in: batches use the cores better than BLAS does."""
        return blas.single_threaded() if self.cost < _THREADED_SECONDS else nullcontext()

    def log_density(self, theta: Array, integrate: Integrate | None = None) -> Array:
        """Return the log density of each row: minus infinity off the support, NaN on failure."""
        integrate = integrate or (lambda at, _: self.integrator.log_normalizer(at))
        values = np.empty(len(theta))
        for rows in chunks.batches(len(theta), self.split.evaluation.width):
            rest, coefficients = self.split.evaluate(theta[rows])
            possible = np.isfinite(rest)
            values[rows] = rest
            if possible.any():
                chosen = coefficients if possible.all() else coefficients[possible]
                values[rows][possible] += integrate(chosen, rest[possible])
        return values

    def settle(self, theta: Array) -> None:
        """Check the problem against the model at a typical point, and tune to that point."""
        if self._problem is self.split.problem:
            self.split.verify(theta)
        self.integrator.tune(self.split.coefficients(theta[None])[0])

    def record(
        self,
        recorder: Recorder,
        given: dict[Node, Array],
        count: int,
        rng: np.random.Generator,
        progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        """Draw the latents that `recorder` wants, for each draw of the hyperparameters.

        `given` holds `count` draws for the input, or else the value, of each hyperparameter.
        """
        nodes = self.split.coefficient_nodes if len(recorder.wanted) else []
        # A prior's sparse determinant only shifts the normaliser, which no draw reads.
        needed_too = sparse_determinants(recorder.needs)
        given = given | {n: np.zeros(count) for n in sparse_determinants(nodes) - needed_too}
        plan = Evaluator([*nodes, *recorder.needs], list(given))
        flat = side_by_side(list(given.values()), count)
        for rows in chunks.batches(count, recorder.width):
            # A Markov chain repeats itself, and a repeat needs no new factorisation.
            moved = np.append(True, (np.diff(flat[rows], axis=0) != 0).any(axis=1))
            starts = np.flatnonzero(moved)
            repeats = np.diff(starts, append=len(moved))
            distinct = [batch[rows][starts] for batch in given.values()]
            z, *needed = self._draw(plan, distinct, repeats, recorder.wanted, rng)
            if not np.isfinite(z).all():
                raise ValueError("Some draws of the hyperparameters have no density in this model.")
            needed = needed if moved.all() else [x.repeat(repeats, 0) for x in needed]
            recorder.record(rows, z, needed)
            progress(rows.stop / count)

    def _draw(
        self,
        plan: Evaluator,
        given: list[Array],
        repeats: Array,
        wanted: Array,
        rng: np.random.Generator,
    ) -> list[Array]:
        """Return draws, and the outputs of `plan` that follow any coefficients."""
        first = len(self.split.coefficient_nodes) if len(wanted) else 0
        done: dict[int, list[Array]] = {}

        def work(job: slice, rng: np.random.Generator) -> None:
            values, count = plan(*(batch[job] for batch in given)), len(repeats[job])
            z = np.empty((repeats[job].sum(), 0))
            if first:
                coefficients = side_by_side(values[:first], count)
                z = self.integrator.draw(coefficients, repeats[job], rng, wanted)
            needed = [np.broadcast_to(x, (count, *x.shape[1:])) for x in values[first:]]
            done[job.start] = [z, *needed]

        if plan.width > _COSTLY_WIDTH:
            # Kernels are shared out among threads a few at a time, so that each stays in cache.
            jobs = chunks.slices(len(repeats), plan.width / 8)
            chunks.run_random(work, jobs, self.cost * len(repeats), rng)
        else:
            for job in (jobs := chunks.batches(len(repeats), plan.width)):
                work(job, rng)
        parts = zip(*(done[job.start] for job in jobs))
        return [part[0] if len(part) == 1 else np.concatenate(part) for part in parts]


class MarginalGradient:
    """Runs the model's graph to the coefficients, the integral, and the graph backwards.

    It raises `UntraceableError` if an operation in the model has no derivative.
    """

    def __init__(self, marginal: Marginal) -> None:
        self._marginal = marginal
        self._plan(guarded=False)

    def _plan(self, guarded: bool) -> None:
        split, self._guarded = self._marginal.split, guarded
        tracer, nodes = split.traced.tracer, split.coefficient_nodes
        seeds = [tracer.input("a derivative", node.shape) for node in nodes]
        inputs = [variable.input for variable in split.hyperparameters]
        outputs = [(split.rest, literal(1.0)), *zip(nodes, seeds)]
        slopes = gradients(outputs, inputs, tracer, guarded)

        forward = set(varying([split.rest, *nodes]))
        backward = ordered(slopes, lambda n: n.inputs if n.sources and n not in forward else ())
        saved = [node for node in backward if node in forward]
        self._forward = split.plan([split.rest, *nodes, *saved])
        self._backward = Evaluator(slopes, [*seeds, *saved])

    @property
    def cost(self) -> float:
        """Roughly the seconds that one point of a batch takes."""
        work = self._forward.work + self._backward.work
        return self._marginal.integrator.gradient_cost + costs.ELEMENT * work / 2

    def __call__(self, theta: Array) -> tuple[Array, Array]:
        """Return the log density of each row, and its gradient. An angle may take any value."""
        pieces = chunks.batches(len(theta), self._forward.width + self._backward.width)
        values, slopes = map(np.concatenate, zip(*(self._at(theta[rows]) for rows in pieces)))
        # Guards double the cost of the way back, and few models need them.
        if not self._guarded and (np.isfinite(values) & np.isnan(slopes.sum(axis=1))).any():
            self._plan(guarded=True)
            return self(theta)
        return values, slopes

    def _at(self, theta: Array) -> tuple[Array, Array]:
        split = self._marginal.split
        count, first = len(theta), len(split.coefficient_nodes)
        rest, *others = self._forward(*split.unpack(theta))
        values, slopes = self._marginal.integrator.gradient(side_by_side(others[:first], count))
        seeds = unpacked(slopes, split.coefficient_nodes)
        values = split.settled(rest + values, theta)
        return values, side_by_side(self._backward(*seeds, *others[first:]), count)
