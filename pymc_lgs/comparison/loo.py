"""Cross-validation with the Gaussian variables integrated out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import xarray as xr
from scipy import special

from pymc_lgs.analysis.split import SplitModel, side_by_side
from pymc_lgs.comparison.averaging import Averages, averaged, good_k
from pymc_lgs.comparison.joint import JointProblem
from pymc_lgs.comparison.observations import ObservedData
from pymc_lgs.comparison.scoring import Scorer
from pymc_lgs.errors import NotConjugateError, SamplerFailed, UnidentifiedError, quoted
from pymc_lgs.inference import bambi
from pymc_lgs.inference.draws import require_counts
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.inference.provenance import (
    evenly,
    fitted_split,
    hyperparameter_draws,
    require_posterior,
    require_same_fit,
)
from pymc_lgs.inference.results import Labels
from pymc_lgs.inference.sample import sample
from pymc_lgs.model.traced import (
    BambiModel,
    PyMCModel,
    TracedModel,
    UnreadableModelError,
    root_model,
)
from pymc_lgs.problem.parametric import Entries, ParametricBlock, ParametricMap, ParametricProblem
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public, warn

_FEWEST_DRAWS = 100
_MOST_REFITS = 30
# With more, a refit's integral takes many times as long as the fit.
_MOST_HYPERPARAMETERS = 20
# A group holds much of what is known, and the draws can miss the tail that decides its score
# without a sign in k. So a few groups are all refitted, and more at the first doubt.
_FEW_GROUPS, _GROUP_K, _GROUP_SHARE = 10, 0.5, 0.5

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
        count = self.n_samples
        how = f"from {count} draws of the remaining variables" if count else "exactly"
        return f"Computed {how}, for {self.n_data_points} observations or groups."


@public
def loo(
    model: PyMCModel | BambiModel | None = None,
    idata: xr.DataTree | None = None,
    groups: Any = None,
    *,
    var_names: str | Sequence[str] | None = None,
    draws: int = 1000,
    random_seed: Seed = 0,
) -> CrossValidation:
    """Predict each observation, or each group of them, from all the others.

    The Gaussian variables are integrated in closed form. Only the remaining ones, if there are
    any, get Pareto-smoothed importance weights. A fold that those do not reach is refitted.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        Defaults to the enclosing ``with pm.Model()``.
    idata : xarray.DataTree, optional
        A fit of the model, from which the remaining variables are read. By default they are drawn.
    groups : array_like or dict of str to array_like, optional
        A label for each element or each row of the observed variable; with several of those, a
        dict by name. Observations with the same label are left out together and scored jointly.
        Labelled input is matched to the observed variable's labels.
    var_names : str or sequence of str, optional
        The observed variables to leave out. Defaults to all. The others stay in every fit.
    draws : int
        The most draws of the remaining variables to use. A longer `idata` is thinned evenly.
    random_seed : int or numpy.random.Generator, optional
        For those draws, when there is no `idata`, and for refits.

    Returns
    -------
    arviz.ELPDDataLOO
        Pointwise, and ready for `az.compare`. It also holds the LOO-PIT values in `pit`, and the
        Monte Carlo error of `elpd` in `mcse`.

    Raises
    ------
    NotConjugateError
        If a likelihood that is to be left out is neither Gaussian nor LogNormal.
    UnidentifiedError
        If the posterior is improper, or would be without one of the observations or groups.
    """
    require_counts(draws=draws)
    inner = root_model(bambi.pymc_model(model))
    try:
        observations = ObservedData(inner, _observed_names(inner, var_names))
    except UnreadableModelError as error:
        raise NotConjugateError(f"{error}. Use `az.loo`.") from None
    if idata is not None:
        _require_trace(idata)
        require_same_fit(idata, observations.traced, "Sample again, or leave `idata` out.")
    split, scorer = observations.split, Scorer(observations, groups)
    labelled = _labeller(observations, scorer.labels)
    if not split.hyperparameters:
        held_out, fitted, *z_scores = scorer.at(np.empty(0))
        split.verify(split.start)
        pit = labelled(special.ndtr(z_scores[0]), "pit") if z_scores else None
        return _result(held_out, fitted, labelled, pit=pit, n_samples=0, warning=False, good_k=None)

    if idata is None:
        names = [variable.rv.name for variable in split.hyperparameters]
        # Twice the draws that are needed, so that thinning leaves them nearly independent.
        idata = sample(-(-draws // 2), model=inner, var_names=names, random_seed=random_seed)
        values = _thinned(idata, split, draws)
    else:
        idata = bambi.as_sampled(model, idata)
        values, whole = _thinned(idata, split, draws), fitted_split(TracedModel(inner))
        require_posterior(idata, whole, hyperparameter_draws(idata, whole))
    split.verify(split.start)
    smooth, batched = not split.discrete.any(), partial(scorer.batched, values)
    averages, scores = averaged(lambda k: scorer.at(values[k]), values, smooth, batched)
    rng = np.random.default_rng(random_seed).spawn(1)[0]
    refits = _refitted(averages, len(values), observations, scorer.codes, rng)
    return _sampled_result(*refits, scores, labelled, pointwise=groups is None)


def _observed_names(model: Any, var_names: str | Sequence[str] | None) -> list[str]:
    names = [rv.name for rv in model.observed_RVs]
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else var_names
        # PyMC renames a variable that has missing values.
        meant = {name: name if name in names else f"{name}_observed" for name in wanted}
        if unknown := [name for name in meant if meant[name] not in names]:
            raise ValueError(
                f"`var_names` has {quoted(unknown)}, but {quoted(names)} are observed."
            )
        names = [name for name in names if name in meant.values()]
    if not names:
        raise ValueError("There is no observed variable to leave out.")
    return names


def _require_trace(idata: Any) -> None:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("`idata` must be a DataTree with a posterior. Pass `groups` by keyword.")


def _thinned(idata: xr.DataTree, split: SplitModel, most: int) -> Array:
    """Return the hyperparameters' values, with a row for each draw that is kept."""
    batches = hyperparameter_draws(idata, split).values()
    kept = evenly(max(map(len, batches)), most)
    if (count := len(kept)) < _FEWEST_DRAWS:
        raise ValueError(f"Importance weights need at least {_FEWEST_DRAWS} draws, not {count}.")
    return side_by_side([batch[kept] for batch in batches], count)


def _labeller(observations: ObservedData, groups: Array | None) -> Labeller:
    """Return a function that gives a value for each fold its dims, its coords and a name."""
    coords: Any
    dims: Any
    if groups is not None:
        shape, dims, coords = groups.shape, ("group",), {"group": groups}
    elif len(observations.data) == 1:
        [(variable, data)] = observations.data.items()
        labels = Labels(observations.traced)
        shape, dims, coords, _ = labels.layout(variable, data.shape)
        if (present := observations.present(variable)) is not None and len(shape) == 1:
            # What is left of a variable with gaps keeps the labels of the whole.
            whole: Any = labels.layout(observations.outline(variable), present.shape)
            coords = dict(coords) | {
                dim: (dims[0], np.asarray(whole.coords[dim])[at])
                for dim, at in zip(whole.dims, np.nonzero(present))
            }
    else:
        owners = np.repeat(list(observations.data), [d.size for d in observations.data.values()])
        shape, dims, coords = owners.shape, ("observation",), {"variable": ("observation", owners)}
    return lambda values, name: xr.DataArray(values.reshape(shape), coords, dims, name)


def _sampled_result(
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
    return CrossValidation(
        elpd=float(held_out.sum()),
        se=float(np.sqrt(len(held_out) * held_out.var())),
        p=float((fitted - held_out).sum()),
        n_data_points=len(held_out),
        scale="log",
        elpd_i=labelled(held_out, "elpd_i"),
        **fields,
    )


def _refitted(
    averages: Averages,
    draws: int,
    observations: ObservedData,
    codes: Array | None,
    rng: np.random.Generator,
) -> tuple[Averages, Array, float]:
    """Return the averages with doubtful folds refitted, a mask of those, and their joint error.

    A fold's held-out density is the evidence with it over the evidence without it. The second takes
    no new model: the fold's data join the latents, and are integrated out with them. `codes` gives
    each observation's group, unless the folds are single points.
    """
    doubtful = ~(averages.pareto_k <= good_k(draws))
    if codes is not None:
        doubtful |= (averages.pareto_k > _GROUP_K) | (len(doubtful) <= _FEW_GROUPS)
        doubtful |= averages.effective_draws < _GROUP_SHARE * draws
    worst = np.argsort(-np.nan_to_num(averages.pareto_k, nan=np.inf), kind="stable")
    folds, done = worst[doubtful[worst]][:_MOST_REFITS], np.zeros(len(doubtful), bool)
    codes = np.arange(len(doubtful)) if codes is None else codes
    possible = len(folds) and len(observations.split.start) <= _MOST_HYPERPARAMETERS
    if not possible or (whole := _log_evidence(observations, codes < 0, rng)) is None:
        return averages, done, 0.0
    averages, variance = Averages(*map(np.copy, averages)), 0.0
    for fold in folds:
        if (without := _log_evidence(observations, codes == fold, rng)) is not None:
            jacobian = observations.log_jacobian[codes == fold].sum()
            averages.held_out[fold], averages.pareto_k[fold] = whole[0] - without[0] + jacobian, 0
            averages.effective_draws[fold] = 1 / (1 / draws + whole[1] ** 2 + without[1] ** 2)
            done[fold], variance = True, variance + without[1] ** 2
    return averages, done, float(np.hypot(variance**0.5, done.sum() * whole[1]))


class _Refit(MarginalTarget):
    def judge(self, failed: Array, typical: Array) -> None:
        """Give up where points near the mass fail, since PyMC has no such model to judge by."""
        if len(failed):
            raise SamplerFailed("the density cannot be evaluated at some points")


def _log_evidence(
    observations: ObservedData, left_out: Array, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the log integral of the density without some points and its error, if it is found."""
    problem = _with_a_latent(JointProblem(observations, left_out).problem)
    with suppress(SamplerFailed, UnidentifiedError):
        marginal = Marginal(observations.split, problem=problem)
        with marginal.threads():
            return _Refit(marginal).integral(rng)
    return None


def _with_a_latent(problem: ParametricProblem) -> ParametricProblem:
    """Give a problem without latents one that integrates to 1, lest it be taken for empty."""
    if problem.size:
        return problem
    latent = ParametricMap(1, Entries(np.zeros(1, int), np.zeros(1, int), np.ones(1)))
    return replace(problem, size=1, blocks=(*problem.blocks, ParametricBlock(latent, 2 * np.pi)))
