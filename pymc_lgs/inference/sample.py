"""`sample`, in place of `pm.sample`."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from pymc_lgs.analysis.partition import examine
from pymc_lgs.inference import bambi, options, routes
from pymc_lgs.inference.draws import UndrawableError, require_counts
from pymc_lgs.inference.options import Additions
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime import blas
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.process import public


@public
def sample(
    draws: int = 1000,
    *,
    chains: int | None = None,
    model: PyMCModel | BambiModel | None = None,
    random_seed: Seed = None,
    var_names: Sequence[str] | None = None,
    progressbar: Any = True,
    **kwargs: Any,
) -> xr.DataTree:
    """Draw from a model's posterior, integrating its Gaussian part exactly.

    The route is chosen from the model, and recorded in ``idata.posterior.attrs["route"]``:
    ``"exact"``, ``"independence"``, ``"marginal HMC"`` or ``"pm.sample"``. With the last,
    ``attrs["route_reason"]`` says why.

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

    def drawn(whole: bool) -> Any:
        with blas.at_most(options.thread_limit(settings)):
            examined = examine(model, whole)
        return routes.run(routes.Job(model, *examined, additions.names, settings, random_seed))

    try:
        # PyMC's traces, warm-up and step methods are those of the whole model.
        idata = drawn(whole=bool(options.needing_pymc(settings)))
    except UndrawableError:
        idata = drawn(whole=True)  # the variable bounds its parents after all
    return additions.added_to(idata) if isinstance(idata, xr.DataTree) else idata
