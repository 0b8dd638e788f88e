"""Pictures of priors and posteriors, drawn with Matplotlib in whichever style is active."""
