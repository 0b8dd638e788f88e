"""`sample`, in place of `pm.sample`."""

import inspect
import logging
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.report import examine
from pymc_lgs.analysis.traced_model import root_model
from pymc_lgs.arrays import Seed
from pymc_lgs.errors import TooLargeError, quoted
from pymc_lgs.inference import bambi
from pymc_lgs.inference.draws import Recorder, require_counts
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginalize import marginal_model, recovered
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.progress import progress_bar
from pymc_lgs.inference.results import Labels, reported
from pymc_lgs.samplers.target import SamplerFailed

_log = logging.getLogger("pymc_lgs")

_FEW_HYPERPARAMETERS = 20
_STEP_OPTIONS = {"target_accept", "nuts", "max_treedepth", "metropolis", "slice"}


def sample(
    draws: int = 1000,
    *,
    chains: int | None = None,
    model: Any = None,
    random_seed: Seed = None,
    var_names: Sequence[str] | None = None,
    progressbar: Any = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior, integrating its Gaussian part exactly.

    The route is chosen from the model, and recorded in ``idata.posterior.attrs["route"]``:
    ``"exact"``, ``"independence"``, ``"marginal NUTS"`` or ``"pm.sample"``.

    Parameters
    ----------
    draws : int
        The number of draws in each chain.
    chains : int, optional
        Defaults to 4.
    model : pymc.Model or bambi.Model, optional
        Defaults to the enclosing ``with pm.Model()``. It is not altered.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same draws.
    var_names : sequence of str, optional
        What to store. Defaults to all free variables and Deterministics.
    progressbar : bool
        Whether long runs show their progress.
    **kwargs
        Other arguments of `pm.sample`, such as `tune`. They apply on the routes that run NUTS.

    Returns
    -------
    xarray.DataTree
        With the groups, dims and coords that `pm.sample` gives, or a Bambi model's `fit`.
    """
    if bambi.is_bambi(model):
        kwargs |= {"chains": chains, "random_seed": random_seed, "progressbar": progressbar}
        return bambi.fit(sample, model, var_names, draws=draws, **kwargs)
    model, chains = root_model(model), 4 if chains is None else chains
    require_counts(draws=draws, chains=chains)
    if unknown := kwargs.keys() - inspect.signature(pm.sample).parameters.keys() - _STEP_OPTIONS:
        raise TypeError(f"`sample` got {quoted(sorted(unknown))}, which `pm.sample` does not take.")
    names = reported(model, var_names)
    settings = {"draws": draws, "chains": chains, "progressbar": progressbar, **kwargs}

    # A step method or a trace belongs to the original model, and only PyMC can honour it.
    own_machinery = any(kwargs.get(name) is not None for name in ("step", "trace", "callback"))
    plain = own_machinery or not kwargs.get("return_inferencedata", True)
    idata = (
        None if plain else _integrated(model, names, np.random.default_rng(random_seed), settings)
    )
    if idata is None:
        idata = pm.sample(model=model, random_seed=random_seed, var_names=var_names, **settings)
        if isinstance(idata, xr.DataTree):
            idata.posterior.attrs["route"] = "pm.sample"
    elif (kwargs.get("idata_kwargs") or {}).get("log_likelihood"):
        pm.compute_log_likelihood(idata, model=model, progressbar=False)
    return idata


def _integrated(
    model: Any, names: list[str], rng: np.random.Generator, settings: dict[str, Any]
) -> xr.DataTree | None:
    """Return draws by the best route that integrates, or None if there is none."""
    analysis, traced = examine(model)
    if traced is None or not analysis.gaussian:
        return None
    if analysis.kind == "exact":
        exact = Posterior(Conditional(traced, analysis.gaussian))
        return exact.sample(settings["draws"], settings["chains"], rng, names)

    sizes = {name: variable.input.size for name, variable in traced.variables.items()}
    latents, hyperparameters = (
        sum(map(sizes.get, part)) for part in (analysis.gaussian, analysis.remaining)
    )
    if hyperparameters > _FEW_HYPERPARAMETERS and 4 * latents < hyperparameters:
        return None
    try:
        marginal = Marginal(Conditional(traced, analysis.gaussian))
    except TooLargeError as error:
        _log.info("Sampling the original model: %s", error)
        return None
    recorder = Recorder(marginal.conditional, names, settings["draws"] * settings["chains"])
    if hyperparameters <= _FEW_HYPERPARAMETERS:
        try:
            return _by_independence(marginal, recorder, rng, settings)
        except SamplerFailed as error:
            _log.info("Changing to NUTS: %s", error)
    return _by_nuts(marginal, names, rng, settings)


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
            warnings.warn(f"Interrupted: returning {chains} x {draws} draws.", stacklevel=4)
    if run.failed_mass > 1e-3:
        warnings.warn(
            "The model's density cannot be evaluated just beyond some draws of "
            f"{quoted(v.rv.name for v in conditional.hyperparameters)}. As in PyMC, it counts as "
            "zero there.",
            stacklevel=4,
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
