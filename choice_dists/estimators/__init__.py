"""Any NumPyro model in, a Fit or a Posterior out."""
