"""The probability of the data under a model, and models compared by it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.priors import require_icar_factors, require_no_point_masses
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.comparison.observations import observed_values
from pymc_lgs.errors import NotConjugateError, SamplerFailed, UnidentifiedError, quoted
from pymc_lgs.inference.bambi import pymc_model
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.prior_mass import improper_prior, log_prior_mass, unsolved_prior
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public, warn

_MOST_HYPERPARAMETERS = 200


class Evidence(NamedTuple):
    """The log probability of the data, and its Monte Carlo standard error (0 where exact)."""

    log_evidence: float
    error: float


@public
def evidence(model: PyMCModel | BambiModel | None = None, random_seed: Seed = 0) -> Evidence:
    """Return log p(y), integrating the Gaussian variables exactly and the rest by sampling.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        Defaults to the enclosing ``with pm.Model()``.
    random_seed : int or numpy.random.Generator, optional
        For the importance sampling of the remaining variables.

    Returns
    -------
    Evidence

    Raises
    ------
    ValueError
        If a prior is improper, or is continuous and has a point mass.
    NotConjugateError
        If the remaining variables cannot be integrated with an error that can be trusted.
    """
    analysis, traced = examine(root_model(pymc_model(model)))
    if traced is None:
        raise analysis.refusal("The evidence of this model cannot be computed.")
    require_icar_factors(traced)
    require_no_point_masses(traced)
    split = SplitModel(traced, analysis.gaussian)
    if analysis.kind == "exact":
        return Evidence(Posterior(split, lasting=False).log_evidence, 0.0)

    mass, doubt = log_prior_mass(split, split.start), 0.0
    rng = np.random.default_rng(random_seed)
    if (prior := unsolved_prior(split)) is not None:
        try:
            unsolved, doubt = _integral(prior, rng)
        except UnidentifiedError:
            raise improper_prior(list(prior.traced.variables)) from None
        except NotConjugateError as failure:
            raise NotConjugateError(
                f"The prior of {quoted(prior.traced.variables)} must be normalised, because of a "
                f"transform or a density of its own. {failure}"
            ) from None
        mass += unsolved
    integral, error = _integral(split, rng)
    return Evidence(integral - mass, float(np.hypot(error, doubt)))


def _integral(split: SplitModel, rng: np.random.Generator) -> tuple[float, float]:
    """Return the log integral of a density over all its variables, and the standard error."""
    count = len(split.start)
    try:
        if count > _MOST_HYPERPARAMETERS:
            raise SamplerFailed(f"the limit is {_MOST_HYPERPARAMETERS}")
        marginal = Marginal(split)
        with marginal.threads():
            return MarginalTarget(marginal).integral(rng)
    except SamplerFailed as failure:
        raise NotConjugateError(
            f"The {count} coordinates of this model that are not Gaussian could not be integrated "
            f"reliably: {failure}. Compare models by `lgs.loo` instead."
        ) from None


@public
def compare(
    models: Mapping[str, PyMCModel | BambiModel],
    prior: Mapping[str, float] | None = None,
    random_seed: Seed = 0,
) -> pd.DataFrame:
    """Compare models of the same data by their evidence.

    Parameters
    ----------
    models : dict of str to pymc.Model or bambi.Model
        At least two. They may name, order and split the data as they like.
    prior : dict of str to float, optional
        A positive weight for each model before the data. Equal by default.
    random_seed : int or numpy.random.Generator, optional
        For the evidence of models that are not Gaussian throughout.

    Returns
    -------
    pandas.DataFrame
        A row for each model, highest evidence first: `log_evidence`, `log_bayes_factor` against
        the first row and posterior `probability`, each with its Monte Carlo error (0 where exact),
        and the `bayes_factor` itself.

    Raises
    ------
    ValueError
        If the models observe different data, or a prior is improper.
    NotConjugateError
        If an evidence cannot be computed reliably.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ValueError("`models` must be a dict of at least two models, by name.")
    log_prior = _log_prior(prior, list(models))
    models = {name: root_model(pymc_model(model)) for name, model in models.items()}
    _require_same_data(models)
    results, rngs = [], np.random.default_rng(random_seed).spawn(len(models))
    for (name, model), rng in zip(models.items(), rngs):
        with _blaming(name):
            results.append(evidence(model, rng))
    log_evidence, error = np.transpose(results)

    best, probability = log_evidence.argmax(), special.softmax(log_evidence + log_prior)
    log_factor, identity = log_evidence - log_evidence[best], np.eye(len(models))
    # Each error is that of a linear function of independent estimates, to first order.
    columns = {
        "log_evidence": log_evidence,
        "log_evidence_error": error,
        "log_bayes_factor": log_factor,
        "log_bayes_factor_error": np.linalg.norm((identity - identity[best]) * error, axis=1),
        "bayes_factor": np.exp(log_factor),
        "probability": probability,
        "probability_error": probability * np.linalg.norm((identity - probability) * error, axis=1),
    }
    table = pd.DataFrame(columns, list(models))
    return table.sort_values("log_evidence", ascending=False, kind="stable")


def _log_prior(prior: Mapping[str, float] | None, names: list[str]) -> Array:
    if prior is None:
        return np.zeros(len(names))
    if set(prior) != set(names) or not all(0 < prior[name] < np.inf for name in names):
        raise ValueError(f"`prior` must have a positive weight for each of {quoted(names)}.")
    return np.log([prior[name] for name in names])


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (f"In the model '{name}': {error}",)
        raise


def _require_same_data(models: Mapping[str, Any]) -> None:
    data = {}
    for name, model in models.items():
        with _blaming(name):
            data[name] = _sorted_data(model)
    (first, expected), *others = data.items()
    for name, found in others:
        for kind in expected:
            ours, theirs = expected[kind], found[kind]
            if len(ours) != len(theirs):
                difference = f"{len(ours):,} {kind} values against {len(theirs):,}"
            elif not np.allclose(ours, theirs, rtol=1e-14, atol=0):
                difference = "their values differ"
            else:
                continue
            raise ValueError(
                f"'{first}' and '{name}' are models of different data ({difference}), so their "
                "evidence cannot be compared. In place of transforming the data, transform the "
                "likelihood, as `pm.LogNormal` does."
            )
    if unchecked := [name for name, model in models.items() if model.potentials]:
        warn(
            f"The Potentials of {quoted(unchecked)} count as part of the likelihood. Unless they "
            "are normalised densities, of a prior or of data that all models share, the Bayes "
            "factors are off by their constants."
        )


def _sorted_data(model: Any) -> dict[str, Array]:
    """Return the observed values, apart by kind: a probability is not comparable to a density."""
    if not model.observed_RVs:
        raise ValueError("There is no observed variable, so its data is unknown.")
    analysis, traced = examine(model)
    if traced is None:
        raise analysis.refusal("The evidence of this model cannot be computed.")
    data: dict[str, list[Array]] = {"continuous": [], "discrete": []}
    for rv in model.observed_RVs:
        kind = "continuous" if np.dtype(rv.dtype).kind == "f" else "discrete"
        data[kind].append(observed_values(traced, rv).ravel())
    return {kind: np.sort(np.concatenate([[], *values])) for kind, values in data.items()}
