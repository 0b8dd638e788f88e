"""Answers that others have published: NIST, lme4, the Nile and posteriordb."""

import json
import runpy

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize

import pymc_lgs as lgs

NIST_DIGITS = {"norris": 8, "pontius": 8, "longley": 8, "filip": 6} | {
    f"wampler{k}": 5 for k in range(1, 6)
}


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist(name, reference):
    certified = json.loads((reference / "published/nist/certified.json").read_text())[name]
    table = pd.read_csv(reference / f"published/nist/{name}.csv")
    y, x, size = table.pop("y"), table.to_numpy(float), len(certified["estimate"])
    design = (
        np.column_stack([np.ones(len(y)), x]) if name == "longley" else x[:, :1] ** np.arange(size)
    )
    with pm.Model() as model:
        pm.Normal(
            "y", design @ pm.Flat("b", shape=size), certified["residual_sd"] or 1.0, observed=y
        )
    found, tolerance = lgs.posterior(model)["b"], 10.0 ** -NIST_DIGITS[name]
    np.testing.assert_allclose(found.mean, certified["estimate"], rtol=tolerance)
    if certified["residual_sd"]:
        np.testing.assert_allclose(found.sd, certified["sd_of_estimate"], rtol=tolerance)


# response, slope, and the published criterion's precision
MIXED = {
    "dyestuff": ("Yield", None, 1e-6),
    "dyestuff2": ("Yield", None, 1e-4),
    "penicillin": ("diameter", None, 1e-4),
    "pastes": ("strength", None, 1e-4),
    "sleepstudy": ("Reaction", "Days", 1e-6),
    "sleepstudy_uncorrelated": ("Reaction", "Days", 1e-3),
    "radon": ("log_radon", "floor", 1e-3),
}


@pytest.mark.parametrize("name", MIXED)
def test_reml_criterion(name, reference):
    fit = json.loads((reference / "published/published.json").read_text())["mixed_models"][
        f"{name}_reml"
    ]
    table, (response, slope, precision) = (
        pd.read_csv(reference / "published" / fit["data"]),
        MIXED[name],
    )
    with pm.Model() as model:
        correlation = pm.Data("correlation", 0.0)
        mean = pm.Flat("intercept") + (pm.Flat("slope") * table[slope].to_numpy() if slope else 0)
        for term in fit["sd"].keys() - {"residual"}:
            factor, _, covariate = term.partition(":")
            codes, levels = pd.factorize(table[factor])
            for part in {factor, term} - model.named_vars.keys():
                pm.Normal(part, shape=len(levels))
            effect = model[term][codes]
            if covariate:
                effect = correlation * model[factor][codes] + (1 - correlation**2) ** 0.5 * effect
                effect *= table[covariate].to_numpy()
            mean += fit["sd"][term] * effect
        pm.Normal("y", mean, fit["sd"]["residual"], observed=table[response])

    def criterion(value):
        pm.set_data({"correlation": value}, model=model)
        return -2 * lgs.posterior(model).log_normalizer

    # The correlation is published to two decimals only, so it is found again.
    found = (
        optimize.minimize_scalar(criterion, (0, 0.1), tol=1e-5).fun
        if "correlation" in fit
        else criterion(0.0)
    )
    assert found == pytest.approx(fit["criterion"], abs=precision)


@pytest.mark.parametrize(
    ("start", "expected"), [(pm.Flat.dist(), -632.5456), (pm.Normal.dist(0, 1e7**0.5), -641.5856)]
)
def test_nile(start, expected, reference):
    flow = pd.read_csv(reference / "published/nile.csv")["volume"]
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", sigma=1469.1**0.5, init_dist=start, shape=100)
        pm.Normal("flow", level, 15099**0.5, observed=flow)
    assert lgs.posterior(model).log_normalizer == pytest.approx(expected, abs=1e-4)


POSTERIORDB = [
    "ark_lagged",
    "diamonds",
    "earnings_height",
    "eight_schools_centered",
    "eight_schools_noncentered",
    "gp_regr_latent",
    "kidiq_interaction",
    "mesquite",
    "sblrc",
]


@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb(name, reference):
    cases = runpy.run_path(str(reference / "posteriordb/cases.py"))
    idata = lgs.sample(model=cases["CASES"][name](), random_seed=1)
    summary = az.summary(idata, round_to="none").astype(float)
    assert idata.posterior.attrs["route"] == "independence"
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) >= 1000
    assert summary["r_hat"].max() <= 1.01
    for label, published in cases["load_reference"](name)["parameters"].items():
        for moment in ("mean", "sd"):
            error = np.hypot(published[f"mcse_{moment}"], summary.loc[label, f"mcse_{moment}"])
            assert abs(summary.loc[label, moment] - published[moment]) < 4 * error, (label, moment)
