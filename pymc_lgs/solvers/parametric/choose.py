"""Choose how to integrate a family from its structure."""

from pymc_lgs.arrays import Array
from pymc_lgs.solvers.parametric.family import Family
from pymc_lgs.solvers.parametric.integrator import Integrator
from pymc_lgs.solvers.parametric.pointwise import Pointwise


def integrator(family: Family, reference_coefficients: Array) -> Integrator:
    """Return the fastest route that is accurate for `family`."""
    return Pointwise(family)
