"""The two samplers of the marginal density: whether they beat NUTS, and what they report."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import Progress
from rich.theme import Theme

from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import SamplerFailed
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.inference.marginal import Marginal, MarginalGradient
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.inference.nuts_cost import nuts_is_faster
from pymc_lgs.inference.options import starts_of
from pymc_lgs.inference.results import Labels
from pymc_lgs.model.traced import starting_point
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import warn
from pymc_lgs.samplers.hmc import hamiltonian
from pymc_lgs.samplers.hmc.regions import Clusters, find_clusters
from pymc_lgs.samplers.independence import sampler as independence
from pymc_lgs.samplers.target import Mode, Target

_LONGEST_AUTOCORRELATION = 12
_MOST_DIVERGENT = 0.003
_LEAST_DOUBT = 0.05  # in the log of the mass
_QUIET_SECONDS = 1.5


type Report = Callable[[float], None]
"""Takes the fraction of a stage that is done."""

type Drawn = tuple[Array, dict[str, Array], dict[str, Any], float]
"""Chains of ``theta``, statistics, attributes, and the log mass that missed modes may hold."""


class Samplers:
    """Draws ``theta``, and then the named variables. `settings` are those of `pm.sample`."""

    def __init__(
        self,
        split: SplitModel,
        names: Sequence[str],
        rng: np.random.Generator,
        settings: Mapping[str, Any],
    ) -> None:
        self._marginal = marginal = Marginal(split)
        self._target, self._rng, self._settings = MarginalTarget(marginal), rng, settings
        self._draws, self._chains = settings["draws"], settings["chains"]
        self._count = self._draws * self._chains
        self._recorder = Recorder(split, names, self._count, rng)
        self._modes: tuple[Mode, ...] = ()

    @cached_property
    def _gradient(self) -> MarginalGradient:
        return MarginalGradient(self._marginal)

    def independence_seconds(self) -> float:
        """Predict the time of `by_independence`."""
        return self._target.independence_seconds(self._count)

    def hamiltonian_seconds(self) -> float:
        """Predict the time of `by_hamiltonian`."""
        return hamiltonian.seconds(self._gradient.cost, self._draws, self._chains)

    def nuts_is_faster(self, seconds: float) -> bool:
        """Say whether `pm.sample` should beat a sampler of `seconds`, with its latents."""
        whole = self._in_all(seconds)
        return nuts_is_faster(self._marginal, whole, self._draws, self._chains, self._rng)

    def by_independence(self) -> xr.DataTree:
        """Draw by independent proposals, or raise `SamplerFailed`."""
        return self._completed(self._independent, self.independence_seconds())

    def by_hamiltonian(self, may_diverge: bool) -> xr.DataTree:
        """Draw by many Hamiltonian walkers, or raise `SamplerFailed`."""
        return self._completed(partial(self._hamiltonian, may_diverge), self.hamiltonian_seconds())

    def _in_all(self, seconds: float) -> float:
        """Add the time for the latents to that of a sampler."""
        each = self._marginal.integrator.draw_cost if len(self._recorder.wanted) else 0.0
        return seconds + each * self._count

    def _completed(self, sampler: Callable[[float, Report], Drawn], seconds: float) -> xr.DataTree:
        """Draw the hyperparameters with `sampler`, and then the latents."""
        began, marginal, split = time.perf_counter(), self._marginal, self._marginal.split
        chains, draws, count, settings = self._chains, self._draws, self._count, self._settings
        recorder = self._recorder
        marginal.budget.renew(self._in_all(seconds))
        shown = settings["progressbar"] and not settings.get("quiet")
        with marginal.threads(), progress_bar(shown, settings.get("progressbar_theme")) as show:
            theta, stats, attrs, doubt = sampler(seconds, partial(show, "Hyperparameters"))
            if doubt > _LEAST_DOUBT:
                warn(
                    f"Independent searches disagree about the modes of {self._target.names()}, so "
                    "some may be missing. Narrow the priors, or give `initvals` near those you "
                    "expect."
                )
            batches = split.unpack(theta.reshape(count, -1))
            given = {v.input: batch for v, batch in zip(split.hyperparameters, batches)}
            try:
                marginal.record(recorder, given, count, self._rng, partial(show, "Latents"))
            except KeyboardInterrupt:
                if not recorder.filled:
                    raise
                chains, draws = max(1, recorder.filled // draws), min(draws, recorder.filled)
                warn(f"Interrupted: returning {chains} x {draws} draws.")
        return Labels(split.traced).tree(
            recorder.result(chains, draws),
            {name: values[:chains, :draws] for name, values in stats.items()},
            sampling_time=time.perf_counter() - began,
            mode_disagreement=doubt,
            **attrs,
        )

    def _independent(self, seconds: float, progress: Report) -> Drawn:
        rng, draws, chains = self._rng, self._draws, self._chains
        found = self._target.modes(rng, seconds, list(np.unique(self._initvals(), axis=0)))
        self._modes = modes = found.modes

        def job(target: Target) -> independence.Chains:
            return independence.sample(target, modes, draws, chains, rng, progress)

        run = self._target.run(job, found, self._count)
        diverging, error = np.zeros_like(run.accepted), run.interpolation_error or 0.0
        stats = {"lp": run.log_density, "accepted": run.accepted, "diverging": diverging}
        attrs = {"interpolation_error": error, "tuning_steps": 0, "modes": len(modes)}
        return run.theta, stats, attrs, found.doubt(run.log_integral)

    def _hamiltonian(self, may_diverge: bool, seconds: float, progress: Report) -> Drawn:
        rng, target = self._rng, self._target
        count = hamiltonian.walker_count(self._gradient.cost, self._draws, self._chains)
        starts = self._initvals()
        starts = starts if len(starts) else self._marginal.split.start[None]
        init = self._settings.get("init", "auto")
        jitter = float(init == "auto" or "jitter" in init)
        gradient = target.watched(self._gradient)
        warmup = target.warmed_up(gradient, starts.repeat(count // len(starts), 0), rng, jitter)

        def search(density: Target) -> Clusters:
            return find_clusters(density, gradient, warmup.history, rng, seconds, self._modes)

        clusters = target.searched(search, lambda _: not self._marginal.integrator.ill_conditioned)
        target_accept = self._settings.get("nuts", {}).get("target_accept") or 0.8
        sampler = hamiltonian.Sampler(gradient, warmup, clusters, rng, target_accept)
        run = sampler.sample(self._draws, self._chains, progress)
        target.judge(run.failed_points, run.theta[0, -1])
        divergences = int(run.stats["diverging"].sum())
        if divergences > (max(_MOST_DIVERGENT * self._count, 2) if may_diverge else 0):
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
        attrs = {"tuning_steps": run.tuning_steps, "walkers": run.walkers, "modes": run.modes}
        return run.theta, run.stats, attrs, clusters.disagreement

    def _initvals(self) -> Array:
        """Return the starting points that the user gave: none, one, or one for each chain."""
        split, each = self._marginal.split, starts_of(self._settings)
        for_all = isinstance(self._settings.get("initvals"), Mapping)
        if each and not for_all and len(each) != self._chains:
            raise ValueError(f"`initvals` has {len(each)} entries for {self._chains} chains.")
        points = [starting_point(split.traced, split.hyperparameters, own) for own in each]
        return np.reshape(points, (len(each), len(split.start)))


@contextmanager
def progress_bar(shown: object, theme: object = None) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that takes the name of a stage and the fraction of it that is done."""
    bar = Progress(
        # On rich's own console, a bar that starts inside the user's is drawn beneath it.
        console=Console(theme=theme) if isinstance(theme, Theme) else None,
        # Bars in two threads would each put back the other's streams.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    began, stages = time.monotonic(), {}

    def update(stage: str, fraction: float) -> None:
        if shown and time.monotonic() - began > _QUIET_SECONDS:
            if stage not in stages:
                bar.start()
                stages[stage] = bar.add_task(stage, total=1)
            bar.update(stages[stage], completed=fraction)

    try:
        yield update
    finally:
        if stages:
            bar.stop()
