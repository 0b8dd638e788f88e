"""Radon in homes: counties with few measurements borrow strength from the others.

The data are simulated in the manner of the Minnesota radon survey. Both scales are unknown.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_lgs as lgs

COUNTIES, HOMES = 60, 700
rng = np.random.default_rng(1)
county = rng.choice(COUNTIES, HOMES, p=rng.dirichlet(np.ones(COUNTIES)))
upstairs = rng.binomial(1, 0.2, HOMES)
log_radon = rng.normal(rng.normal(1.5, 0.3, COUNTIES)[county] - 0.7 * upstairs, 0.75)

with pm.Model(coords={"county": np.arange(COUNTIES)}):
    level = pm.Normal("level", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 1), dims="county")
    mean = level[county] + pm.Normal("upstairs", 0, 5) * upstairs
    pm.Normal("log_radon", mean, pm.HalfNormal("sigma", 1), observed=log_radon)

    print(lgs.analyze())
    idata = lgs.sample(chains=4, random_seed=1, progressbar=False)

print(az.summary(idata, var_names=["mu", "upstairs", "tau", "sigma"]))

basement = pd.Series(log_radon - float(idata.posterior["upstairs"].mean()) * upstairs)
homes = np.bincount(county, minlength=COUNTIES)

az.style.use("arviz-variat")
ax = lgs.plot_shrinkage(idata, "level", unpooled=basement.groupby(county).mean(), order_by=homes)
ax.set(xlabel=f"counties, from {homes.min()} homes to {homes.max()}", ylabel="log radon")
ax.figure.savefig("radon.png")
