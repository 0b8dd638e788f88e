"""Gaussian process regression with a PyMC kernel, predicted across a gap and beyond the data.

The data are simulated.
"""

import arviz as az
import numpy as np
import pymc as pm

import pymc_lgs as lgs


def truth(x):
    return np.sin(x) + 0.5 * np.sin(2.7 * x)


rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(0, 4, 35), rng.uniform(6, 9, 25)])
y = rng.normal(truth(x), 0.25)

gp = lgs.GaussianProcessRegression(x, pm.gp.cov.Matern52(1, ls=1.0), noise_sd=0.25)
grid = np.linspace(0, 11, 300)
curve = gp.predict(y, grid)
print(f"log evidence: {gp.log_evidence(y):.2f}")

az.style.use("arviz-variat")
ax = lgs.plot_band(curve, x=grid)
ax.plot(grid, curve.sample(4, random_seed=1).T, color="C0", linewidth=0.6)
ax.plot(grid, truth(grid), "--", color="C1", label="truth")
ax.plot(x, y, ".", color="0.25", label="observed")
ax.set(title="A Gaussian process, with four posterior draws", xlabel="x", ylabel="f(x)")
ax.legend(loc="lower left", fontsize="medium")
ax.figure.savefig("gaussian_process.png")
