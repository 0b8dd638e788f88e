"""Exact posteriors for the linear Gaussian part of any PyMC model."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `import pymc_lgs` costs nothing.
_HOMES = {
    "Analysis": "inference.analyze",
    "Evidence": "comparison.evidence",
    "Gaussian": "gaussian",
    "GaussianProcessRegression": "systems.gp.regression",
    "LinearGaussianSystem": "systems.linear",
    "LinearRegression": "systems.regression",
    "NotConjugateError": "errors",
    "Posterior": "inference.posterior",
    "StateSpaceSystem": "systems.state_space.system",
    "TooLargeError": "errors",
    "UnidentifiedError": "errors",
    "Validation": "validation.report",
    "analyze": "inference.analyze",
    "compare": "comparison.compare",
    "evidence": "comparison.evidence",
    "loo": "comparison.loo",
    "marginalize": "inference.marginalize",
    "plot_band": "plots.band",
    "plot_ellipses": "plots.ellipses",
    "plot_prior_posterior": "plots.prior_posterior",
    "plot_shrinkage": "plots.shrinkage",
    "posterior": "inference.exact",
    "posterior_from_record": "inference.posterior",
    "predict": "prediction.predict",
    "predictive": "prediction.predict",
    "prior": "inference.exact",
    "recover": "inference.marginalize",
    "sample": "inference.sample",
    "validate": "validation.validate",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
