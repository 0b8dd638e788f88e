"""Bambi models. Every private name of Bambi's that the library relies on is in this module.

Bambi centres the predictors, so the intercept in its PyMC model is not the one that it reports.
Draws therefore pass through Bambi's own conversions on the way out and on the way in.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr

from pymc_lgs.errors import quoted
from pymc_lgs.inference.options import NUTS_SAMPLERS
from pymc_lgs.inference.results import reported
from pymc_lgs.runtime.memory import require_memory


def is_bambi(model: Any) -> bool:
    """Say whether this is a `bambi.Model`, without importing Bambi."""
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def pymc_model(model: Any) -> Any:
    """Return the PyMC model of a Bambi model, built if need be, and anything else as it is."""
    if not is_bambi(model):
        return model
    if not model.built:
        model.build()
    return model.backend.model


def fit(
    sampler: Callable[..., xr.DataTree],
    model: Any,
    var_names: Sequence[str] | None = None,
    **settings: Any,
) -> Any:
    """Return what ``model.fit(**settings)`` would if it called `sampler` for `pm.sample`."""
    method = settings.get("inference_method")
    if method != "vi":  # which has a `method` of its own; elsewhere that is the deprecated name
        method = settings.pop("method", None) or method
        settings["inference_method"] = method
    if method is not None and method.lower() not in NUTS_SAMPLERS:
        if var_names is not None:
            raise TypeError(f"`var_names` does not apply to the inference method '{method}'.")
        return model.fit(**settings)

    if not settings.get("return_inferencedata", True):
        raise TypeError("The draws of a Bambi model come only as a DataTree.")
    del settings["inference_method"]
    if method is not None:
        settings["nuts_sampler"] = method.lower()
    settings.setdefault("n_init", 50_000)  # Bambi's default is not PyMC's
    older = settings.pop("nuts_sampler_kwargs", None) or {}
    settings["nuts"] = older | (settings.get("nuts") or {})
    omit_offsets = settings.pop("omit_offsets", True)
    include_response_params = settings.pop("include_response_params", False)
    if (deprecated := settings.pop("include_mean", None)) is not None:
        include_response_params = deprecated

    inner = pymc_model(model)
    per_row = {d.name for d in inner.deterministics} & set(model.family.likelihood.params)
    names = reported(inner, var_names)
    if var_names is not None:
        omit_offsets = False
        include_response_params |= not per_row.isdisjoint(names)
    if include_response_params:
        count, rows = settings["draws"] * settings["chains"], len(model.data)
        require_memory(
            2 * count * rows * len(per_row),
            f"Storing {count:,} draws of {quoted(sorted(per_row))} for {rows:,} rows",
            "Leave out `include_response_params`, or ask for fewer draws.",
        )
    stored = [name for name in reported(inner, None) if name not in per_row]
    if var_names is not None and not include_response_params:
        stored = reported(inner, [*names, *_common_terms(model)])
    idata = sampler(model=inner, var_names=stored, **settings)
    idata = model.backend._clean_results(idata, omit_offsets, include_response_params)
    model.backend.fit = True
    if var_names is not None:
        idata["posterior"] = idata["posterior"].to_dataset()[names]
    return idata


def _common_terms(model: Any) -> list[str]:
    """Return the intercepts and slopes, which Bambi's conversion reads whether or not wanted."""
    parts = [built.component for built in model.backend.distributional_components.values()]
    terms = [term for part in parts for term in (part.intercept_term, *part.common_terms.values())]
    return [term.alias or term.name for term in terms if term is not None]


def as_reported(model: Any, idata: Any) -> xr.DataTree | None:
    """Return draws as Bambi reports them, given those or draws of its PyMC model."""
    if idata is None or _is_reported(idata):
        return idata
    pymc_model(model)
    return model.backend._clean_results(idata.copy(), True, False)


def as_sampled(model: Any, idata: xr.DataTree) -> xr.DataTree:
    """Return draws of the variables of `pymc_model(model)`, undoing what Bambi did to them."""
    if not _is_reported(idata):
        return idata
    if not is_bambi(model):
        raise TypeError("`idata` holds Bambi's own intercept, so pass the `bambi.Model` with it.")
    pymc_model(model)
    try:
        return model._re_center_intercept(idata)
    except KeyError:
        names = quoted(map(str, idata["posterior"].data_vars))
        raise ValueError(f"`idata` must hold every term of the model, not only {names}.") from None


def _is_reported(idata: Any) -> bool:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(
            "A Bambi model goes with a DataTree from its `fit` or from `lgs.sample`, "
            f"not with a {type(idata).__name__}."
        )
    return idata["posterior"].attrs.get("modeling_interface") == "bambi"
