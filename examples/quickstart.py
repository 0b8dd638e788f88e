"""The level of the Nile: an exact posterior in milliseconds, checked against NUTS.

Data: the annual flow at Aswan, 1871 to 1970, from Cobb (1978), as shipped with statsmodels.
"""

from time import perf_counter

import arviz as az
import pymc as pm
from statsmodels.datasets import nile

import pymc_lgs as lgs

data = nile.load_pandas().data

# Build: an ordinary PyMC model, in which the level drifts and each year's flow scatters about it.
with pm.Model(coords={"year": data["year"].astype(int)}) as model:
    start = pm.Normal.dist(1000, 500)
    level = pm.GaussianRandomWalk("level", sigma=38, init_dist=start, dims="year")
    pm.Normal("flow", level, sigma=123, observed=data["volume"], dims="year")

# Analyze: is the posterior Gaussian?
print(lgs.analyze(model))

# Solve: no sampling and no compilation.
began = perf_counter()
posterior = lgs.posterior(model)
summary = posterior.summary()
print(f"\nSolved exactly in {1000 * (perf_counter() - began):.0f} ms:\n{summary.head()}")

# Validate: run NUTS on the same model and compare.
began = perf_counter()
check = lgs.validate(model, random_seed=1, cores=1, quiet=True)
print(f"\nNUTS and the comparison took {perf_counter() - began:.0f} s.\n{check}")

az.style.use("arviz-variat")
ax = lgs.plot_band(posterior["level"], observed=data["volume"])
ax.set(title="The level of the Nile", ylabel="annual flow (10⁸ m³)")
ax.figure.savefig("quickstart.png")
check.plot().savefig("quickstart_validation.png")
print("\nSaved quickstart.png and quickstart_validation.png")
