"""Sparse Cholesky factorisation: one analysis of the pattern serves any values."""
