"""The likelihood of a fit as its posterior over its prior, which needs no pass over the rows."""

import numpy as np
from scipy import sparse

from pymc_lgs.inference.absorbed import Absorbed
from pymc_lgs.solvers.accuracy import EPSILON
from pymc_lgs.solvers.normal_equations import normal_equations
from pymc_lgs.solvers.problem import Problem
from pymc_lgs.solvers.products import symmetric
from pymc_lgs.solvers.solution import Solution


def quotient(posterior: Solution, prior: Problem, constant: float) -> tuple[Absorbed, float]:
    """Return the log density of `posterior`'s problem less that of `prior`, plus a constant.

    The second result estimates the relative error that rounding leaves in any later posterior,
    which can only be narrower than this one.
    """
    mean, size = posterior.mean, prior.size
    colour = posterior.colour(np.eye(size))
    root, own = np.linalg.inv(colour), normal_equations(prior)
    precision, prior_precision = root.T @ root, symmetric(np.tril(own.precision))
    scale = np.sqrt(np.maximum(precision.diagonal(), own.rounding.magnitude))
    curvatures, axes = np.linalg.eigh((precision - prior_precision) / scale / scale[:, None])
    rows = (axes * np.sqrt(curvatures.clip(0))).T * scale

    # At the mean, the likelihood's slope balances the prior's.
    slope = prior_precision @ mean - own.shift - (0.0 if prior.linear is None else prior.linear)
    peak = posterior.log_normalizer - size * np.log(2 * np.pi) / 2 - np.linalg.slogdet(colour)[1]
    constant += peak - prior.log_density(mean) - slope @ mean
    likelihood = Absorbed(
        np.column_stack([rows, -rows @ mean]),
        sparse.csr_array((size + 1, size + 1)),
        np.append(slope, constant),
    )

    inflation, reach = ((scale[:, None] * colour) ** 2).sum(), np.linalg.norm(scale * mean)
    in_covariance = (EPSILON * max(1, curvatures[-1]) - min(0, curvatures[0])) * inflation
    in_mean = EPSILON * np.sqrt(inflation) * reach
    in_constant = EPSILON * reach**2 / max(1, abs(posterior.log_normalizer))
    return likelihood, float(in_covariance + in_mean + in_constant)
