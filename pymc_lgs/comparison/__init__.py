"""Evidence, cross-validation and the comparison of models."""
