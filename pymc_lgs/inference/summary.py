"""Tables and labels for the elements of Gaussians, as ArviZ writes them."""

from collections.abc import Sequence
from itertools import product
from statistics import NormalDist

import numpy as np
import pandas as pd
import xarray as xr

from pymc_lgs.gaussian import Gaussian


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
