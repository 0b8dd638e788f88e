"""PyMC's distributions, each in terms of one unknown, with data."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

GRID, EYE = np.linspace(0, 3, 9), np.eye(3)
# Otherwise PyMC 6.3 keeps constants such as 2 in narrow types, and takes their logs in float32.
WIDE = partial(pytensor.config.change_flags, cxx="", cast_policy="numpy+floatX")
COUNTS, REALS, SHARES = [0, 1, 2], [1.2, 0.4, 2.1], [0.2, 0.3, 0.5]


def p(a):
    return a / (1 + a)


def spline():
    return {"x_points": GRID, "pdf_points": 1 + GRID}


# Each distribution's parameters, in terms of an unknown positive number, and data for it.
OTHERS = {
    "AR": (lambda a: {"rho": [p(a)], "sigma": a, "init_dist": pm.Laplace.dist(0, 1)}, REALS),
    "AsymmetricLaplace": (lambda a: {"kappa": a, "mu": 0, "b": 1}, REALS),
    "Bernoulli": (lambda a: {"logit_p": a}, [0, 1, 1]),
    "Beta": (lambda a: {"alpha": a, "beta": 2}, SHARES),
    "BetaBinomial": (lambda a: {"n": 4, "alpha": a, "beta": 2}, COUNTS),
    "Binomial": (lambda a: {"n": 4, "p": p(a)}, COUNTS),
    "Categorical": (lambda a: {"logit_p": a * GRID}, COUNTS),
    "Cauchy": (lambda a: {"alpha": 0, "beta": a}, REALS),
    "Censored": (lambda a: {"dist": pm.Laplace.dist(0, a), "lower": 0.4, "upper": 2.1}, REALS),
    "ChiSquared": (lambda a: {"nu": a}, REALS),
    "DiracDelta": (lambda a: {"c": 2}, [2, 2, 2]),
    "Dirichlet": (lambda a: {"a": a * np.ones(3)}, SHARES),
    "DirichletMultinomial": (lambda a: {"n": 3, "a": a * np.ones(3)}, COUNTS),
    "DiscreteUniform": (lambda a: {"lower": 0, "upper": 4}, COUNTS),
    "DiscreteWeibull": (lambda a: {"q": p(a), "beta": 1.5}, COUNTS),
    "ExGaussian": (lambda a: {"mu": 0, "sigma": 1, "nu": a}, REALS),
    "Exponential": (lambda a: {"lam": a}, REALS),
    "GARCH11": (lambda a: {"omega": a, "alpha_1": 0.2, "beta_1": 0.3, "initial_vol": 1.0}, REALS),
    "Gamma": (lambda a: {"mu": a, "sigma": 1}, REALS),
    "GaussianRandomWalk": (lambda a: {"sigma": a, "init_dist": pm.Laplace.dist(0, 1)}, REALS),
    "Geometric": (lambda a: {"p": p(a)}, [1, 2, 3]),
    "Gumbel": (lambda a: {"mu": 0, "beta": a}, REALS),
    "HalfCauchy": (lambda a: {"beta": a}, REALS),
    "HalfFlat": (lambda a: {}, REALS),
    "HalfNormal": (lambda a: {"tau": a}, REALS),
    "HalfStudentT": (lambda a: {"nu": a, "sigma": 1}, REALS),
    "HurdleGamma": (lambda a: {"psi": p(a), "alpha": a, "beta": 1}, [0.0, 1.5, 2.0]),
    "HurdleLogNormal": (lambda a: {"psi": p(a), "sigma": a}, [0.0, 1.5, 2.0]),
    "HurdleNegativeBinomial": (lambda a: {"psi": p(a), "mu": a, "alpha": 2}, COUNTS),
    "HurdlePoisson": (lambda a: {"psi": p(a), "mu": a}, COUNTS),
    "HyperGeometric": (lambda a: {"N": 10, "k": 4, "n": 3}, COUNTS),
    "Interpolated": (lambda a: spline(), REALS),
    "InverseGamma": (lambda a: {"alpha": 2, "beta": a}, REALS),
    "Kumaraswamy": (lambda a: {"a": a, "b": 2}, SHARES),
    "LKJCorr": (lambda a: {"n": 3, "eta": 2.5}, np.linalg.cholesky(0.7 * EYE + 0.3)),
    "Laplace": (lambda a: {"mu": 0, "b": a}, REALS),
    "LogNormal": (lambda a: {"sigma": a}, REALS),
    "Logistic": (lambda a: {"s": a}, REALS),
    "LogitNormal": (lambda a: {"sigma": a}, SHARES),
    "Mixture": (
        lambda a: {
            "w": pt.stack([p(a), 1 - p(a)]),
            "comp_dists": [pm.Interpolated.dist(**spline()), pm.Gamma.dist(a, 1)],
        },
        REALS,
    ),
    "Moyal": (lambda a: {"sigma": a}, REALS),
    "Multinomial": (lambda a: {"n": 3, "p": pm.math.softmax(a * GRID[:3])}, COUNTS),
    "MvStudentT": (lambda a: {"nu": a, "mu": np.zeros(3), "scale": EYE + a}, REALS),
    "NegativeBinomial": (lambda a: {"mu": a, "alpha": 2}, COUNTS),
    "NormalMixture": (lambda a: {"w": SHARES, "mu": GRID[:3], "sigma": a}, REALS),
    "OrderedLogistic": (lambda a: {"eta": a, "cutpoints": GRID[:2]}, COUNTS),
    "OrderedMultinomial": (lambda a: {"eta": a, "cutpoints": GRID[:2], "n": 3}, COUNTS),
    "OrderedProbit": (lambda a: {"eta": a, "cutpoints": GRID[:2]}, COUNTS),
    "Pareto": (lambda a: {"alpha": a, "m": 0.1}, REALS),
    "Poisson": (lambda a: {"mu": a}, COUNTS),
    "Rice": (lambda a: {"nu": a, "sigma": 1}, REALS),
    "SkewNormal": (lambda a: {"alpha": a}, REALS),
    "SkewStudentT": (lambda a: {"a": a, "b": 2}, REALS),
    "StickBreakingWeights": (lambda a: {"alpha": a, "K": 2}, SHARES),
    "StudentT": (lambda a: {"nu": a}, REALS),
    "Triangular": (lambda a: {"lower": 0, "c": 3 * p(a), "upper": 3}, REALS),
    "Truncated": (lambda a: {"dist": pm.Gamma.dist(a, 1), "upper": 3}, REALS),
    "TruncatedNormal": (lambda a: {"sigma": a, "lower": 0, "upper": 3}, REALS),
    "Uniform": (lambda a: {"lower": 0, "upper": 3 + a}, REALS),
    "VonMises": (lambda a: {"kappa": a}, REALS),
    "Wald": (lambda a: {"mu": a, "lam": 1}, REALS),
    "Weibull": (lambda a: {"alpha": a, "beta": 1}, REALS),
    "Wishart": (lambda a: {"nu": 5, "V": EYE}, EYE + 0.2),
    "ZeroInflatedBinomial": (lambda a: {"psi": p(a), "n": 4, "p": p(a)}, COUNTS),
    "ZeroInflatedNegativeBinomial": (lambda a: {"psi": p(a), "mu": a, "alpha": 2}, COUNTS),
    "ZeroInflatedPoisson": (lambda a: {"psi": p(a), "mu": a}, COUNTS),
}
GAUSSIAN = {
    "CAR": (lambda a: {"mu": np.zeros(3), "W": 1 - EYE, "alpha": p(a), "tau": a}, REALS),
    "Flat": (lambda a: {}, REALS),
    "ICAR": (lambda a: {"W": 1 - EYE, "zero_sum_stdev": a}, REALS),
    "KroneckerNormal": (lambda a: {"mu": np.zeros(3), "covs": [EYE + 1], "sigma": a}, REALS),
    "MatrixNormal": (lambda a: {"mu": EYE, "rowcov": a * EYE + 1, "colchol": a * EYE}, EYE + 1),
    "MvGaussianRandomWalk": (
        lambda a: {
            "mu": np.zeros(3),
            "cov": a * EYE,
            "init_dist": pm.MvNormal.dist(np.zeros(3), EYE),
        },
        EYE,
    ),
    "MvNormal": (lambda a: {"mu": np.zeros(3), "tau": a * (EYE + 1)}, REALS),
    "Normal": (lambda a: {"tau": a}, REALS),
    "ZeroSumNormal": (lambda a: {"sigma": a}, [1.0, -0.5, -0.5]),
}
CASES = OTHERS | GAUSSIAN
