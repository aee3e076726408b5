"""A DataFrame and formulas in, a NumPyro model out."""
