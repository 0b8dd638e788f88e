"""Cross-validation results, as ArviZ holds them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import arviz as az
import numpy as np
import xarray as xr
from scipy import special

from pymc_lgs.comparison.observations import Observations
from pymc_lgs.comparison.reweighting import Averages, good_k
from pymc_lgs.inference.results import Labels
from pymc_lgs.runtime.arrays import Array
from pymc_lgs.runtime.process import warn

type Labeller = Callable[[Array, str], xr.DataArray]


@dataclass(kw_only=True, repr=False)
class CrossValidation(az.ELPDDataLOO):
    """An `arviz.ELPDDataLOO` with two more attributes.

    Attributes
    ----------
    pit : xarray.DataArray or None
        The probability, given all other points, of a value below each point. None for groups.
    mcse : float
        The Monte Carlo error of `elpd`; 0 where that is exact, and infinite where it is unknown.
    """

    pit: xr.DataArray | None = None
    mcse: float = 0.0

    def _header(self) -> str:
        how = (
            f"from {self.n_samples} draws of the remaining variables"
            if self.n_samples
            else "exactly"
        )
        return f"Computed {how}, for {self.n_data_points} observations or groups."


def labeller(observations: Observations, groups: Array | None) -> Labeller:
    """Return a function that gives a value for each fold its dims, its coords and a name."""
    coords: Any
    dims: Any
    if groups is not None:
        shape, dims, coords = groups.shape, ("group",), {"group": groups}
    elif len(observations.data) == 1:
        [(variable, data)] = observations.data.items()
        shape, dims, coords, _ = Labels(observations.traced).layout(variable, data.shape)
        if (present := observations.present(variable)) is not None and len(shape) == 1:
            # What is left of a variable with gaps keeps the labels of the whole.
            whole: Any = Labels(observations.traced).layout(
                observations.outline(variable), present.shape
            )
            coords = dict(coords) | {
                dim: (dims[0], np.asarray(whole.coords[dim])[at])
                for dim, at in zip(whole.dims, np.nonzero(present))
            }
    else:
        owners = np.repeat(list(observations.data), [d.size for d in observations.data.values()])
        shape, dims, coords = owners.shape, ("observation",), {"variable": ("observation", owners)}
    return lambda values, name: xr.DataArray(values.reshape(shape), coords, dims, name)


def exact_result(scores: Array, labelled: Labeller) -> CrossValidation:
    """Return the result for a model without hyperparameters."""
    held_out, fitted, *z_scores = scores
    pit = labelled(special.ndtr(z_scores[0]), "pit") if z_scores else None
    return _result(held_out, fitted, labelled, pit=pit, n_samples=0, warning=False, good_k=None)


def sampled_result(
    averages: Averages,
    refitted: Array,
    refit_error: float,
    scores: Array,
    labelled: Labeller,
    pointwise: bool,
) -> CrossValidation:
    """Return the result of importance sampling, and warn if its weights cannot be trusted."""
    draws = scores.shape[1]
    limit = good_k(draws)
    if unreliable := np.count_nonzero(~(averages.pareto_k <= limit)):
        warn(
            f"Pareto k is above {limit:.2f} for {unreliable} of {len(averages.pareto_k)} "
            "observations or groups, which could not be refitted either, so the error of `elpd` is "
            "unknown. Find them in `pareto_k`, then raise `draws` or refit without them."
        )
    error = np.hypot(_sampling_error(averages, ~refitted, scores), refit_error)
    return _result(
        averages.held_out,
        averages.fitted,
        labelled,
        pit=labelled(averages.pit, "pit") if pointwise else None,
        pareto_k=labelled(averages.pareto_k, "pareto_k"),
        n_eff_i=labelled(averages.effective_draws, "n_eff_i"),
        mcse=np.inf if unreliable else float(error),
        n_samples=draws,
        warning=bool(unreliable),
        good_k=limit,
    )


def _sampling_error(averages: Averages, weighted: Array, scores: Array) -> float:
    """Return the Monte Carlo error of the sum over the `weighted` folds, by the delta method."""
    draws = scores.shape[1]
    # The folds share their draws, so their errors may add up as well as cancel.
    if len(scores) == len(weighted):
        effects = np.exp(averages.held_out[weighted, None] - scores[weighted]).sum(axis=0)
    else:  # among so many, each weight is close to linear in its log
        effects = scores[0]
    apart = (1 / averages.effective_draws[weighted] - 1 / draws).sum()
    autocorrelation = draws / az.ess(effects[None], method="mean") if np.ptp(effects) else 1
    return float(np.sqrt(max(effects.var() / draws, apart) * autocorrelation))


def _result(held_out: Array, fitted: Array, labelled: Labeller, **fields: Any) -> CrossValidation:
    fields |= {
        "elpd": float(held_out.sum()),
        "se": float(np.sqrt(len(held_out) * held_out.var())),
        "p": float((fitted - held_out).sum()),
        "n_data_points": len(held_out),
        "scale": "log",
        "elpd_i": labelled(held_out, "elpd_i"),
    }
    return CrossValidation(**fields)
