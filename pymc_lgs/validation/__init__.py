"""Comparison with MCMC."""
