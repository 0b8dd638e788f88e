"""The choice of how to sample a model that is Gaussian only given its remaining variables."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import Progress
from rich.theme import Theme

from pymc_lgs.analysis.partition import Analysis
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import TooLargeError
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import UntraceableError, ordered
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.inference.hyperparameters import Hyperparameters, Samplers
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.nuts_cost import nuts_is_faster
from pymc_lgs.inference.results import Labels
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.process import warn
from pymc_lgs.samplers.modes.search import Funnel
from pymc_lgs.samplers.target import SamplerFailed

_log = logging.getLogger("pymc_lgs")

_FEW_HYPERPARAMETERS = 20
_MOST_WITHOUT_GRADIENT = 48

_QUIET_SECONDS = 1.5


def sample_conditional(
    analysis: Analysis,
    traced: TracedModel,
    names: list[str],
    rng: np.random.Generator,
    settings: dict[str, Any],
) -> xr.DataTree | None:
    """Return draws by the fastest route that passes its checks; None if integrating gains nothing.

    `settings` are the arguments of `pm.sample`.
    """
    if not (analysis.gaussian or _is_integrated_by_hand(traced)):
        return None
    sizes = {name: variable.input.size for name, variable in traced.variables.items()}
    latents, hyperparameters = (
        sum(sizes[name] for name in part) for part in (analysis.gaussian, analysis.remaining)
    )
    if hyperparameters > _FEW_HYPERPARAMETERS and 4 * latents < hyperparameters:
        return None
    try:
        marginal = Marginal(SplitModel(traced, analysis.gaussian))
    except TooLargeError as error:
        _log.info("Sampling the original model: %s", error)
        return None
    samplers = Samplers(marginal, rng, settings)
    independence = (samplers.independence_seconds, samplers.by_independence)
    hamiltonian = (samplers.hamiltonian_seconds, samplers.by_hamiltonian)
    candidates = [] if marginal.split.discrete.any() else [hamiltonian]
    if hyperparameters <= _MOST_WITHOUT_GRADIENT:
        candidates.insert(0 if hyperparameters <= _FEW_HYPERPARAMETERS else 1, independence)
    with marginal.threads():
        for seconds, sampler in candidates:
            recorder = Recorder(marginal.split, names, settings["draws"] * settings["chains"])
            try:
                if nuts_is_faster(marginal, seconds(), rng, settings):
                    _log.info("Sampling the original model, which should be faster.")
                    return None
                return _completed(sampler, marginal, recorder, rng, settings)
            except (SamplerFailed, UntraceableError) as error:
                _log.info("Changing the sampler: %s", error)
                if isinstance(error, Funnel):
                    break  # walkers would miss its neck too, and might not show it
    return None


def _is_integrated_by_hand(traced: TracedModel) -> bool:
    """Whether a likelihood is Gaussian with an unknown covariance, as `gp.Marginal`'s is."""
    likelihoods = [term.node for term in traced.terms if term.role == "likelihood"]
    nodes = ordered(likelihoods, lambda node: node.inputs if node.sources else ())
    return any(node.sources and isinstance(node.op, Cholesky) for node in nodes)


def _completed(
    sampler: Callable[[Callable[[float], None]], Hyperparameters],
    marginal: Marginal,
    recorder: Recorder,
    rng: np.random.Generator,
    settings: dict[str, Any],
) -> xr.DataTree:
    """Draw the hyperparameters with `sampler`, and then the latents."""
    began, split = time.perf_counter(), marginal.split
    chains, draws = settings["chains"], settings["draws"]
    shown = settings["progressbar"] and not settings.get("quiet")
    with progress_bar(shown, settings.get("progressbar_theme")) as show:
        theta, stats, attrs = sampler(partial(show, "Hyperparameters"))
        batches = split.unpack(theta.reshape(chains * draws, -1))
        given = {v.input: batch for v, batch in zip(split.hyperparameters, batches)}
        try:
            marginal.record(
                recorder,
                given,
                chains * draws,
                rng,
                lambda done: show("Latents", done / chains / draws),
            )
        except KeyboardInterrupt:
            if not recorder.filled:
                raise
            chains, draws = max(1, recorder.filled // draws), min(draws, recorder.filled)
            warn(f"Interrupted: returning {chains} x {draws} draws.")
    return Labels(split.traced).tree(
        recorder.result(chains, draws),
        {name: values[:chains, :draws] for name, values in stats.items()},
        sampling_time=time.perf_counter() - began,
        **attrs,
    )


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
