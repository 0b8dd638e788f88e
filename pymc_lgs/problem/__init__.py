"""Log densities of degree two, with fixed numbers or as functions of coefficients."""
