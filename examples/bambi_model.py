"""A Bambi formula, sampled by `lgs.sample` in place of `fit`. The rest of Bambi works as usual.

The data are simulated: reaction times that lengthen with each day of short sleep.
"""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd

import pymc_lgs as lgs

SUBJECTS, DAYS = 18, 10
rng = np.random.default_rng(0)
subject, day = np.divmod(np.arange(SUBJECTS * DAYS), DAYS)
start, slope = rng.normal(250, 25, SUBJECTS), rng.normal(10, 5, SUBJECTS)
reaction = rng.normal(start[subject] + slope[subject] * day, 25)
data = pd.DataFrame({"reaction": reaction, "day": day, "subject": pd.Categorical(subject)})

model = bmb.Model("reaction ~ day + (day | subject)", data)
idata = lgs.sample(model=model, chains=4, random_seed=1, progressbar=False)
scales = ["sigma", "1|subject_sigma", "day|subject_sigma"]
print(az.summary(idata, var_names=["Intercept", "day", *scales]))

grid = pd.DataFrame({"day": np.arange(DAYS), "subject": 0})
line = model.predict(idata, data=grid, include_group_specific=False, inplace=False).posterior["mu"]

az.style.use("arviz-variat")
ax = lgs.plot_band(line, x=grid["day"], label="average subject")
ax.plot(np.arange(DAYS), reaction.reshape(SUBJECTS, DAYS).T, color="0.8", linewidth=0.8, zorder=0)
ax.set(title="Each subject, and their average", xlabel="day", ylabel="reaction time (ms)")
ax.figure.savefig("bambi_model.png")
