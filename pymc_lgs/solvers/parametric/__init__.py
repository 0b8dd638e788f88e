"""Gaussian problems that vary with hyperparameters, solved for many values at once."""
