"""`sample`, in place of `pm.sample`."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.report import examine
from pymc_lgs.analysis.traced_model import root_model
from pymc_lgs.arrays import Seed
from pymc_lgs.errors import quoted
from pymc_lgs.inference import bambi
from pymc_lgs.inference.draws import require_counts
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.results import reported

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
    ``"exact"``, ``"independence"``, ``"marginal HMC"`` or ``"pm.sample"``.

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
        Other arguments of `pm.sample`, such as `tune`. They apply where it runs, and
        `initvals` and `target_accept` apply to our samplers too.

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
    groups = kwargs.get("idata_kwargs") or {}
    own_output = groups.get("include_transformed") or not kwargs.get("return_inferencedata", True)
    plain = own_machinery or own_output
    idata = (
        None if plain else _integrated(model, names, np.random.default_rng(random_seed), settings)
    )
    if idata is None:
        idata = pm.sample(model=model, random_seed=random_seed, var_names=var_names, **settings)
        if isinstance(idata, xr.DataTree):
            idata.posterior.attrs["route"] = "pm.sample"
    elif groups.get("log_likelihood"):
        pm.compute_log_likelihood(idata, model=model, progressbar=False)
    return idata


def _integrated(
    model: Any, names: list[str], rng: np.random.Generator, settings: dict[str, Any]
) -> xr.DataTree | None:
    """Return draws by the best route that integrates, or None if there is none."""
    analysis, traced = examine(model)
    if traced is None or not traced.variables:
        return None
    if analysis.kind == "exact":
        exact = Posterior(Conditional(traced, analysis.gaussian))
        return exact.sample(settings["draws"], settings["chains"], rng, names)

    # Imported here so that an exact model's first call does not wait for the samplers.
    from pymc_lgs.inference.routes import sample_conditional

    return sample_conditional(analysis, traced, names, rng, settings)
