"""Posteriors, draws and everything after the fit."""
