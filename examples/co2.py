"""CO₂ at Mauna Loa: a smooth trend and a season, carried across gaps in the record.

Data: weekly concentrations, 1958 to 2001, from Keeling and Whorf (2004), as shipped with
statsmodels. Here they are averaged by month, and four further years are withheld.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from statsmodels.datasets import co2

import pymc_lgs as lgs

record = co2.load_pandas().data["co2"].resample("MS").mean()
withheld = record["1980":"1983"]
readings = record.mask(record.index.isin(withheld.index))
seen = np.flatnonzero(readings.notna())

with pm.Model(coords={"date": record.index, "month": np.arange(1, 13)}) as model:
    slope = pm.GaussianRandomWalk("slope", sigma=0.02, init_dist=pm.Normal.dist(), dims="date")
    trend = pm.Deterministic("trend", pm.Normal("start", 315, 10) + slope.cumsum(), dims="date")
    season = pm.ZeroSumNormal("season", sigma=3, dims="month")
    signal = pm.Deterministic("signal", trend + season[record.index.month.values - 1], dims="date")
    pm.Normal("ppm", signal[seen], sigma=0.3, observed=readings.iloc[seen])

posterior = lgs.posterior(model)
low, high = posterior["signal"].sd.min(), posterior["signal"].sd.max()
print(f"The sd of the signal runs from {low:.2f} ppm, amid data, to {high:.2f} ppm in the gap.")

az.style.use("arviz-variat")
figure, axes = plt.subplot_mosaic("TS;GG", figsize=(11, 7.5), width_ratios=[2, 1])
lgs.plot_band(posterior["trend"], observed=readings, ax=axes["T"]).set(title="Trend", ylabel="ppm")
lgs.plot_band(posterior["season"], ax=axes["S"]).get_legend().remove()
axes["S"].set(title="Season", ylabel="ppm", xticks=[1, 4, 7, 10])
axes["G"].plot(withheld, "x", color="C1", label="withheld")
lgs.plot_band(posterior["signal"], observed=readings, ax=axes["G"])
axes["G"].set(title="Across the gap", ylabel="ppm", ylim=(329, 353))
axes["G"].set_xlim(np.datetime64("1977"), np.datetime64("1987"))
figure.savefig("co2.png")
