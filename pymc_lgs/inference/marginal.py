"""The density of the hyperparameters with the latents integrated out, and the way back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from pymc_lgs.analysis.conditional import Conditional, side_by_side
from pymc_lgs.analysis.diagnosis import not_finite
from pymc_lgs.arrays import Array
from pymc_lgs.graph.evaluate import Plan
from pymc_lgs.graph.node import Node
from pymc_lgs.inference.draws import Recorder, chunks
from pymc_lgs.samplers.modes import find_mode
from pymc_lgs.samplers.target import Mode, Target
from pymc_lgs.solvers.choose import solve
from pymc_lgs.solvers.parametric.choose import integrator
from pymc_lgs.solvers.parametric.integrator import Integrator

_SECONDS_PER_ELEMENT = 1e-9


class Marginal:
    """Integrates a `Conditional` over its latents, for batches of hyperparameters.

    Parameters
    ----------
    conditional : Conditional
        The model.
    reference : ndarray, optional
        Typical coefficients. Defaults to those at the centre of the prior.
    """

    def __init__(self, conditional: Conditional, reference: Array | None = None) -> None:
        self.conditional = conditional
        if reference is None:
            reference = conditional.coefficients(conditional.start[None])[0]
        self._centre(reference)
        self._require_solvable(reference)

    @classmethod
    def of(cls, model: Any) -> Self:
        """Trace, split and integrate a model."""
        return cls(Conditional.of(model))

    def _centre(self, coefficients: Array) -> None:
        family = self.conditional.family
        self.integrator = integrator(family, coefficients) if family.size else _Nothing()

    def _require_solvable(self, coefficients: Array) -> None:
        """Raise the error that an exact model would get, for bad data or an improper posterior."""
        conditional = self.conditional
        if np.isfinite(self.integrator.log_normalizer(coefficients[None])[0]):
            return
        if error := not_finite(conditional.traced, conditional.terms, conditional.latent_bits):
            raise error
        # A start of exactly zero can hide a latent, so only a generic point is conclusive.
        theta = conditional.start + 0.1 * ~conditional.discrete
        rest, generic = conditional.evaluate(theta[None])
        if np.isfinite(rest).all() and np.isfinite(generic).all():
            solve(conditional.family.at(generic[0]))

    @property
    def target(self) -> Target:
        """The log density, as the samplers take it."""
        conditional = self.conditional
        cost = self.integrator.cost + _SECONDS_PER_ELEMENT * conditional.evaluation.work
        return Target(self.log_density, conditional.start, conditional.discrete, cost)

    def log_density(self, theta: Array) -> Array:
        """Return the log density of each row: minus infinity off the support, NaN on failure."""
        values = np.empty(len(theta))
        for rows in chunks(len(theta), self.conditional.evaluation.width):
            rest, coefficients = self.conditional.evaluate(theta[rows])
            possible = np.isfinite(rest)
            values[rows] = rest
            if possible.any():
                chosen = coefficients if possible.all() else coefficients[possible]
                values[rows][possible] += self.integrator.log_normalizer(chosen)
        return values

    def modes(self, rng: np.random.Generator) -> Sequence[Mode]:
        """Find the peaks of the density, and tune the integration to the highest."""
        modes = find_mode(self.target, rng)
        peak = max(modes, key=lambda mode: mode.log_mass).point
        self.conditional.verify(peak)
        self._centre(self.conditional.coefficients(peak[None])[0])
        return modes

    def completed(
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
        for rows in chunks(count, width + plan.width):
            # A Markov chain repeats itself, and a repeat needs no new factorisation.
            moved = np.append(True, (np.diff(flat[rows], axis=0) != 0).any(axis=1))
            starts = np.flatnonzero(moved)
            repeats = np.diff(starts, append=len(moved))
            batches = plan(*(batch[rows][starts] for batch in given.values()))
            z = self.integrator.draw(side_by_side(batches[: len(nodes)], len(starts)), repeats, rng)
            if not np.isfinite(z).all():
                raise ValueError("Some draws of the hyperparameters have no density in this model.")
            yield (
                z,
                [
                    b if len(b) == 1 or moved.all() else b.repeat(repeats, 0)
                    for b in batches[len(nodes) :]
                ],
            )

    def record(
        self,
        recorder: Recorder,
        given: dict[Node, Array],
        count: int,
        rng: np.random.Generator,
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        """Record every variable for each draw in `given`."""
        for z, needed in self.completed(given, count, recorder.needs, recorder.width, rng):
            recorder.record(z, needed)
            progress(recorder.filled)


class _Nothing(Integrator):
    """The integral over no latents."""

    cost = gradient_cost = 0.0
    method = "none"

    def log_normalizer(self, coefficients: Array) -> Array:
        return np.zeros(len(coefficients))

    def draw(self, coefficients: Array, repeats: Array, rng: np.random.Generator) -> Array:
        return np.empty((repeats.sum(), 0))

    def gradient(self, coefficients: Array) -> tuple[float, Array]:
        return 0.0, np.zeros_like(coefficients)
