"""The stages between a model and its answer, for tests that look inside."""

from pymc_lgs.analysis.conditional import Conditional
from pymc_lgs.analysis.report import examine
from pymc_lgs.inference.marginal import Marginal


def conditional_of(model):
    analysis, traced = examine(model)
    return Conditional(traced, analysis.gaussian)


def marginal_of(model):
    return Marginal(conditional_of(model))
