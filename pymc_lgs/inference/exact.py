"""The calls that solve a model that is Gaussian throughout."""

from typing import Any

from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.inference.posterior import Posterior
from pymc_lgs.model.copies import frozen
from pymc_lgs.model.traced import PyMCModel, TracedModel, root_model
from pymc_lgs.runtime.process import public


@public
def posterior(model: PyMCModel | None = None) -> Posterior:
    """Return the exact posterior of a linear Gaussian model, without sampling.

    Parameters
    ----------
    model : pymc.Model, optional
        Defaults to the enclosing ``with pm.Model()``. Its data is read now.

    Returns
    -------
    Posterior
        Without any variable that no data depend on and that is not Gaussian. `sample` draws those.

    Raises
    ------
    NotConjugateError
        If any variable is not Gaussian. The message gives the reason for each.
    UnidentifiedError
        If the posterior is improper.
    """
    traced = _exact(model)
    return Posterior(SplitModel(traced, list(traced.variables)))


@public
def prior(model: PyMCModel | None = None) -> Posterior:
    """Return the joint prior of a linear Gaussian model: its posterior without observed variables.

    Parameters
    ----------
    model : pymc.Model, optional
        Defaults to the enclosing ``with pm.Model()``.

    Returns
    -------
    Posterior
    """
    traced = _exact(model)
    terms = [term for term in traced.terms if term.role != "likelihood"]
    return Posterior(SplitModel(traced, list(traced.variables), terms))


def _exact(model: Any) -> TracedModel:
    analysis, traced = examine(root_model(model))
    if traced is None or analysis.kind != "exact":
        raise analysis.refusal("The posterior of this model is not Gaussian.")
    return frozen(traced)
