"""Random effects: which they are, their modes, and the ways to integrate them out."""
