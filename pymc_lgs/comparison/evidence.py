"""The probability of the data under a model."""

from typing import NamedTuple

import numpy as np

from pymc_lgs.analysis.omissions import require_icar_factors, require_no_point_masses
from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.errors import NotConjugateError, SamplerFailed, UnidentifiedError, quoted
from pymc_lgs.inference.bambi import pymc_model
from pymc_lgs.inference.marginal import Marginal
from pymc_lgs.inference.marginal_target import MarginalTarget
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.inference.prior_mass import improper_prior, log_prior_mass, unsolved_prior
from pymc_lgs.model.traced import BambiModel, PyMCModel, root_model
from pymc_lgs.runtime.arrays import Seed
from pymc_lgs.runtime.process import public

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
            integral, error = MarginalTarget(marginal).integral(rng)
    except SamplerFailed as failure:
        raise NotConjugateError(
            f"The {count} coordinates of this model that are not Gaussian could not be integrated "
            f"reliably: {failure}. Compare models by `lgs.loo` instead."
        ) from None
    return integral, error
