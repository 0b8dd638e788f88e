"""The ways to sample a model that is Gaussian only given its remaining variables."""

import logging
import time
import warnings
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.report import Analysis
from pymc_lgs.analysis.traced_model import TracedModel
from pymc_lgs.errors import TooLargeError, quoted
from pymc_lgs.graph.linalg import Cholesky
from pymc_lgs.graph.node import ordered
from pymc_lgs.inference.draws import Recorder
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginalize import marginal_model, recovered
from pymc_lgs.inference.progress import progress_bar
from pymc_lgs.inference.results import Labels
from pymc_lgs.samplers.target import SamplerFailed

_log = logging.getLogger("pymc_lgs")

_FEW_HYPERPARAMETERS = 20
_MOST_FOR_INDEPENDENCE = 48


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
        marginal = Marginal(Conditional(traced, analysis.gaussian))
    except TooLargeError as error:
        _log.info("Sampling the original model: %s", error)
        return None
    recorder = Recorder(marginal.conditional, names, settings["draws"] * settings["chains"])
    if hyperparameters <= _MOST_FOR_INDEPENDENCE:
        try:
            with marginal.threads():
                return _by_independence(marginal, recorder, rng, settings)
        except SamplerFailed as error:
            _log.info("Changing to NUTS: %s", error)
    return _by_nuts(marginal, names, rng, settings) if latents else None


def _is_integrated_by_hand(traced: TracedModel) -> bool:
    """Whether a likelihood is Gaussian with an unknown covariance, as `gp.Marginal`'s is."""
    likelihoods = [term.node for term in traced.terms if term.role == "likelihood"]
    nodes = ordered(likelihoods, lambda node: node.inputs if node.sources else ())
    return any(node.sources and isinstance(node.op, Cholesky) for node in nodes)


def _by_independence(
    marginal: Marginal, recorder: Recorder, rng: np.random.Generator, settings: dict[str, Any]
) -> xr.DataTree:
    began, conditional = time.perf_counter(), marginal.conditional
    chains, draws = settings["chains"], settings["draws"]
    with progress_bar(settings["progressbar"] and not settings.get("quiet")) as show:
        run = marginal.sample(draws, chains, rng, lambda done: show("Hyperparameters", done))
        batches = conditional.unpack(run.theta.reshape(chains * draws, -1))
        given = {v.input: batch for v, batch in zip(conditional.hyperparameters, batches)}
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
            warnings.warn(f"Interrupted: returning {chains} x {draws} draws.", stacklevel=5)
    if run.failed_mass > 1e-3:
        warnings.warn(
            "The model's density cannot be evaluated just beyond some draws of "
            f"{quoted(v.rv.name for v in conditional.hyperparameters)}. As in PyMC, it counts as "
            "zero there.",
            stacklevel=5,
        )
    stats = {
        "lp": run.log_density,
        "accepted": run.accepted,
        "diverging": np.zeros_like(run.accepted),
    }
    return Labels(conditional.traced).tree(
        recorder.result(chains, draws),
        {name: values[:chains, :draws] for name, values in stats.items()},
        route="independence",
        interpolation_error=run.interpolation_error or 0.0,
        sampling_time=time.perf_counter() - began,
        tuning_steps=0,
    )


def _by_nuts(
    marginal: Marginal, names: list[str], rng: np.random.Generator, settings: dict[str, Any]
) -> xr.DataTree:
    reduced = marginal_model(marginal)
    settings = {name: value for name, value in settings.items() if name != "idata_kwargs"}
    if (initvals := settings.get("initvals")) is not None:
        settings["initvals"] = _for_remaining(initvals, reduced)
    trace = pm.sample(model=reduced, random_seed=rng, **settings)
    idata = recovered(trace, marginal.conditional, names, rng)
    idata.posterior.attrs["route"] = "marginal NUTS"
    return idata


def _for_remaining(initvals: Any, reduced: Any) -> Any:
    if not isinstance(initvals, dict):
        return initvals and [_for_remaining(chain, reduced) for chain in initvals]
    named = {getattr(key, "name", key): value for key, value in initvals.items()}
    return {name: value for name, value in named.items() if name in reduced.named_vars}
