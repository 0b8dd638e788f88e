"""Check a posterior against MCMC on the original model."""

from collections.abc import Sequence
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats

import pymc_lgs as lgs
from pymc_lgs.analysis.partition import examine
from pymc_lgs.errors import quoted
from pymc_lgs.gaussian import Gaussian
from pymc_lgs.inference import bambi
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.routes import require_room_for_pymc
from pymc_lgs.model.traced import BambiModel, PyMCModel
from pymc_lgs.plots.marginals import draws_in, variable_names
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public, warn
from pymc_lgs.validation.comparisons import CannotJudgeError, by_element, compare_sides, line_up
from pymc_lgs.validation.report import Validation

DRAWS = 2500
CHAINS = 4
TARGET_ACCEPT = 0.95
# With this ESS, a mean off by 0.2 sd or an sd off by 15% is found nearly always.
_WANTED_ESS = 2000
_LONGEST_RERUN = 5 * DRAWS

# The promise is 1%. The margin is for Monte Carlo errors that are themselves estimates.
_NOMINAL_FALSE_ALARMS = 0.002
_LEAST_ESS = 400
_WORST_R_HAT = 1.05
_TOLERATED_DIVERGENCES = 0.001


@public
def validate(
    model: PyMCModel | BambiModel | None = None,
    posterior: Posterior | Gaussian | xr.DataTree | None = None,
    idata: xr.DataTree | None = None,
    random_seed: Seed = None,
    *,
    var_names: str | Sequence[str] | None = None,
    **sample_kwargs: Any,
) -> Validation:
    """Compare a posterior with NUTS on the original model.

    Means, sds, tail quantiles and dependence are compared in units of Monte Carlo error, against
    a threshold that keeps false alarms below 1% however many comparisons there are.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default, the enclosing model. Not needed if `posterior` and `idata` are both given.
    posterior : Posterior, Gaussian or xarray.DataTree, optional
        What is checked: a result of `lgs.posterior`, of a builder or of `lgs.sample`. By default,
        this library's answer for `model`.
    idata : xarray.DataTree, optional
        An MCMC trace of `model`. By default NUTS runs four chains of 2,500 draws, and runs once
        more, longer or with smaller steps, if they mix slowly or diverge.
    random_seed : int or numpy.random.Generator, optional
        The same seed gives the same result.
    var_names : str or sequence of str, optional
        What to compare; by default, the free variables. For a Gaussian, the one variable that it
        describes.
    **sample_kwargs
        Passed to `pm.sample`. Giving `draws` rules out the second run.

    Returns
    -------
    Validation
        Its `verdict` is "agree", "disagree" or "inconclusive", and `cause` says why.

    Raises
    ------
    NotConjugateError
        If no `posterior` is given and the model has no Gaussian part.
    """
    if posterior is None or idata is None:
        model = pm.modelcontext(model)
    if idata is not None:
        _check_trace(idata, sample_kwargs)
    rng = np.random.default_rng(random_seed)
    if posterior is None:
        posterior = _solve(model, rng)
    if is_bambi := bambi.is_bambi(model):
        posterior, idata = (bambi.as_reported(model, side) for side in (posterior, idata))
    names = _names_to_compare(None if is_bambi else model, posterior, var_names)
    if idata is not None:
        return judge(posterior, idata, names, rng)

    check = judge(posterior, _run_nuts(model, names, rng, sample_kwargs), names, rng)
    if "draws" not in sample_kwargs and (better := better_settings(check)):
        check = judge(posterior, _run_nuts(model, names, rng, better | sample_kwargs), names, rng)
    return check


def better_settings(check: Validation) -> dict[str, Any]:
    """Return the arguments of `pm.sample` that a second run needs, or none if the first will do."""
    if check.table.empty:
        return {}
    settings: dict[str, Any] = {}
    if (ess := by_element(check.table, "ess_mcmc").min()) < _WANTED_ESS:
        settings["draws"] = int(min(1.5 * DRAWS * _WANTED_ESS / ess, _LONGEST_RERUN))
    if divergences(check.idata).any() and (settings or check.verdict == "inconclusive"):
        settings["target_accept"] = 0.99
    return settings


def _check_trace(idata: xr.DataTree, sample_kwargs: dict[str, Any]) -> None:
    if not isinstance(idata, xr.DataTree):
        raise TypeError(
            f"`idata` must be a DataTree from `pm.sample`, not a {type(idata).__name__}."
        )
    if sample_kwargs:
        raise TypeError(
            f"With `idata` nothing is sampled, so {sorted(sample_kwargs)} cannot apply."
        )
    if draws_in(idata).attrs.get("inference_library") == "pymc_lgs":
        warn(
            "`idata` was drawn by pymc_lgs, so it is no independent check. To have those draws "
            "checked against NUTS, pass them as `posterior`."
        )


def _solve(model: pm.Model, rng: np.random.Generator) -> Any:
    analysis = lgs.analyze(model)
    whole = analysis.kind == "exact" and not (analysis.predictive or bambi.is_bambi(model))
    if whole or (analysis.kind == "none" and analysis.route == "pm.sample"):
        return lgs.posterior(bambi.pymc_model(model))
    # These draws are cheap, and having twice as many leaves most of the error to NUTS.
    seed = int(rng.integers(2**31))
    return lgs.sample(2 * DRAWS, chains=CHAINS, model=model, random_seed=seed, progressbar=False)


def _names_to_compare(
    model: pm.Model | None, posterior: Any, var_names: str | Sequence[str] | None
) -> list[str]:
    own = variable_names(posterior)
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))
    elif model is None:
        names = own
    elif isinstance(posterior, Gaussian):
        names = own if own[0] in model.named_vars else _principal_names(model)
    else:
        names = [variable.name for variable in model.free_RVs]
    if not names:
        raise ValueError("There are no variables to compare.")
    if isinstance(posterior, Gaussian) and len(names) > 1:
        raise ValueError("`posterior` is a single Gaussian: name its one variable in `var_names`.")
    return names


def _principal_names(model: pm.Model) -> list[str]:
    """Return the unobserved variables without their helpers, as ``f_rotated_`` is to ``f``."""
    names = [variable.name for variable in model.unobserved_RVs]
    return [name for name in names if not name.startswith(tuple(f"{other}_" for other in names))]


def _run_nuts(
    model: pm.Model, names: Sequence[str], rng: np.random.Generator, settings: dict[str, Any]
) -> xr.DataTree:
    if bambi.is_bambi(model):
        return bambi.fit(
            lambda model, var_names, **_: _run_nuts(model, var_names, rng, settings),
            model,
            names,
            draws=settings.get("draws", DRAWS),
            chains=settings.get("chains") or CHAINS,
        )
    if unknown := [name for name in names if name not in model.named_vars]:
        raise ValueError(f"`var_names` has variables that the model lacks: {quoted(unknown)}.")
    defaults: dict = {"draws": DRAWS, "chains": CHAINS, "compute_convergence_checks": False}
    if not {"nuts", "step"} & settings.keys():
        defaults["target_accept"] = TARGET_ACCEPT
    # Deterministics that are not compared can be far larger than the model's free variables.
    kept = list(dict.fromkeys([*names, *(variable.name for variable in model.free_RVs)]))
    if (traced := examine(model.root)[1]) is not None:
        require_room_for_pymc(traced, kept, defaults | settings)
    seed = int(rng.integers(2**31))
    return pm.sample(model=model, var_names=kept, random_seed=seed, **(defaults | settings))


def judge(
    posterior: Any, idata: xr.DataTree, names: Sequence[str], rng: np.random.Generator
) -> Validation:
    """Compare the named variables of a posterior with a trace."""
    try:
        sides = line_up(posterior, idata, names, rng)
    except CannotJudgeError as obstacle:
        return Validation("inconclusive", str(obstacle), idata)
    table = compare_sides(sides, rng)
    threshold = float(stats.norm.isf(_NOMINAL_FALSE_ALARMS / 2 / len(table)))
    table["differs"] = ~(table["z"].abs() <= threshold)
    differing = int(table["differs"].sum())

    chains = [("the trace", idata, sides.sampled, "ess_mcmc")]
    if isinstance(posterior, xr.DataTree):
        chains.append(("the posterior under test", posterior, sides.claimed, "ess_posterior"))
    faults = []
    for side, tree, draws, column in chains:
        # Rare divergences cannot explain an agreement, but they could be behind a difference.
        faults += _divergence_faults(side, tree, 0 if differing else _TOLERATED_DIVERGENCES)
        faults += _mixing_faults(side, sides.labels, draws, by_element(table, column).min(axis=1))

    counted, limit = f"{len(table):,} comparisons", f"{threshold:.1f} Monte Carlo errors"
    evidence = (idata, table, threshold, sides)
    if faults:
        return Validation("inconclusive", " ".join(faults), *evidence)
    if differing:
        cause = f"{differing:,} of {counted} differ by more than {limit}."
        return Validation("disagree", cause, *evidence)
    return Validation("agree", f"All {counted} are within {limit}.", *evidence)


def divergences(tree: xr.DataTree) -> Array:
    """Return a flag for each draw of a tree, or a single False if it records no divergences."""
    recorded = "sample_stats" in tree.children and "diverging" in tree["sample_stats"]
    return np.asarray(tree["sample_stats"]["diverging"]) if recorded else np.zeros(1, bool)


def _divergence_faults(side: str, tree: xr.DataTree, tolerated: float) -> list[str]:
    diverged = divergences(tree)
    if diverged.mean() <= tolerated:
        return []
    return [
        f"There are divergences in {diverged.sum():,} of the {diverged.size:,} draws of {side}: "
        "raise `target_accept` or reparameterise."
    ]


def _mixing_faults(side: str, labels: Array, draws: Array, ess: Array) -> list[str]:
    # ESS counts the variance between chains, so it falls wherever R-hat rises. A limit on R-hat
    # itself would be exceeded by chance among thousands of elements.
    worst = np.argmin(ess)
    if ess[worst] >= _LEAST_ESS:
        return []
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = az.rhat(draws[worst], chain_axis=0, draw_axis=1)
    remedy = "take more draws" if r_hat <= _WORST_R_HAT else "the chains have not mixed"
    return [
        f"In {side}, {labels[worst]} has R-hat {r_hat:.2f} and ESS {ess[worst]:.0f}, where "
        f"{_LEAST_ESS} is needed: {remedy}."
    ]
