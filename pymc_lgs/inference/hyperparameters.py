"""The two samplers of the marginal density, with what each reports to the user."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_lgs.inference.marginal import Marginal, MarginalGradient
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.model.start import starting_point
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import warn
from pymc_lgs.samplers.hmc import hamiltonian
from pymc_lgs.samplers.hmc.clusters import find_clusters
from pymc_lgs.samplers.hmc.warmup import warm_up
from pymc_lgs.samplers.independence import sampler as independence
from pymc_lgs.samplers.target import Mode, SamplerFailed

_LONGEST_AUTOCORRELATION = 12
_MOST_DIVERGENT = 0.003
_LEAST_DOUBT = 0.05  # in the log of the mass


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
        self._marginal, self._target, self._rng = marginal, MarginalTarget(marginal), rng
        self._settings = settings
        self._draws, self._chains = settings["draws"], settings["chains"]
        self._modes: tuple[Mode, ...] = ()
        self._tried = False

    @cached_property
    def _gradient(self) -> MarginalGradient:
        """The marginal density with its gradient. Raises `UntraceableError` if it has none."""
        return MarginalGradient(self._marginal)

    def independence_seconds(self) -> float:
        """Predict the time of `by_independence`."""
        return independence.seconds(self._target.target(), self._draws * self._chains)

    def hamiltonian_seconds(self) -> float:
        """Predict the time of `by_hamiltonian`."""
        return hamiltonian.seconds(self._gradient.cost, self._draws, self._chains)

    def by_independence(self, progress: Callable[[float], None]) -> Hyperparameters:
        """Draw by independent proposals, or raise `SamplerFailed`."""
        rng, seconds = self._rng, self.independence_seconds()
        self._tried = True
        self._allow(seconds)
        found = self._target.modes(rng, seconds, list(np.unique(self._initvals(), axis=0)))
        self._modes = found.modes
        run = self._target.run(
            lambda target: independence.sample(
                target, found.modes, self._draws, self._chains, rng, progress
            ),
            found,
            self._draws * self._chains,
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
            "modes": len(found.modes),
        }
        return self._reported(run.theta, stats, attrs, found.doubt(run.log_integral))

    def by_hamiltonian(self, progress: Callable[[float], None]) -> Hyperparameters:
        """Draw by many Hamiltonian walkers, or raise `SamplerFailed`."""
        rng, target, seconds = self._rng, self._target, self.hamiltonian_seconds()
        count = hamiltonian.walker_count(self._gradient.cost, self._draws, self._chains)
        self._allow(seconds)
        starts = self._initvals()
        starts = starts if len(starts) else self._marginal.split.start[None]
        init = self._settings.get("init", "auto")
        jitter = float(init == "auto" or "jitter" in init)
        gradient = target.watched(self._gradient)
        warmup = warm_up(gradient, starts.repeat(count // len(starts), axis=0), rng, jitter)
        if (periods := self._marginal.split.periods).angles.any():
            # The gradient has a copy of each mode in every period. Gather the walkers in one.
            if not self._modes:
                periods.avoid(warmup.states[-1].points)
            warmup = warm_up(gradient, periods.wrapped(warmup.states[-1].points), rng, 0.0)
        last = warmup.states[-1]
        self._marginal.settle(last.points[last.log_density.argsort()[count // 2]])
        clusters = target.searched(
            lambda density: find_clusters(
                density, gradient, warmup.history, rng, seconds, self._modes
            ),
            lambda clusters: not self._marginal.integrator.ill_conditioned,
        )
        target_accept = self._settings.get("target_accept") or 0.8
        run = hamiltonian.Sampler(gradient, warmup, clusters, rng, target_accept).sample(
            self._draws, self._chains, progress
        )
        target.judge(run.failed_points, run.theta[0, -1])
        divergences = int(run.stats["diverging"].sum())
        # A shape that has defeated the other sampler gets no benefit of the doubt.
        allowed = 0 if self._tried else max(_MOST_DIVERGENT * self._draws * self._chains, 2)
        if divergences > allowed:
            raise SamplerFailed(f"{divergences} trajectories diverged, as they do in a funnel")
        if (stuck := ~(run.autocorrelation_times < run.length / 2)).any():
            raise SamplerFailed(f"the walkers do not mix in {target.names(stuck)}")
        if divergences:
            warn(
                f"There were {divergences} divergences after tuning, so the draws of "
                f"{target.names()} may be biased. Increase `target_accept` or reparameterize."
            )
        if (slow := ~(run.autocorrelation_times < _LONGEST_AUTOCORRELATION)).any():
            warn(
                f"The walkers mix slowly in {target.names(slow)}, so the draws are worth far fewer "
                "independent ones than their number. Take more draws, or reparameterize."
            )
        attrs = {
            "route": "marginal HMC",
            "tuning_steps": run.tuning_steps,
            "walkers": run.walkers,
            "modes": run.modes,
        }
        return self._reported(run.theta, run.stats, attrs, clusters.disagreement)

    def _reported(
        self, theta: Array, stats: dict[str, Array], attrs: dict[str, Any], doubt: float
    ) -> Hyperparameters:
        if doubt > _LEAST_DOUBT:
            warn(
                f"Independent searches disagree about the modes of {self._target.names()}, so "
                "some may be missing. Narrow the priors, or give `initvals` near those you expect."
            )
        return Hyperparameters(theta, stats, attrs | {"mode_disagreement": doubt})

    def _allow(self, seconds: float) -> None:
        marginal = self._marginal
        marginal.allow(seconds + marginal.integrator.draw_cost * self._draws * self._chains)

    def _initvals(self) -> Array:
        """Return the starting points that the user gave: none, one, or one for each chain."""
        split, initvals = self._marginal.split, self._settings.get("initvals") or []
        each = [initvals] if isinstance(initvals, Mapping) else initvals
        if each is initvals and len(each) not in (0, self._chains):
            raise ValueError(f"`initvals` has {len(each)} entries for {self._chains} chains.")
        traced, variables = split.traced, split.hyperparameters
        points = [starting_point(traced, variables, own) for own in each]
        return np.reshape(points, (len(each), len(split.start)))
