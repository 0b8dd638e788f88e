"""What follows a fit: prediction, cross-validation and model comparison."""
