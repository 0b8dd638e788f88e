"""Eight schools, centred: NUTS cannot enter the neck of the funnel, and `lgs.sample` need not.

Given `tau` the model is Gaussian, so the effects are integrated out and then drawn exactly.
Data: the estimated effects of coaching on test scores, and their errors, from Rubin (1981).
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_lgs as lgs

estimate = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Normal("theta", mu, tau, dims="school")
    pm.Normal("estimate", theta, error, observed=estimate, dims="school")

    print(lgs.analyze())
    runs = {
        "pm.sample": pm.sample(chains=4, cores=1, random_seed=1, quiet=True),
        "lgs.sample": lgs.sample(chains=4, random_seed=1, progressbar=False),
    }

az.style.use("arviz-variat")
figure, axes = plt.subplots(1, 2, figsize=(11, 4.5), sharex=True, sharey=True)
for ax, (name, idata) in zip(axes, runs.items()):
    draws = az.extract(idata)
    offset, scale = draws["theta"].sel(school="A") - draws["mu"], draws["tau"]
    ess = float(az.ess(idata)["tau"])
    print(f"{name}: P(tau < 0.5) = {(scale < 0.5).mean():.3f}, with an ESS of {ess:.0f}")
    ax.semilogy(offset, scale, ".", markersize=3, alpha=0.4)
    ax.set(title=f"{name}: ESS {ess:,.0f}", xlabel="theta[A] − mu")
axes[0].set(ylabel="tau", xlim=(-30, 30), ylim=(3e-3, 50))
figure.savefig("eight_schools.png")
