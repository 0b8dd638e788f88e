"""The integral over the latents, its gradient and draws, for batches of coefficients."""
