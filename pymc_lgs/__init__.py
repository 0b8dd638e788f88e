"""Exact posteriors for the linear Gaussian part of any PyMC model."""

import lazy_loader

# Each name of `__init__.pyi` is imported on first use, so that `import pymc_lgs` costs nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
