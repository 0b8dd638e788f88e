"""`sample`, in place of `pm.sample`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_lgs.analysis.omissions import require_icar_factors, require_no_point_masses
from pymc_lgs.analysis.partition import Analysis, examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.inference import bambi, options
from pymc_lgs.inference.draws import require_counts
from pymc_lgs.inference.footprint import has_room_to_integrate, require_room_for_pymc
from pymc_lgs.inference.options import Additions
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.model.far_inputs import with_centred_kernels
from pymc_lgs.model.traced import TracedModel, root_model
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.process import public


@public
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
    random_seed : int, sequence of int or numpy.random.Generator, optional
        The same seed gives the same draws.
    var_names : sequence of str, optional
        What to store. Defaults to all free variables and Deterministics.
    progressbar : bool or str
        Whether long runs show their progress.
    **kwargs
        Any other argument of `pm.sample`, or of a Bambi model's `fit`. Each is honoured, or tunes
        a sampler of PyMC's and applies where that runs, or sends the call there, as `step` does.
        The manual's page on options says which.

    Returns
    -------
    xarray.DataTree
        With the groups, dims and coords that `pm.sample` gives, or a Bambi model's `fit`.
    """
    if bambi.is_bambi(draws) or hasattr(draws, "free_RVs"):
        raise TypeError("The first argument is `draws`. Write `lgs.sample(model=model)`.")
    chains = 4 if chains is None else chains
    require_counts(chains=chains)
    # PyMC takes zero draws, which return its warm-up alone.
    if draws != 0 or kwargs.get("discard_tuned_samples", True):
        require_counts(draws=draws)
    kwargs |= {"draws": draws, "chains": chains, "progressbar": progressbar}
    if bambi.is_bambi(model):
        return bambi.fit(sample, model, var_names, random_seed=random_seed, **kwargs)
    model = root_model(model)
    settings = options.checked(kwargs, model)
    additions = Additions(model, var_names, settings)
    try:
        rng = np.random.default_rng(random_seed)
    except (TypeError, ValueError) as error:
        raise type(error)(f"`random_seed` cannot be {random_seed!r}: {error}.") from None

    idata = None
    with blas.at_most(options.thread_limit(settings)):
        analysis, traced = examine(model)
        if traced is not None and traced.variables:
            require_icar_factors(traced)
            if settings.get("step") is None:  # a step method of the user's may visit them
                require_no_point_masses(traced)
            if not options.need_pymc(settings):
                idata = _integrated(analysis, traced, additions.names, rng, settings)
    if idata is None:
        if traced is not None:
            require_room_for_pymc(traced, additions.names, settings)
        # PyMC takes a list of seeds, but not an array.
        seed = random_seed.tolist() if isinstance(random_seed, np.ndarray) else random_seed
        names = None if var_names is None else additions.names
        model = with_centred_kernels(model)
        idata = pm.sample(
            model=model, random_seed=seed, var_names=names, **options.for_pymc(settings)
        )
        if not isinstance(idata, xr.DataTree):
            return idata
        idata["posterior" if draws else "warmup_posterior"].attrs["route"] = "pm.sample"
    return additions.added_to(idata)


def _integrated(
    analysis: Analysis,
    traced: TracedModel,
    names: list[str],
    rng: np.random.Generator,
    settings: dict[str, Any],
) -> xr.DataTree | None:
    """Return draws by the best route that integrates, or None if there is none."""
    if analysis.kind == "exact":
        exact = Posterior(SplitModel(traced, analysis.gaussian), lasting=False)
        return exact.sample(settings["draws"], settings["chains"], rng, names)

    count = settings["draws"] * settings["chains"]
    if not has_room_to_integrate(traced, analysis.remaining, names, count):
        return None
    # Imported here so that an exact model's first call does not wait for the samplers.
    from pymc_lgs.inference.routes import sample_conditional

    return sample_conditional(analysis, traced, names, rng, settings)
