"""The stages between a model and its answer, for tests that look inside."""

from pymc_lgs.analysis.partition import examine
from pymc_lgs.analysis.split import SplitModel
from pymc_lgs.inference.marginal import Marginal


def conditional_of(model):
    analysis, traced = examine(model, whole=True)
    return SplitModel(traced, analysis.gaussian)


def marginal_of(model):
    return Marginal(conditional_of(model))
