"""Draws in the `DataTree` that `pm.sample` returns, and tables as ArviZ writes them."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import count, product
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pytensor.graph.traversal import ancestors

from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Gaussian, Layout
from pymc_lgs.graph.evaluate import constant
from pymc_lgs.graph.node import Shape
from pymc_lgs.model.traced import TracedModel
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.memory import COPIED_ELEMENTS

VERSION = version("pymc-lgs")
SAMPLE_DIMS = ("chain", "draw")


class Labels:
    """A snapshot of a model's dims, coords and data, which label whatever is computed from it."""

    def __init__(self, traced: TracedModel, model: Any = None) -> None:
        model = traced.model if model is None else model
        self._coords, self._dims = coords_and_dims_for_inferencedata(model)
        for dim, labels in self._coords.items():
            if np.ndim(labels) > 1:  # tuples, as from a MultiIndex
                self._coords[dim] = np.fromiter(model.coords[dim], object)
        self._dtypes = {name: variable.dtype for name, variable in model.named_vars.items()}
        self._observed = {rv.name: constant(traced.tracer(rv)) for rv in model.observed_RVs}
        # PyMC's rule, on which its predictive sampling relies to tell whether data have changed.
        read = ancestors([*model.basic_RVs, *model.deterministics, *model.potentials])
        only_observed = set(model.rvs_to_values.values()).difference(read)
        self._constants = {
            data.name: constant(traced.tracer(data))
            for data in model.data_vars
            if data not in only_observed
        }

    def layout(self, name: str, shape: Shape) -> Layout:
        """Return the dims and coords of a variable, by ArviZ's conventions where it has none."""
        named = [*self._dims.get(name, ()), *[None] * len(shape)]
        unnamed = (f"{name}_dim_{k}" for k in count())
        dims = tuple(dim or next(unnamed) for dim in named[: len(shape)])
        coords = {}
        for dim, length in zip(dims, shape):
            labels = self._coords.get(dim)
            if labels is not None and len(labels) != length:
                raise ValueError(
                    f"'{name}' has length {length} along '{dim}', which has {len(labels)} labels."
                )
            coords[dim] = pd.RangeIndex(length) if labels is None else labels
        return Layout(shape, dims, coords, name)

    def dataset(self, arrays: Mapping[str, Array], sampled: bool, **attrs: Any) -> xr.Dataset:
        """Return one group. With `sampled`, each array begins with the axes chain and draw."""
        leading = SAMPLE_DIMS if sampled else ()
        variables, coords = {}, dict[str, Any]()
        for name, values in arrays.items():
            layout = self.layout(name, values.shape[len(leading) :])
            variables[name] = xr.Variable((*leading, *(layout.dims or ())), values)
            coords |= dict(zip(leading, map(np.arange, values.shape))) | dict(layout.coords or {})
        common = {
            "created_at": datetime.now(UTC).isoformat(),
            "creation_library": "pymc_lgs",
            "creation_library_version": VERSION,
            "creation_library_language": "Python",
            "inference_library": "pymc_lgs",
            "inference_library_version": VERSION,
            "sample_dims": list(leading),
        }
        plain = {k: np.asarray(v) if isinstance(v, pd.RangeIndex) else v for k, v in coords.items()}
        return xr.Dataset(variables, plain, common | attrs)

    def tree(
        self, posterior: Mapping[str, Array], stats: Mapping[str, Array], **attrs: Any
    ) -> xr.DataTree:
        """Return the groups of a fit. `attrs` go on the posterior."""
        groups = {
            "posterior": self.dataset(self._typed(posterior), True, **attrs),
            "sample_stats": self.dataset(stats, True),
        }
        for name, arrays in (("observed_data", self._observed), ("constant_data", self._constants)):
            if arrays:
                data = {k: _read_only(v) for k, v in self._typed(arrays).items()}
                groups[name] = self.dataset(data, False)
        return xr.DataTree.from_dict(groups)

    def _typed(self, arrays: Mapping[str, Any]) -> dict[str, Array]:
        """Return the dense arrays in their variables' types, having computed all in float64."""
        return {
            name: values.astype(self._dtypes[name], copy=False)
            for name, values in arrays.items()
            if isinstance(values, np.ndarray)
        }


def _read_only(data: Array) -> Array:
    """Share the model's data without letting an edit of the result reach it."""
    return np.broadcast_to(data, data.shape) if data.size > COPIED_ELEMENTS else data.copy()


def reported(model: Any, var_names: Sequence[str] | None) -> list[str]:
    """Return the names that a posterior holds: free variables, then Deterministics."""
    names = [variable.name for variable in (*model.free_RVs, *model.deterministics)]
    wanted = set(names if var_names is None else names_among(names, var_names))
    return [name for name in names if name in wanted]


def names_among(known: Collection[str], var_names: Sequence[str]) -> list[str]:
    """Return `var_names` as a list, after checking that each is known."""
    names = [var_names] if isinstance(var_names, str) else list(var_names)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"`var_names` has {quoted(unknown)}, but the model has {quoted(known)}.")
    return names


def summary_table(gaussians: Sequence[Gaussian], ci_prob: float) -> pd.DataFrame:
    """Return the mean, sd and central interval of each element of labelled Gaussians."""
    if not 0 < ci_prob < 1:
        raise ValueError(f"`ci_prob` must lie between 0 and 1, not {ci_prob}.")
    mean, sd = (
        np.concatenate([[], *(getattr(each, field).to_numpy().ravel() for each in gaussians)])
        for field in ("mean", "sd")
    )
    reach, label = NormalDist().inv_cdf((1 + ci_prob) / 2) * sd, f"eti{100 * ci_prob:g}"
    columns = {"mean": mean, "sd": sd, f"{label}_lb": mean - reach, f"{label}_ub": mean + reach}
    return pd.DataFrame(columns, [row for each in gaussians for row in element_names(each.mean)])


def element_names(array: xr.DataArray) -> list[str]:
    """Return ``name[label, ...]`` for each element in C order."""
    if not array.ndim:
        return [str(array.name)]
    labels = product(*(map(str, array[dim].to_numpy()) for dim in array.dims))
    return [f"{array.name}[{', '.join(label)}]" for label in labels]
