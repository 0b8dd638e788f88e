"""The density of the hyperparameters with the latents integrated out, and the way back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pymc_lgs.analysis.conditional import Conditional, side_by_side
from pymc_lgs.analysis.diagnosis import not_finite
from pymc_lgs.arrays import Array
from pymc_lgs.graph.evaluate import Plan
from pymc_lgs.graph.node import Node
from pymc_lgs.inference.draws import Recorder, chunks
from pymc_lgs.samplers.target import SamplerFailed
from pymc_lgs.solvers import blas
from pymc_lgs.solvers.choose import solve
from pymc_lgs.solvers.linear_map import row_slices
from pymc_lgs.solvers.parametric.choose import integrator
from pymc_lgs.solvers.parametric.chunks import run_random

_SECONDS_PER_ELEMENT = 1e-9
_THREADED_SECONDS = 0.1
_COSTLY_WIDTH = 2**15
_JOB_ELEMENTS = 2**19
_LEAST_PATIENCE, _PATIENCE = 5.0, 5  # seconds, and times the predicted time

type Integral = Callable[[Array, Array], Array]
"""Maps coefficients, and the rest of each point's log density, to integrals over the latents."""


class Marginal:
    """Integrates a `Conditional` over its latents, for batches of hyperparameters.

    Parameters
    ----------
    conditional : Conditional
        The model.
    reference : ndarray, optional
        Typical coefficients. Defaults to those near the centre of the prior.
    """

    def __init__(self, conditional: Conditional, reference: Array | None = None) -> None:
        self.conditional, self._allowance = conditional, np.inf
        if reference is None:
            # The centre itself is often special: a multiplier of exactly zero hides its latents.
            theta = conditional.start + 0.1 * ~conditional.discrete
            reference = conditional.coefficients(theta[None])[0]
        self._centre(reference)
        self._require_solvable(reference)

    def _centre(self, coefficients: Array) -> None:
        self.integrator = integrator(self.conditional.family, coefficients, self._charge)

    def _require_solvable(self, coefficients: Array) -> None:
        """Raise the error that an exact model would get, for bad data or an improper posterior."""
        conditional = self.conditional
        if np.isfinite(self.integrator.log_normalizer(coefficients[None])[0]):
            return
        if error := not_finite(conditional.traced, conditional.terms, conditional.latent_bits):
            raise error
        if np.isfinite(coefficients).all():
            solve(conditional.family.at(coefficients))

    @property
    def cost(self) -> float:
        """Roughly the seconds that the density of one point of a batch takes."""
        return self.integrator.cost + _SECONDS_PER_ELEMENT * self.conditional.evaluation.work

    def allow(self, seconds: float) -> None:
        """Set the exact solver's budget, for a job that is predicted to take `seconds`.

        Once it is spent, by a count of operations, any method may raise `SamplerFailed`.
        """
        self._allowance = _LEAST_PATIENCE + _PATIENCE * seconds

    def _charge(self, seconds: float) -> None:
        self._allowance -= seconds
        if self._allowance < 0:
            raise SamplerFailed("too many points need the exact solver or extended precision")

    def threads(self) -> AbstractContextManager[Any]:
        """Return the context to work in: batches use the cores better than BLAS does."""
        return blas.single_threaded() if self.cost < _THREADED_SECONDS else nullcontext()

    def log_density(self, theta: Array, integrate: Integral | None = None) -> Array:
        """Return the log density of each row: minus infinity off the support, NaN on failure."""
        values = np.empty(len(theta))
        for rows in chunks(len(theta), self.conditional.evaluation.width):
            rest, coefficients = self.conditional.evaluate(theta[rows])
            possible = np.isfinite(rest)
            values[rows] = rest
            if possible.any():
                chosen = coefficients if possible.all() else coefficients[possible]
                values[rows][possible] += (
                    integrate(chosen, rest[possible])
                    if integrate
                    else self.integrator.log_normalizer(chosen)
                )
        return values

    def settle(self, theta: Array) -> None:
        """Check the family against the model at a typical point, and tune the integration to it."""
        self.conditional.verify(theta)
        self._centre(self.conditional.coefficients(theta[None])[0])

    def _completed(
        self,
        given: dict[Node, Array],
        count: int,
        outputs: Sequence[Node],
        width: int,
        rng: np.random.Generator,
    ) -> Iterator[tuple[Array, list[Array]]]:
        """Draw the latents exactly for each draw of the hyperparameters, a chunk at a time.

        Parameters
        ----------
        given : dict
            A batch of `count` draws for the input, or else the value, of each hyperparameter.
        outputs : sequence of Node
            Functions of the hyperparameters to evaluate along the way.
        width : int
            How many elements the caller takes up for each draw.

        Yields
        ------
        ndarray, list of ndarray
            Rows of the family's unknowns, and a batch for each of `outputs`.
        """
        nodes = self.conditional.coefficient_nodes
        plan = Plan([*nodes, *outputs], list(given))
        flat = side_by_side(list(given.values()), count)
        for rows in chunks(count, width):
            # A Markov chain repeats itself, and a repeat needs no new factorisation.
            moved = np.append(True, (np.diff(flat[rows], axis=0) != 0).any(axis=1))
            starts = np.flatnonzero(moved)
            repeats = np.diff(starts, append=len(moved))
            z, batches = self._draw(
                plan, [batch[rows][starts] for batch in given.values()], repeats, rng
            )
            if not np.isfinite(z).all():
                raise ValueError("Some draws of the hyperparameters have no density in this model.")
            yield z, batches if moved.all() else [batch.repeat(repeats, 0) for batch in batches]

    def _draw(
        self, plan: Plan, given: list[Array], repeats: Array, rng: np.random.Generator
    ) -> tuple[Array, list[Array]]:
        """Return draws, and the outputs of `plan` that follow the coefficients."""
        first = len(self.conditional.coefficient_nodes)
        # Kernels are shared out among threads a few at a time, so that each stays in cache.
        costly = plan.width > _COSTLY_WIDTH
        jobs = (
            row_slices(len(repeats), _JOB_ELEMENTS // plan.width)
            if costly
            else chunks(len(repeats), plan.width)
        )
        done: dict[int, list[Array]] = {}

        def work(job: slice, rng: np.random.Generator) -> None:
            batches, count = plan(*(batch[job] for batch in given)), len(repeats[job])
            z = self.integrator.draw(side_by_side(batches[:first], count), repeats[job], rng)
            done[job.start] = [
                z,
                *(np.broadcast_to(b, (count, *b.shape[1:])) for b in batches[first:]),
            ]

        if costly:
            run_random(work, jobs, self.cost * len(repeats), rng)
        else:
            for job in jobs:
                work(job, rng)
        parts = zip(*(done[job.start] for job in jobs))
        z, *batches = (part[0] if len(part) == 1 else np.concatenate(part) for part in parts)
        return z, batches

    def record(
        self,
        recorder: Recorder,
        given: dict[Node, Array],
        count: int,
        rng: np.random.Generator,
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        """Record every variable for each draw in `given`."""
        for z, needed in self._completed(given, count, recorder.needs, recorder.width, rng):
            recorder.record(z, needed)
            progress(recorder.filled)
