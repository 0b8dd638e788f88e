"""From terms that are quadratic in the latents to the numbers of a problem."""
