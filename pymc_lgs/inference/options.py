"""The options of `pm.sample`: which are valid, who can honour them, and what they add."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.sampling.mcmc import sample
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC

from pymc_lgs.errors import quoted
from pymc_lgs.inference.results import reported
from pymc_lgs.newdata.change import require_observations
from pymc_lgs.runtime.memory import require_memory


def _defaults(*functions: Callable[..., Any]) -> dict[str, Any]:
    parameters = [p for f in functions for p in inspect.signature(f).parameters.values()]
    return {p.name: p.default for p in parameters if p.default is not p.empty}


_OF_SAMPLE = _defaults(sample)
_OF_CONVERTER = _defaults(pm.to_inference_data)
_OF_NUTS = _defaults(pm.NUTS.__init__, BaseHMC.__init__).keys() - _OF_SAMPLE.keys()
_OF_NUTPIE_TOO = {"max_treedepth", "target_accept"}

NUTS_SAMPLERS = ("blackjax", "numpyro", "nutpie", "pymc")

# Any other option needs `pm.sample` unless it is at its default, and so will one that PyMC adds.
_OF_CHAINS = {"chains", "draws", "init", "initvals"}
_OF_RESULTS = {"backend", "compute_convergence_checks", "idata_kwargs", "keep_warning_stat"}
_OF_THREADS = {"blas_cores", "cores", "mp_ctx"}
_OF_DISPLAY = {"progressbar", "progressbar_theme", "quiet"}
_OF_PYMCS_TUNING = {"compile_kwargs", "jitter_max_retries", "n_init", "nuts_sampler", "tune"}
_FOR_ANY_ROUTE = _OF_CHAINS | _OF_RESULTS | _OF_THREADS | _OF_DISPLAY | _OF_PYMCS_TUNING

# The `idata_kwargs` that are applied to the finished draws of any route.
_ADDED_AFTERWARDS = {"coords", "dims", "log_likelihood", "log_prior"}


def checked(options: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Return the options with those of NUTS gathered in ``nuts``, or raise if one is invalid.

    They are checked before a route is chosen, so that the route does not decide what is an error.
    """
    steps = {method.name for method in (*STEP_METHODS, pm.DEMetropolis, pm.DEMetropolisZ)}
    _require_known("`sample`", options, {*_OF_SAMPLE, *steps, *_OF_NUTS}, "pm.sample")
    groups = options.get("idata_kwargs") or {}
    _require_known("`idata_kwargs`", groups, _OF_CONVERTER, "pm.to_inference_data")
    if (name := options.get("nuts_sampler")) not in (None, *NUTS_SAMPLERS):
        raise ValueError(f"`nuts_sampler` must be one of {quoted(NUTS_SAMPLERS)}, not {name!r}.")
    if not isinstance(limit := options.get("blas_cores"), Integral | None) and limit != "auto":
        raise ValueError(f"`blas_cores` must be an integer, 'auto' or None, not {limit!r}.")
    if not isinstance(init := options.get("init", "auto"), str):
        raise TypeError(f"`init` must be a string, not {init!r}.")
    known = {v.name for v in (*model.named_vars.values(), *model.value_vars)}
    for start in starts_of(options):
        if unknown := [key for key in start or () if isinstance(key, str) and key not in known]:
            raise ValueError(f"`initvals` has {quoted(unknown)}, which the model lacks.")

    merged, nuts = {"nuts", "nuts_sampler_kwargs", *_OF_NUTS}, _nuts_options(options)
    others = {name: value for name, value in options.items() if name not in merged}
    return others | {"nuts": nuts} if nuts else others


def starts_of(settings: Mapping[str, Any]) -> Sequence[Any]:
    """Return `initvals` as a sequence: of none, of one for all chains, or of one for each."""
    initvals = settings.get("initvals") or []
    return [initvals] if isinstance(initvals, Mapping) else initvals


def _nuts_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the options of NUTS from the three places in which PyMC takes them."""
    if options.get("nuts") and options.get("nuts_sampler_kwargs"):
        raise ValueError("Pass `nuts` alone: `nuts_sampler_kwargs` is its deprecated name.")
    nuts = dict(options.get("nuts") or options.get("nuts_sampler_kwargs") or {})
    if twice := options.keys() & _OF_NUTS & nuts.keys():
        raise ValueError(f"`sample` got {quoted(sorted(twice))} both directly and in `nuts`.")
    nuts |= {name: options[name] for name in options.keys() & _OF_NUTS}
    if (rate := nuts.get("target_accept")) is not None and not 0 < rate < 1:
        raise ValueError(f"`target_accept` must lie between 0 and 1, not {rate}.")
    return nuts


def needing_pymc(settings: Mapping[str, Any]) -> list[str]:
    """Return the options that ask for something that only `pm.sample` has, such as its warm-up."""
    own = _changed(settings, _OF_SAMPLE, _FOR_ANY_ROUTE)
    # Unless `discard_tuned_samples` keeps them, PyMC has no warm-up draws to save either.
    return sorted({*own, *_converter_options(settings)} - {"save_warmup"})


def for_pymc(settings: Mapping[str, Any], absent: Collection[str]) -> dict[str, Any]:
    """Return the arguments for `pm.sample`, without those that are applied afterwards.

    `absent` are the names, transformed or not, of the variables that its model lacks.
    """
    arguments = {**settings, "idata_kwargs": _converter_options(settings)}

    def present(start: Any) -> Any:
        return start and {k: v for k, v in start.items() if getattr(k, "name", k) not in absent}

    if absent and (initvals := settings.get("initvals")):
        one = isinstance(initvals, Mapping)
        arguments["initvals"] = present(initvals) if one else list(map(present, initvals))
    # PyMC would choose nutpie, which ignores the first kind of option and rejects the second.
    if (
        arguments["idata_kwargs"].keys() - {"include_transformed"}
        or settings.get("nuts", {}).keys() & _OF_NUTS - _OF_NUTPIE_TOO
    ):
        arguments["nuts_sampler"] = settings.get("nuts_sampler") or "pymc"
    return arguments


def thread_limit(settings: Mapping[str, Any]) -> int | None:
    """Return the most threads to compute on, by PyMC's rule for `blas_cores`."""
    limit = settings.get("blas_cores", "auto")
    limit = settings.get("cores") if limit == "auto" else limit
    return None if limit is None else max(int(limit), 1)


def _converter_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    return _changed(settings.get("idata_kwargs") or {}, _OF_CONVERTER, _ADDED_AFTERWARDS)


def _changed(
    options: Mapping[str, Any], defaults: Mapping[str, Any], apart_from: set[str]
) -> dict[str, Any]:
    """Return the options that are not at their defaults."""
    names = options.keys() & defaults.keys() - apart_from
    return {name: options[name] for name in names if options[name] != defaults[name]}


def _require_known(what: str, given: Mapping[str, Any], known: Iterable[str], taker: str) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"{what} got {quoted(sorted(unknown))}, which `{taker}` does not take.")


class Additions:
    """The labels, log densities and checks that a call asks for beside its draws.

    `names` are the variables to draw: those to store, and those that the densities need.
    """

    def __init__(
        self, model: Any, var_names: Sequence[str] | None, settings: Mapping[str, Any]
    ) -> None:
        self._model, self._backend = model, settings.get("backend")
        self._asked = asked = settings.get("idata_kwargs") or {}
        groups = {"log_likelihood": model.observed_RVs, "log_prior": model.free_RVs}
        self._densities = {k: _chosen(k, asked[k], v) for k, v in groups.items() if asked.get(k)}
        for name in self._densities.get("log_likelihood", ()):
            require_observations(model, name)
        self.names = self._stored = reported(model, var_names)
        free = {rv.name for rv in model.free_RVs}
        if self._densities:
            self.names = reported(model, [*self._stored, *free])
        # PyMC checks the free variables that are stored, and only logs what it finds.
        wanted = settings.get("compute_convergence_checks") and not settings.get("quiet")
        self._checked = wanted and not free.isdisjoint(self.names)

    def added_to(self, idata: xr.DataTree) -> xr.DataTree:
        """Return the draws as the call asked for them."""
        if self._checked and idata["posterior"].attrs["route"] != "pm.sample":
            log_warnings(run_convergence_checks(idata, self._model))
        if self._asked.get("coords") or self._asked.get("dims"):
            idata = self._relabelled(idata)
        for group, names in self._densities.items():
            if names:
                idata[group] = self._log_density(idata, group, names)
        if unwanted := set(self.names) - set(self._stored):
            for group in idata.children.keys() & {"posterior", "warmup_posterior"}:
                draws = idata[group].to_dataset()
                idata[group] = draws[[name for name in draws.data_vars if name not in unwanted]]
        return idata

    def _relabelled(self, idata: xr.DataTree) -> xr.DataTree:
        from arviz import dict_to_dataset  # takes a second to import

        coords, dims = coords_and_dims_for_inferencedata(self._model)
        coords |= self._asked.get("coords") or {}
        dims |= {name: list(own) for name, own in (self._asked.get("dims") or {}).items()}
        for name in idata.children.keys() - {"sample_stats", "warmup_sample_stats"}:
            group = idata[name]
            idata[name] = dict_to_dataset(
                {variable: array.to_numpy() for variable, array in group.data_vars.items()},
                coords=coords,
                dims=dims,
                sample_dims=[dim for dim in ("chain", "draw") if dim in group.dims],
                check_conventions=False,
            ).assign_attrs(group.attrs)
        return idata

    def _log_density(self, idata: xr.DataTree, group: str, names: list[str]) -> xr.Dataset:
        draws = idata["posterior"]
        count = draws.sizes["chain"] * draws.sizes["draw"]
        if group == "log_likelihood":
            size = sum(idata["observed_data"][name].size for name in names)
        else:
            size = sum(draws[name].size for name in names) // count
        require_memory(
            count * size,
            f"The `{group}` of {size:,} values at {count:,} draws",
            "Ask for fewer draws or variables; `lgs.loo` needs neither log density.",
        )
        # PyMC refuses to clone a model that has an `initval`, so it is given a view without any.
        model, view = self._model, object.__new__(type(self._model))
        vars(view).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.free_RVs))
        return getattr(pm.stats, f"compute_{group}")(
            idata,
            var_names=names,
            extend_inferencedata=False,
            model=view,
            progressbar=False,
            backend=self._backend,
        )


def _chosen(group: str, asked: Any, variables: Sequence[Any]) -> list[str]:
    """Return the names that an option selects: all for True, or those that it lists."""
    names = [variable.name for variable in variables]
    wanted = names if asked is True else [asked] if isinstance(asked, str) else list(asked)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"`{group}` has {quoted(unknown)}, but can take only {quoted(names)}.")
    return wanted
