"""From the rows of a problem to the pattern and the values of its precision matrix."""
