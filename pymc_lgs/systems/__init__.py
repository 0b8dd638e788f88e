"""Builders of linear Gaussian systems."""
