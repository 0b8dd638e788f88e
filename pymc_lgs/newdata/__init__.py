"""New data: matched to a fit by label, joined to it, and checked."""
