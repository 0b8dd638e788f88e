"""The search for every mode that carries mass."""
