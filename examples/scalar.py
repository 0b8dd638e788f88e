"""One unknown number: how the prior, the amount of data and the noise share the answer."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import pymc_lgs as lgs

az.style.use("arviz-variat")
figure, ((strong, weak), (learning, shrinking)) = plt.subplots(2, 2, figsize=(11, 8))

# One reading of 3, with noise variance 1. The posterior lies between it and the prior.
reading, grid = 3.0, np.linspace(-5, 7, 400)
for ax, title, variance in ((strong, "A strong prior", 0.5), (weak, "A weak prior", 5.0)):
    system = lgs.LinearGaussianSystem(prior_mean=0, prior_cov=variance, noise_cov=1)
    ax.plot(grid, np.exp(system.prior.logpdf(grid)), color="C1", label="prior")
    ax.plot(grid, np.exp(system.posterior(reading).logpdf(grid)), color="C0", label="posterior")
    ax.axvline(reading, color="0.35", linestyle="--", label="reading")
    ax.set(title=title, xlabel="z", ylabel="density", ylim=(0, 0.75))
strong.legend(loc="upper left")

# Precisions add, so whatever the prior, the sd ends up falling as 1 / sqrt(N).
readings = np.random.default_rng(0).normal(reading, 1, size=200)
counts = np.arange(1, readings.size + 1)
for prior_sd in (3.0, 0.7, 0.2):
    system = lgs.LinearGaussianSystem(prior_mean=0, prior_cov=prior_sd**2, noise_cov=1)
    sds = [system.posterior(readings[:count]).sd for count in counts]
    learning.loglog(counts, sds, label=f"prior sd {prior_sd}")
learning.loglog(counts, counts**-0.5, color="0.35", linestyle="--", label="1 / √N")
learning.set(title="Uncertainty falls with N", xlabel="readings, N", ylabel="posterior sd")
learning.legend()

# Shrinkage is the share of the posterior mean that comes from the prior.
systems = [lgs.LinearGaussianSystem(prior_cov=1, noise_cov=v) for v in np.geomspace(0.01, 100)]
shrinking.semilogx([system.snr for system in systems], [system.shrinkage for system in systems])
shrinking.set(title="Noise means shrinkage", xlabel="signal-to-noise ratio", ylabel="shrinkage")

figure.savefig("scalar.png")
