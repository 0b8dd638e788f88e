"""Reading a PyMC model into traced graphs."""
