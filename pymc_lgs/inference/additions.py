"""What `idata_kwargs` and `compute_convergence_checks` ask of finished draws, on any route."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.stats.convergence import log_warnings, run_convergence_checks

from pymc_lgs.errors import quoted
from pymc_lgs.inference.results import reported
from pymc_lgs.limits import require_memory
from pymc_lgs.newdata.imputation import require_observations


class Additions:
    """The labels, log densities and checks that a call asks for beside its draws.

    Attributes
    ----------
    names : list of str
        The variables to draw: those to store, and those that the densities need.
    """

    def __init__(
        self, model: Any, var_names: Sequence[str] | None, settings: Mapping[str, Any]
    ) -> None:
        self._model, self._backend = model, settings.get("backend")
        self._asked = asked = settings.get("idata_kwargs") or {}
        self._densities = {
            group: _chosen(group, asked[group], variables)
            for group, variables in (
                ("log_likelihood", model.observed_RVs),
                ("log_prior", model.free_RVs),
            )
            if asked.get(group)
        }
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
        return getattr(pm.stats, f"compute_{group}")(
            idata,
            var_names=names,
            extend_inferencedata=False,
            model=_without_initial_values(self._model),
            progressbar=False,
            backend=self._backend,
        )


def _without_initial_values(model: Any) -> Any:
    """Return a view of the model that PyMC can clone, which it refuses if there is an `initval`."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.free_RVs))
    return view


def _chosen(group: str, asked: Any, variables: Sequence[Any]) -> list[str]:
    """Return the names that an option selects: all for True, or those that it lists."""
    names = [variable.name for variable in variables]
    wanted = names if asked is True else [asked] if isinstance(asked, str) else list(asked)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(f"`{group}` has {quoted(unknown)}, but can take only {quoted(names)}.")
    return wanted
