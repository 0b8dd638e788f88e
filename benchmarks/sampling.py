"""`lgs.sample` against NUTS, in effective draws of the worst variable per second."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_lgs as lgs
from benchmarks import awkward, models
from benchmarks.harness import Race, add

SETTINGS = {"chains": 4, "random_seed": 1, "progressbar": False}
BEST_FOR_NUTS = {"cores": 2, "blas_cores": 2, "compute_convergence_checks": False}
HEADLINE = ["multilevel", "scales", "kernel"]
INSTEVAL = Path(__file__).parents[2] / "shared/reference/published/insteval.csv"


def worst_ess(idata):
    import arviz as az

    return float(min(values.min() for values in az.ess(idata).data_vars.values()))


def same_means(ours, theirs):
    """Compare within Monte Carlo error, unless the peer's chains cannot be trusted."""
    import arviz as az

    names = [name for name in theirs.posterior if name in ours.posterior]
    errors = [az.mcse(tree, var_names=names) for tree in (ours, theirs)]
    gaps = (
        abs(
            ours.posterior[name].mean(("chain", "draw"))
            - theirs.posterior[name].mean(("chain", "draw"))
        )
        / (np.hypot(errors[0][name], errors[1][name]) + 1e-12)
        for name in names
    )
    if max(float(gap.max()) for gap in gaps) < 5:
        return True
    return "peer unconverged" if worst_ess(theirs) < 400 else False


def nuts(model, sampler, **options):
    return pm.sample(model=model, nuts_sampler=sampler, **BEST_FOR_NUTS, **SETTINGS, **options)


def against_nuts(group, name, build, for_peer=None, samplers=("nutpie", "pymc"), **options):
    def setup():
        model = build()
        theirs = for_peer() if for_peer else model
        peers = {sampler: partial(nuts, theirs, sampler, **options) for sampler in samplers}
        ours = partial(lgs.sample, model=model, **BEST_FOR_NUTS, **SETTINGS, **options)
        return Race(ours, peers, same_means, worst_ess)

    add(group, name, setup)


def insteval():
    table = pd.read_csv(INSTEVAL)
    return models.factors([pd.factorize(table[column])[0] for column in "sd"], table["y"])


for name, build in {
    "eight schools": lambda: models.schools(),
    "eight schools, centred": lambda: models.schools(centred=True),
    "varying slopes, 85 groups": lambda: models.varying_slopes(),
    "varying slopes, centred": lambda: models.varying_slopes(centred=True),
    "correlated slopes": lambda: models.correlated_slopes(),
}.items():
    against_nuts("multilevel", name, build)
against_nuts("scales", "regression, 10,000 x 50", lambda: models.regression())
against_nuts("scales", "crossed, 1,000 x 300", lambda: models.crossed())
# PyMC's own NUTS is left out of the two longest rows, to keep the group's time down.
against_nuts(
    "scales", "local level, 2,000 steps", lambda: models.local_level(), samplers=["nutpie"]
)
against_nuts(
    "kernel",
    "GP, 200 points (marginalised by hand for the peer)",
    lambda: models.gaussian_process(),
    for_peer=lambda: models.gaussian_process(marginal=True),
    samplers=["nutpie"],
)
against_nuts("draws", "regression, 10,000 x 50, known noise", lambda: models.regression(known=True))

for name, build in {
    "regression, 300 x 7": lambda: models.regression(300, 7),
    "regression, a weight for each of 30,000 rows": lambda: models.regression(
        30_000, 20, weighted=True
    ),
    "400 very unbalanced groups": lambda: models.varying_slopes(6000, 400, balance=0.2),
    "three crossed factors": lambda: models.crossed(9000, (500, 120, 12)),
    "three nested factors": lambda: models.crossed(9000, (1200, 120, 12), nested=True),
    "regression with AR(2) errors": awkward.autoregressive_errors,
    "AR(2) errors, 30,000 x 20": lambda: awkward.autoregressive_errors(30_000, 20),
    "regression, 2,000 x 300": lambda: models.regression(2000, 300),
    "local level as a cumsum": lambda: models.local_level(700, spelling="cumsum"),
}.items():
    against_nuts("shapes", name, build, samplers=["nutpie"])

for group, builds in {
    "many": {
        **{
            f"a scale for each of {groups} groups": partial(models.scale_per_group, groups)
            for groups in (10, 40, 200)
        },
        "60 noise scales, no pooling": partial(models.scale_per_group, 60, pooled=False),
        "horseshoe, 100 x 50": models.horseshoe,
        "one factor, 25 items": awkward.one_factor,
        "100 Student-t groups": awkward.robust_groups,
    },
    "costly": {
        "10 correlated effects": awkward.many_correlations,
        "volatility around a level, 300 steps": awkward.volatile_level,
        "basis GP, 100 functions": awkward.basis_gp,
        "meta-analysis, 10,000 studies": awkward.meta_analysis,
    },
    "little": {
        "lasso, 1,000 x 15": awkward.lasso,
        "exponential decay": awkward.decay,
        "logistic, 16 centred groups": awkward.centred_logistic,
        "a mixture beside a line": awkward.mixture_beside_a_line,
    },
    "declined": {
        "Poisson, 30 groups": models.counts,
        "a scale for each of 80 columns": awkward.relevance,
        "noise that depends on 5 columns": awkward.heteroscedastic,
        "noise that depends on 30 columns": partial(awkward.heteroscedastic, 3000, 40, 30),
    },
}.items():
    for name, build in builds.items():
        against_nuts(group, name, build, samplers=["nutpie"])

# On the model as written, nutpie takes more than three minutes.
against_nuts(
    "costly",
    "regression, 100 x 5,000 (marginalised by hand for the peer)",
    lambda: models.regression(100, 5000),
    for_peer=lambda: models.marginal_regression(100, 5000),
    samplers=["nutpie"],
)

for name, build in {
    "field, 100², unknown scales": models.unknown_field,
    "CAR, 6,084 areas": models.areas,
    "crossed, 4,000 x 600": partial(models.crossed, 400_000, (4000, 600)),
    "30,500 groups of six": partial(models.many_groups, 30_500, 6),
}.items():
    against_nuts("long", name, build, samplers=["nutpie"])
against_nuts(
    "long",
    "125,000 groups of two, without the effects",
    partial(models.many_groups, 125_000, 2),
    samplers=["nutpie"],
    var_names=["intercept", "sd0", "sigma"],
)
if INSTEVAL.exists():
    against_nuts("long", "InstEval, 73,421 rows", insteval, samplers=["nutpie"])
