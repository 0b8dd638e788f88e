"""Independence Metropolis from an adapted proposal."""
