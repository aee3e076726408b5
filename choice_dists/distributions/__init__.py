"""NumPyro distributions and pairwise factors."""
