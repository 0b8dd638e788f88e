"""Prediction for new rows, groups, time steps and GP inputs."""
