"""From a PyMC model to a Gaussian problem, or to the reason why not."""
