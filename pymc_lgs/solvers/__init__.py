"""From a Gaussian problem to means, variances, draws and the normaliser."""
