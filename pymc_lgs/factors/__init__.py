"""Factorisations of a precision matrix, and the choice among them."""
