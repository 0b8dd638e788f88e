"""Samplers for a few hyperparameters, given a log density that takes batches."""
