"""Bayes factors and the posterior probabilities of models."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from pymc_lgs.analysis.partition import examine
from pymc_lgs.comparison.evidence import evidence
from pymc_lgs.comparison.observations import observed_values
from pymc_lgs.errors import quoted
from pymc_lgs.inference.bambi import pymc_model
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime.arrays import Array, Seed
from pymc_lgs.runtime.process import public, warn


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
    results = []
    for (name, model), rng in zip(
        models.items(), np.random.default_rng(random_seed).spawn(len(models))
    ):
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
