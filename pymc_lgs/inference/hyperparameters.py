"""The two samplers of the marginal density, with what each reports to the user."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_lgs.analysis.start import starting_point
from pymc_lgs.arrays import Array
from pymc_lgs.errors import quoted
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginal_gradient import MarginalGradient
from pymc_lgs.process import warn
from pymc_lgs.samplers import hamiltonian, independence
from pymc_lgs.samplers.approach import approach
from pymc_lgs.samplers.target import SamplerFailed

_LONGEST_AUTOCORRELATION = 12
_LEAST_JITTER = 1e-6  # the metric is learnt from the differences between walkers
_LEAST_PATIENCE, _PATIENCE = 5.0, 5  # seconds, and times the predicted time


class Hyperparameters(NamedTuple):
    """Chains of ``theta``, their sample statistics, and attributes for the posterior."""

    theta: Array
    stats: dict[str, Array]
    attrs: dict[str, Any]


class Samplers:
    """Draws a marginal's ``theta``. `settings` are the arguments of `pm.sample`."""

    def __init__(
        self, marginal: Marginal, rng: np.random.Generator, settings: dict[str, Any]
    ) -> None:
        self._marginal, self._rng = marginal, rng
        self._settings = settings | (
            settings.get("nuts") or settings.get("nuts_sampler_kwargs") or {}
        )
        self._draws, self._chains = settings["draws"], settings["chains"]

    @cached_property
    def _gradient(self) -> MarginalGradient:
        """The marginal density with its gradient. Raises `UntraceableError` if it has none."""
        return MarginalGradient(self._marginal)

    def independence_seconds(self) -> float:
        """Predict the time of `by_independence`."""
        return independence.seconds(self._marginal.target, self._draws * self._chains)

    def hamiltonian_seconds(self) -> float:
        """Predict the time of `by_hamiltonian`."""
        return hamiltonian.seconds(self._gradient.cost, self._draws, self._chains)

    def by_independence(self, progress: Callable[[float], None]) -> Hyperparameters:
        """Draw by independent proposals, or raise `SamplerFailed`."""
        modes = self._marginal.modes(self._rng, list(np.unique(self._initvals(), axis=0)))
        run = self._marginal.sample(modes, self._draws, self._chains, self._rng, progress)
        if run.failed_mass > 1e-3:
            warn(
                "The model's density cannot be evaluated just beyond some draws of "
                f"{self._names()}. As in PyMC, it counts as zero there."
            )
        stats = {
            "lp": run.log_density,
            "accepted": run.accepted,
            "diverging": np.zeros_like(run.accepted),
        }
        attrs = {
            "route": "independence",
            "interpolation_error": run.interpolation_error or 0.0,
            "tuning_steps": 0,
        }
        return Hyperparameters(run.theta, stats, attrs)

    def by_hamiltonian(self, progress: Callable[[float], None]) -> Hyperparameters:
        """Draw by many Hamiltonian walkers, or raise `SamplerFailed`."""
        rng, chains = self._rng, self._chains
        count = hamiltonian.walker_count(self._gradient.cost, self._draws, chains)
        budget = _LEAST_PATIENCE + _PATIENCE * self.hamiltonian_seconds()

        def gradient(theta: Array) -> tuple[Array, Array]:
            if self._marginal.integrator.fallback_seconds > budget:
                raise SamplerFailed("the walkers keep to where only extended precision serves")
            return self._gradient(theta)

        starts = self._initvals()
        starts = starts if len(starts) else self._marginal.conditional.start[None]
        init = self._settings.get("init", "auto")
        jitter = 1.0 if init == "auto" or "jitter" in init else _LEAST_JITTER
        arrival = approach(gradient, starts.repeat(count // len(starts), axis=0), rng, jitter)
        last = arrival.states[-1]
        self._marginal.settle(last.points[last.log_density.argsort()[count // 2]])
        target_accept = self._settings.get("target_accept") or 0.8
        run = hamiltonian.Sampler(gradient, arrival, rng, target_accept).sample(
            self._draws, chains, progress
        )
        if divergences := int(run.stats["diverging"].sum()):
            warn(
                f"There were {divergences} divergences after tuning, so the draws of "
                f"{self._names()} may be biased. Increase `target_accept` or reparameterize."
            )
        if (slow := ~(run.autocorrelation_times < _LONGEST_AUTOCORRELATION)).any():
            warn(
                f"Independent runs disagree about {self._names(slow)}. The posterior may have a "
                "funnel or several modes, and the draws may not give each part its due weight."
            )
        attrs = {"route": "marginal HMC", "tuning_steps": run.tuning_steps, "walkers": count}
        return Hyperparameters(run.theta, run.stats, attrs)

    def _initvals(self) -> Array:
        """Return the starting points that the user gave: none, one, or one for each chain."""
        conditional, initvals = self._marginal.conditional, self._settings.get("initvals") or []
        each = [initvals] if isinstance(initvals, Mapping) else initvals
        if each is initvals and len(each) not in (0, self._chains):
            raise ValueError(f"`initvals` has {len(each)} entries for {self._chains} chains.")
        traced, variables = conditional.traced, conditional.hyperparameters
        points = [starting_point(traced, variables, own) for own in each]
        return np.reshape(points, (len(each), len(conditional.start)))

    def _names(self, marked: Array | None = None) -> str:
        """Name the hyperparameters, or those that have a marked coordinate."""
        conditional = self._marginal.conditional
        marks = conditional.unpack(
            np.ones((1, len(conditional.start))) if marked is None else marked[None]
        )
        return quoted(v.rv.name for v, own in zip(conditional.hyperparameters, marks) if own.any())
