"""From a model to chains of NUTS: what is sampled, in which coordinates, and how."""
