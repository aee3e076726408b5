"""Data sets like a fit's own, simulated or resampled, and refits of them."""
