"""A map from noisy areas, a third of them unmeasured, smoothed by an intrinsic CAR prior.

The data are simulated on a grid. Any adjacency matrix will do in its place.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_lgs as lgs

SIDE, NOISE = 30, 0.4
rng = np.random.default_rng(0)
row, column = np.divmod(np.arange(SIDE**2), SIDE)
adjacent = (np.abs(row - row[:, None]) + np.abs(column - column[:, None]) == 1).astype(int)

truth = 2 + np.sin(row / 4) * np.cos(column / 5)
unsurveyed = np.hypot(row - 20, column - 20) < 5
measured = np.flatnonzero((rng.random(SIDE**2) < 0.75) & ~unsurveyed)
readings = np.full(SIDE**2, np.nan)
readings[measured] = rng.normal(truth[measured], NOISE)

with pm.Model() as model:
    field = pm.Normal("level", 0, 10) + pm.ICAR("spatial", W=adjacent, sigma=0.35)
    pm.Deterministic("field", field)
    pm.Normal("y", field[measured], NOISE, observed=readings[measured])

smoothed = lgs.posterior(model)["field"]
error = np.sqrt(np.mean((smoothed.mean.values - truth) ** 2))
print(f"The readings err by {NOISE} and the posterior mean by {error:.2f}, gaps included.")

az.style.use("arviz-variat")
figure, axes = plt.subplots(1, 4, figsize=(14, 3.6), subplot_kw={"xticks": [], "yticks": []})
maps = {"Truth": truth, "Readings": readings, "Posterior mean": smoothed.mean.values}
for ax, (title, values) in zip(axes, maps.items()):
    image = ax.imshow(values.reshape(SIDE, SIDE), vmin=0.5, vmax=3.5)
    ax.set_title(title)
figure.colorbar(image, ax=axes[2], shrink=0.85)
image = axes[3].imshow(smoothed.sd.values.reshape(SIDE, SIDE), cmap="magma")
axes[3].set_title("Posterior sd")
figure.colorbar(image, ax=axes[3], shrink=0.85)
figure.savefig("areal_field.png")
